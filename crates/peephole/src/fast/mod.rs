//! Replaces calls of helpers, in which real programs spend their time.
//!
//! A [`Rewrite`] looks at a call in its `scene`, and gives a `plan` or an [`Obstacle`]. The driver's
//! `replace` surveys the calls, has `expand` carry out the plans, and lets `budget` choose among them.

mod buffers;
mod expand;
mod folding;
mod imports;
mod obstacle;
mod packet;
mod plan;
pub(crate) mod rewrites;
mod scene;
mod survey;
mod task;
mod terms;
mod writer;

pub(crate) use expand::expand;
pub(crate) use imports::{Import, Imports};
pub use obstacle::Obstacle;
pub(crate) use plan::{Plan, Price, Rewrite};
pub(crate) use survey::Survey;
