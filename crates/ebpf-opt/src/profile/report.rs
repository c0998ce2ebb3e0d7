//! What a profile holds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::estimate::{Location, Rejection};

/// Where the verifier's work goes in one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// The programs, in the object's order. With several kernels, they come once for each.
    pub programs: Vec<ProgramProfile>,
    /// The variables that were given a value, although no code reads them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread_variables: Vec<String>,
}

/// One program, with the functions that it calls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProgramProfile {
    /// Its name.
    pub name: String,
    /// The series that was modelled, or the release that was asked.
    pub kernel: String,
    /// Whether the counts and the rejection come from the model, and not from a kernel's log.
    pub estimated: bool,
    /// Why they do, although a kernel was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unmeasured: Option<String>,
    /// Instructions processed, of the million that a verifier allows.
    pub processed: u64,
    /// Whether the lists lack some of the work: the log overflowed, or the model left paths unfinished.
    #[serde(rename = "partial")]
    pub is_partial: bool,
    /// Why it does not load.
    pub rejection: Option<Rejection>,
    /// From the dearest.
    pub functions: Vec<FunctionWork>,
    /// From the dearest.
    pub loops: Vec<LoopWork>,
    /// From the dearest, with those that were never reached. Empty without line information.
    pub lines: Vec<LineWork>,
    /// What keeps states apart, from the most frequent. This is always an estimate.
    pub splits: Vec<Split>,
    /// The chain of calls that needs the most stack, from the program. This is always an estimate.
    pub deepest_chain: Vec<Frame>,
    /// Every instruction, in the order in which libbpf links them.
    pub instructions: Vec<InstructionWork>,
    /// The work by nested functions and loops, and last by line.
    #[serde(skip)]
    pub(super) nests: BTreeMap<Vec<Nest>, u64>,
}

/// One level of a flame graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Nest {
    Function(String),
    Loop(String),
    Line(String),
}

/// The work in one function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FunctionWork {
    /// Its name.
    pub name: String,
    /// Its size.
    pub slots: usize,
    /// In its own instructions.
    pub processed: u64,
    /// With what is processed during its calls. A global function is verified apart from its callers.
    pub with_callees: u64,
}

/// The work in one loop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoopWork {
    /// Its first instruction.
    pub at: Location,
    /// How often that was processed, over all paths.
    pub rounds: u64,
    /// With inner loops and callees.
    pub processed: u64,
}

/// The work on one line of source, wherever the compiler has put it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LineWork {
    /// The file, as the compiler named it.
    pub file: String,
    /// The line's number, from 1.
    pub line: u32,
    /// Its text, which is empty if the compiler could not read the file.
    pub text: String,
    /// In its own instructions.
    pub processed: u64,
}

/// The work on one instruction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InstructionWork {
    /// Its function.
    pub function: String,
    /// Its number there, as in a [`dump`](crate::dump).
    pub instruction: usize,
    /// Its disassembly.
    pub text: String,
    /// How often it was processed.
    pub processed: u64,
}

/// A reason why paths that met were not pruned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Split {
    /// Where they met.
    pub at: Location,
    /// The first register or word of the stack in which they differed, as in `r6` or `fp-24`.
    pub differs_in: String,
    /// The instruction that made its value. Plain bytes of the stack have none.
    pub set_at: Option<Location>,
    /// How many paths went on for this reason.
    pub paths: u64,
}

/// One frame of a chain of calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// Its function.
    pub function: String,
    /// Its size as the kernel rounds it up. A chain may have 512 bytes.
    pub bytes: u32,
}

impl ProgramProfile {
    /// The total and where it comes from, as in `~412 instructions processed, estimated for Linux 6.1`.
    pub fn summary(&self) -> String {
        let (processed, kernel) = (self.processed, &self.kernel);
        match self.estimated {
            true => format!("~{processed} instructions processed, estimated for Linux {kernel}"),
            false => format!("{processed} instructions processed, counted by Linux {kernel}"),
        }
    }

    /// Why and where it is rejected, as a sentence.
    pub fn verdict(&self) -> Option<String> {
        let verb = if self.estimated { "would probably reject" } else { "rejects" };
        Some(format!("Linux {} {verb} it: {}", self.kernel, self.rejection.as_ref()?))
    }
}
