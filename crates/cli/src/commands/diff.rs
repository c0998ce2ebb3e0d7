use std::path::PathBuf;

use ebpf_opt::check::{Baseline, Growth, Limits};

use super::stats::measure;
use crate::comparison;
use crate::failure::Outcome;
use crate::files::Input;
use crate::flags::FiguresFlags;

const EXAMPLES: &str = "\
Examples:
  ebpf-opt diff main/filter.o branch/filter.o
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
    #[command(flatten)]
    figures: FiguresFlags,
}

pub fn run(args: Args) -> Outcome {
    let all = measure(&[Input::read(&args.old)?, Input::read(&args.new)?], &args.figures)?;
    let [old, new] = [&all[0], &all[1]].map(|stats| {
        let mut build = Baseline::new();
        build.add_with_estimates(args.new.to_string_lossy(), stats);
        build
    });
    let comparison = old.compare(&new, &Limits::new().max_growth(Growth::Any));
    comparison::print(&comparison, args.figures.format)?;
    comparison::complain(&comparison);
    Ok(comparison::status(&comparison, &all[1..]))
}
