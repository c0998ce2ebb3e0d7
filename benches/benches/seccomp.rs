//! Fuses the real seccomp stacks, and times them in the running kernel before and after.
//!
//! A filter binds only the thread that installs it, so each measurement gets a thread of its own.
//! Each time is the median of rounds in which the things compared take turns.
#![allow(unsafe_code, reason = "it times raw system calls")]
#![allow(clippy::print_stdout, reason = "it prints its tables")]

use std::ops::RangeInclusive;
use std::time::Instant;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use ebpf_opt_benches::in_repository;
use ebpf_opt_benches::statistics::median;
use ebpf_opt_seccomp::{Abi, Call, Encoding, Filter, Raw, Report, Verdict, evaluate, fuse};

const STACKS: [&[&str]; 8] = [
    &["systemd-memcached"],
    &["systemd-redis"],
    &["systemd-resolved"],
    &["podman-tree"],
    &["podman-linear"],
    &["podman-tree", "systemd-memcached"],
    &["podman-tree", "systemd-redis"],
    &["podman-tree", "systemd-resolved"],
];
/// The filters of Redis's stack whose settings do more than seccomp, or will in a later systemd.
const KEPT_BY_SYSTEMD: [RangeInclusive<usize>; 3] = [0..=2, 5..=7, 17..=30];
const ROUNDS: usize = 101;
const CALLS: u32 = 1000;

fn main() -> Result<()> {
    let mut sizes = header(&["Stack", "Filters", "Instructions", "Most run for a call"]);
    let mut calls = header(&["Stack", "Call", "Overhead, ns", "Change", "Of a cached call, ns"]);
    let mut setup =
        header(&["Stack", "Installing, µs", "Change", "Fusing, µs", "Fusing ÷ installing"]);
    for folders in STACKS {
        let (name, files) = (folders.join(" + "), read(folders)?);
        let (stack, fused, report) = fuse_files(&files)?;
        ensure!(report.proved, "{name} is not proved");
        let Report { filters, instructions_before, instructions_after, longest_path, .. } = report;
        sizes += &format!(
            "| {name} | {filters} | {instructions_before} → {instructions_after} | {} → {longest_path} |\n",
            most_run(&stack)
        );

        let probes = [uncached_call(&stack)?, native_call("getppid")?];
        let [bare, before, after] = compare(&stack, &[fused], probes)?;
        let time_fusing = |_| {
            let start = Instant::now();
            fuse_files(&files).map(|_| nanoseconds(start))
        };
        let fusing = (0..ROUNDS).map(time_fusing).collect::<Result<Vec<_>>>()?;
        let overheads = |part: usize| [before[part] - bare[part], after[part] - bare[part]];
        calls += &format!(
            "| {name} | `{}` | {} | {} | {} |\n",
            probes[0].name().unwrap_or_default(),
            arrow(overheads(1)),
            change(overheads(1)),
            arrow(overheads(2))
        );
        let (installing, fusing) = ([before[0] / 1e3, after[0] / 1e3], median(fusing) / 1e3);
        setup += &format!(
            "| {name} | {} | {} | {fusing:.0} | {:.1} |\n",
            arrow(installing),
            change(installing),
            fusing / installing[0]
        );
    }
    print!("{sizes}\n{calls}\n{setup}");
    under_systemd()
}

fn under_systemd() -> Result<()> {
    let (stack, fused, _) = fuse_files(&read(&["systemd-redis"])?)?;
    let mut left = KEPT_BY_SYSTEMD.map(|kept| &stack[kept]).concat();
    left.push(fused);
    let [bare, before, after] = compare(&stack, &left, [uncached_call(&stack)?; 2])?;
    let overheads = [before[1] - bare[1], after[1] - bare[1]];
    println!("\nRedis, fused and under the {} filters that systemd must keep:", left.len() - 1);
    println!("overhead {} ns, {}", arrow(overheads), change(overheads));
    Ok(())
}

