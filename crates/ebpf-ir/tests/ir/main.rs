//! Tests of reading, writing, lifting and lowering.

mod addresses;
mod bad_input;
mod code;
mod graphs;
mod limits;
mod objects;
mod tables;

use std::path::{Path, PathBuf};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

/// The name and bytes of each fixture.
fn fixtures() -> Vec<(String, Vec<u8>)> {
    let paths = folder().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let objects = paths.filter(|path| path.extension() == Some("o".as_ref()));
    let named = |path: PathBuf| {
        (path.file_name().unwrap().to_string_lossy().into_owned(), std::fs::read(path).unwrap())
    };
    objects.map(named).collect()
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(folder().join(name)).unwrap()
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
