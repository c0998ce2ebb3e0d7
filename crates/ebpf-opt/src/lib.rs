//! Makes compiled eBPF smaller and faster: bytes in, bytes and a report out.

mod calls;
pub mod check;
#[cfg(feature = "verify")]
pub mod compare;
mod dump;
mod error;
pub mod fuse;
pub mod guard;
pub mod inline;
mod input;
mod no_passes;
mod optimize;
mod options;
mod report;
mod rewrite;
pub mod seccomp;
mod stats;
pub mod verify;

pub use dump::{DumpFormat, dump, printable};
pub use error::{Error, ErrorKind, Result};
pub use input::MAX_INPUT_BYTES;
pub use optimize::{Pass, optimize, optimize_all, optimize_raw, passes};
pub use options::{KernelVersion, Level, Options, ProgramType};
pub use report::{KeptFunction, Output, PassReport, ProgramReport, Report};
pub use stats::{ProgramStats, Stats, stats, stats_all};
