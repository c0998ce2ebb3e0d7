//! What the benchmarks share.

pub mod enlarge;
pub mod statistics;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Where a path from the repository's root leads.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The bytes of a file in `fixtures/`.
pub fn fixture(name: &str) -> Result<Vec<u8>> {
    let path = in_repository("fixtures").join(name);
    fs::read(&path).with_context(|| path.display().to_string())
}
