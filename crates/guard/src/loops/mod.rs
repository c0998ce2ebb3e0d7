//! Finds loops, and chooses those that get a cancellation point.

mod bounds;
mod choice;
mod counters;
mod rounds;
mod unroll;

pub(crate) use bounds::{Wanted, wanted_everywhere};
pub(crate) use choice::{Cancellable, Choice, Clock, choose};
pub(crate) use counters::{Counter, Home};
pub(crate) use rounds::{Loops, entry_states, walk_rounds};
pub(crate) use unroll::{MAX_ROUNDS, unroll};
