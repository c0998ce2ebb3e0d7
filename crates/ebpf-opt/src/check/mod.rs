//! Holding figures to an earlier build's, for a check in CI.
//!
//! ```
//! use ebpf_opt::check::{Baseline, Limits, Metric};
//!
//! # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/packed.o"))?;
//! let mut now = Baseline::new();
//! now.add("filter.o", &ebpf_opt::stats(&object)?);
//! # let saved = now.to_json();
//! let before = Baseline::parse(saved.as_bytes())?;
//! assert!(before.compare(&now, &Limits::new()).passed);
//! assert!(!before.compare(&now, &Limits::new().budget(Metric::Slots, 10)).passed);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod baseline;
mod comparison;
mod limits;
mod needs;

pub use baseline::Baseline;
pub use comparison::{Comparison, Figure, Presence, ProgramComparison, VerdictChange, Violation};
pub use limits::{Growth, Limits, Metric};
pub use needs::NeedChange;
