//! Rewrites a correct program so that a verifier takes it, and leaves an unsafe one rejected.
//!
//! The walk finds what stands in the way, a remedy proposes rewrites, and the walk judges them. A remedy
//! adds a mask or a check only where [`truth`] proves that it changes nothing. A file imports only from
//! its own layer and those below:
//!
//! | Layer | Files |
//! |---|---|
//! | The search | `fitter`, `refusal`, `search` |
//! | The table, and the remedies | `remedies/*` |
//! | What remedies are given | `case`, `judge`, `attempt`, `origins` |
//! | Writing code | [`restate`], [`writer`], [`edit`] |
//! | The proofs | [`truth`] |
//!
//! The last two layers know nothing of the search, and serve any rewrite that hides a value from the verifier.
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod attempt;
mod case;
pub mod edit;
mod fitter;
mod judge;
mod origins;
mod refusal;
mod remedies;
pub mod restate;
mod search;
pub mod truth;
pub mod writer;

pub use attempt::Cost;
pub use case::Settings;
pub use fitter::{Change, Fitter, Standing};
pub use refusal::{Refusal, WayOut};
