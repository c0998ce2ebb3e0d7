//! Loads the object that `build.rs` optimized. The optimizer is not part of this executable.

use std::error::Error;

use aya::programs::Xdp;
use aya::{Ebpf, include_bytes_aligned};

fn main() -> Result<(), Box<dyn Error>> {
    let mut loaded = Ebpf::load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/meter.o")))?;
    let program: &mut Xdp = loaded.program_mut("meter").ok_or("no program")?.try_into()?;
    program.load()?;
    println!("meter loaded as {} bytes of machine code", program.info()?.size_jitted());
    Ok(())
}
