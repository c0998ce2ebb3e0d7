//! Random programs that verifiers accept, made of the idioms that compilers emit.
//!
//! A [`Recipe`] is a list of seeds, one for each idiom. Every list makes a valid program, so
//! proptest shrinks a failure by dropping seeds, and [`shrink`] then drops single instructions.

mod arithmetic;
mod builder;
mod bytewise;
pub mod c;
mod calls;
mod control;
mod costly_calls;
mod declarations;
mod dispatcher;
mod inputs;
mod links;
mod memory;
mod object;
mod observation;
mod operands;
mod place;
mod pointers;
mod recipe;
mod scalars;
mod shrink;
mod state;
mod statements;
mod task_types;
mod windows;

pub use declarations::{JUMPS, PROGRAM, maps, maps_with_page};
pub use dispatcher::dispatcher;
pub use inputs::{Input, inputs};
pub use object::object;
pub use recipe::Recipe;
pub use shrink::shrink;
pub use windows::windows;
