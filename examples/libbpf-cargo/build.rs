//! Runs `ebpf-opt strip` between the two halves of libbpf-cargo's `build_and_generate`.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

use libbpf_cargo::SkeletonBuilder;

const SOURCE: &str = "src/ports.bpf.c";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-env-changed=EBPF_OPT_FLAGS");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let object = out.join("ports.bpf.o");
    let headers = format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH);

    let mut builder = SkeletonBuilder::new();
    builder.source(SOURCE).obj(&object).clang_args([headers]).build()?;
    assert!(Command::new("ebpf-opt").arg("strip").arg(&object).status()?.success());
    builder.generate(out.join("ports.skel.rs"))?;
    Ok(())
}
