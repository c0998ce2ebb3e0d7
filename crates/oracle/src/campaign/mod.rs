//! Puts generated programs through the product, and has the judges compare before and after.

pub mod bytecode;
mod case;
pub mod compiled;
mod cost;
pub mod fitted;
mod in_kernel;
mod loaded_objects;
pub mod proofs;
pub mod stock;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use ebpf_ir::Target;
use ebpf_opt::{KernelVersion, Level, Options, Output, Report};
use ebpf_opt_peephole as peephole;

use crate::behaviour::Behaviour;
use crate::generate::{Input, PROGRAM};
use crate::image::{Context, Image};
use crate::isa::{Access, Op};
pub use case::Job;

/// Why a campaign could not go on. What the product gets wrong is a [`Failure`] instead.
pub type Trouble = Box<dyn std::error::Error>;

/// How many inputs each program is run on.
const INPUTS: usize = 6;
/// More failures of one kind by one pass are counted and not described.
const REPORTS_PER_CAUSE: usize = 2;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    /// The product refused a valid program, or panicked.
    Error,
    /// The interpreter sees a difference.
    Behaviour,
    /// An access to shared memory passes another, or is no longer sure to be seen whole.
    SharedMemory,
    /// The kernel would copy a cloned packet for the output, and not for the original.
    Unclones,
    /// The kernel sees a difference.
    KernelBehaviour,
    /// The verifier accepts the original alone.
    Rejected,
    /// The same, but only with low capabilities.
    RejectedWithLowCapabilities,
    /// A stock kernel's verifier has far more work with the output.
    Costlier,
    /// The validator has a counterexample.
    Refuted,
    /// A second run changes the output.
    Unsettled,
    /// `fit` has made an unsafe program load.
    HiddenBug,
}

/// A broken promise.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Failure {
    pub symptom: Symptom,
    pub detail: String,
}

impl Symptom {
    fn with(self, detail: impl fmt::Display) -> Failure {
        Failure { symptom: self, detail: detail.to_string() }
    }
}

/// What a campaign has seen so far.
#[derive(Debug, Default)]
pub struct Tally {
    /// How often each check was made, by its name.
    pub checks: BTreeMap<&'static str, u64>,
    /// How often each pass fired.
    pub rewrites: BTreeMap<String, usize>,
    /// By symptom and guilty pass.
    pub failures: BTreeMap<(Symptom, String), usize>,
}

impl Tally {
    /// Adds what another thread has seen.
    pub fn add(&mut self, other: Self) {
        other.checks.into_iter().for_each(|(key, n)| *self.checks.entry(key).or_default() += n);
        other.rewrites.into_iter().for_each(|(key, n)| *self.rewrites.entry(key).or_default() += n);
        other.failures.into_iter().for_each(|(key, n)| *self.failures.entry(key).or_default() += n);
    }

    fn count(&mut self, check: &'static str) {
        *self.checks.entry(check).or_default() += 1;
    }

    fn count_rewrites(&mut self, report: &Report) {
        for pass in &report.passes {
            *self.rewrites.entry(pass.name.clone()).or_default() += pass.rewrites;
        }
    }

    /// Counts a failure, and tells whether it is worth describing.
    fn is_news(&mut self, symptom: Symptom, pass: &str) -> bool {
        let count = self.failures.entry((symptom, pass.into())).or_default();
        *count += 1;
        *count <= REPORTS_PER_CAUSE
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.checks.iter().try_for_each(|(check, count)| writeln!(f, "{count:>10} {check}"))?;
        self.rewrites
            .iter()
            .try_for_each(|(pass, count)| writeln!(f, "{count:>10} rewrites by {pass}"))?;
        let mut failures = self.failures.iter();
        failures.try_for_each(|((symptom, pass), count)| {
            writeln!(f, "{count:>10} FAILED: {symptom:?} after {pass}")
        })
    }
}

/// The options that a campaign varies.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub level: Level,
    pub kernel: KernelVersion,
    /// The series that the interpreter plays, which is no older.
    pub runs_on: KernelVersion,
    pub strict_alignment: bool,
    pub privileged: bool,
    pub fuel: Option<usize>,
    /// Whether the output is optimized again.
    pub runs_twice: bool,
}

impl Settings {
    /// Both levels, mostly for the default target, and never for one newer than `newest`.
    pub fn numbered(number: u64, newest: KernelVersion) -> [Self; 2] {
        let mut rng = fastrand::Rng::with_seed(number);
        let (major, minor) =
            [(6, 1), (6, 1), (6, 1), (6, 1), (6, 12), (6, 12), (5, 4), (5, 10)][rng.usize(..8)];
        let (kernel, strict_alignment) =
            (KernelVersion::new(major, minor).min(newest), rng.u8(..16) == 0);
        let runs_twice = rng.u8(..8) == 0;
        [Level::Speed, Level::Size].map(|level| Self {
            level,
            kernel,
            runs_on: kernel,
            strict_alignment,
            privileged: false,
            fuel: None,
            runs_twice,
        })
    }

