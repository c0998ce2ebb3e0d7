//! Fuses XDP objects into one program, and attaches it to a device until standard input ends.

use std::error::Error;
use std::{env, fs, io};

use aya::Ebpf;
use aya::programs::{Xdp, XdpMode};
use ebpf_opt::Options;
use ebpf_opt::fuse::{Chain, Member};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let device = arguments.next().ok_or("usage: aya-loader DEVICE OBJECT...")?;
    let files: Vec<String> = arguments.collect();
    let objects = files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;

    let members = files.iter().zip(&objects).map(|(file, object)| Member::new(file, object));
    let output = Chain::new(members).fuse(&Options::new())?;

    let mut loaded = Ebpf::load(&output.bytes)?;
    let program: &mut Xdp = loaded.program_mut("fused").ok_or("no program")?.try_into()?;
    program.load()?;
    program.attach(&device, XdpMode::default())?;

    let slots = output.report.optimization.slots_after;
    println!("{} programs run on {device} as one, of {slots} slots", objects.len());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
