//! The command as a user runs it.

mod bad_input;
#[cfg(feature = "verify")]
mod chain;
mod check;
#[cfg(feature = "verify")]
mod compare;
mod dump;
mod faults;
mod fit;
mod fuse;
mod guard;
mod inputs;
mod manners;
mod needs;
mod optimize;
mod profile;
mod prove;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod seccomp;
mod settings;
mod strip;
mod support;
#[cfg(feature = "verify")]
mod verify;
