//! Measures `ebpf-opt` on folders of objects, and prints Markdown tables.

#![allow(clippy::print_stdout, clippy::print_stderr, reason = "this is a command")]

mod acceptance;
mod behaviour;
mod change;
mod chart;
mod kernels;
mod objects;
mod optimizer;
mod passes;
mod size;
mod slots;
mod speed;
mod table;

use std::borrow::Cow;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use ebpf_opt::KernelVersion;

use crate::kernels::Kernel;
use crate::objects::{Original, Pair};
use crate::optimizer::Optimizer;

const DEFAULT_TARGET: KernelVersion = KernelVersion::new(6, 1);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Measure {
    /// Slots before and after
    Slots,
    /// Programs newly rejected, instructions processed and JIT bytes, on each kernel
    Verifier,
    /// Slots per program under -O size, as ELF and as raw bytecode
    Size,
    /// The slots that each pass removes
    Passes,
    /// Verdicts, packets and maps of packet programs, on this kernel
    Behaviour,
    /// The same, and their time per packet
    RunTime,
    /// The optimizer's own time and memory, on the largest object and on larger ones made from it
    Speed,
}

/// Measures ebpf-opt on folders of objects.
///
/// Exits with 1 if an object could not be optimized, or a program is newly rejected or behaves
/// differently.
#[derive(Parser)]
struct Arguments {
    /// Folders to search for *.o; each subfolder gets a row
    #[arg(required = true)]
    folders: Vec<PathBuf>,
    /// What to measure [default: everything]
    #[arg(long, short, value_delimiter = ',')]
    measure: Vec<Measure>,
    /// Subfolders or files to leave out
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    exclude: Vec<String>,
    /// The executable to measure [default: the ebpf-opt beside this one]
    #[arg(long, env = "EBPF_OPT", value_name = "FILE")]
    optimizer: Option<PathBuf>,
    /// Take optimized objects from here, at the same relative paths, instead of making them
    #[arg(long, value_name = "DIR")]
    optimized: Option<PathBuf>,
    /// Keep the optimized objects here
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// The kernels to verify on; one older than the default target gets outputs made for it
    #[arg(long, value_delimiter = ',', default_value = "host,6.1,6.12")]
    kernels: Vec<String>,
    /// The folder that scripts/get-kernels filled
    #[arg(long, env = "EBPF_OPT_KERNELS", value_name = "DIR")]
    images: Option<PathBuf>,
    /// Remember verdicts here, by the contents of object and kernel
    #[arg(long, env = "EBPF_OPT_VERDICTS", value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Also exit with 1 unless this share of all slots goes
    #[arg(long, value_name = "PERCENT")]
    require_gain: Option<f64>,
    /// Draw the gain per pass into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Flags for `ebpf-opt optimize`
    #[arg(last = true)]
    flags: Vec<String>,
}

impl Arguments {
    fn wants(&self, measure: Measure) -> bool {
        self.measure.is_empty() || self.measure.contains(&measure)
    }

    fn pair(&self, old: Original, optimizer: &Optimizer) -> Result<Pair> {
        let new = match &self.optimized {
            Some(folder) => {
                let path = folder.join(&old.relative);
                fs::read(&path).with_context(|| path.display().to_string())?
            }
            None => optimizer.optimize(&old.path, &[])?.0,
        };
        if let Some(folder) = &self.keep {
            let path = folder.join(&old.relative);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, &new)?;
        }
        Ok(Pair { old, new })
    }

    /// Nothing is promised below the target, so an old kernel is named, unless the user has chosen.
    fn pairs_for<'a>(
        &self,
        kernel: &Kernel,
        pairs: &'a [Pair],
        optimizer: &Optimizer,
    ) -> Result<Cow<'a, [Pair]>> {
        let is_chosen = self.optimized.is_some()
            || self.flags.iter().any(|flag| flag.split('=').next() == Some("--kernel"));
        let is_old = |series: &KernelVersion| *series < DEFAULT_TARGET && !is_chosen;
        let Some(series) = kernel.series().filter(is_old) else { return Ok(pairs.into()) };
        let again = |pair: &Pair| {
            let (new, _) =
                optimizer.optimize(&pair.old.path, &["--kernel", &series.to_string()])?;
            Ok(Pair { old: pair.old.clone(), new })
        };
        pairs.iter().map(again).collect()
    }
}

fn main() -> Result<ExitCode> {
    ebpf_opt_verify::serve_guest();
    let arguments = Arguments::parse();
    let beside = env::current_exe()?.with_file_name("ebpf-opt");
    let optimizer = Optimizer {
        executable: arguments.optimizer.clone().unwrap_or(beside),
        flags: arguments.flags.clone(),
    };

    let mut failures = Vec::new();
    let mut pairs = Vec::new();
    for original in objects::find(&arguments.folders, &arguments.exclude)? {
        match arguments.pair(original, &optimizer) {
            Ok(pair) => pairs.push(pair),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    if arguments.wants(Measure::Slots) || arguments.require_gain.is_some() {
        let change = slots::run(&pairs)?;
        if let Some(gain) = arguments.require_gain.filter(|&gain| change.is_nan() || -change < gain)
        {
            failures.push(format!("less than {gain}% of the slots went"));
        }
    }
    if arguments.wants(Measure::Verifier) && !pairs.is_empty() {
        let trial = |name: &String| {
            let kernel =
                Kernel::new(name, arguments.images.as_deref(), arguments.cache.as_deref())?;
            let pairs = arguments.pairs_for(&kernel, &pairs, &optimizer)?;
            Ok((kernel, pairs))
        };
        let trials = arguments.kernels.iter().map(trial).collect::<Result<Vec<_>>>()?;
        match acceptance::run(&trials)? {
            0 => {}
            count => failures.push(format!("{count} new rejections")),
        }
    }
    if arguments.wants(Measure::Size) {
        size::run(&pairs, &optimizer)?;
    }
    if arguments.wants(Measure::Passes) || arguments.chart.is_some() {
        let gains = passes::run(&pairs, &optimizer)?;
        arguments.chart.as_ref().map(|path| fs::write(path, chart::draw(&gains))).transpose()?;
    }
    if arguments.wants(Measure::Behaviour) || arguments.wants(Measure::RunTime) {
        failures.extend(behaviour::run(&pairs, arguments.wants(Measure::RunTime))?);
    }
    if arguments.wants(Measure::Speed) {
        speed::run(&pairs, &optimizer)?;
    }
    failures.iter().for_each(|failure| eprintln!("FAILED: {failure}"));
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
