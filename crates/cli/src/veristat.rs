//! Figures as veristat's own CSV, for its `--compare` and `--replay`. It refuses a column that it does
//! not know and an empty cell, and knows no quotes.

use std::path::{self, PathBuf};

use ebpf_opt::Stats;
use ebpf_opt::check::Baseline;
use ebpf_opt::verify::{Cost, Verdict};

use crate::table::{Cell, Table};
use crate::verdicts;

const HEADINGS: [&str; 6] =
    ["file_name", "prog_name", "verdict", "total_insns", "total_states", "peak_states"];

/// The kernels' figures, or without a kernel the estimates. Those have no columns for states, so
/// veristat refuses to compare the two kinds.
pub fn table(paths: &[PathBuf], all: &[Stats]) -> Table {
    let is_estimated = all.iter().all(|stats| stats.verification.is_empty());
    let mut table = Table::new(&HEADINGS[..if is_estimated { 4 } else { 6 }]);
    // veristat pairs rows by these names, so they must not depend on where a build lies.
    let absolute = |path: &PathBuf| path::absolute(path).unwrap_or_else(|_| path.clone());
    let files = Baseline::default().names_for(&Vec::from_iter(paths.iter().map(absolute)));
    for (file, stats) in files.iter().zip(all) {
        for program in stats.programs.iter().filter(|_| is_estimated) {
            let loads = program.estimate.rejection.is_none();
            let verdict = if loads { Verdict::Accepted } else { Verdict::Rejected };
            table.row(row(file, &program.name, verdict, &[program.estimate.processed]));
        }
        let judged = verdicts::each(&stats.verification);
        for (kernel, program) in judged.filter(|it| it.1.verdict != Verdict::Unverifiable) {
            let on =
                if stats.verification.len() > 1 { format!("@{kernel}") } else { String::new() };
            let counts = |cost: Cost| [cost.processed, cost.total_states, cost.peak_states];
            let figures = program.cost.map(counts).unwrap_or_default().map(u64::from);
            table.row(row(&format!("{file}{on}"), &program.name, program.verdict, &figures));
        }
    }
    table
}

fn row(file: &str, program: &str, verdict: Verdict, figures: &[u64]) -> Vec<Cell> {
    let name = |text: &str| match text {
        "" => Cell::word("_"),
        _ => Cell::text(text.replace([',', ';', '"'], "_")),
    };
    let start = [name(file), name(program), verdicts::csv_cell(Some(verdict))];
    start.into_iter().chain(figures.iter().map(Cell::number)).collect()
}
