use clap::Command;
use clap_complete::Shell;

use crate::console;
use crate::failure::{Outcome, Status};

const EXAMPLES: &str = "\
Examples:
  source <(ebpf-opt completions bash)
  ebpf-opt completions fish > ~/.config/fish/completions/ebpf-opt.fish";

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args, mut command: Command) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ebpf-opt", &mut script);
    // clap_complete 4.6 spells the hyphen of our name in two ways for bash, so that no flag completes.
    console::print(String::from_utf8_lossy(&script).replace("ebpf__subcmd__opt", "ebpf__opt"))?;
    Ok(Status::Done)
}
