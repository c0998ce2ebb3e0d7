//! What the rewrite can be told, and within which limits.

use ebpf_ir::{KernelVersion, Target};

/// The first kernel with `may_goto`.
pub const OLDEST_KERNEL: KernelVersion = KernelVersion::new(6, 9);
/// More rounds than a verifier walks in any program, and few enough to end before the kernel's own budget.
pub const DEFAULT_FUEL: u32 = 1_000_000;
/// Linux 6.12 allows a function this many rounds.
pub const MAX_FUEL: u32 = 1 << 23;

/// How many runs can have frames in the heap at once, by default.
pub const DEFAULT_STACKS: u32 = 64;
/// The most stacks, and the most bytes of one.
pub const MAX_STACKS: (u32, u32) = (4096, 64 << 20);

/// What the rewrite can be told.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where the output must load.
    pub target: Target,
    /// How many rounds of its loops one run may take.
    pub fuel: u32,
    /// What a cancelled run returns, for the program with this name or for all. The last match counts.
    pub on_cancel: Vec<(Option<String>, OnCancel)>,
    /// What heap pointers count from.
    pub heap_address: u64,
    /// How many runs can have frames in the heap at once.
    pub stacks: u32,
    /// The room that each has for recursion, if not the usual.
    pub stack_bytes: Option<u32>,
    /// Whether to repeat the bodies of short loops, which is faster and larger.
    pub unroll: bool,
    /// Whether every access tests its pointer, and notes its line if that is not the heap's.
    pub check_pointers: bool,
}

/// What a cancelled run returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnCancel {
    /// The hook's way to let the packet or the operation through.
    Pass,
    /// The hook's way to drop the packet or deny the operation.
    Drop,
    /// This number.
    Return(i32),
}
