//! One module for each command, with its `Args` and its `run`.

#[cfg(feature = "verify")]
mod compare;
mod dump;
mod fuse;
mod guard;
mod inline;
mod seccomp;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    Fuse(fuse::Args),
    Inline(inline::Args),
    Guard(guard::Args),
    #[cfg(feature = "verify")]
    Compare(compare::Args),
    Dump(dump::Args),
    Seccomp(seccomp::Args),
}

impl Command {
    pub fn run(self) -> Outcome {
        match self {
            Command::Fuse(args) => fuse::run(args),
            Command::Inline(args) => inline::run(args),
            Command::Guard(args) => guard::run(args),
            #[cfg(feature = "verify")]
            Command::Compare(args) => compare::run(args),
            Command::Dump(args) => dump::run(args),
            Command::Seccomp(args) => seccomp::run(args),
        }
    }
}
