//! Loads the object that `build.rs` optimized, and tries three packets.

use std::error::Error;

use aya::maps::HashMap;
use aya::programs::Xdp;
use aya::{Ebpf, TestRun, TestRunOptions, include_bytes_aligned};

fn main() -> Result<(), Box<dyn Error>> {
    let mut loaded = Ebpf::load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/counter")))?;
    let program: &mut Xdp = loaded.program_mut("count").ok_or("no program")?.try_into()?;
    program.load()?;

    for ether_type in [0x0800_u16, 0x86dd, 0x86dd] {
        let mut packet = [0; 64];
        packet[12..14].copy_from_slice(&ether_type.to_be_bytes());
        let options = TestRunOptions { data_in: Some(&packet), ..Default::default() };
        println!("{ether_type:#06x}: verdict {}", program.test_run(options)?.return_value);
    }
    let packets = HashMap::<_, u16, u64>::try_from(loaded.map("PACKETS").ok_or("no map")?)?;
    println!("IPv6 packets: {}", packets.get(&0x86dd, 0)?);
    Ok(())
}
