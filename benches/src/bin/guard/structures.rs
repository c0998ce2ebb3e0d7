//! Each store's operations in the kernel, against the same C in a process on the same processor.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use ebpf_opt::guard::{Guard, OnCancel};
use ebpf_opt_benches::in_repository;
use ebpf_opt_benches::statistics::median;
use ebpf_opt_verify::Loaded;

const GET: u64 = 0;
const PUT: u64 = 1;
const DELETE: u64 = 2;
const XDP_TX: u32 = 3;
/// Each round fills the store, reads it and empties it. The median round counts.
const ROUNDS: usize = 31;

/// The example, its keys, and how many operations one run may take without running out of fuel.
const CASES: [(&str, u64, u64); 8] = [
    ("list", 64, 16384),
    ("list", 4096, 512),
    ("hash_table", 4096, 65536),
    ("red_black_tree", 1024, 16384),
    ("red_black_tree", 65536, 65536),
    ("skip_list", 1024, 16384),
    ("skip_list", 65536, 65536),
    ("sketches", 4096, 65536),
];

/// The same store on both sides.
struct Pair {
    native: Child,
    guarded: Loaded,
}

impl Pair {
    fn build(clang: &str, example: &str, folder: &Path) -> Result<Pair> {
        let compile = |output: &str, flags: &[&str]| {
            let store = in_repository(&format!("examples/guard/{example}.c"));
            let status = (Command::new(clang)
                .args(["-O2", "-g", "-I"])
                .arg(in_repository("include")))
            .args(["-idirafter", &format!("/usr/include/{}-linux-gnu", std::env::consts::ARCH)])
            .arg(format!("-DSTORE=\"{}\"", store.display()))
            .args(flags)
            .arg(in_repository("benches/src/bin/guard/driver.c"))
            .arg("-o")
            .arg(folder.join(output))
            .status()
            .with_context(|| format!("cannot run {clang}"))?;
            ensure!(status.success(), "{clang} failed on {example}");
            Ok(folder.join(output))
        };
        let object = std::fs::read(compile("bpf.o", &["-c", "-target", "bpf", "-mcpu=v3"])?)?;
        let guard = Guard::new(&object).fuel(1 << 23).on_cancel(OnCancel::Pass);
        let bytes = guard.guard(&Default::default())?.bytes;
        let guarded =
            ebpf_opt_verify::load(&bytes, &ebpf_opt_verify::Options::new().only("bench"))?;
        let native = Command::new(compile("native", &[])?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Pair { native, guarded })
    }

    /// The nanoseconds of one batch, natively and guarded.
    fn run(&mut self, batch: [u64; 5]) -> Result<[f64; 2]> {
        let (request, mut answer) = (batch.map(u64::to_ne_bytes).concat(), [[0; 8]; 2]);
        self.native.stdin.as_mut().context("no pipe")?.write_all(&request)?;
        self.native.stdout.as_mut().context("no pipe")?.read_exact(answer.as_flattened_mut())?;
        let run = self.guarded.program("bench")?.run(&request)?;
        ensure!(run.verdict == XDP_TX, "the batch was cancelled");
        ensure!(run.packet[32..] == answer[0], "the two sides disagree");
        Ok([u64::from_ne_bytes(answer[1]) as f64, run.duration.as_nanos() as f64])
    }

    /// The nanoseconds per operation over `count` of them.
    fn time(&mut self, operation: u64, keys: u64, count: u64, batch: u64) -> Result<[f64; 2]> {
        let mut total = [0.0; 2];
        for first in (0..count).step_by(batch as usize) {
            let times = self.run([operation, first, batch.min(count), keys - 1, 0])?;
            total = [total[0] + times[0], total[1] + times[1]];
        }
        Ok(total.map(|time| time / count as f64))
    }
}

pub fn measure(clang: &str) -> Result<()> {
    println!("| Structure | Keys | Lookup | Insert | Delete |\n|---|--:|--:|--:|--:|");
    for (example, keys, batch) in CASES {
        let folder = tempfile::tempdir()?;
        let (mut pair, mut rounds) = (Pair::build(clang, example, folder.path())?, Vec::new());
        for _ in 0..ROUNDS {
            let insert = pair.time(PUT, keys, keys, batch)?;
            let lookup = pair.time(GET, keys, keys.max(batch), batch)?;
            rounds.push([lookup, insert, pair.time(DELETE, keys, keys, batch)?]);
        }
        let cell = |operation: usize| {
            let of = |value: fn([f64; 2]) -> f64| {
                median(rounds.iter().map(|round| value(round[operation])))
            };
            format!(
                "{:.1} / {:.1} ns, {:.2}×",
                of(|it| it[1]),
                of(|it| it[0]),
                of(|it| it[1] / it[0])
            )
        };
        // A sketch cannot delete a key.
        let delete = if example == "sketches" { String::new() } else { cell(2) };
        println!("| {example} | {keys} | {} | {} | {delete} |", cell(0), cell(1));
        pair.native.wait()?;
    }
    Ok(())
}
