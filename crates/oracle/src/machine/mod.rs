//! The reference interpreter.
//!
//! It is stricter than a processor: much that a verifier would refuse on the path taken, such as
//! reading an unset register or stack byte, or a misaligned stack access, is a [`Fault`]. A
//! division by an immediate zero and a shift by too large an immediate run as RFC 9669 defines
//! them, although Linux takes neither.

mod checksums;
mod context;
mod execute;
mod fault;
mod helpers;
mod kfuncs;
mod loaded;
mod maps;
mod memory;
mod outcome;
mod packets;
mod probes;
mod surroundings;
mod trace;

pub use ebpf_opt_prove::helpers as helper;
pub use fault::Fault;
pub use kfuncs::{KFUNCS, VIEW};
pub use loaded::Machine;
pub use maps::Contents;
pub use outcome::{Event, Outcome};
pub use surroundings::{Circumstances, FIELDS, KERNEL_MEMORY, PAGE};
pub use trace::Trace;
