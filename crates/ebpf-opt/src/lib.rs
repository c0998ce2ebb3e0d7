//! Makes compiled eBPF smaller and faster: bytes in, bytes and a report out.
//!
//! ```
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures"))?;
//! let object = std::fs::read("xdp_ports.o")?;
//! let output = ebpf_opt::optimize(&object, &ebpf_opt::Options::new())?;
//! println!("{} slots, in {} bytes to load", output.report.slots_after, output.bytes.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The output is an ordinary ELF object for libbpf, aya or cilium/ebpf. On every kernel from
//! [`Options::kernel`] upwards, what loaded before loads after and behaves the same.
//!
//! | To | Use |
//! |---|---|
//! | Shrink an object, or bare bytecode | [`optimize`], [`optimize_raw`] |
//! | Make one program of a chain | [`fuse`] |
//! | Turn tail calls into jumps | [`inline`] |
//! | Make a correct program load where it is rejected | [`fit`] |
//! | Allow heaps and unbounded loops | [`guard`] |
//! | Make one filter of a seccomp stack | [`seccomp`] |
//! | Ask a kernel's verifier | [`verify`] |
//! | See where the verifier's work goes | [`profile`] |
//! | Measure, and hold figures to a baseline | [`stats`], [`check`] |
//!
//! Nothing here prints or keeps state between calls. The crate is pure Rust and needs no privilege,
//! unless its `verify` feature is on: that builds libbpf, to talk to a kernel.

mod calls;
pub mod check;
mod code_diff;
#[cfg(feature = "verify")]
pub mod compare;
mod dump;
mod error;
mod escape;
mod estimate;
mod features;
pub mod fit;
#[cfg(feature = "verify")]
mod found;
pub mod fuse;
pub mod guard;
pub mod inline;
mod input;
mod location;
mod needs;
mod optimize;
mod options;
mod pass;
pub mod profile;
mod proof;
mod provenance;
mod report;
mod rescue;
mod rewrite;
pub mod seccomp;
mod settings;
mod stats;
mod strip;
mod target;
pub mod verify;

pub use code_diff::diff_code;
pub use dump::{DumpFormat, dump};
pub use ebpf_ir::{Remedy, Warning, WarningKind};
pub use error::{Error, ErrorKind, Result};
pub use escape::printable;
pub use estimate::{Estimate, Location, Rejection, Source};
pub use features::{FeatureKind, MissingFeature, Need};
pub use input::MAX_INPUT_BYTES;
pub use needs::{MapLayout, Needs};
pub use optimize::{optimize, optimize_all, optimize_raw};
pub use options::{Level, Options};
pub use pass::{Pass, passes};
pub use proof::{Proof, UnprovedFunction};
pub use report::{
    BackOff, HelperCalls, KeptFunction, LeftCalls, Output, PassReport, ProgramReport, Report,
};
pub use settings::Value;
pub use stats::{ProgramStats, Stats, figures_for, stats, stats_all, stats_for};
pub use target::{KernelVersion, ProgramType};
