//! The command as a user runs it.

mod check;
#[cfg(feature = "verify")]
mod compare;
mod dump;
mod faults;
mod optimize;
mod support;
#[cfg(feature = "verify")]
mod verify;
