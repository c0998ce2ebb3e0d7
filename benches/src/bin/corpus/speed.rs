//! The optimizer's own time and memory, as a whole process.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ebpf_opt_benches::enlarge;
use ebpf_opt_benches::statistics::median;

use crate::objects::{Pair, slots};
use crate::optimizer::Optimizer;
use crate::table::print_table;

const RUNS: usize = 7;
const LONG_FUNCTION_SLOTS: usize = 1_000_000;

pub fn run(pairs: &[Pair], optimizer: &Optimizer) -> Result<()> {
    let largest =
        pairs.iter().map(|pair| &pair.old).max_by_key(|old| slots(&old.bytes).unwrap_or(0));
    let largest = largest.context("no object to time")?;
    let inputs = [
        (largest.relative.display().to_string(), largest.bytes.clone()),
        ("Ten copies of each function".to_owned(), enlarge::repeated(&largest.bytes, 10)?),
        (
            "Chained into one function".to_owned(),
            enlarge::one_function(&largest.bytes, LONG_FUNCTION_SLOTS / 10)?,
        ),
        (
            "The same, ten times as long".to_owned(),
            enlarge::one_function(&largest.bytes, LONG_FUNCTION_SLOTS)?,
        ),
    ];
    let folder = tempfile::tempdir()?;
    let (input, output) = (folder.path().join("input.o"), folder.path().join("output.o"));
    let mut rows = Vec::new();
    let mut first = None;
    for (name, bytes) in inputs {
        fs::write(&input, &bytes)?;
        let mut objdump = Command::new("llvm-objdump");
        objdump.arg("-d").arg(&input);
        // The two take turns, so that both see the same machine.
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            ours.push(milliseconds(&mut optimizer.command(&input, &output))?);
            // Only the real object is a fair input for the disassembler.
            if first.is_none() {
                theirs.push(milliseconds(&mut objdump)?);
            }
        }
        let ours = median(ours);
        let memory =
            peak_mebibytes(&optimizer.command(&input, &output), &folder.path().join("peak"))?;
        let (first_time, first_memory) = *first.get_or_insert((ours, memory));
        rows.push(vec![
            name,
            slots(&bytes)?.to_string(),
            format!("{ours:.0} ms ({:.1}x)", ours / first_time),
            format!("{memory:.0} MiB ({:.1}x)", memory / first_memory),
            if theirs.is_empty() { "-".to_owned() } else { format!("{:.0} ms", median(theirs)) },
        ]);
    }
    let header = ["Input", "Slots", "Time", "Peak memory", "llvm-objdump -d"];
    print_table(&format!("The optimizer's own cost, median of {RUNS}"), &header, &rows);
    Ok(())
}

fn milliseconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    let ended = command.stdout(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    ensure!(ended.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

/// By GNU time, which writes kibibytes to `file`.
fn peak_mebibytes(command: &Command, file: &Path) -> Result<f64> {
    let mut timed = Command::new("time");
    timed.args(["-f", "%M", "-o"]).arg(file).arg(command.get_program()).args(command.get_args());
    milliseconds(&mut timed)?;
    Ok(fs::read_to_string(file)?.trim().parse::<f64>()? / 1024.0)
}
