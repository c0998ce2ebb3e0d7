//! The command as a user runs it.

mod dump;
mod faults;
mod support;
