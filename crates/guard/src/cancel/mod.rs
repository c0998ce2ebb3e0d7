//! Cancellation: fuel in loops, a record of what is held, and the pads that give it back.
//!
//! The function that the kernel calls keeps a record in its frame, and hands its address down in a
//! spare argument:
//!
//! ```text
//! | the top of its stack in the heap, if it has one | cancelled | disabled, looks at the clock, start time, fuel | one stack word for each resource, null unless it is held |
//! ```
//!
//! The top and the fuel are parts of stack words, so the verifier tracks no value there. It does track
//! the others, and so checks that each pad releases exactly what is held.

mod canceller;
mod clock;
mod entry;
mod gates;
mod points;
mod scratch;
mod stack;
mod table;

pub(crate) use canceller::{CallDuty, Canceller, Channel, FIRST_RESOURCE};
pub(crate) use clock::give_clocks;
pub(crate) use entry::HeapEntry;
pub(crate) use gates::gates;
pub(crate) use stack::StackKeeper;
pub(crate) use table::Table;
