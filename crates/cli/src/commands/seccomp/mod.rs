//! One module for each of the commands under `seccomp`.

#[cfg(target_os = "linux")]
mod capture;
mod equiv;
#[cfg(target_os = "linux")]
mod exec;
mod fuse;
mod plural;
mod show;
mod stack;

use crate::failure::Outcome;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp capture \"$(pidof redis-server)\" -o redis
  ebpf-opt seccomp fuse redis -o redis.bpf
  ebpf-opt seccomp exec redis.bpf -- redis-server

A filter is a raw sock_filter array, the same in base64, or text as `tcpdump -ddd` prints it.
A folder stands for the .bpf files in it, in the order of their numbers.";

/// Fuse, compare and show seccomp filters
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Fuse(fuse::Args),
    Equiv(equiv::Args),
    Show(show::Args),
    #[cfg(target_os = "linux")]
    Capture(capture::Args),
    #[cfg(target_os = "linux")]
    Exec(exec::Args),
}

pub fn run(args: Args) -> Outcome {
    match args.command {
        Command::Fuse(args) => fuse::run(args),
        Command::Equiv(args) => equiv::run(args),
        Command::Show(args) => show::run(args),
        #[cfg(target_os = "linux")]
        Command::Capture(args) => capture::run(args),
        #[cfg(target_os = "linux")]
        Command::Exec(args) => exec::run(args),
    }
}
