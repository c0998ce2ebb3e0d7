//! The limits of the kernel and of this crate. `docs/seccomp.md` states them for users.

/// The instructions of one filter, as in the kernel.
pub const FILTER_INSTRUCTIONS: usize = 4096;

/// The instructions of a stack. The kernel's limit is the same, but counts them after translation.
pub const STACK_INSTRUCTIONS: usize = 32_768;

/// The bytes of one filter's file, in any encoding.
pub const FILE_BYTES: usize = 1 << 20;

/// The words of scratch memory, as in the kernel.
pub const SCRATCH_WORDS: usize = 16;

/// The work that one stage may do on diagrams: lifting a stack, emitting it, or a proof.
pub const STAGE_STEPS: usize = 1 << 21;

/// The work that may go into the arithmetic behind one condition.
pub const CONDITION_STEPS: usize = 1 << 16;

/// The work that may go into the arithmetic behind all conditions.
pub const ARITHMETIC_STEPS: usize = 1 << 20;

/// The conditions that a diagram may hold without understanding them.
pub const OPAQUE_CONDITIONS: usize = 2048;

/// The calls that are tried where a proof is out of reach.
pub const SAMPLES: usize = 20_000;
