//! What the benchmarks share.

pub mod enlarge;
