//! The reference interpreter.
//!
//! It is stricter than a processor: much that a verifier would refuse on the path taken, such as
//! reading an unset register or stack byte, or a misaligned stack access, is a [`Fault`]. A
//! division by an immediate zero and a shift by too large an immediate run as RFC 9669 defines
//! them, although Linux takes neither.

mod context;
mod execute;
mod fault;
mod helpers;
mod iterators;
mod loaded;
mod maps;
mod memory;
mod outcome;
mod trace;

pub use fault::Fault;
pub use helpers::number as helper;
pub use iterators::KFUNCS;
pub use loaded::Machine;
pub use maps::Contents;
pub use outcome::{Event, Outcome};
pub use trace::Trace;
