//! What was done.

use ebpf_ir::{FuncId, Opaque};
use ebpf_opt_walk::Objection;

use crate::fast::Obstacle;

/// The outcome for one object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Whether the object differs from the input.
    pub changed: bool,
    /// Every function of the input.
    pub functions: Vec<FunctionReport>,
    /// Every pass that was switched on, in the pipeline's order.
    pub passes: Vec<PassReport>,
    /// Where the optimizer held back.
    pub back_offs: Vec<BackOff>,
    /// What became of the calls that some rewrite is for, by helper.
    pub calls: Vec<Calls>,
}

/// Calls of one helper that fared alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Calls {
    /// Its name, without `bpf_`.
    pub helper: &'static str,
    /// What became of them.
    pub fate: Fate,
    /// How many they are.
    pub count: usize,
}

/// What became of a helper's call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    /// It is off the usual path.
    Replaced,
    /// [`Level::Fast`](crate::Level::Fast) would replace it, if the verifier's budget allows.
    Replaceable,
    /// It stays.
    Left(Obstacle),
}

/// Passes that some functions went without, because the walk found a program worse for them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackOff {
    /// The program.
    pub program: FuncId,
    /// What the walk found.
    pub objection: Objection,
    /// The functions.
    pub functions: Vec<FuncId>,
    /// The passes, or `None` for all.
    pub skipped: Option<Vec<&'static str>>,
}

/// The outcome for one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionReport {
    /// The function.
    pub id: FuncId,
    /// Its name.
    pub name: String,
    /// Its slots in the input.
    pub slots_before: usize,
    /// Its slots in the output: none if it was inlined or is no longer called.
    pub slots_after: usize,
    /// Why it could not be rewritten, if it could not.
    pub kept: Option<Opaque>,
    /// Whether a call of it was replaced by its body.
    pub inlined: bool,
}

/// The work of one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassReport {
    /// The pass.
    pub name: &'static str,
    /// How often it changed something.
    pub rewrites: usize,
    /// The slots that it removed itself. What it only made dead counts for `dead-code`.
    pub slots_saved: isize,
}
