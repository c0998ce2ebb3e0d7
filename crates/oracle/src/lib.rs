//! Judges of whether a rewritten program still behaves as the original did.
//!
//! Nothing here shares a decoder or an analysis with the optimizer, so a mistake would have to be
//! made twice to go unseen.

pub mod behaviour;
pub mod campaign;
pub mod generate;
pub mod image;
pub mod isa;
pub mod kernel;
pub mod link;
pub mod machine;
mod question;
pub mod smt;
pub mod validate;