    /// Two that a job is tried with. Calls are replaced for each series in which their helpers change.
    pub fn for_job(job: Job, number: u64, newest: KernelVersion) -> [Self; 2] {
        let (usual, mut rng) = (Self::numbered(number, newest), fastrand::Rng::with_seed(number));
        if job != Job::Fast {
            return usual;
        }
        let series = [(5, 10), (6, 1), (6, 2), (6, 4), (6, 12), (6, 13)];
        let series = series.map(|(major, minor)| KernelVersion::new(major, minor));
        [1, rng.usize(..series.len())].map(|oldest| Self {
            level: Level::Fast,
            kernel: series[oldest].min(newest),
            runs_on: series[rng.usize(oldest..series.len())],
            privileged: rng.bool(),
            ..usual[0]
        })
    }

    fn options(self) -> Options {
        let options = Options::new()
            .level(self.level)
            .kernel(self.kernel)
            .privileged(self.privileged)
            .strict_alignment(self.strict_alignment);
        self.fuel.into_iter().fold(options, Options::max_rewrites)
    }

    /// The same for the passes alone, which show their steps.
    fn of_passes(self) -> peephole::Options {
        let level = match self.level {
            Level::Size => peephole::Level::Size,
            Level::Fast => peephole::Level::Fast,
            _ => peephole::Level::Speed,
        };
        let kernel = self.kernel.to_string().parse().expect("it is a series");
        let target =
            Target { kernel, strict_alignment: self.strict_alignment, privileged: self.privileged };
        peephole::Options { level, target, fuel: self.fuel, ..Default::default() }
    }

    /// The least fuel at which something `fails`, and the passes that spend the last of it.
    fn blame(
        self,
        report: impl Fn(Self) -> Option<Report>,
        mut fails: impl FnMut(Self) -> bool,
    ) -> (Self, String) {
        let with = |fuel| Self { fuel: Some(fuel), ..self };
        if fails(with(0)) {
            return (with(0), "no pass".into());
        }
        let (mut good, mut bad) = (0, 1 << 9);
        while bad - good > 1 {
            let middle = usize::midpoint(good, bad);
            *(if fails(with(middle)) { &mut bad } else { &mut good }) = middle;
        }
        let [before, after] = [good, bad].map(|fuel| report(with(fuel)).unwrap_or_default().passes);
        let is_unchanged =
            |name: &str, count| before.iter().any(|old| old.name == name && old.rewrites == count);
        let fired = after
            .iter()
            .filter(|pass| pass.rewrites > 0 && !is_unchanged(&pass.name, pass.rewrites));
        (with(bad), fired.map(|pass| pass.name.as_str()).collect::<Vec<_>>().join("+"))
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = format!("{:?}", self.level).to_lowercase();
        let privileged = if self.privileged { " --privileged" } else { "" };
        let alignment = if self.strict_alignment { " --strict-alignment" } else { "" };
        write!(f, "-O {level} --kernel {}{alignment}{privileged}", self.kernel)
    }
}

/// Calls the product, whose errors and panics are failures alike.
fn attempt<R>(call: impl FnOnce() -> ebpf_opt::Result<Output<R>>) -> Result<Output<R>, Failure> {
    let result =
        panic::catch_unwind(AssertUnwindSafe(call)).map_err(|_| Symptom::Error.with("a panic"))?;
    result.map_err(|error| Symptom::Error.with(error))
}

fn replaces_calls(report: &Report) -> bool {
    let mut rows = peephole::passes().filter(|row| row.replaces_calls());
    rows.any(|row| report.passes.iter().any(|pass| pass.name == row.name && pass.rewrites > 0))
}

/// Compares two images on the inputs on which the first runs without a fault. `report` is that of the second.
pub fn interpret(
    before: &Image,
    after: &Image,
    inputs: &[Input],
    report: &Report,
) -> Result<(), Failure> {
    let (mut spares_a_clone, mut writes_packet) = (false, false);
    for input in inputs {
        let Ok((expected, order)) = Behaviour::traced(before, PROGRAM, input) else { continue };
        let (got, new_order) = Behaviour::traced(after, PROGRAM, input)
            .map_err(|fault| Symptom::Behaviour.with(fault))?;
        if let Some(difference) = expected.difference(&got) {
            return Err(Symptom::Behaviour.with(difference));
        }
        let [order, new_order] = match replaces_calls(report) {
            true => [&order, &new_order].map(|trace| trace.apart_from_buffers_of(&order)),
            false => [order, new_order],
        };
        if let Some(difference) = order.difference(&new_order) {
            return Err(Symptom::SharedMemory.with(difference));
        }
        spares_a_clone |= input.circumstances.is_cloned && !order.has_tried_to_write;
        writes_packet |= new_order.writes_packet;
    }
    let asks_for_data = |op: &Op| matches!(op, Op::Load { from: Access { offset: 76, .. }, .. });
    let original = &before.programs[0];
    let only_calls = original.context == Context::Skb && !original.code.iter().any(asks_for_data);
    if only_calls && spares_a_clone && writes_packet {
        return Err(Symptom::Unclones.with("the output stores into the packet itself"));
    }
    Ok(())
}

/// The series of the running kernel.
fn running_kernel() -> Result<KernelVersion, Trouble> {
    Ok(ebpf_opt_verify::kernel_release().parse()?)
}
