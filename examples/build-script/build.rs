//! Optimizes the object that `main.rs` embeds.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

/// In your project, what aya-build or clang has just made.
const OBJECT: &str = "../../fixtures/aya/meter.o";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={OBJECT}");
    let output = ebpf_opt::optimize(&fs::read(OBJECT)?, &ebpf_opt::Options::new())?;
    for function in &output.report.kept {
        println!("cargo::warning={} was kept as it was: {}", function.name, function.reason);
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("meter.o"), output.bytes)?;
    Ok(())
}
