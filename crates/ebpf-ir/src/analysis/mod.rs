//! What is known about a function, forwards and backwards.
//!
//! - [`Flow`] carries a [`State`] forwards: what each register holds, which are copies, what is spilled.
//! - [`Notes`] keeps the part of that which matters to each instruction, for passes that go backwards.
//! - [`Liveness`] carries [`Needs`] backwards: which registers, bits and stack bytes are read later,
//!   and which bounds and links the *verifier* may rely on later.
//! - [`Verifier`], and the questions of [`Environment`], say whether every verifier follows a rewrite.
//!
//! What is true and what a verifier can see are different things. [`Bounds`] holds only what Linux 6.1
//! derives on every path, so that a rewrite which relies on it keeps the program loadable.

mod bounds;
mod callers;
mod environment;
mod flow;
mod frame;
mod frame_use;
mod liveness;
mod needs;
mod notes;
mod questions;
mod residue;
mod speculation;
mod stack_depth;
mod stacks;
mod state;
mod summary;
mod transfer;
mod value;
mod verifier_needs;

pub use bounds::Bounds;
pub use callers::ProgramTypes;
pub use environment::{Environment, Globals};
pub use flow::Flow;
pub use frame::{FRAME_BYTES, FrameUse, Span};
pub use liveness::Liveness;
pub use needs::Needs;
pub use notes::{Note, Notes};
pub use questions::Verifier;
pub use residue::Residue;
pub use speculation::speculates;
pub use stack_depth::{stack_depth, stack_reach};
pub use stacks::{MAX_FRAMES, STACK_BYTES, Stack, Stacks, TAIL_CALLER_BYTES};
pub use state::{Origin, State};
pub use summary::Summary;
pub use value::{Extension, Kind, Region, Value};
pub use verifier_needs::VerifierNeeds;
