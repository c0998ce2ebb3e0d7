//! The command line: one module for each command, with its `Args` and its `run`.

#[cfg(feature = "verify")]
mod chain;
mod check;
#[cfg(feature = "verify")]
mod compare;
#[cfg(feature = "verify")]
mod compare_attached;
mod completions;
mod diff;
mod dump;
mod fit;
mod fuse;
mod guard;
mod heap;
mod inline;
mod man;
mod optimize;
mod passes;
mod profile;
mod seccomp;
mod stats;
mod strip;
mod verify;

use std::env;
use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::failure::Outcome;
use crate::spelling;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt optimize filter.o -o filter.opt.o
  ebpf-opt fuse firewall.o balancer.o -o chain.o --verify
  ebpf-opt verify chain.o --kernel-image /boot/vmlinuz-6.1.0-40-amd64
  ebpf-opt check *.o --baseline ebpf-baseline.json

Exit status: 0 done; 1 a check failed; 2 bad usage or unusable input; 3 no kernel or z3 to ask.";

/// Makes compiled eBPF smaller and faster, with no need of its source
#[derive(Parser)]
#[command(name = "ebpf-opt", version, max_term_width = 100, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print no report, note or progress; warnings and errors remain
    #[arg(short, long, global = true)]
    pub quiet: bool,
}

impl Cli {
    /// Exits after a mistake or `--help`.
    pub fn from_arguments() -> Cli {
        let command = spelling::in_any_case(Cli::command());
        let arguments = spelling::with_plain_lists(&command, arguments());
        Cli::from_arg_matches(&command.get_matches_from(arguments))
            .unwrap_or_else(|error| error.exit())
    }
}

/// Builds run `strip` by a program's name alone, so that name can stand for the command, and a variable
/// for its flags.
fn arguments() -> Vec<OsString> {
    let mut arguments = Vec::from_iter(env::args_os());
    if arguments.first().is_some_and(|name| Path::new(name).ends_with("ebpf-opt-strip")) {
        arguments.splice(..1, ["ebpf-opt", "strip"].map(OsString::from));
    }
    if arguments.get(1).is_some_and(|command| command == "strip") {
        let flags = env::var_os("EBPF_OPT_FLAGS").unwrap_or_default();
        arguments.splice(2..2, flags.to_string_lossy().split_whitespace().map(OsString::from));
    }
    arguments
}

#[derive(clap::Subcommand)]
pub enum Command {
    Optimize(optimize::Args),
    Strip(strip::Args),
    Fuse(fuse::Args),
    #[cfg(feature = "verify")]
    Chain(chain::Args),
    Inline(inline::Args),
    Fit(fit::Args),
    Guard(guard::Args),
    Heap(heap::Args),
    Verify(verify::Args),
    Profile(profile::Args),
    Stats(stats::Args),
    Check(check::Args),
    Diff(diff::Args),
    #[cfg(feature = "verify")]
    Compare(compare::Args),
    Dump(dump::Args),
    Seccomp(seccomp::Args),
    Passes(passes::Args),
    Completions(completions::Args),
    Man(man::Args),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Command::Optimize(args) => optimize::run(args),
            Command::Strip(args) => strip::run(args),
            Command::Fuse(args) => fuse::run(args),
            #[cfg(feature = "verify")]
            Command::Chain(args) => chain::run(args),
            Command::Inline(args) => inline::run(args),
            Command::Fit(args) => fit::run(args),
            Command::Guard(args) => guard::run(args),
            Command::Heap(args) => heap::run(args),
            Command::Verify(args) => verify::run(args),
            Command::Profile(args) => profile::run(args),
            Command::Stats(args) => stats::run(args),
            Command::Check(args) => check::run(args),
            Command::Diff(args) => diff::run(args),
            #[cfg(feature = "verify")]
            Command::Compare(args) => compare::run(args),
            Command::Dump(args) => dump::run(args),
            Command::Seccomp(args) => seccomp::run(args),
            Command::Passes(args) => passes::run(args),
            Command::Completions(args) => completions::run(args, Cli::command()),
            Command::Man(args) => man::run(args, Cli::command()),
        }
    }
}
