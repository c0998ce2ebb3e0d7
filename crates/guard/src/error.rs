//! Why an object cannot be guarded.

use std::ops::RangeInclusive;

use ebpf_ir::{FuncId, KernelVersion, LineId, Object};
use thiserror::Error;

use crate::layout::VERSION;
use crate::settings::{MAX_FUEL, MAX_STACKS, OLDEST_KERNEL};

/// A fault in the input or the settings, with the way out.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("guard needs Linux {OLDEST_KERNEL} or later, for may_goto, but the target is {0}")]
    OldKernel(KernelVersion),
    #[error("the fuel must be from 1 to {MAX_FUEL}")]
    Fuel,
    #[error("there must be from 1 to {} stacks, of up to {} MiB each", MAX_STACKS.0, MAX_STACKS.1 >> 20)]
    Stacks,
    #[error("the heap's address must be a nonzero multiple of 256 MiB (0x10000000), below 2^47")]
    HeapAddress,
    #[error("no program is called {name:?}; the object has {programs}")]
    NoProgram { name: String, programs: String },
    #[error("{program} has no verdict that means {meaning}; give it a number")]
    NoVerdict { program: String, meaning: &'static str },
    #[error(
        "{program} uses the heap, so one cancellation disables it until the heap is reset; \
         choose what it returns meanwhile"
    )]
    VerdictNeeded { program: String },
    #[error("{program} cannot return {number}: its hook takes only {} to {}", allowed.start(), allowed.end())]
    VerdictOutOfRange { program: String, number: i32, allowed: RangeInclusive<i32> },
    #[error("the object has been guarded already; give the compiler's output")]
    AlreadyGuarded,
    #[error("guard adds a variable called {0}, and the object has one; rename it")]
    NameTaken(&'static str),
    #[error(
        "it was built with version {0} of heap.h, and this is version {VERSION}; rebuild it with the present header"
    )]
    HeaderVersion(u64),
    #[error("{0}")]
    Heap(String),
    #[error("{place}: {reason}")]
    Refused { place: String, reason: String },
    #[error("{0}")]
    FullFrame(Box<Error>),
    #[error("the programs have too many paths of calls to follow; split the object")]
    TooComplex,
    #[error(transparent)]
    Object(#[from] ebpf_ir::Error),
}

impl Error {
    /// Whether the settings are at fault, and not the object.
    pub fn is_usage(&self) -> bool {
        use Error::*;
        matches!(self, OldKernel(_) | Fuel | Stacks | HeapAddress | NoProgram { .. })
            || self.program_without_verdict().is_some()
    }

    /// The program for which a verdict must be chosen, if that is the error.
    pub fn program_without_verdict(&self) -> Option<&str> {
        use Error::*;
        match self {
            NoVerdict { program, .. }
            | VerdictNeeded { program }
            | VerdictOutOfRange { program, .. } => Some(program),
            _ => None,
        }
    }

    /// Adds a line to a refusal for each of its possible causes.
    pub(crate) fn with_notes(mut self, notes: &[String]) -> Error {
        if let Error::Refused { reason, .. } = &mut self {
            reason.extend(notes.iter().map(|note| format!("\n  Note: {note}")));
        }
        self
    }

    pub(crate) fn refusal(
        object: &Object,
        function: FuncId,
        line: Option<LineId>,
        reason: impl Into<String>,
    ) -> Error {
        let mut reason = reason.into();
        if let Some((btf, line)) = object.btf.as_ref().zip(line) {
            let text = btf.string(object.lines[line].text);
            if !text.trim().is_empty() {
                reason += &format!(", in `{}`", text.trim());
            }
        }
        let name = object.function_name(function);
        let place = match position(object, line) {
            Some(position) => format!("{position} ({name})"),
            None => format!("{name} (compile with -g to see the line)"),
        };
        Error::Refused { place, reason }
    }
}

/// `file:line`.
pub(crate) fn position(object: &Object, line: Option<LineId>) -> Option<String> {
    let line = object.lines[line?];
    Some(format!("{}:{}", object.btf.as_ref()?.string(line.file), line.number()))
}
