//! What a rewrite hands back.

use serde::Serialize;

use crate::verify::Verification;
use crate::{MissingFeature, Proof};

/// A rewritten object, and an account of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output<R = Report> {
    /// The new object.
    pub bytes: Vec<u8>,
    /// What was done.
    pub report: R,
}

/// What the optimizer did to one object. A slot is 8 bytes of code; most instructions take one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the output differs from the input.
    pub changed: bool,
    /// The slots of all functions, before the passes.
    pub slots_before: usize,
    /// The same, after them.
    pub slots_after: usize,
    /// The programs, in the object's order.
    pub programs: Vec<ProgramReport>,
    /// The passes that changed something, in the order in which they run.
    pub passes: Vec<PassReport>,
    /// What became of the calls of each helper that [`Level::Fast`](crate::Level::Fast) has a rewrite for.
    pub helper_calls: Vec<HelperCalls>,
    /// The functions that were not understood, and so were carried through unchanged.
    pub kept: Vec<KeptFunction>,
    /// Where the optimizer held back, since a verifier would have fared worse.
    pub back_offs: Vec<BackOff>,
    /// The functions whose bodies took the place of calls, so that nothing can attach to them there.
    pub inlined_functions: Vec<String>,
    /// What the object uses, and the kernel that the options name lacks.
    pub missing_features: Vec<MissingFeature>,
    /// The variables that were given a value, although no code read them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread_variables: Vec<String>,
    /// Whether the input had DWARF that the output lacks. BTF keeps the source lines.
    pub dropped_dwarf: bool,
    /// What the validator made of each function, if it was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof: Option<Proof>,
    /// What each kernel that was asked made of the output.
    pub verification: Vec<Verification>,
}

/// One program, with the functions that it calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProgramReport {
    /// Its name.
    pub name: String,
    /// Its slots before the passes.
    pub slots_before: usize,
    /// Its slots after them.
    pub slots_after: usize,
}

/// What one pass did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PassReport {
    /// Its name.
    pub name: String,
    /// How often it changed something.
    pub rewrites: usize,
    /// The slots that went. Some passes add slots, for speed or for others to remove.
    pub slots_saved: isize,
}

/// The calls of one helper.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HelperCalls {
    /// Its name.
    pub helper: String,
    /// How many were replaced. The helper may stay behind one, for the cases that only it can handle.
    pub replaced: usize,
    /// How many more [`Level::Fast`](crate::Level::Fast) would replace, as far as verifiers allow.
    pub replaceable: usize,
    /// The others.
    pub left: Vec<LeftCalls>,
}

/// Calls of a helper that stay for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftCalls {
    /// Why.
    pub reason: String,
    /// How many they are.
    pub calls: usize,
}

/// A function that was carried through unchanged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeptFunction {
    /// Its name.
    pub name: String,
    /// What was not understood.
    pub reason: String,
}

/// Rewrites that were given up, because our model of the verifier found a program worse for them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BackOff {
    /// The program.
    pub program: String,
    /// The series that would have fared worse.
    pub kernel: String,
    /// Whether it would have with `CAP_PERFMON`, and not only without.
    pub privileged: bool,
    /// Why it would have rejected the program, or `None` if it would only have had more work.
    pub rejection: Option<String>,
    /// The functions that are affected.
    pub functions: Vec<String>,
    /// The passes that those went without, or `None` if they were left as they were.
    pub skipped: Option<Vec<String>>,
}
