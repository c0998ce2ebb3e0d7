//! What the caller chooses, and how that can go wrong.

use ebpf_ir::Target;
use thiserror::Error;

/// What to favour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// Never trades run time for slots.
    #[default]
    Speed,
    /// Takes the fewest slots, even if that runs slower.
    Size,
}

/// How to optimize.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What to favour.
    pub level: Level,
    /// Where the output must load.
    pub target: Target,
    /// If given, the only passes to run.
    pub only: Option<Vec<String>>,
    /// Passes not to run.
    pub skip: Vec<String>,
    /// Functions that are never inlined or removed.
    pub keep: Vec<String>,
    /// Functions that are not rewritten at all.
    pub leave: Vec<String>,
    /// Read-only variables to freeze, with their values.
    pub set: Vec<(String, i128)>,
    /// Numbers that a loader finds by their value, and replaces.
    pub placeholders: Vec<u64>,
    /// Stops after this many rewrites. Halving it finds a bad rewrite.
    pub fuel: Option<usize>,
    /// Runs the IR checker after every step, and not only at the end.
    pub check: bool,
}

/// Why an object was not optimized.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("there is no pass {name:?}; the passes are {}", crate::passes().map(|pass| pass.name).collect::<Vec<_>>().join(", "))]
    UnknownPass { name: String },
    #[error("there is no function {0:?} to keep; `ebpf-opt dump` lists the functions")]
    UnknownFunction(String),
    #[error("there is no variable {0:?}; only a `const volatile` global can be set")]
    UnknownVariable(String),
    #[error(
        "the variable {0:?} is not read-only, so it cannot be frozen; declare it `const volatile`"
    )]
    WritableVariable(String),
    #[error(
        "{value} does not fit the variable {name:?}, whose size is {size}; only numbers of 1, 2, 4 or 8 bytes can be set"
    )]
    ValueDoesNotFit { name: String, value: i128, size: u64 },
    #[error(
        "internal error, please report it: {passes} broke {function:?}: {fault}; use --skip to go on without"
    )]
    Broken { passes: String, function: String, fault: String },
}
