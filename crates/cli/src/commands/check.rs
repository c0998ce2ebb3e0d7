use std::path::{Path, PathBuf};
use std::{fs, io};

use ebpf_opt::Stats;
use ebpf_opt::check::{Baseline, Comparison, Growth, Limits, Metric, Presence};

use super::stats::measure;
use crate::failure::{Failure, Outcome};
use crate::files::{self, Input};
use crate::flags::FiguresFlags;
use crate::paths::shown;
use crate::{comparison, console};

const EXAMPLES: &str = "\
Figures are slots, stack_depth, maps, tail_calls and estimate, and with a verifier, processed and
jit_bytes. The baseline holds estimates once it has been updated with --kernel.

Examples:
  ebpf-opt check build/*.o --baseline ebpf-baseline.json --update
  ebpf-opt check build/*.o --baseline ebpf-baseline.json --max-growth 2% --budget stack_depth=448
  ebpf-opt check *.o --baseline ebpf-baseline.json --kernel-image vmlinuz-6.1 --format markdown";

/// Fail if a program grew or is newly rejected, or a build cannot replace the last one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The objects
    #[arg(value_name = "IN.o", required = true)]
    inputs: Vec<PathBuf>,
    /// The figures to compare with
    #[arg(long, value_name = "FILE")]
    baseline: PathBuf,
    /// Write these objects' figures to the baseline; only budgets can then fail
    #[arg(long)]
    update: bool,
    /// How much every figure may grow, or as in slots=5%, one figure [default: 0]
    #[arg(long, value_name = "N|N%", value_delimiter = ',', value_parser = growth)]
    max_growth: Vec<(Option<Metric>, Growth)>,
    /// The most that a figure may be in any program
    #[arg(long, value_name = "FIGURE=N", value_delimiter = ',', value_parser = budget)]
    budget: Vec<(Metric, u64)>,
    #[command(flatten)]
    figures: FiguresFlags,
}

pub fn run(args: Args) -> Outcome {
    let limits = limits(&args)?;
    let baseline = read_baseline(&args)?;
    let inputs = Input::read_all(&args.inputs)?;
    let all = measure(&inputs, &args.figures)?;
    let paths = inputs.iter().map(|input| locate(&input.path)).collect::<Result<Vec<_>, _>>()?;
    let build = |add: fn(&mut Baseline, String, &Stats)| {
        let mut build = Baseline::new();
        baseline
            .names_for(&paths)
            .into_iter()
            .zip(&all)
            .for_each(|(name, stats)| add(&mut build, name, stats));
        build
    };
    let mut now = build(Baseline::add_with_estimates);
    let comparison = baseline.compare(&now, &limits);
    if args.update {
        // Estimates may change from release to release, so nobody is held to them unasked.
        if args.figures.kernel.is_none() && !baseline.has_estimates() {
            now = build(Baseline::add);
        }
        now.inherit(&baseline);
        files::write(&args.baseline, now.to_json().as_bytes())?;
    }
    comparison::print(&comparison, args.figures.format)?;
    explain(&args, &comparison, baseline.has_estimates());
    Ok(comparison::status(&comparison, &all))
}

fn limits(args: &Args) -> Result<Limits, Failure> {
    let mut limits = Limits::new();
    for &(metric, most) in &args.budget {
        if metric.needs_kernel() && args.figures.verifier().is_none() {
            return Err(Failure::usage(format_args!(
                "a budget for {metric} needs --verify or --kernel-image; one for `estimate` needs neither"
            )));
        }
        limits = limits.budget(metric, most);
    }
    if args.update {
        return Ok(limits.max_growth(Growth::Any).allow_rejections(true).allow_new_needs(true));
    }
    Ok(args.max_growth.iter().fold(limits, |limits, &(metric, growth)| match metric {
        Some(metric) => limits.max_growth_of(metric, growth),
        None => limits.max_growth(growth),
    }))
}

fn read_baseline(args: &Args) -> Result<Baseline, Failure> {
    let path = &args.baseline;
    if matches!(path.try_exists(), Ok(false)) {
        return match args.update {
            true => Ok(Baseline::new()),
            false => {
                Err(Failure::in_file(path, "there is no such baseline; write it with --update"))
            }
        };
    }
    let bytes = Input::read(path)?.bytes;
    // As after `--baseline *.o`.
    if bytes.starts_with(b"\x7fELF") {
        return Err(Failure::in_file(
            path,
            "an object, not a baseline; give --baseline a JSON file",
        ));
    }
    match Baseline::parse(&bytes) {
        Err(_) if args.update => {
            console::warn(format_args!(
                "{}: the old baseline cannot be read, and is replaced",
                shown(path)
            ));
            Ok(Baseline::new())
        }
        parsed => parsed.map_err(Failure::among(&[path])),
    }
}

/// The same for every way to spell the file's folder. A link keeps its own name.
fn locate(path: &Path) -> Result<PathBuf, Failure> {
    let locate = || {
        let absolute = std::path::absolute(path)?;
        let folder = fs::canonicalize(absolute.parent().unwrap_or(&absolute))?;
        io::Result::Ok(folder.join(absolute.file_name().unwrap_or_default()))
    };
    locate().map_err(|error| Failure::in_file(path, error))
}

/// Says what was not compared, and what to do next.
fn explain(args: &Args, comparison: &Comparison, had_estimates: bool) {
    let file = shown(&args.baseline);
    for kernel in &comparison.unchecked_kernels {
        let fate = if args.update { "kept as they were" } else { "not checked" };
        console::note(format_args!(
            "{file}: the figures of Linux {kernel} were {fate}, as no such kernel was asked"
        ));
    }
    comparison::complain(comparison, !args.update);
    if args.update {
        return console::note(format_args!("wrote {file}"));
    }
    for kernel in &comparison.new_kernels {
        console::warn(format_args!(
            "{file} has no figures of Linux {kernel} to compare with; add them with --update"
        ));
    }
    let figures = comparison.programs.iter().flat_map(|program| &program.figures);
    let mut estimates = figures.filter(|figure| figure.metric == Metric::Estimate);
    let is_wanted =
        had_estimates || args.max_growth.iter().any(|it| it.0 == Some(Metric::Estimate));
    if is_wanted && estimates.all(|figure| figure.before.is_none()) {
        let kernel = args.figures.kernel.unwrap_or_default();
        console::warn(format_args!(
            "{file} has no estimates for Linux {kernel} to compare with; add them with --update --kernel {kernel}"
        ));
    }
    if comparison
        .programs
        .iter()
        .all(|program| matches!(program.status, Presence::Added | Presence::Removed))
    {
        console::warn(format_args!(
            "{file} has none of these programs, so nothing was compared; add them with --update"
        ));
    }
}

fn growth(text: &str) -> Result<(Option<Metric>, Growth), ebpf_opt::Error> {
    Ok(match text.split_once('=') {
        Some((metric, growth)) => (Some(metric.parse()?), growth.parse()?),
        None => (None, text.parse()?),
    })
}

fn budget(text: &str) -> Result<(Metric, u64), Box<dyn std::error::Error + Send + Sync>> {
    let (metric, most) = text.split_once('=').ok_or("write it as in slots=4096")?;
    Ok((metric.parse()?, most.trim().parse()?))
}
