//! Markdown tables.

/// Prints a table that reads well both in a terminal and as Markdown.
pub fn print_table(title: &str, header: &[&str], rows: &[Vec<String>]) {
    let width = |column: usize| {
        rows.iter().map(|row| row[column].len()).fold(header[column].len().max(2), usize::max)
    };
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    let print_row = |cell: &dyn Fn(usize) -> String| {
        let cells = widths.iter().enumerate().map(|(column, &width)| match column {
            0 => format!("{:width$}", cell(column)),
            _ => format!("{:>width$}", cell(column)),
        });
        println!("| {} |", cells.collect::<Vec<_>>().join(" | "));
    };
    println!("\n## {title}\n");
    print_row(&|column| header[column].to_owned());
    print_row(&|column| "-".repeat(widths[column] - 1) + if column == 0 { "-" } else { ":" });
    for row in rows {
        print_row(&|column| row[column].clone());
    }
}
