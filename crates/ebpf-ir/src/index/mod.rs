//! What the functions of an object refer to: each other, and maps.
//!
//! [`crate::analysis::Stacks`] has the stack that they use.

mod calls;
mod maps;

pub use calls::Calls;
pub(crate) use calls::callees_first;
pub use maps::{Map, Maps};
