//! Warnings, and the ways out that they and errors name.
//!
//! A message says what to do in plain words. Its [`Remedy`] lets a front end say how.

use std::fmt;
use std::ops::Deref;

use serde::Serialize;

/// The option or the other job that is the way out of an error or a warning.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Read the input as bare bytecode.
    ReadAsBytecode,
    /// Do not read it so.
    ReadAsElf,
    /// Give it to a job for seccomp filters.
    TreatAsFilter,
    /// Give it to a job for objects.
    TreatAsObject,
    /// Name one of the input's programs.
    ChooseProgram,
    /// Look the name up in a listing of the object.
    ListFunctions,
    /// Name functions to keep.
    KeepFunctions,
    /// Skip some passes.
    SkipPasses,
    /// Name the chain's hook.
    ChooseHook,
    /// Name none.
    LeaveOutHook,
    /// Give the fused program another name.
    ChooseName,
    /// Give the output's licence.
    ChooseLicense,
    /// Do not order the members by priority.
    LeaveOutPriority,
    /// Let the chain go on after more verdicts of this member.
    ContinueAfter(String),
    /// Correct the verdicts that continue the chain.
    CorrectVerdicts,
    /// Inline the members' tail calls.
    InlineTailCalls,
    /// Correct what a slot is said to hold.
    CorrectSlot,
    /// Share a map, or another than the one that was named.
    Share,
    /// Do not share it.
    LeaveOutSharing,
    /// Build with the present `heap.h`.
    UseHeader,
    /// Write the baseline anew.
    UpdateBaseline,
    /// Guard the program, so that a loop which does not end is cancelled.
    Guard,
    /// Let buffers move from the stack into a map.
    AllowScratchMap,
    /// Say that the loader has `CAP_PERFMON`.
    GrantPrivilege,
}

/// What a [`Warning`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WarningKind {
    /// A member of a chain can never run.
    UnreachableMember,
    /// A member was fused before, and that makes a difference.
    FusedBefore,
    /// Programs were dropped that a loader may put in a program array.
    DroppedTargets,
    /// The fused program must be attached with a member's cookie.
    Cookie,
    /// The fused program does not take XDP fragments, though a member did.
    LostFragments,
    /// The kernel counts tail calls otherwise than it did.
    TailCallBudget,
    /// A cycle of tail calls became a loop.
    TailCallLoop,
    /// Repeated work between members was left in, to get the result accepted.
    SeamsKept,
    /// A function was not guarded.
    Unguarded,
    /// The verifier must follow a loop to its end.
    WalkedLoop,
    /// A loop cannot look at the clock.
    UntimedLoop,
    /// A global function became static.
    MadeStatic,
    /// The heap's section cannot be mapped.
    UnmappableHeap,
    /// A program that was made to fit loads only with `CAP_PERFMON`.
    NeedsPrivilege,
    /// Whether a program fits depends on what the loader sets.
    MayNotFit,
    /// A program was rewritten to stay within the verifier's limits.
    Fitted,
}

impl WarningKind {
    /// A warning of this kind.
    #[doc(hidden)]
    pub fn saying(self, message: impl Into<String>) -> Warning {
        Warning { kind: self, remedy: None, message: message.into() }
    }
}

/// Something that may not be as the user expects. It shows, dereferences and serializes as its text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Warning {
    /// What it is about.
    #[serde(skip)]
    pub kind: WarningKind,
    /// The option that is the way out, if one is.
    #[serde(skip)]
    pub remedy: Option<Remedy>,
    message: String,
}

impl Warning {
    /// The same, with a way out.
    #[doc(hidden)]
    pub fn with(self, remedy: Remedy) -> Warning {
        Warning { remedy: Some(remedy), ..self }
    }
}

impl Deref for Warning {
    type Target = str;

    fn deref(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}
