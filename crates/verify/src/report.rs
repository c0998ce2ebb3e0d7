//! What a verifier said.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ProgramType;
use crate::trace::Visits;

/// One kernel's verdicts on one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The kernel's release, as `uname -r` prints it.
    pub kernel: String,
    /// The programs, in the object's order.
    pub programs: Vec<ProgramReport>,
    /// What the object leaves to its loader, and what was chosen in that loader's stead.
    pub assumptions: Vec<String>,
    /// The names given to [`Options::set`](crate::Options::set) that this object does not have.
    pub unknown_variables: Vec<String>,
}

impl Report {
    /// The entry for the program called `name`.
    pub fn program(&self, name: &str) -> Option<&ProgramReport> {
        self.programs.iter().find(|program| program.name == name)
    }

    /// The programs here that the same kernel accepted in `original`, and no longer does.
    pub fn regressions<'a>(
        &'a self,
        original: &'a Self,
    ) -> impl Iterator<Item = &'a ProgramReport> {
        self.programs.iter().filter(|new| {
            original.program(&new.name).is_some_and(|old| {
                // Where the type is a guess, loading as another type is no consolation.
                old.verdict.is_accepted()
                    && !(new.verdict.is_accepted() && new.program_type == old.program_type)
            })
        })
    }
}

/// One kernel's verdict on one program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProgramReport {
    /// The program's function.
    pub name: String,
    /// Its section.
    pub section: String,
    /// The type it was offered as, if it got that far.
    pub program_type: Option<ProgramType>,
    /// The answer.
    pub verdict: Verdict,
    /// Where the verifier's work went, if that was asked for and it read the code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work: Option<Work>,
}

/// What a verifier did with one program, whether or not it took it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// Instructions processed.
    pub processed: u32,
    /// The instruction at which it gave up.
    pub stopped_at: Option<u32>,
    /// By chain of calls. They add up to less than `processed` if the log overflowed.
    pub visits: Vec<Visits>,
}

/// Whether a program loads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It loads.
    Accepted(Cost),
    /// The verifier read it and refused it.
    Rejected(Failure),
    /// Its code could not be judged here: the kernel lacks its type, its attach target or one of
    /// its maps, or the object is for the other byte order or for a loader that knows more.
    Unverifiable(Failure),
}

impl Verdict {
    /// Whether the program loads.
    pub fn is_accepted(&self) -> bool {
        self.cost().is_some()
    }

    /// What an accepted program cost.
    pub fn cost(&self) -> Option<&Cost> {
        match self {
            Self::Accepted(cost) => Some(cost),
            Self::Rejected(_) | Self::Unverifiable(_) => None,
        }
    }

    /// Why a program was not accepted.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Accepted(_) => None,
            Self::Rejected(failure) | Self::Unverifiable(failure) => Some(failure),
        }
    }

    pub(crate) fn unverifiable(reason: impl Into<String>) -> Self {
        Self::Unverifiable(Failure::new(reason))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accepted(_) => f.write_str("accepted"),
            Self::Rejected(failure) => write!(f, "rejected: {failure}"),
            Self::Unverifiable(failure) => write!(f, "unverifiable here: {failure}"),
        }
    }
}

/// What an accepted program cost the kernel, with the functions that it calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cost {
    /// Instructions that the verifier walked, of the million it allows.
    pub processed: u32,
    /// States that the verifier stored.
    pub total_states: u32,
    /// The most states that it held at once.
    pub peak_states: u32,
    /// Bytes of machine code; 0 if the JIT is off.
    pub jit_bytes: u32,
    /// Bytes of stack, summed over the functions.
    pub stack_depth: u32,
}

/// Why a program did not load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// The cause, on one line.
    pub reason: String,
    /// The end of the verifier's log; empty if it had nothing to say.
    pub log: String,
    /// Where the verifier stopped, if the object has line information.
    pub source: Option<SourceLine>,
    /// What the kernel returned, if the verifier had read the code by then.
    #[serde(default)]
    pub(crate) error_number: Option<i32>,
    #[serde(skip)]
    pub(crate) stopped_at: Option<u32>,
}

impl Failure {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            log: String::new(),
            source: None,
            error_number: None,
            stopped_at: None,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.source.as_ref().map_or(Ok(()), |source| write!(f, " ({source})"))
    }
}

/// A line of a program's source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceLine {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line's number, from 1.
    pub line: u32,
    /// Its text, trimmed.
    pub text: String,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)?;
        // The compiler leaves the text out if it cannot read the file.
        if self.text.is_empty() { Ok(()) } else { write!(f, ": {}", self.text) }
    }
}
