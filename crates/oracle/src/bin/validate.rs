//! Shows where the validator gives up on folders of real objects. It exits with 1 on a refutation.
#![allow(clippy::print_stdout, reason = "this is a command")]

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use ebpf_ir::Object;
use ebpf_opt_oracle::campaign::Trouble;
use ebpf_opt_oracle::validate::unproved_steps;
use ebpf_opt_peephole::{Level, Options};
use walkdir::WalkDir;

/// Counts the changed functions that are proved, and names the step at fault in each other.
#[derive(Parser)]
struct Arguments {
    /// Objects, or folders that are searched for `*.o`.
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Optimizes for size.
    #[arg(long)]
    size: bool,
    /// Replaces calls of helpers.
    #[arg(long, conflicts_with = "size")]
    fast: bool,
    /// Gives up on a function after this long.
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Writes both versions of each unproved step into this folder.
    #[arg(long)]
    listings: Option<PathBuf>,
}

fn main() -> Result<ExitCode, Trouble> {
    let arguments = Arguments::parse();
    let level = match (arguments.size, arguments.fast) {
        (true, _) => Level::Size,
        (_, true) => Level::Fast,
        _ => Level::Speed,
    };
    let (options, start) = (Options { level, ..Options::default() }, Instant::now());
    let (mut changed, mut unproved, mut is_refuted) = (0, 0, false);
    for entry in arguments.paths.iter().flat_map(|root| WalkDir::new(root).sort_by_file_name()) {
        let path = entry?.into_path();
        if path.extension().is_none_or(|extension| extension != "o") {
            continue;
        }
        let Ok(object) = Object::read(&fs::read(&path)?) else {
            println!("{}: not an eBPF object", path.display());
            continue;
        };
        for (function, step) in
            unproved_steps(&object, &options, Duration::from_secs(arguments.seconds))?
        {
            changed += 1;
            let Some(step) = step else { continue };
            unproved += 1;
            is_refuted |= step.is_refuted;
            let [before, after] = step.listings.each_ref().map(|listing| listing.1);
            println!("{unproved}. {}:{function}: {step}, at {before} and {after}", path.display());
            if let Some(folder) = &arguments.listings {
                for (side, (listing, _)) in ["before", "after"].iter().zip(step.listings) {
                    fs::write(folder.join(format!("{unproved}.{side}")), listing)?;
                }
            }
        }
    }
    let seconds = start.elapsed().as_secs();
    println!("{} of {changed} changed functions proved, {seconds} s", changed - unproved);
    Ok(if is_refuted { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
