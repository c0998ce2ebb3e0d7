//! The long differential run. It exits with 1 if the product got anything wrong.
#![allow(clippy::print_stdout, reason = "this is a command")]

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use clap::{Parser, ValueEnum};
use ebpf_opt_oracle::campaign::bytecode::{Judge, Prepared, loads, prepare};
use ebpf_opt_oracle::campaign::{Tally, Trouble, compiled, proofs};
use ebpf_opt_oracle::generate::{Recipe, windows};
use ebpf_opt_oracle::kernel::Kernel;
use ebpf_opt_oracle::smt::Solver;
use ebpf_opt_verify::{Guest, GuestCommand};
use tempfile::NamedTempFile;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Bytecode in the interpreter (1,000,000 programs).
    Interpreter,
    /// Bytecode loaded and run in this kernel (100,000).
    Host,
    /// Bytecode loaded in each stock kernel (10,000).
    Stock,
    /// C from clang 14, 19 and 22, in the interpreter, this kernel and the stock kernels (1,100).
    Compiled,
    /// Every rewrite of a short run of arithmetic, proved by z3.
    Windows,
    /// Bytecode under the symbolic validator (1,000).
    Validator,
    /// What `stock` runs in its guests.
    #[value(hide = true)]
    Load,
}

/// Compares generated programs with their rewrites.
#[derive(Parser)]
struct Arguments {
    #[arg(default_values = ["interpreter", "host", "stock", "compiled", "windows", "validator"])]
    parts: Vec<Part>,
    /// The number of the first program.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// How many programs each part examines.
    #[arg(long)]
    count: Option<u64>,
    /// Stops each part after this long.
    #[arg(long, default_value_t = 86_400)]
    seconds: u64,
    /// A stock kernel's image, named as in `vmlinuz-6.1`; may be repeated.
    #[arg(long = "kernel-image")]
    images: Vec<PathBuf>,
    #[arg(long, hide = true, default_value = "prepared.json")]
    prepared: PathBuf,
}

fn examine(judge: &Judge, number: u64, tally: &mut Tally) -> Result<(), Trouble> {
    judge.examine(&Recipe::numbered(number), tally, |text| println!("\nprogram {number}: {text}"))
}

impl Arguments {
    fn in_time(&self, usual_count: u64) -> impl Iterator<Item = u64> {
        let deadline = Instant::now() + Duration::from_secs(self.seconds);
        (self.first..self.first + self.count.unwrap_or(usual_count))
            .take_while(move |_| Instant::now() < deadline)
    }

    fn bytecode(&self, judge: &Judge, usual_count: u64, tally: &mut Tally) -> Result<(), Trouble> {
        self.in_time(usual_count).try_for_each(|number| examine(judge, number, tally))
    }

    /// Optimizes here, and has each guest run [`Part::Load`] on the outputs.
    fn stock(&self, tally: &mut Tally) -> Result<bool, Trouble> {
        if self.images.is_empty() {
            return Err("name the stock kernels with --kernel-image".into());
        }
        let mut passed = true;
        for image in &self.images {
            let name = image.file_name().unwrap_or_default().to_string_lossy();
            let series = name.trim_start_matches("vmlinuz-").parse()?;
            let prepared = self.in_time(10_000).map(|number| prepare(number, series, tally));
            let file = NamedTempFile::new()?;
            fs::write(&file, serde_json::to_vec(&prepared.collect::<Vec<_>>())?)?;
            let options = [
                format!("--seconds={}", self.seconds),
                format!("--prepared={}", file.path().display()),
            ];
            let command = GuestCommand::new(env::current_exe()?)
                .args(["load"])
                .args(options)
                .share(file.path());
            println!("{name}");
            let guest = Guest::new(image).timeout(Duration::from_secs(self.seconds + 1200));
            passed &= guest.run(&command, |line| println!("{line}"))?.status == 0;
        }
        Ok(passed)
    }

    fn load(&self, tally: &mut Tally) -> Result<(), Trouble> {
        let (kernel, judge) =
            (Kernel::new()?, Judge::Kernel { kernel: Kernel::new()?, runs: false });
        let all: Vec<Prepared> = serde_json::from_slice(&fs::read(&self.prepared)?)?;
        let mut details = Tally::default();
        for (prepared, _) in all.iter().zip(self.in_time(all.len() as u64)) {
            if !loads(&kernel, prepared, tally)? {
                examine(&judge, prepared.0, &mut details)?;
            }
        }
        tally.failures = details.failures;
        Ok(())
    }

    /// Whether the part found nothing wrong.
    fn run(&self, part: Part) -> Result<bool, Trouble> {
        let (mut tally, start) = (Tally::default(), Instant::now());
        let mut passed = true;
        match part {
            Part::Interpreter => self.bytecode(&Judge::Interpreter, 1_000_000, &mut tally)?,
            Part::Host => self.bytecode(
                &Judge::Kernel { kernel: Kernel::new()?, runs: true },
                100_000,
                &mut tally,
            )?,
            Part::Load => self.load(&mut tally)?,
            Part::Windows => {
                let (mut solver, mut deadline) = (Solver::start()?, self.in_time(u64::MAX / 2));
                let rewrites = proofs::rewrites(windows(), &mut tally);
                for rewrite in rewrites.iter().take_while(|_| deadline.next().is_some()) {
                    rewrite.prove(&mut solver, &mut tally, |text| println!("\n{text}"))?;
                }
            }
            Part::Validator => {
                self.bytecode(&Judge::Validator(Solver::start()?.into()), 1000, &mut tally)?;
            }
            Part::Stock => passed = self.stock(&mut tally)?,
            Part::Compiled => {
                let (mut campaign, report) =
                    (compiled::Campaign::new()?, |text| println!("\n{text}"));
                self.in_time(1100)
                    .try_for_each(|number| campaign.examine(number, &mut tally, report))?;
                self.images
                    .iter()
                    .try_for_each(|image| campaign.offer(image, &mut tally, report))?;
            }
        }
        println!("\n{part:?}, {} s\n{tally}", start.elapsed().as_secs());
        Ok(passed && tally.failures.is_empty())
    }
}

fn main() -> Result<ExitCode, Trouble> {
    ebpf_opt_verify::serve_guest();
    let arguments = Arguments::parse();
    let mut passed = true;
    for &part in &arguments.parts {
        passed &= arguments.run(part)?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
