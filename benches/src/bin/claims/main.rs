//! Holds the optimizer's analysis to real verifiers.
//!
//! `ebpf_ir::analysis` credits the verifier with bounds, links and spills, and rewrites rely on that. At
//! log level 2 the verifier prints what it knows, so each real program tests those claims on every path.

#![allow(clippy::print_stdout, reason = "a command line")]

mod audit;
mod shown;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ebpf_ir::{KernelVersion, Object};
use ebpf_opt_verify::{Guest, GuestCommand, Options, check_kernel, kernel_release, read_logs};
use walkdir::WalkDir;

use crate::audit::Audit;

/// How many findings are printed for one object. Most of the others follow from those.
const FINDINGS_SHOWN: usize = 4;
const STOCK_SERIES: [&str; 2] = ["6.1", "6.12"];

/// Fail wherever the analysis credits the verifier with something that its log does not show
#[derive(Parser)]
struct Args {
    /// Objects, or folders of them
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Boot this kernel; may be repeated [default: 6.1 and 6.12 from --kernels]
    #[arg(long, value_name = "FILE")]
    kernel_image: Vec<PathBuf>,
    /// The folder that scripts/get-kernels has filled
    #[arg(long, env = "EBPF_OPT_KERNELS", default_value = "target/kernels")]
    kernels: PathBuf,
    /// Ask the running kernel, and boot none
    #[arg(long, conflicts_with = "kernel_image")]
    here: bool,
    /// Print an empty line for each program
    #[arg(long, hide = true)]
    heartbeat: bool,
    /// Read only the start of each program's log
    #[arg(long, value_name = "MIB", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..1024))]
    max_log: u16,
    /// Take only every Nth object
    #[arg(long, value_name = "N", default_value = "1")]
    every: std::num::NonZeroUsize,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let objects = objects(&args)?;
    let passed = if args.here { here(&args, &objects)? } else { in_guests(&args, &objects)? };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn objects(args: &Args) -> Result<Vec<PathBuf>> {
    let mut objects = Vec::new();
    for entry in
        args.paths.iter().flat_map(|path| WalkDir::new(path).follow_links(true).sort_by_file_name())
    {
        let entry = entry?;
        let is_object = entry.depth() == 0 || entry.path().extension() == Some("o".as_ref());
        if entry.file_type().is_file() && is_object {
            objects.push(fs::canonicalize(entry.path())?);
        }
    }
    ensure!(!objects.is_empty(), "there are no *.o files");
    Ok(objects.into_iter().step_by(args.every.get()).collect())
}

/// The logs are far too long for the serial line, so each guest runs this program.
fn in_guests(args: &Args, objects: &[PathBuf]) -> Result<bool> {
    let command = GuestCommand::new(env::current_exe()?)
        .args(["--here", "--heartbeat", "--max-log", &args.max_log.to_string()])
        .args(objects);
    let command = objects.iter().fold(command, GuestCommand::share);
    let stock = STOCK_SERIES.map(|series| args.kernels.join(format!("vmlinuz-{series}")));
    let mut passed = true;
    for image in if args.kernel_image.is_empty() { &stock[..] } else { &args.kernel_image } {
        let ended = Guest::new(image).run(&command, |line| {
            if !line.is_empty() {
                println!("{line}");
            }
        })?;
        passed &= ended.status == 0;
    }
    Ok(passed)
}

fn here(args: &Args, objects: &[PathBuf]) -> Result<bool> {
    check_kernel()?;
    let release = kernel_release();
    let kernel: KernelVersion = release.parse()?;
    let options = Options::new().stub_undefined_functions(true);
    let (mut loaded, mut programs, mut cut, mut findings) = (0, 0, 0, 0);
    let mut compared = audit::Compared::default();
    for path in objects {
        let bytes = fs::read(path).with_context(|| path.display().to_string())?;
        let Ok(object) = Object::read(&bytes) else { continue };
        let (mut audit, before) = (Audit::new(&object, kernel, &mut compared), programs);
        // What this kernel cannot load has no log, and shows in the totals.
        _ = read_logs(&bytes, &options, usize::from(args.max_log) << 20, |name, log| {
            if let Some(program) = object.programs().find(|&id| object.function_name(id) == name) {
                audit.read(program, log);
                (programs, cut) = (programs + 1, cut + usize::from(!log.is_whole));
            }
            // A guest that is silent counts as hung.
            if args.heartbeat {
                println!();
            }
        });
        loaded += usize::from(programs > before);
        findings += audit.findings.len();
        for finding in audit.findings.iter().take(FINDINGS_SHOWN) {
            println!("{}: {finding}", path.display());
        }
    }
    let audit::Compared { bounds, links, spills, kinds } = compared;
    println!(
        "Linux {release}: {programs} programs in {loaded} of {} objects, {cut} with a log cut short. \
         Compared {bounds} bounds, {links} links, {spills} spills and {kinds} kinds: {findings} not shown.",
        objects.len()
    );
    ensure!(bounds > 0, "no log was understood");
    Ok(findings == 0)
}
