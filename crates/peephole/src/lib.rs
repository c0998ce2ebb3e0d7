//! The bytecode optimizer: one file for each pass, and one table that orders them.
//!
//! Every rewrite keeps two things: what the program does, and what the verifier needs in order to see
//! that it is safe. This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod back_off;
mod backward;
mod driver;
mod forward;
mod freeze;
mod fuel;
mod function;
mod handovers;
mod landmarks;
mod map_references;
mod memory;
mod options;
mod parallel;
mod passes;
mod pipeline;
mod report;
mod rounds;
mod signatures;
mod stubs;
mod uncalled;
mod unit;
mod webs;

pub use driver::{optimize, optimize_observed};
pub use function::{Observer, Step};
pub use options::{Error, Level, Options};
pub use passes::{Pass, passes};
pub use report::{BackOff, FunctionReport, PassReport, Report};
