//! What counters and switches add to a fused XDP chain, under `BPF_PROG_TEST_RUN`.

use anyhow::Result;
use ebpf_opt_benches::statistics::interquartile_mean;
use ebpf_opt_verify::{Options, isolated, load};

use crate::header;
use crate::members::Members;
use crate::tail_calls::{LOADS, time};

fn row(name: &str, members: &Members) -> Result<()> {
    let fuse = |counters, switches| {
        members.chain().counters(counters).switches(switches).fuse(&ebpf_opt::Options::new())
    };
    let objects = [fuse(false, false)?, fuse(true, false)?, fuse(false, true)?];
    let mut samples = [const { Vec::new() }; 2];
    for _ in 0..LOADS {
        let [plain, counted, switched] =
            objects.each_ref().map(|it| load(&it.bytes, &Options::new()));
        let loaded = [plain?, counted?, switched?];
        let [plain, times @ ..] = time(loaded.each_ref().map(|it| &it.programs()[0]))?;
        samples.iter_mut().zip(times).for_each(|(all, time)| all.push(time - plain));
    }
    let count = members.files.len();
    let [counters, switches] = samples.map(|all| interquartile_mean(all) / count as f64);
    println!("| {count}, {name} | {counters:+.1} | {switches:+.1} |");
    Ok(())
}

pub fn measure() -> Result<()> {
    header(&["Members", "Counters, ns a member", "Switches"]);
    isolated(|| {
        for count in [2, 20] {
            row("one rule", &Members::rules("xdp", count)?)?;
            row("parse and look up", &Members::copies("xdp_ports", "port_filter", &[], count)?)?;
        }
        Ok(())
    })?
}
