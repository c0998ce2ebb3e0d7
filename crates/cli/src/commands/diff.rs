use std::path::PathBuf;

use ebpf_opt::check::{Baseline, Growth, Limits};

use super::stats::measure;
use crate::failure::{Failure, Outcome, Status};
use crate::files::Input;
use crate::flags::FiguresFlags;
use crate::{comparison, console};

const EXAMPLES: &str = "\
Examples:
  ebpf-opt diff main/filter.o branch/filter.o
  ebpf-opt diff filter.o filter.opt.o --code
  ebpf-opt diff old.o new.o --kernel-image vmlinuz-6.1 --format markdown";

/// Show how each program's figures differ between two objects
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The earlier object
    #[arg(value_name = "OLD.o")]
    old: PathBuf,
    /// The later one
    #[arg(value_name = "NEW.o")]
    new: PathBuf,
    /// Show the instructions that differ under each source line, and no figures
    #[arg(long, conflicts_with = "format")]
    code: bool,
    #[command(flatten)]
    figures: FiguresFlags,
}

pub fn run(args: Args) -> Outcome {
    let inputs = [Input::read(&args.old)?, Input::read(&args.new)?];
    if args.code {
        let text = ebpf_opt::diff_code(&inputs[0].bytes, &inputs[1].bytes)
            .map_err(Failure::among(&inputs))?;
        console::print(if text.is_empty() { "The code is the same.\n" } else { &text })?;
        return Ok(Status::Done);
    }
    let all = measure(&inputs, &args.figures)?;
    let [old, new] = [&all[0], &all[1]].map(|stats| {
        let mut build = Baseline::new();
        build.add_with_estimates(args.new.to_string_lossy(), stats);
        build
    });
    let comparison =
        old.compare(&new, &Limits::new().max_growth(Growth::Any).allow_new_needs(true));
    comparison::print(&comparison, args.figures.format)?;
    comparison::complain(&comparison, false);
    Ok(comparison::status(&comparison, &all[1..]))
}
