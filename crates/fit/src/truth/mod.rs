//! What is true of a function's values, whatever a verifier can see of it.
//!
//! A mask or a check that is added to a program must never change anything, and this is the proof.
//! Each value is a [`Sum`] of atoms, so two registers that are computed alike are known to be equal, and
//! a test of one bounds the other. A [`State`] has a [`Range`] for each atom and for a few sums, such
//! as the distance from a pointer to the end of the packet.
//!
//! Nothing is assumed of what a loader may change, nor of memory that others can write. What is assumed
//! is that an access stays within the memory that its pointer came from, which the kernel then checks.

mod arithmetic;
mod calls;
mod effects;
mod frame;
mod function;
mod header;
mod join;
mod lending;
mod program;
mod range;
mod solve;
mod state;
mod sum;
mod transfer;

pub use effects::{Arguments, Effects, Passed, Touch, Usage};
pub use frame::{Access, Bytes, FrameUse};
pub use function::{Extent, Truth};
pub use program::Analysis;
pub use range::Range;
pub use state::State;
pub use sum::{Atom, Atoms, Location, Meaning, Point, Sum};
