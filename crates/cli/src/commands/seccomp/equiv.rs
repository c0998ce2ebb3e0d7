use std::path::PathBuf;

use ebpf_opt::seccomp::{self, Difference, Equivalence};

use super::stack::{blame, read_stack};
use crate::failure::{Failure, Outcome, Status};
use crate::flags::{Format, FormatFlag};
use crate::{console, files};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt seccomp equiv old.bpf new.bpf
  ebpf-opt seccomp equiv captured/ fused.bpf
  ebpf-opt seccomp equiv a.bpf b.bpf --with b.bpf a.bpf

Exit status: 0 equivalent; 1 different; 2 unusable input, or too hard to decide.";

/// Decide whether two stacks agree on every system call, or print one on which they differ
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The first stack, oldest filter first. Without --with: one file or folder for each stack
    #[arg(value_name = "FILTER", required = true)]
    first: Vec<PathBuf>,
    /// The second stack
    #[arg(long, value_name = "FILTER", num_args = 1..)]
    with: Vec<PathBuf>,
    #[command(flatten)]
    format: FormatFlag,
}

pub fn run(args: Args) -> Outcome {
    let (first, second) = match (&args.first[..], &args.with[..]) {
        (both @ [_, _], []) => both.split_at(1),
        (_, []) => {
            let advice = "name two stacks: as in `equiv OLD NEW`, or `equiv A B C --with FUSED`";
            return Err(Failure::usage(advice));
        }
        stacks => stacks,
    };
    let mut inputs = read_stack(first)?;
    let count = inputs.len();
    inputs.extend(read_stack(second)?);
    let contents = files::contents(&inputs);
    let (first, second) = contents.split_at(count);
    let found = seccomp::equiv(first, second).map_err(blame(&inputs))?;

    let (status, text) = match &found {
        Equivalence::Equivalent => {
            (Status::Done, "Equivalent: every system call gets the same verdict.\n".to_owned())
        }
        Equivalence::Different(Difference { call, first, second, .. }) => (
            Status::CheckFailed,
            format!("Different: {call}\n  first:  {first}\n  second: {second}\n"),
        ),
        _ => {
            let text = "Undecided: a proof is out of reach, and no call that was tried tells them apart.\n";
            (Status::Unusable, text.to_owned())
        }
    };
    match args.format.format {
        Format::Table => console::print(text)?,
        Format::Json => console::json(&found)?,
    }
    Ok(status)
}
