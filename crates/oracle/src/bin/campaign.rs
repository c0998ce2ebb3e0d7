//! The long differential run. It exits with 1 if the product got anything wrong.
#![allow(clippy::print_stdout, reason = "this is a command")]

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::{Parser, ValueEnum};
use ebpf_opt_oracle::campaign::bytecode::Judge;
use ebpf_opt_oracle::campaign::stock::{self, Prepared};
use ebpf_opt_oracle::campaign::{Job, Tally, Trouble, compiled, fitted, proofs};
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
    /// Bytecode loaded in each stock kernel, at a cost near the original's (10,000).
    Stock,
    /// C from clang 14, 19 and 22, in the interpreter, this kernel and the stock kernels (1,100).
    Compiled,
    /// C that each stock kernel rejects, made to fit, and run there and here (300).
    Fit,
    /// Every rewrite of a short run of arithmetic, proved by z3.
    Windows,
    /// Bytecode under the symbolic validator (1,000).
    Validator,
    /// What `stock` runs in its guests.
    #[value(hide = true)]
    Load,
    /// What `fit` runs in its guests.
    #[value(hide = true)]
    Replay,
}

/// Compares generated programs with their rewrites.
#[derive(Parser)]
struct Arguments {
    #[arg(default_values = ["stock", "compiled", "fit", "host", "interpreter", "windows", "validator"])]
    parts: Vec<Part>,
    /// What the parts for bytecode try. `fuse`, `inline` and `fast` get a twentieth of the count each.
    #[arg(long, value_delimiter = ',', default_values = ["fuse", "inline", "fast", "optimize"])]
    jobs: Vec<Job>,
    /// The number of the first program.
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Starts from a random number instead, and prints it.
    #[arg(long, conflicts_with = "first")]
    fresh: bool,
    /// How many programs each part optimizes.
    #[arg(long)]
    count: Option<u64>,
    /// Stops each part's job after this long.
    #[arg(long, default_value_t = 86_400)]
    seconds: u64,
    /// By default, one for each core.
    #[arg(long)]
    threads: Option<NonZero<usize>>,
    /// A stock kernel's image, named as in `vmlinuz-6.1`; may be repeated.
    #[arg(long = "kernel-image")]
    images: Vec<PathBuf>,
    /// Saves each C program that is reported here: its source, its object and the report.
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[arg(long, hide = true, default_value = "prepared.json")]
    prepared: PathBuf,
}

fn examine(judge: &Judge, job: Job, number: u64, tally: &mut Tally) -> Result<(), Trouble> {
    let report = |text| println!("\nprogram {number}: {text}");
    judge.examine(&Recipe::numbered(number), job, tally, report)
}

/// Runs `work` and prints what it saw. Says whether that was nothing wrong.
fn counted(
    title: &str,
    work: impl FnOnce(&mut Tally) -> Result<(), Trouble>,
) -> Result<bool, Trouble> {
    let (mut tally, start) = (Tally::default(), Instant::now());
    work(&mut tally)?;
    println!("\n{title}, {} s\n{tally}", start.elapsed().as_secs());
    Ok(tally.failures.is_empty())
}

impl Arguments {
    fn in_time(&self, usual_count: u64, job: Job) -> impl Iterator<Item = u64> + use<> {
        let deadline = Instant::now() + Duration::from_secs(self.seconds);
        let count = self.count.unwrap_or(usual_count) / if job == Job::Optimize { 1 } else { 20 };
        (self.first..self.first + count).take_while(move |_| Instant::now() < deadline)
    }

    /// Runs `work` on each thread, and tells it the first of its cases and the step to the next.
    fn in_parallel(
        &self,
        total: &mut Tally,
        work: impl Fn(usize, usize, &mut Tally) -> Result<(), Trouble> + Sync,
    ) -> Result<(), Trouble> {
        let threads = self.threads.map_or_else(thread::available_parallelism, Ok)?.get();
        let share = |thread| {
            let mut tally = Tally::default();
            work(thread, threads, &mut tally).map(|()| tally).map_err(|trouble| trouble.to_string())
        };
        thread::scope(|scope| {
            for worker in
                Vec::from_iter((0..threads).map(|index| scope.spawn(move || share(index))))
            {
                total.add(worker.join().expect("the product's panics are caught")?);
            }
            Ok(())
        })
    }

    fn bytecode(
        &self,
        new_judge: impl Fn() -> Result<Judge, Trouble> + Sync,
        (usual_count, job): (u64, Job),
        total: &mut Tally,
    ) -> Result<(), Trouble> {
        self.in_parallel(total, |first, step, tally| {
            let judge = new_judge()?;
            let mut numbers = self.in_time(usual_count, job).skip(first).step_by(step);
            numbers.try_for_each(|number| examine(&judge, job, number, tally))
        })
    }

    /// Rewrites here, and has each guest run [`Part::Load`] on the outputs.
    fn stock(&self) -> Result<bool, Trouble> {
        if self.images.is_empty() {
            return Err("name the stock kernels with --kernel-image".into());
        }
        let mut passed = true;
        for image in &self.images {
            let name = image.file_name().unwrap_or_default().to_string_lossy();
            let (series, file) = (stock::series(image)?, NamedTempFile::new()?);
            let mut all = Vec::<Vec<Prepared>>::new();
            passed &= counted(&format!("Rewriting for {name}"), |tally| {
                for &job in &self.jobs {
                    let prepare =
                        |n| stock::prepare(n, job, series, tally, |text| println!("{text}"));
                    all.push(self.in_time(10_000, job).map(prepare).collect());
                }
                Ok(())
            })?;
            fs::write(&file, serde_json::to_vec(&all)?)?;
            let jobs =
                Vec::from_iter(self.jobs.iter().map(|job| format!("{job:?}").to_lowercase()));
            let options = [
                format!("--jobs={}", jobs.join(",")),
                format!("--seconds={}", self.seconds),
                format!("--prepared={}", file.path().display()),
            ];
            let command = GuestCommand::new(env::current_exe()?)
                .args(["load"])
                .args(options)
                .share(file.path());
            let guest = Guest::new(image).timeout(Duration::from_secs(3 * self.seconds + 1200));
            passed &= guest.run(&command, |line| println!("{line}"))?.status == 0;
        }
        Ok(passed)
    }

