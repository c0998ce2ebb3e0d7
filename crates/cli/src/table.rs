//! Rows and columns for a terminal, Markdown or CSV. Whatever a cell holds stays text in each.

use std::fmt::{self, Display};

use anstyle::Style;
use ebpf_opt::printable;

use crate::console::{BOLD, DOUBTFUL, GOOD};

/// Columns wider than this are not lined up, so that one long name cannot inflate every row.
const WIDEST: usize = 100;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    Foreign,
    #[default]
    Word,
    Number,
}

#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    kind: Kind,
    style: Style,
}

impl Cell {
    /// Anything that may come from a file.
    pub fn text(text: impl Display) -> Cell {
        Cell {
            text: printable(&text.to_string()).into_owned(),
            kind: Kind::Foreign,
            style: Style::new(),
        }
    }

    /// Words of ours, which need no quoting.
    pub fn word(word: impl Display) -> Cell {
        Cell { kind: Kind::Word, ..Cell::text(word) }
    }

    /// A figure of ours, which is aligned to the right.
    pub fn number(number: impl Display) -> Cell {
        Cell { kind: Kind::Number, ..Cell::text(number) }
    }

    /// A figure, or an empty cell.
    pub fn optional(number: Option<impl Display>) -> Cell {
        number.map(Cell::number).unwrap_or_default()
    }

    /// The difference of two figures, green if it is a fall.
    pub fn change(before: u64, after: u64) -> Cell {
        let difference = i128::from(after) - i128::from(before);
        let text = match (difference, before) {
            (0, _) => return Cell::number(0),
            (_, 0) => format!("{difference:+}"),
            _ => format!("{difference:+} ({:+.1}%)", difference as f64 * 100.0 / before as f64),
        };
        Cell::number(text).styled(if after < before { GOOD } else { DOUBTFUL })
    }

    pub fn styled(self, style: Style) -> Cell {
        Cell { style, ..self }
    }
}

pub struct Table {
    headings: Vec<Cell>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl Display>) -> Table {
        let headings = headings.into_iter().map(|text| Cell::word(text).styled(BOLD)).collect();
        Table { headings, rows: Vec::new() }
    }

    /// Adds a row. Cells that are missing at its end are empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells = cells.into_iter().chain(std::iter::repeat(Cell::default()));
        self.rows.push(cells.take(self.headings.len()).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let cell = |cell: &Cell| match cell.kind {
            Kind::Foreign => markdown_code(&cell.text),
            Kind::Word | Kind::Number => cell.text.clone(),
        };
        let rule = |column| if self.holds_numbers(column) { "--:" } else { "---" }.to_owned();
        let mut lines: Vec<_> =
            self.lines().map(|cells| line(cells.iter().map(cell).collect())).collect();
        lines.insert(1, line((0..self.headings.len()).map(rule).collect()));
        lines.concat()
    }

    pub fn csv(&self) -> String {
        let cell = |cell: &Cell| {
            // A spreadsheet would run it as a formula.
            let is_formula = cell.kind == Kind::Foreign
                && cell.text.trim_start().starts_with(['=', '+', '-', '@']);
            let text = format!("{}{}", if is_formula { "'" } else { "" }, cell.text);
            if text.contains([',', ';', '"']) {
                format!("\"{}\"", text.replace('"', "\"\""))
            } else {
                text
            }
        };
        self.lines().map(|cells| Vec::from_iter(cells.iter().map(cell)).join(",") + "\n").collect()
    }

    fn lines(&self) -> impl Iterator<Item = &Vec<Cell>> {
        std::iter::once(&self.headings).chain(&self.rows)
    }

    fn holds_numbers(&self, column: usize) -> bool {
        self.rows.iter().any(|row| row[column].kind == Kind::Number)
    }
}

/// Code is the one place where GitHub makes no links, mentions or emoji.
pub fn markdown_code(text: &str) -> String {
    let text = printable(text);
    if text.is_empty() {
        return String::new();
    }
    if !text.contains(['`', '|', '\\', '<']) {
        return format!("`{text}`");
    }
    let entity = |c: char| {
        if c.is_ascii_punctuation() { format!("&#{};", u32::from(c)) } else { c.to_string() }
    };
    format!("<code>{}</code>", text.chars().map(entity).collect::<String>())
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = |column: usize| {
            let width = self.lines().map(|line| line[column].text.chars().count()).max();
            (width.unwrap_or(0).min(WIDEST), self.holds_numbers(column))
        };
        let columns: Vec<_> = (0..self.headings.len()).map(layout).collect();
        for line in self.lines() {
            // Spaces are owed until text follows them, so that no line ends in any.
            let mut owed = 0;
            for (Cell { text, style, .. }, &(width, to_right)) in line.iter().zip(&columns) {
                let room = width.saturating_sub(text.chars().count());
                let (before, after) = if to_right { (room, 0) } else { (0, room) };
                owed += before;
                if !text.is_empty() {
                    write!(f, "{:owed$}{style}{text}{style:#}", "")?;
                    owed = 0;
                }
                owed += after + 2;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
