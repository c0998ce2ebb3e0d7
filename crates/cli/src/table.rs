//! Rows and columns for a terminal. Whatever a cell holds stays text.

use std::fmt::{self, Display};

use anstyle::Style;
use ebpf_opt::printable;

use crate::console::BOLD;

/// Columns wider than this are not lined up, so that one long name cannot inflate every row.
const WIDEST: usize = 100;

#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    is_number: bool,
    style: Style,
}

impl Cell {
    pub fn text(text: impl Display) -> Cell {
        Cell { text: printable(&text.to_string()).into_owned(), ..Cell::default() }
    }

    /// A figure of ours, which is aligned to the right.
    pub fn number(number: impl Display) -> Cell {
        Cell { is_number: true, ..Cell::text(number) }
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
        let headings = headings.into_iter().map(|text| Cell::text(text).styled(BOLD)).collect();
        Table { headings, rows: Vec::new() }
    }

    /// Adds a row. Cells that are missing at its end are empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        let cells = cells.into_iter().chain(std::iter::repeat(Cell::default()));
        self.rows.push(cells.take(self.headings.len()).collect());
    }

    fn lines(&self) -> impl Iterator<Item = &Vec<Cell>> {
        std::iter::once(&self.headings).chain(&self.rows)
    }

    fn holds_numbers(&self, column: usize) -> bool {
        self.rows.iter().any(|row| row[column].is_number)
    }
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
