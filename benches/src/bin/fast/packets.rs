//! Time per packet of tc and XDP programs, with `--privileged`. A setup is a JSON file:
//!
//! ```json
//! {
//!   "object": "balancer.o",
//!   "set": {"variable": 1},
//!   "entries": [["map", "00000000", "0a000001"]],
//!   "slots": [["program_array", 7, "program"]],
//!   "runs": [["what it is", "program", "020000000001..."]]
//! }
//! ```
//!
//! Keys, values and packets are in hexadecimal, and the object's path starts from the setup's folder.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ebpf_opt_verify::{Events, Loaded, Options, Program, load};
use serde::Deserialize;

use crate::counting::{calls_in, instrumented};
use crate::variants::{self, HEADER, LOADS, Row};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Setup {
    object: PathBuf,
    #[serde(default)]
    set: BTreeMap<String, i128>,
    #[serde(default)]
    entries: Vec<(String, String, String)>,
    #[serde(default)]
    slots: Vec<(String, u32, String)>,
    runs: Vec<(String, String, String)>,
}

impl Setup {
    fn load(&self, bytes: &[u8]) -> Result<(Loaded, Events)> {
        let set = |options: Options, (name, &value)| options.set(name, value);
        let loaded = load(bytes, &self.set.iter().fold(Options::new().hash_capacity(4096), set))?;
        for (map, key, value) in &self.entries {
            loaded.map(map)?.update(&hex::decode(key)?, &hex::decode(value)?)?;
        }
        for (map, slot, program) in &self.slots {
            let descriptor = loaded.program(program)?.as_fd().as_raw_fd();
            loaded.map(map)?.update(&slot.to_ne_bytes(), &descriptor.to_ne_bytes())?;
        }
        let events = Events::open(loaded.maps())?;
        Ok((loaded, events))
    }
}

fn empty_like(program: &Program) -> Result<Program> {
    let code = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    Ok(Program::load_raw(code.as_flattened(), program.program_type(), &[], &Options::new())?.0)
}

/// The kernel times each run by itself, on a fresh copy of the packet.
fn time(loaded: &[(Loaded, Events)], name: &str, packet: &[u8]) -> Result<[f64; 3]> {
    let programs = loaded.iter().map(|it| it.0.program(name)).collect::<Result<Vec<_>, _>>()?;
    let verdicts = programs.iter().map(|program| Ok(program.run(packet)?.verdict));
    let verdicts = verdicts.collect::<Result<Vec<_>>>()?;
    ensure!(verdicts.iter().all(|&it| it == verdicts[0]), "{name} gives the verdicts {verdicts:?}");
    let empty = empty_like(programs[0])?;
    variants::time(|variant| {
        loaded.get(variant).map(|it| it.1.take()).transpose()?;
        let program = programs.get(variant).copied().unwrap_or(&empty);
        Ok(program.run(packet)?.duration.as_nanos() as f64)
    })
}

pub fn measure(setups: &[PathBuf]) -> Result<()> {
    println!("| Packet | {HEADER}");
    for path in setups {
        let setup: Setup =
            serde_json::from_slice(&fs::read(path)?).with_context(|| path.display().to_string())?;
        let input = fs::read(path.with_file_name("").join(&setup.object))?;
        let variants = variants::of(input, &ebpf_opt::Options::new().privileged(true))?;
        let mut times = vec![Vec::new(); setup.runs.len()];
        for _ in 0..LOADS {
            let loaded =
                variants.iter().map(|bytes| setup.load(bytes)).collect::<Result<Vec<_>>>()?;
            for ((_, program, packet), times) in setup.runs.iter().zip(&mut times) {
                times.push(time(&loaded, program, &hex::decode(packet)?)?);
            }
        }
        let counted =
            [setup.load(&instrumented(&variants[0])?)?, setup.load(&instrumented(&variants[2])?)?];
        for ((title, program, packet), times) in setup.runs.iter().zip(times) {
            let run = |loaded: &Loaded| -> Result<u32> {
                Ok(loaded.program(program)?.run(&hex::decode(packet)?)?.verdict)
            };
            let verdict = run(&counted[0].0).and(run(&counted[1].0))?;
            let calls = |loaded| calls_in(loaded, 1.0, || run(loaded).map(drop));
            let row = Row::new(&times, [calls(&counted[0].0)?, calls(&counted[1].0)?]);
            row.print(&format!("{title} (verdict {verdict})"));
        }
    }
    Ok(())
}