/// What [`measure`] gives with no filter, and with each of two stacks.
fn compare(before: &[Filter], after: &[Filter], probes: [Call; 2]) -> Result<[[f64; 3]; 3]> {
    let candidates =
        [&[], before, after].map(|stack| Vec::from_iter(stack.iter().map(Filter::raw)));
    let mut samples = [(); 3].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for (candidate, samples) in candidates.iter().zip(&mut samples) {
            let measured = thread::scope(|scope| scope.spawn(|| measure(candidate, probes)).join());
            samples.push(measured.expect("the thread does not panic")?);
        }
    }
    Ok(samples
        .map(|samples| [0, 1, 2].map(|part| median(samples.iter().map(|sample| sample[part])))))
}

fn read(folders: &[&str]) -> Result<Vec<Vec<u8>>> {
    let root = in_repository("fixtures/seccomp");
    let paths = folders.iter().flat_map(|folder| {
        let folder = root.join(folder);
        (0..)
            .map(move |index| folder.join(format!("{index:02}.bpf")))
            .take_while(|path| path.exists())
    });
    Ok(paths.map(fs::read).collect::<io::Result<_>>()?)
}

/// All that `seccomp fuse` does between reading files and writing one.
fn fuse_files(files: &[Vec<u8>]) -> Result<(Vec<Filter>, Filter, Report)> {
    let stack = files.iter().map(|bytes| Filter::read(bytes)).collect::<Result<Vec<_>, _>>()?;
    let (fused, report) = fuse(&stack)?;
    std::hint::black_box(fused.write(Encoding::Raw));
    Ok((stack, fused, report))
}

/// Among the named calls with all arguments 0 that are not cached. Others may run more.
fn most_run(stack: &[Filter]) -> usize {
    let calls = Abi::all().flat_map(|abi| {
        abi.calls().map(move |(number, _)| Call { arch: abi.arch(), number, ..Call::default() })
    });
    let run = |call: Call| stack.iter().map(|filter| filter.run(&call).1).sum();
    calls.filter(|call| !is_cached(stack, call)).map(run).max().unwrap_or(0)
}

fn is_cached(stack: &[Filter], call: &Call) -> bool {
    call.abi() != Some(Abi::X32)
        && stack.iter().all(|filter| filter.is_cached(call.arch, call.number))
}

fn native_call(name: &str) -> Result<Call> {
    (Abi::native() == Some(Abi::X86_64))
        .then(|| Call::named(Abi::X86_64, name))
        .flatten()
        .context("the stacks are for x86-64")
}

/// One that the stack allows after a look at its arguments, and that does next to nothing.
fn uncached_call(stack: &[Filter]) -> Result<Call> {
    let calls = [native_call("mprotect")?, native_call("personality")?];
    let fits = |call: &Call| !is_cached(stack, call) && evaluate(stack, call) == Verdict::ALLOW;
    calls.into_iter().find(fits).context("no call to time")
}

/// The nanoseconds to install `stack` in this thread, and then to make each call.
fn measure(stack: &[Vec<Raw>], probes: [Call; 2]) -> io::Result<[f64; 3]> {
    // SAFETY: it takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) };
    let start = Instant::now();
    for code in stack {
        let program =
            libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut().cast() };
        let mode = libc::SECCOMP_MODE_FILTER as usize;
        // SAFETY: `Raw` is laid out as `sock_filter`, and the kernel only copies the program.
        if unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    let installing = nanoseconds(start);
    let [first, second] = probes.map(|call| {
        let start = Instant::now();
        for _ in 0..CALLS {
            // SAFETY: with all arguments 0, none of the calls touches memory.
            unsafe { libc::syscall(call.number.into(), 0usize, 0usize, 0usize) };
        }
        nanoseconds(start) / f64::from(CALLS)
    });
    Ok([installing, first, second])
}

fn nanoseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e9
}

fn header(columns: &[&str]) -> String {
    format!("| {} |\n|---|{}\n", columns.join(" | "), "--:|".repeat(columns.len() - 1))
}

fn arrow([before, after]: [f64; 2]) -> String {
    format!("{before:.0} → {after:.0}")
}

fn change([before, after]: [f64; 2]) -> String {
    format!("{:+.0}%", (after / before - 1.0) * 100.0)
}
