//! Validates what the passes do to folders of real objects. It exits with 1 on a refutation.
#![allow(clippy::print_stdout, reason = "this is a command")]

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use ebpf_ir::Object;
use ebpf_opt_oracle::campaign::Trouble;
use ebpf_opt_oracle::campaign::objects::{Blocks, Unproved, validate_object};
use ebpf_opt_oracle::smt::{Solver, Verdict};
use ebpf_opt_peephole::{Level, Options};
use walkdir::WalkDir;

/// Counts the changed blocks that are proved, undecided and refuted.
#[derive(Parser)]
struct Arguments {
    /// Objects, or folders that are searched for `*.o`.
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Optimizes for size.
    #[arg(long)]
    size: bool,
    /// After this long on one object, whatever still needs z3 counts as undecided.
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    /// Writes both versions of each unproved step into this folder.
    #[arg(long)]
    listings: Option<PathBuf>,
}

fn main() -> Result<ExitCode, Trouble> {
    let arguments = Arguments::parse();
    let level = if arguments.size { Level::Size } else { Level::Speed };
    let (options, mut is_refuted) = (Options { level, ..Options::default() }, false);
    let mut unproved = 0;
    for root in &arguments.paths {
        let (mut total, mut questions, start) = (Blocks::new(), 0, Instant::now());
        for entry in WalkDir::new(root).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_none_or(|extension| extension != "o") {
                continue;
            }
            let Ok(object) = Object::read(&fs::read(&path)?) else {
                println!("{}: not an eBPF object", path.display());
                continue;
            };
            let (mut solver, mut steps) = (Solver::start()?, Vec::new());
            solver.deadline = Some(Instant::now() + Duration::from_secs(arguments.seconds));
            for (verdict, count) in
                validate_object(&mut solver, object, &options, |step| steps.push(step))?
            {
                *total.entry(verdict).or_default() += count;
            }
            questions += solver.questions;
            for Unproved { function, passes, doubt, listings } in steps {
                unproved += 1;
                is_refuted |= doubt.verdict == Verdict::Refuted;
                println!("{unproved}. {}:{function}, {passes}: {doubt}", path.display());
                if let Some(folder) = &arguments.listings {
                    for (side, listing) in ["before", "after"].iter().zip(listings) {
                        fs::write(folder.join(format!("{unproved}.{side}")), listing)?;
                    }
                }
            }
        }
        let [proved, undecided, refuted] = [Verdict::Proved, Verdict::Undecided, Verdict::Refuted]
            .map(|verdict| total.get(&verdict).copied().unwrap_or(0));
        println!(
            "{}: {proved} changed blocks proved, {undecided} undecided, {refuted} refuted; {questions} questions to z3, {} s",
            root.display(),
            start.elapsed().as_secs(),
        );
    }
    Ok(if is_refuted { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
