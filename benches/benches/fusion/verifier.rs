//! The instructions that Linux 6.1 and 6.12 process for a fused program, over its members' sum.

use anyhow::{Context, Result, ensure};
use ebpf_opt::Options;
use ebpf_opt::verify::{Verification, Verifier};
use ebpf_opt_verify::testing;

use crate::header;
use crate::members::Members;

const COUNTS: [usize; 2] = [20, 160];

type Family = (&'static str, fn(usize) -> Result<Members>);

const FAMILIES: [Family; 10] = [
    ("XDP, one rule", |n| Members::rules("xdp", n)),
    ("XDP, parse and look up", |n| {
        Members::copies("xdp_ports", "port_filter", &["blocked_ports"], n)
    }),
    ("tcx, one rule", |n| Members::rules("tcx", n)),
    ("tc, any verdict", |n| Members::copies("chains/network", "tc_0", &["sockets"], n)),
    ("LSM", |n| Members::copies("chains/tracing", "lsm_0", &[], n)),
    ("cgroup egress, one rule", |n| Members::rules("cgroup", n)),
    ("cgroup egress, four verdicts", |n| Members::copies("chains/cgroup", "egress_0", &[], n)),
    ("cgroup connect", |n| Members::copies("chains/cgroup", "connect_0", &[], n)),
    ("cgroup bind, with retval", |n| Members::copies("chains/cgroup", "bind_retval_0", &[], n)),
    ("tracepoint", |n| Members::copies("chains/tracing", "tracepoint_0", &[], n)),
];

fn processed(answer: &Verification) -> Result<f64> {
    let program = &answer.programs[0];
    let cost = program.cost.with_context(|| format!("{}: {:?}", answer.kernel, program.failure))?;
    Ok(cost.processed.into())
}

pub fn measure() -> Result<()> {
    let kernels = testing::stock_kernels();
    ensure!(
        !kernels.is_empty(),
        "set EBPF_OPT_KERNELS to the folder that scripts/get-kernels filled"
    );
    let mut objects = Vec::new();
    for (_, members) in FAMILIES {
        // Members differ at most in a constant, so the first stands for all.
        objects.push(members(1)?.files.remove(0).1);
        for count in COUNTS {
            objects.push(members(count)?.fuse(&Options::new())?);
        }
    }
    let verifier = kernels.into_iter().fold(Verifier::new(), Verifier::image);
    let answers = verifier.verify_all(&Vec::from_iter(objects.iter().map(Vec::as_slice)))?;
    header(&["Members", "One alone, 6.1 / 6.12", "20 fused", "160 fused"]);
    for ((name, _), answers) in FAMILIES.iter().zip(answers.chunks(1 + COUNTS.len())) {
        let costs =
            |kernels: &[Verification]| kernels.iter().map(processed).collect::<Result<Vec<_>>>();
        let alone = costs(&answers[0])?;
        let mut cells = vec![Vec::from_iter(alone.iter().map(f64::to_string)).join(" / ")];
        for (count, fused) in COUNTS.into_iter().zip(&answers[1..]) {
            let ratio = |(fused, one): (f64, &f64)| format!("{:.2}", fused / one / count as f64);
            cells
                .push(Vec::from_iter(costs(fused)?.into_iter().zip(&alone).map(ratio)).join(" / "));
        }
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}
