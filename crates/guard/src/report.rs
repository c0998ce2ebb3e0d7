//! What the rewrite did.

use ebpf_ir::Warning;
use serde::Serialize;

/// What was done to one object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Guarding {
    /// The heap, if the object declares one.
    pub heap: Option<HeapReport>,
    /// The guards of all functions.
    pub guards: Guards,
    /// How many rounds of its loops one run may take.
    pub fuel: u32,
    /// The loops that got a cancellation point.
    pub cancellation_points: Vec<CancellationPoint>,
    /// How many loops were shown to end, or have a bound of the kernel's, and were left alone.
    pub bounded_loops: usize,
    /// The programs that can be cancelled or use the heap.
    pub programs: Vec<GuardedProgram>,
    /// The names of the copies that were made of functions.
    pub clones: Vec<String>,
    /// The functions of the C library that were called, and so added.
    pub supplied: Vec<String>,
    /// What may not be as the user expects.
    pub warnings: Vec<Warning>,
}

/// An object's heap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HeapReport {
    /// What its pointers count from.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// What is left to allocate, after margins and variables.
    pub free_bytes: u64,
    /// The global variables that now lie in it.
    pub variables: Vec<String>,
    /// The functions whose local variables now lie in it, or that are recursive.
    pub frames: Vec<String>,
    /// How many runs can be in those at once. Others wait.
    pub stacks: u64,
    /// The room that each of these runs has.
    pub stack_bytes: u64,
}

/// How many masks there are, and how many there would be with one for each access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Guards {
    /// The loads, stores, atomic operations and helpers' buffers that lie in the heap.
    pub accesses: usize,
    /// The masks that were written.
    pub placed: usize,
    /// The accesses that need no mask of their own.
    pub dropped: usize,
    /// The accesses through a register to which something has been added. The offset in an
    /// instruction does not count.
    pub accesses_after_arithmetic: usize,
    /// Those of them for which the sum is not masked.
    pub dropped_after_arithmetic: usize,
    /// How often a register had to be saved to make room.
    pub spills: usize,
}

impl std::ops::AddAssign for Guards {
    fn add_assign(&mut self, other: Guards) {
        self.accesses += other.accesses;
        self.placed += other.placed;
        self.dropped += other.dropped;
        self.accesses_after_arithmetic += other.accesses_after_arithmetic;
        self.dropped_after_arithmetic += other.dropped_after_arithmetic;
        self.spills += other.spills;
    }
}

/// A loop that counts fuel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CancellationPoint {
    /// The function that it is in.
    pub function: String,
    /// Its file and line, if the object has them.
    pub source: Option<String>,
}

/// What happens to one program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GuardedProgram {
    /// Its name.
    pub name: String,
    /// What it returns when it is cancelled or disabled.
    pub on_cancel: i32,
    /// Whether that lets a packet or an operation through.
    pub fails_open: bool,
    /// Whether it uses the heap, and so stops at its first use while the flag is set.
    pub stays_disabled: bool,
    /// The helpers and kfuncs that a cancellation may call to release what the program holds.
    pub releases: Vec<String>,
}
