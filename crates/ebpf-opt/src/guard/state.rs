//! What can be seen of a loaded object from outside.

use serde::Serialize;

/// Why the flag is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cancellation {
    /// A run used up its fuel.
    OutOfFuel {
        /// The source line of the loop that it was in, or zero in an object without lines.
        line: u32,
    },
    /// A run found that the heap, a reused map, was laid out for another object.
    ForeignHeap,
    /// A run took nearly as long as the kernel allows.
    OutOfTime {
        /// The source line of the loop that it was in, or zero in an object without lines.
        line: u32,
    },
    /// A reset has begun, and not ended.
    Resetting,
    /// A recursion filled its stack.
    StackOverflow {
        /// The source line of the call, or zero in an object without lines.
        line: u32,
    },
    /// A run waited for as long as its fuel allows, and no other gave a stack back.
    NoFreeStack {
        /// The first source line of the function that needed one, or zero in an object without lines.
        line: u32,
    },
}

/// A loaded object at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct State {
    /// The id of the map `.data.guard`.
    pub control_map: u32,
    /// Whether its programs stop at their first use of the heap.
    pub disabled: bool,
    /// Why the flag is set, if it is.
    pub cancelled: Option<Cancellation>,
    /// How many runs have been cancelled since it was loaded.
    pub cancellations: u64,
    /// How many rounds of its loops a run may take.
    pub fuel: u32,
    /// Its heap, if it has one.
    pub heap: Option<HeapState>,
}

/// A loaded heap at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HeapState {
    /// The id of its map.
    pub map: u32,
    /// What its pointers count from.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// What has never been handed out. Blocks that were freed do not count.
    pub fresh_bytes: u64,
    /// The bytes of its margins that are not zero, and so were written through null or a wild pointer.
    pub stray_bytes: u64,
    /// The source line of the last read or write through such a pointer. Only an object that was
    /// guarded with [`Guard::check_pointers`](super::Guard::check_pointers) notes it.
    pub stray_line: Option<u32>,
}
