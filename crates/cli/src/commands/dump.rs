use std::path::PathBuf;

use ebpf_opt::DumpFormat;

use crate::console;
use crate::failure::{Failure, Outcome, Status};
use crate::files::Input;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt dump filter.o
  ebpf-opt dump filter.o:ingress --dot | dot -Tsvg > ingress.svg";

/// Disassemble an object, with its source lines
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The object, or one of its programs with the functions that it calls
    #[arg(value_name = "IN.o[:PROG]")]
    input: PathBuf,
    /// Print control-flow graphs for Graphviz
    #[arg(long)]
    dot: bool,
}

pub fn run(args: Args) -> Outcome {
    let input = Input::read_selection(&args.input)?;
    let format = if args.dot { DumpFormat::Dot } else { DumpFormat::Listing };
    let text = ebpf_opt::dump(&input.bytes, input.program.as_deref(), format)
        .map_err(Failure::among(&[&input]))?;
    console::print(text)?;
    Ok(Status::Done)
}
