//! Loads the skeleton that `build.rs` made of the optimized object, and tries two packets.

use std::error::Error;
use std::mem::MaybeUninit;

use libbpf_rs::ProgramInput;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};

mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/ports.skel.rs"));
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut storage = MaybeUninit::uninit();
    let mut open = skeleton::PortsSkelBuilder::default().open(&mut storage)?;
    open.maps.rodata_data.as_mut().ok_or("no constants")?.closed_port = 53;
    let loaded = open.load()?;

    for port in [23, 53] {
        let mut packet = [0; 64];
        (packet[12], packet[23], packet[37]) = (8, 17, port);
        let input = ProgramInput { data_in: Some(&packet), ..Default::default() };
        println!("port {port}: verdict {}", loaded.progs.filter.test_run(input)?.return_value);
    }
    println!("dropped: {}", loaded.maps.bss_data.as_ref().ok_or("no variables")?.dropped);
    Ok(())
}
