//! The bytecode optimizer: one file for each pass, and one table that orders them.
//!
//! Every rewrite keeps two things: what the program does, and what the verifier needs in order to see
//! that it is safe. A file imports only from its own layer and those below:
//!
//! | Layer | Files |
//! |---|---|
//! | The driver | `driver`, `budget`, `replace`, `back_off`, `choices`, `rounds`, `function`, `joined`, `pipeline`, `watch` |
//! | The table | `passes/mod` |
//! | The passes | `passes/*`, and `fast/*` for those that replace helpers' calls |
//! | What passes use | `forward`, `backward`, `memory`, `unit`, `webs`, `handovers`, `inlining`, `options`, `fuel`, `tally` |
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod analyses;
mod back_off;
mod backward;
mod budget;
mod choices;
mod driver;
mod error;
mod fast;
mod forward;
mod freeze;
mod fuel;
mod function;
mod handovers;
pub mod inlining;
mod joined;
mod landmarks;
mod map_references;
mod memory;
mod options;
pub mod parallel;
mod passes;
mod pipeline;
mod replace;
mod report;
mod rounds;
mod signatures;
mod stubs;
mod tally;
mod uncalled;
mod unit;
mod watch;
mod webs;

pub use driver::{optimize, optimize_observed};
pub use error::Error;
pub use fast::Obstacle;
pub use options::{Level, Options};
pub use passes::{Pass, passes};
pub use report::{BackOff, Calls, Fate, FunctionReport, PassReport, Report};
pub use watch::Observer;
