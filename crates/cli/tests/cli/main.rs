//! The command as a user runs it.

#[cfg(feature = "verify")]
mod compare;
mod dump;
mod faults;
mod support;
