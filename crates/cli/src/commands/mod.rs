//! One module for each command, with its `Args` and its `run`.

mod check;
#[cfg(feature = "verify")]
mod compare;
mod completions;
mod diff;
mod dump;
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
mod verify;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    Optimize(optimize::Args),
    Fuse(fuse::Args),
    Inline(inline::Args),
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
            Command::Fuse(args) => fuse::run(args),
            Command::Inline(args) => inline::run(args),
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
            Command::Completions(args) => completions::run(args),
            Command::Man(args) => man::run(args),
        }
    }
}