    /// Fits programs here, and has each guest run [`Part::Replay`] on them. Without one, the target is 6.1.
    fn fit(&self) -> Result<bool, Trouble> {
        let (mut passed, images) = (true, self.images.iter().map(Some));
        for image in images.chain(self.images.is_empty().then_some(None)) {
            let series =
                image.map_or(Ok(ebpf_opt::KernelVersion::new(6, 1)), |it| stock::series(it))?;
            let (mut all, file) = (Vec::new(), NamedTempFile::new()?);
            passed &= counted(&format!("Fitting for {series}"), |tally| {
                for number in self.in_time(300, Job::Optimize) {
                    all.extend(fitted::prepare(number, series, true, tally, |text| {
                        println!("{text}")
                    })?);
                }
                Ok(())
            })?;
            let Some(image) = image else { break };
            fs::write(&file, serde_json::to_vec(&all)?)?;
            let arguments = ["replay".to_owned(), format!("--prepared={}", file.path().display())];
            let command = GuestCommand::new(env::current_exe()?).args(arguments).share(file.path());
            let guest = Guest::new(image).timeout(Duration::from_secs(3600));
            passed &= guest.run(&command, |line| println!("{line}"))?.status == 0;
        }
        Ok(passed)
    }

    fn load(&self, job: Job, tally: &mut Tally) -> Result<(), Trouble> {
        let kernel = Kernel::new()?;
        let all: Vec<Vec<Prepared>> = serde_json::from_slice(&fs::read(&self.prepared)?)?;
        let own = self.jobs.iter().zip(&all).filter(|(own, _)| **own == job).flat_map(|row| row.1);
        for (prepared, _) in own.zip(self.in_time(u64::MAX / 2, job)) {
            let report = |text| println!("\nprogram {}: {text}", prepared.0);
            stock::load(&kernel, job, prepared, tally, report)?;
        }
        Ok(())
    }

    fn compiled(&self, tally: &mut Tally) -> Result<(), Trouble> {
        let mut campaign = compiled::Campaign::new(self.keep.clone())?;
        let report = |text| println!("\n{text}");
        self.in_time(1100, Job::Optimize).try_for_each(|n| campaign.examine(n, tally, report))?;
        self.images.iter().try_for_each(|image| campaign.offer(image, tally, report))
    }

    fn windows(&self, total: &mut Tally) -> Result<(), Trouble> {
        let rewrites = proofs::rewrites(windows(), total);
        self.in_parallel(total, |first, step, tally| {
            let mut solver = Solver::start()?;
            let all = rewrites.iter().zip(self.in_time(u64::MAX / 2, Job::Optimize));
            for (rewrite, _) in all.skip(first).step_by(step) {
                rewrite.prove(&mut solver, tally, |text| println!("\n{text}"))?;
            }
            Ok(())
        })
    }

    /// Whether the part found nothing wrong.
    fn run(&self, part: Part) -> Result<bool, Trouble> {
        let title = format!("{part:?}");
        let each_job = |work: &dyn Fn(Job, &mut Tally) -> Result<(), Trouble>| {
            self.jobs.iter().try_fold(true, |passed, &job| {
                Ok(passed & counted(&format!("{title}, {job:?}"), |tally| work(job, tally))?)
            })
        };
        let host = || Ok(Judge::Host(Kernel::new()?));
        match part {
            Part::Interpreter => each_job(&|job, tally| {
                self.bytecode(|| Ok(Judge::Interpreter), (1_000_000, job), tally)
            }),
            Part::Host => each_job(&|job, tally| self.bytecode(host, (100_000, job), tally)),
            Part::Load => each_job(&|job, tally| self.load(job, tally)),
            Part::Stock => self.stock(),
            Part::Fit => self.fit(),
            Part::Replay => counted(&title, |tally| {
                let all: Vec<fitted::Prepared> =
                    serde_json::from_slice(&fs::read(&self.prepared)?)?;
                all.iter().try_for_each(|one| fitted::replay(one, tally, |text| println!("{text}")))
            }),
            Part::Compiled => counted(&title, |tally| self.compiled(tally)),
            Part::Windows => counted(&title, |tally| self.windows(tally)),
            Part::Validator => each_job(&|job, tally| match job {
                Job::Fuse | Job::Inline => Ok(()),
                _ => self.bytecode(|| Ok(Judge::Validator), (1000, job), tally),
            }),
        }
    }
}

fn main() -> Result<ExitCode, Trouble> {
    ebpf_opt_verify::serve_guest();
    let mut arguments = Arguments::parse();
    if arguments.fresh {
        arguments.first = fastrand::u64(1 << 32..1 << 40);
        println!("To repeat this run: --first {}", arguments.first);
    }
    let mut passed = true;
    for &part in &arguments.parts {
        passed &= arguments.run(part)?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
