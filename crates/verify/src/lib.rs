//! Everything in `ebpf-opt` that talks to a kernel about eBPF, and the `unsafe` code for that.
//!
//! - [`verify`] asks the running kernel's verifier about each program of an object.
//! - [`Guest`] asks another kernel, booted in QEMU.
//! - [`load`] keeps an object loaded, to run its [`Program`]s and look into its [`Map`]s.
//! - [`Attached`] is for guests, and attaches tracers there.
//!
//! The others attach nothing, and none pins anything, so the kernel forgets an object as soon as the values
//! that stand for it are dropped.
//!
//! ```no_run
//! use ebpf_opt_verify::{Options, verify};
//!
//! let report = verify(&std::fs::read("filter.o")?, &Options::new())?;
//! for program in &report.programs {
//!     println!("{}: {}", program.name, program.verdict);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code, reason = "this crate wraps libbpf and system calls")]

mod adapt;
#[cfg(feature = "testing")]
pub mod attach;
mod attached;
mod capabilities;
mod device;
mod error;
mod events;
mod found;
mod guest;
mod isolation;
mod kernel;
mod kinds;
mod libbpf;
mod load;
mod log;
mod map;
mod map_sizes;
mod mapping;
mod options;
mod prepare;
mod program;
mod report;
#[cfg(feature = "testing")]
pub mod testing;
pub mod trace;
mod verify;

pub use attached::Attached;
pub use error::Error;
pub use events::{Events, Received};
pub use found::wait_for_runs;
pub use guest::{Guest, GuestCommand, GuestOutput, Seen, Session, Watch, Watched, serve_guest};
pub use isolation::isolated;
pub use kernel::{check_kernel, kernel_release};
pub use kinds::{MapType, ProgramType};
pub use load::{Loaded, load, load_sharing};
pub use map::{Map, MapShape};
pub use mapping::Mapping;
pub use options::Options;
pub use program::{Input, Program, Run};
pub use report::{Cost, Failure, ProgramReport, Report, SourceLine, Verdict, Work};
pub use verify::{read_logs, verify, verify_raw};
