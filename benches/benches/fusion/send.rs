//! The time that a chain on tcx or on a cgroup adds to each `send()`.

use std::net::UdpSocket;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use ebpf_ir::Object;
use ebpf_ir::text::assemble;
use ebpf_opt_benches::statistics::interquartile_mean;
use ebpf_opt_verify::attach::{self, Target};
use ebpf_opt_verify::{Options, isolated, load};

use crate::header;
use crate::members::{Members, OPEN_PORT};

const ROUNDS: usize = 120;
const CHAIN_ROUNDS: usize = 8;
const BATCHES: usize = 30;
const SENDS: u32 = 100;

fn row(hook: &str, count: usize, attach_type: &str, target: Target<'_>) -> Result<()> {
    let members = Members::rules(hook, count)?;
    let mut empty = Object::read(&members.files[0].1)?;
    for (_, function) in empty.functions.iter_mut() {
        let line = function.code.slots[0].line;
        function.code = assemble(if hook == "tcx" { "r0 = -1\nexit" } else { "r0 = 1\nexit" })?;
        function.code.slots[0].line = line;
    }
    let chain = Vec::from_iter(members.files.iter().map(|file| file.1.clone()));
    let variants = [vec![empty.write()?], chain, vec![members.fuse(&ebpf_opt::Options::new())?]];

    // Nobody reads, so the receiver's queue is soon full and costs the same each time.
    let _receiver = UdpSocket::bind(("127.0.0.1", OPEN_PORT))?;
    let sender = UdpSocket::bind("127.0.0.1:0")?;
    sender.connect(("127.0.0.1", OPEN_PORT))?;
    let time = |objects: &Vec<Vec<u8>>| {
        let loaded = objects.iter().map(|bytes| load(bytes, &Options::new()));
        let loaded = loaded.collect::<Result<Vec<_>, _>>()?;
        let programs = loaded.iter().map(|object| &object.programs()[0]);
        let _links = Vec::from_iter(programs.map(|one| attach::link(one, attach_type, target)));
        let mut least = f64::MAX;
        for _ in 0..BATCHES {
            let start = Instant::now();
            (0..SENDS).try_for_each(|_| sender.send(&[0; 16]).map(drop))?;
            least = least.min(start.elapsed().as_nanos() as f64 / f64::from(SENDS));
        }
        anyhow::Ok(least)
    };
    // Each figure is a difference from the empty program, timed just before.
    let mut samples = [const { Vec::new() }; 3];
    for round in 0..ROUNDS {
        let empty = time(&variants[0])?;
        samples[0].push(empty);
        samples[2].push(time(&variants[2])? - empty);
        // Detaching a program from tcx takes a grace period, so the chain is timed less often.
        if round % (ROUNDS / CHAIN_ROUNDS) == 0 {
            samples[1].push(time(&variants[1])? - empty);
        }
    }
    let [empty, chain, fused] = samples.map(interquartile_mean);
    let gone = 100.0 * (1.0 - fused / chain);
    println!("| {count} on {hook} | {empty:.0} | {chain:+.0} | {fused:+.0} | {gone:.1}% |");
    Ok(())
}

pub fn measure() -> Result<()> {
    let Some(cgroup) = attach::own_cgroup() else {
        let output = attach::run_in_child_cgroup(&["send"]);
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        println!("{}", String::from_utf8_lossy(&output.stdout).trim_end());
        return Ok(());
    };
    header(&["Rules", "Empty program, ns", "Chain", "Fused", "Overhead gone"]);
    isolated(|| {
        ensure!(Command::new("ip").args(["link", "set", "lo", "up"]).status()?.success());
        for count in [20, 60] {
            row("tcx", count, "tcx_egress", Target::Device("lo"))?;
            row("cgroup", count, "cgroup_inet_egress", Target::Path(&cgroup))?;
        }
        Ok(())
    })?
}
