//! Runs `ebpf-opt strip` on what aya-build leaves in `OUT_DIR`.

use std::env;
use std::path::Path;
use std::process::Command;

use aya_build::{Package, Toolchain};

fn main() -> aya_build::Result<()> {
    println!("cargo::rerun-if-env-changed=EBPF_OPT_FLAGS");
    let package = Package { name: "counter", root_dir: "counter", ..Package::default() };
    aya_build::build_ebpf([package], Toolchain::default())?;
    let object = Path::new(&env::var("OUT_DIR")?).join("counter");
    assert!(Command::new("ebpf-opt").arg("strip").arg(&object).status()?.success());
    Ok(())
}
