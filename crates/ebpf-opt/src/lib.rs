//! Makes compiled eBPF smaller and faster: bytes in, bytes and a report out.

#[cfg(feature = "verify")]
pub mod compare;
mod dump;
mod error;
pub mod fuse;
pub mod guard;
pub mod inline;
mod input;
mod optimize;
mod options;
mod report;
mod rewrite;
pub mod seccomp;
pub mod verify;

pub use dump::{DumpFormat, dump, printable};
pub use error::{Error, ErrorKind, Result};
pub use input::MAX_INPUT_BYTES;
pub use optimize::{optimize, optimize_all};
pub use options::{KernelVersion, Level, Options};
pub use report::{KeptFunction, Output, PassReport, ProgramReport, Report};
