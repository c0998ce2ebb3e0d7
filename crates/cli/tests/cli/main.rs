//! The command as a user runs it.

mod bad_input;
mod check;
#[cfg(feature = "verify")]
mod compare;
mod dump;
mod faults;
mod manners;
mod optimize;
mod support;
#[cfg(feature = "verify")]
mod verify;
