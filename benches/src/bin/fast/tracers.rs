//! Time per event of tracers. A driver runs all programs of an object in turn, 32 times for one system call.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ebpf_opt_benches::in_repository;
use ebpf_opt_verify::{Events, Input, Loaded, Options, Program, load, verify};

use crate::context::as_raw_tracepoints;
use crate::counting::{calls_in, instrumented};
use crate::variants::{self, HEADER, LOADS, Row, change};

/// The slots of the driver's program array.
const RUNS: usize = 32;
/// A tracer that takes less has only looked at a filter or counted, and its ratio is noise.
const LEAST_NANOSECONDS: f64 = 10.0;

fn compile_driver(clang: &str) -> Result<Vec<u8>> {
    let output = Command::new(clang)
        .args(["-O2", "-g", "-c", "-target", "bpf", "-o", "-"])
        .args(["-idirafter", &format!("/usr/include/{}-linux-gnu", std::env::consts::ARCH)])
        .arg(in_repository("benches/src/bin/fast/driver.c"))
        .output()
        .with_context(|| format!("cannot run {clang}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// A driver of its own, which runs `programs` in turn as often as all of them fit, and else nothing.
fn driver_for(driver: &[u8], programs: &[&Program]) -> Result<Loaded> {
    let loaded = load(driver, &Options::new())?;
    let filled = programs.iter().cycle().take(RUNS - RUNS % programs.len().max(1)).copied();
    let empty = std::iter::repeat(loaded.program("empty")?);
    for (slot, program) in (0..RUNS as u32).zip(filled.chain(empty)) {
        let descriptor = program.as_fd().as_raw_fd();
        loaded.map("tracers")?.update(&slot.to_ne_bytes(), &descriptor.to_ne_bytes())?;
    }
    Ok(loaded)
}

/// One object, loaded and ready to be run.
struct Tracer {
    loaded: Loaded,
    driver: Loaded,
    events: Events,
}

impl Tracer {
    fn new(bytes: &[u8], names: &[String], driver: &[u8]) -> Result<Tracer> {
        let loaded = load(bytes, &names.iter().fold(Options::new(), Options::only))?;
        let driver = driver_for(driver, &Vec::from_iter(loaded.programs()))?;
        Ok(Tracer { events: Events::open(loaded.maps())?, loaded, driver })
    }
}

fn drive(driver: &Loaded, context: &[u8]) -> Result<f64> {
    let (program, input) = (driver.program("drive")?, Input::new(&[]).context(context));
    let start = Instant::now();
    program.run_with(input)?;
    Ok(start.elapsed().as_nanos() as f64)
}

fn row(bytes: &[u8], driver: &[u8], context: &[u8]) -> Result<Option<Row>> {
    let (input, mut names) = as_raw_tracepoints(bytes)?;
    let report = verify(&input, &Options::new())?;
    names.retain(|name| {
        report.programs.iter().any(|it| it.name == *name && it.verdict.is_accepted())
    });
    if names.is_empty() || names.len() > RUNS {
        return Ok(None);
    }
    let variants = variants::of(input, &ebpf_opt::Options::new())?;
    let events = (RUNS - RUNS % names.len()) as f64;
    let mut loads = Vec::new();
    for _ in 0..LOADS {
        let tracers = variants.iter().map(|bytes| Tracer::new(bytes, &names, driver));
        let (tracers, empty) = (tracers.collect::<Result<Vec<_>>>()?, driver_for(driver, &[])?);
        loads.push(variants::time(|variant| {
            let Some(tracer) = tracers.get(variant) else {
                return Ok(drive(&empty, context)? / events);
            };
            tracer.events.take()?;
            Ok(drive(&tracer.driver, context)? / events)
        })?);
    }
    let calls = |bytes: &[u8]| {
        let tracer = Tracer::new(&instrumented(bytes)?, &names, driver)?;
        drive(&tracer.driver, context)?;
        calls_in(&tracer.loaded, events, || drive(&tracer.driver, context).map(drop))
    };
    let row = Row::new(&loads, [calls(&variants[0])?, calls(&variants[2])?]);
    Ok(Some(row).filter(|row| row.nanoseconds[0] >= LEAST_NANOSECONDS))
}

pub fn measure(objects: &[PathBuf], clang: &str) -> Result<()> {
    let driver = compile_driver(clang)?;
    ensure!(
        Command::new("ip").args(["link", "set", "lo", "up"]).status()?.success(),
        "no loopback"
    );
    let (file, listener) =
        (File::open(std::env::current_exe()?)?, TcpListener::bind("127.0.0.1:0")?);
    let stream = TcpStream::connect(listener.local_addr()?)?;
    let finder = load(&driver, &Options::new().only("find"))?;
    let descriptors = [file.as_raw_fd(), stream.as_raw_fd()].map(|fd| (fd as u64).to_ne_bytes());
    finder.program("find")?.run_with(Input::new(&[]).context(descriptors.as_flattened()))?;
    let strings = [c"ls", c"-l", c"/usr/share"].map(|string| string.as_ptr() as u64);
    let user = [&strings[..], &[0; 32]].concat();
    let numbers = [user.as_ptr() as u64, 0, 1, 2, 6].map(u64::to_ne_bytes);
    let context = [&finder.variable("found")?[..], numbers.as_flattened()].concat();

    println!("| Tracer | {HEADER}");
    let (mut rows, mut skipped) = (Vec::new(), Vec::new());
    for path in objects {
        let name = path.file_stem().unwrap_or_default().display().to_string();
        match row(&fs::read(path)?, &driver, &context).with_context(|| name.clone())? {
            Some(row) => {
                row.print(&name);
                rows.push(row);
            }
            None => skipped.push(name),
        }
    }
    let mean = |of: &dyn Fn(&Row) -> f64| rows.iter().map(of).sum::<f64>() / rows.len() as f64;
    let [usual, fast] = [1, 2].map(|variant| change(mean(&|row| row.ratio(variant).ln()).exp()));
    let [before, after] = [0, 1].map(|variant| mean(&|row| row.calls[variant]));
    println!(
        "| **{} tracers**, geometric mean of times | | {usual} | {fast} | {before:.1} | {after:.1} | |",
        rows.len()
    );
    println!("\nNot runnable so, or under {LEAST_NANOSECONDS} ns: {}", skipped.join(", "));
    Ok(())
}
