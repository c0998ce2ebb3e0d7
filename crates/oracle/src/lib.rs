//! Judges of whether a rewritten program still behaves as the original did.
//!
//! Nothing here shares a decoder or an analysis with the optimizer, so a mistake would have to be
//! made twice to go unseen.

pub mod behaviour;
pub mod campaign;
pub mod generate;
pub mod image;
pub mod kernel;
pub mod link;
pub mod machine;
pub mod validate;
pub mod window;

pub use ebpf_opt_prove::{isa, smt};
