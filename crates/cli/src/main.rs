//! The `ebpf-opt` command: arguments and presentation around the library of the same name.

mod commands;
mod comparison;
mod console;
mod failure;
mod files;
mod flags;
mod hints;
mod merging;
mod paths;
mod spelling;
mod summary;
mod table;
mod verdicts;
mod veristat;

use std::process::ExitCode;

use crate::commands::Cli;

fn main() -> ExitCode {
    ebpf_opt::verify::serve_guest();
    let Cli { command, quiet } = Cli::from_arguments();
    if quiet {
        console::be_quiet();
    }
    let status = command.run().unwrap_or_else(|failure| {
        console::error(&failure);
        failure.status
    });
    ExitCode::from(status as u8)
}
