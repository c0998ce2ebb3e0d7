//! What every rewrite can be told.

use std::time::Duration;

use ebpf_ir::Target;
use ebpf_ir::setting::Setting;

use crate::verify::Verifier;
use crate::{KernelVersion, Value, settings};

/// What the optimizer aims for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Runs no pass. Fusing, inlining and guarding still happen.
    Off,
    /// Never trades run time for slots.
    #[default]
    Speed,
    /// Takes the fewest slots, even where that is slower.
    Size,
    /// Takes the least time, by replacing calls of helpers and inlining static functions. The code may
    /// grow, and may need the kernel's BTF and a loader that knows kfuncs.
    Fast,
}

/// Passes are named in lower case, with hyphens.
fn pass_name(spelling: impl Into<String>) -> String {
    spelling.into().trim().to_ascii_lowercase().replace('_', "-")
}

/// Where the output must load, and how hard to optimize it.
///
/// ```
/// use ebpf_opt::{KernelVersion, Level, Options};
///
/// let options = Options::new().level(Level::Size).kernel(KernelVersion::new(6, 6)).keep("parse");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) level: Level,
    /// The kernel that the user named.
    pub(crate) kernel: Option<KernelVersion>,
    /// The kernel that a job takes if none is named, where it is not the usual one.
    pub(crate) default_kernel: Option<KernelVersion>,
    pub(crate) strict_alignment: bool,
    pub(crate) privileged: bool,
    pub(crate) strip: bool,
    pub(crate) placeholders: Vec<u64>,
    pub(crate) keep: Vec<String>,
    pub(crate) passes: Option<Vec<String>>,
    pub(crate) skip: Vec<String>,
    pub(crate) values: Vec<Setting>,
    pub(crate) fuel: Option<usize>,
    pub(crate) proof_time: Option<Duration>,
    pub(crate) verifier: Option<Verifier>,
}

impl Options {
    /// Optimizes for speed, for Linux 6.1 and later, and asks no kernel.
    pub fn new() -> Options {
        Options::default()
    }

    /// What to aim for.
    pub fn level(self, level: Level) -> Options {
        Options { level, ..self }
    }

    /// The oldest kernel that the output must load on. A newer one allows more rewrites, and one
    /// before 5.10 few. The report lists what the object uses and that kernel lacks.
    pub fn kernel(self, oldest: KernelVersion) -> Options {
        Options { kernel: Some(oldest), ..self }
    }

    /// Makes no unaligned access, for CPUs other than x86-64 and arm64.
    pub fn strict_alignment(self, strict_alignment: bool) -> Options {
        Options { strict_alignment, ..self }
    }

    /// Says that the loader has `CAP_PERFMON`, which lifts the rules that verifiers have for those without.
    pub fn privileged(self, privileged: bool) -> Options {
        Options { privileged, ..self }
    }

    /// Drops DWARF even where no code moves, and the fields of kernel structs that no code reads. Source
    /// lines stay, and so do the types of variables and maps.
    pub fn strip(self, strip: bool) -> Options {
        Options { strip, ..self }
    }

    /// Names a number that the loader finds in the code by its value, and replaces. Each instruction
    /// that holds it stays, nothing is assumed of its value, and no other comes to hold it.
    pub fn placeholder(mut self, number: u64) -> Options {
        self.placeholders.push(number);
        self
    }

    /// Never inlines or removes this function, so that it can still be traced.
    pub fn keep(mut self, function: impl Into<String>) -> Options {
        self.keep.push(function.into());
        self
    }

    /// Runs only these passes.
    pub fn passes(self, passes: impl IntoIterator<Item = impl Into<String>>) -> Options {
        Options { passes: Some(passes.into_iter().map(pass_name).collect()), ..self }
    }

    /// Leaves out this pass.
    pub fn skip(mut self, pass: impl Into<String>) -> Options {
        self.skip.push(pass_name(pass));
        self
    }

    /// Freezes a read-only variable, or an element or field of one such as `ports[1]` or
    /// `range.low`, and removes the code that this makes dead. A loader can no longer change it. A
    /// [`Value`] that does not fit is an error, and so is any with [`Level::Off`].
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<Value>) -> Options {
        self.values.push(settings::new(variable, value));
        self
    }

    /// Stops after this many rewrites, to find a wrong one by bisection.
    pub fn max_rewrites(self, rewrites: usize) -> Options {
        Options { fuel: Some(rewrites), ..self }
    }

    /// Proves that each function behaves as before, and leaves as it was any for which that fails or takes
    /// longer than `per_function`. It runs `z3` from `PATH`. [`Report::proof`](crate::Report::proof) has the verdicts.
    pub fn prove(self, per_function: Duration) -> Options {
        Options { proof_time: Some(per_function), ..self }
    }

    /// Shows the output to a kernel. A program that loaded before and no longer does is retried with
    /// fewer rewrites, and at worst with none.
    pub fn verify(self, verifier: Verifier) -> Options {
        Options { verifier: Some(verifier), ..self }
    }

    /// Whether the user has accepted that static functions may go.
    pub(crate) fn inlines_functions(&self) -> bool {
        let names_it = |passes: &Vec<String>| passes.iter().any(|pass| pass == "inline");
        matches!(self.level, Level::Size | Level::Fast)
            && self.passes.as_ref().is_none_or(names_it)
            && !names_it(&self.skip)
    }

    pub(crate) fn target(&self) -> Target {
        let kernel =
            self.kernel.or(self.default_kernel).map_or(Target::default().kernel, |kernel| kernel.0);
        Target { kernel, strict_alignment: self.strict_alignment, privileged: self.privileged }
    }
}
