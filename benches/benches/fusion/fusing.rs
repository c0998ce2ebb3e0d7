//! The time that fusing takes, beside that of loading the members one by one.

use std::time::Instant;

use anyhow::Result;
use ebpf_opt::Options;
use ebpf_opt_verify::{check_kernel, load};

use crate::header;
use crate::members::Members;

const ROUNDS: usize = 9;

/// The least time, in milliseconds. Dropping the result is not timed.
fn time<T>(work: impl Fn() -> Result<T>) -> Result<f64> {
    let once = |_| {
        let start = Instant::now();
        work().map(|_result| start.elapsed().as_secs_f64() * 1000.0)
    };
    (0..ROUNDS).map(once).try_fold(f64::MAX, |least, time| Ok(least.min(time?)))
}

fn row(name: &str, members: &Members) -> Result<()> {
    let count = members.files.len();
    let fusing = time(|| members.fuse(&Options::new()))?;
    let load_all = || members.files.iter().map(|file| Ok(load(&file.1, &Default::default())?));
    // `load` first asks whether there is a kernel, which a loader would not.
    let asking = time(|| Ok((0..count).try_for_each(|_| check_kernel())?))?;
    let loading = time(|| load_all().collect::<Result<Vec<_>>>())? - asking;
    let each = 1000.0 * fusing / count as f64;
    println!("| {count}, {name} | {fusing:.1} | {each:.0} | {loading:.1} |");
    Ok(())
}

pub fn measure() -> Result<()> {
    header(&["Members", "Fusing, ms", "Per member, µs", "Loading one by one, ms"]);
    for count in [40, 160, 640] {
        row("one rule, XDP", &Members::rules("xdp", count)?)?;
        row("one rule, cgroup", &Members::rules("cgroup", count)?)?;
        if count <= 160 {
            row(
                "parse and look up",
                &Members::copies("xdp_ports", "port_filter", &["blocked_ports"], count)?,
            )?;
        }
    }
    Ok(())
}
