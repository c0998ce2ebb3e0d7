//! Why a verifier rejects a program.

use thiserror::Error;

/// What the verifier would object to.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Fault {
    #[error("an index without a bound is added to a pointer")]
    UnboundedIndex,
    #[error("an index once had a large constant added, which the verifier takes for a part of it")]
    LeftoverOffset,
    #[error("the size of a buffer has no bound")]
    UnboundedSize,
    #[error("the size of a buffer may be zero, which the helper does not take")]
    EmptyBuffer,
    #[error("an access may lie outside its memory")]
    OutOfBounds,
    #[error("an access to the packet has no check of its length")]
    UncheckedPacket,
    #[error("a pointer that may be NULL is used without a test")]
    UncheckedNull,
    #[error("a number is used as a pointer")]
    NotAPointer,
    #[error("a pointer takes arithmetic that is not allowed for it")]
    PointerArithmetic,
    #[error("the context is read or written through a pointer that was moved")]
    MovedContext,
    #[error("part of a pointer is spilled or filled")]
    PartialPointer,
    #[error("a pointer to the stack is returned, or stored in a caller's frame")]
    EscapingStack,
    #[error("an access to the stack is not aligned")]
    MisalignedStack,
    #[error("a byte of the stack is read before it is written")]
    UnsetStack,
    #[error("a register is read before it is written")]
    UnsetRegister,
    #[error("the result may be one that the hook does not take")]
    Result,
    #[error("only a loader with CAP_PERFMON may do this")]
    NeedsPrivilege,
    #[error("only a loader with CAP_PERFMON may write over this spill, or lend it to a call")]
    OverwrittenSpill,
    #[error(
        "only a loader with CAP_PERFMON may use an index that cannot be masked against speculation"
    )]
    UnmaskedIndex,
    #[error("the kernel is too old for this kind of loop")]
    TooNew,
    #[error("a loop may never end")]
    EndlessLoop,
    #[error("the frames of a chain of calls need more than 512 bytes of stack")]
    StackTooDeep,
    #[error("a function with a tail call lies below 256 bytes of stack or more")]
    StackAboveTailCall,
    #[error("calls are nested more than 8 deep")]
    CallsTooDeep,
    #[error("more than 8,192 branches wait to be walked")]
    TooManyBranches,
    #[error("more than a million instructions are processed")]
    TooMuchWork,
}

impl Fault {
    /// Whether it concerns the walk as a whole, and not one path.
    pub fn ends_walk(self) -> bool {
        matches!(self, Fault::TooManyBranches | Fault::TooMuchWork)
    }

    /// Whether it rests on no bound, of which the model may know less than a kernel.
    pub(crate) fn is_beyond_doubt(self) -> bool {
        matches!(self, Fault::NeedsPrivilege | Fault::TooNew)
    }
}

/// Fails with `fault` unless `holds`.
pub(crate) fn require(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}
