//! The `ebpf-opt` command: arguments and presentation around the library of the same name.

mod commands;
mod comparison;
mod console;
mod failure;
mod files;
mod flags;
mod hints;
mod spelling;
mod summary;
mod table;
mod verdicts;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt optimize filter.o -o filter.opt.o
  ebpf-opt fuse firewall.o balancer.o -o chain.o --verify
  ebpf-opt verify chain.o --kernel-image /boot/vmlinuz-6.1.0-40-amd64
  ebpf-opt check *.o --baseline ebpf-baseline.json

Exit status: 0 done; 1 a check failed; 2 bad usage or unusable input; 3 no kernel to ask.";

/// Makes compiled eBPF smaller and faster, with no source and no change of loader
#[derive(Parser)]
#[command(name = "ebpf-opt", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

impl Cli {
    /// Exits after a mistake or `--help`.
    fn from_arguments() -> Cli {
        let command = spelling::in_any_case(Cli::command());
        let arguments = spelling::with_plain_lists(&command, std::env::args_os());
        Cli::from_arg_matches(&command.get_matches_from(arguments))
            .unwrap_or_else(|error| error.exit())
    }
}

fn main() -> ExitCode {
    ebpf_opt::verify::serve_guest();
    let status = Cli::from_arguments().command.run().unwrap_or_else(|failure| {
        console::error(&failure);
        failure.status
    });
    ExitCode::from(status as u8)
}
