//! The `ebpf-opt` command: arguments and presentation around the library of the same name.
#![allow(dead_code, reason = "the commands that use the plumbing are on their way")]

mod commands;
mod console;
mod failure;
mod files;
mod flags;
mod summary;
mod table;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;

/// Makes compiled eBPF smaller and faster, with no source and no change of loader
#[derive(Parser)]
#[command(name = "ebpf-opt", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    ebpf_opt::verify::serve_guest();
    let status = Cli::parse().command.run().unwrap_or_else(|failure| {
        console::error(&failure);
        failure.status
    });
    ExitCode::from(status as u8)
}
