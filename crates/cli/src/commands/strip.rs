use std::path::PathBuf;

use crate::console;
use crate::failure::{Failure, Outcome, Status};
use crate::files::{self, Input};
use crate::flags::RewriteFlags;
use crate::paths::shown;
use crate::summary;

const EXAMPLES: &str = "\
A build tool that takes only a program's name can run this as ebpf-opt-strip, a link to ebpf-opt.
Flags for it go in the variable EBPF_OPT_FLAGS.

Examples:
  ebpf-opt strip -g tracer.bpf.o
  ebpf-opt strip -g build/*.bpf.o -O fast --privileged";

/// Optimize in place and quietly, and drop debug data, as a stand-in for llvm-strip -g
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, version, args_override_self = true)]
pub struct Args {
    /// The objects
    #[arg(value_name = "FILE", required = true)]
    inputs: Vec<PathBuf>,
    /// Drop debug data, which is always done. Symbols stay, since loaders need them
    #[arg(short = 'g', long, short_aliases = ['S', 'd'])]
    strip_debug: bool,
    /// Write here, and leave the input as it is
    #[arg(short, value_name = "OUT.o")]
    output: Option<PathBuf>,
    #[command(flatten)]
    rewrite: RewriteFlags,
}

pub fn run(args: Args) -> Outcome {
    if args.output.is_some() && args.inputs.len() > 1 {
        return Err(Failure::usage("-o takes one input; without it, each is stripped in place"));
    }
    console::be_quiet();
    let inputs = Input::read_all(&args.inputs)?;
    let options = args.rewrite.options().strip(true);
    let outputs = ebpf_opt::optimize_all(&files::contents(&inputs), &options)
        .map_err(Failure::among(&inputs))?;
    for (input, output) in inputs.iter().zip(&outputs) {
        files::write(args.output.as_ref().unwrap_or(&input.path), &output.bytes)?;
        summary::warn_with(&(shown(&input.path) + ": "), &output.report);
    }
    Ok(Status::Done)
}
