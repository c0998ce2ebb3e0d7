//! XDP rules linked by tail calls, inlined, and merged in C, under `BPF_PROG_TEST_RUN`.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Result, ensure};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt_benches::fixture;
use ebpf_opt_benches::statistics::interquartile_mean;
use ebpf_opt_verify::{Input, Options, Program, isolated, load};

use crate::header;
use crate::members::{OPEN_PORT, dropped_port};

/// Where the JIT puts a program changes its time, so each is loaded again and again.
pub const LOADS: usize = 12;
const ROUNDS: usize = 3;
const REPEAT: u32 = 20_000;

fn datagram(port: u16) -> [u8; 64] {
    let mut frame = [0; 64];
    (frame[12], frame[14], frame[23]) = (8, 0x45, 17);
    frame[36..38].copy_from_slice(&port.to_be_bytes());
    frame
}

/// The least time per run of each program, in whole nanoseconds. Only the kernel can take it, as
/// it waits for a grace period before and after the runs.
pub fn time<const N: usize>(programs: [&Program; N]) -> Result<[f64; N]> {
    let (packet, mut least) = (datagram(OPEN_PORT), [f64::MAX; N]);
    for (index, program) in (0..ROUNDS).flat_map(|_| programs.iter().enumerate()) {
        let run = program.run_with(Input::new(&packet).repeat(REPEAT))?;
        least[index] = least[index].min(run.duration.as_nanos() as f64);
    }
    Ok(least)
}

fn row(bytes: &[u8], kind: &str, count: u32) -> Result<()> {
    let names = Vec::from_iter((0..count).map(|n| format!("{kind}_{n}")));
    let slots = names.iter().zip(0..).skip(1).map(|(name, index)| Slot::new("rules", index, name));
    let inlined = slots.fold(Inliner::new("in.o", bytes).closed("rules"), Inliner::slot);
    let inlined = inlined.inline(&ebpf_opt::Options::new().privileged(true))?.bytes;
    let baselines = ["empty".to_owned(), format!("merged_{count}"), format!("switch_{count}")];
    let mut samples = [const { Vec::new() }; 4];
    for _ in 0..LOADS {
        let before =
            load(bytes, &names.iter().chain(&baselines).fold(Options::new(), Options::only))?;
        let after = load(&inlined, &Options::new().only(&names[0]))?;
        for (name, index) in names.iter().zip(0u32..) {
            let descriptor = before.program(name)?.as_fd().as_raw_fd();
            before.map("rules")?.update(&index.to_ne_bytes(), &descriptor.to_ne_bytes())?;
        }
        let programs = [
            before.program(&baselines[0])?,
            before.program(&names[0])?,
            after.program(&names[0])?,
            before.program(&baselines[1])?,
            before.program(&baselines[2])?,
        ];
        let last = dropped_port(count as usize - 1);
        for program in &programs[1..] {
            let verdict = |port| program.run(&datagram(port)).map(|run| run.verdict);
            let verdicts = (verdict(last)?, verdict(OPEN_PORT)?);
            ensure!(verdicts == (1, 2), "{} does not reach its last rule", program.name());
        }
        let [empty, times @ ..] = time(programs)?;
        samples.iter_mut().zip(times).for_each(|(all, time)| all.push(time - empty));
    }
    let [linked, inlined, merged, switch] = samples.map(interquartile_mean);
    println!("| {count}, {kind} | {linked:.1} | {inlined:.1} | {merged:.1} | {switch:.1} |");
    Ok(())
}

pub fn measure() -> Result<()> {
    header(&["Rules", "Tail calls, ns", "Inlined", "Merged in C", "One `switch` in C"]);
    let bytes = fixture("chains/linked_rules.o")?;
    let rows = ["constant", "dynamic", "opaque"].map(|kind| [(kind, 20), (kind, 33)]).concat();
    isolated(|| rows.iter().try_for_each(|&(kind, count)| row(&bytes, kind, count)))?
}
