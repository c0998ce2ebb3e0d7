//! Follows a program path by path as a kernel's verifier would, with no kernel and no privilege.
//!
//! The walk keeps the verifier's order, checkpoints, liveness, precision and pruning. It gives the
//! instructions processed, and the first thing that would fail. It is a cost model and never a safety
//! check: what it does not model passes, and the kernel stays the judge.
//!
//! ```text
//! Object -> Surroundings -> Program::link -> Program::walk -> Walk
//! ```
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod arrivals;
mod comparison;
mod failure;
mod frames;
mod joined;
mod main_loop;
mod outcome;
mod path;
mod profile;
mod program;
mod pruning;
mod range;
mod site;
mod state;
mod steps;
mod subsumption;
mod surroundings;
mod tnum;
mod value;
mod walker;

pub use arrivals::{Arrivals, Sightings};
pub use comparison::{Objection, Original, kernels};
pub use failure::Fault;
pub use joined::{Excess, excess};
pub use outcome::{Conditions, Failure, MAX_PROCESSED, Walk};
pub use profile::{Count, Profile, Split};
pub use program::Program;
pub use site::Site;
pub use state::Holder;
pub use surroundings::Surroundings;
