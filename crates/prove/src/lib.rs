//! Proves that a rewritten function behaves as the original did.
//!
//! It takes objects and their relocations from `ebpf-ir`, and nothing else: it has its own decoder, its
//! own table of helpers and its own analyses, so a mistake would have to be made twice to go unseen.
//! The versions between the first and the last come from the optimizer, but only as places to rest: each
//! is proved equal to the one before. Its tests are in `ebpf-opt-oracle`.
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod flatten;
mod function;
pub mod helpers;
mod history;
pub mod isa;
mod liveness;
pub mod loading;
mod prover;
pub mod question;
mod shape;
mod signatures;
pub mod smt;
mod translate;
mod validate;

pub use function::{Context, Series};
pub use history::Record;
pub use prover::{Premises, Prover, Unproved, Versions};
