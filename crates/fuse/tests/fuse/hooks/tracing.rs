//! Tracing and security hooks. They belong to a whole machine, so they are only tried in a guest.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::net::UnixDatagram;

use ebpf_opt_verify::{attach, testing};

use super::{Case, errno};

fn case(name: &'static str) -> Case {
    Case::new("chains/tracing.o", name)
}

fn rename_thread() {
    fs::write("/proc/thread-self/comm", "renamed").unwrap();
}

#[inline(never)]
extern "C" fn probed() {
    std::hint::black_box(());
}

/// Where [`probed`] is, as tracefs wants to be told.
fn place_of_probed() -> String {
    let hex = |text| usize::from_str_radix(text, 16).unwrap();
    let (maps, address) =
        (fs::read_to_string("/proc/self/maps").unwrap(), probed as *const () as usize);
    let place = |line| {
        let fields = Vec::from_iter(str::split_whitespace(line));
        let (start, end) = fields[0].split_once('-')?;
        let is_here = (hex(start)..hex(end)).contains(&address);
        is_here.then(|| format!("{}:{:#x}", fields[5], address - hex(start) + hex(fields[2])))
    };
    maps.lines().find_map(place).unwrap()
}

fn define(file: &str, probe: &str) {
    let file = OpenOptions::new().append(true).open(format!("/sys/kernel/tracing/{file}"));
    file.unwrap().write_all(probe.as_bytes()).unwrap();
}

#[test]
#[ignore = "needs a guest"]
fn stock_perf_events() {
    if !testing::in_guest() {
        return;
    }
    define("kprobe_events", "p:fusion/kernel __set_task_comm");
    define("uprobe_events", &format!("p:fusion/user {}", place_of_probed()));
    let recorded = |mut event: &File| {
        let mut count = [0; 8];
        event.read_exact(&mut count).unwrap();
        u64::from_ne_bytes(count)
    };
    let events = [
        ("tracepoint", "task/task_rename"),
        ("kprobe", "fusion/kernel"),
        ("uprobe", "fusion/user"),
    ];
    for (name, event) in events {
        Case { verdicts: &[0, 1, 2, -1], ..case(name) }.check(|subject| {
            let events =
                Vec::from_iter(subject.programs.iter().map(|one| attach::trace_event(one, event)));
            subject.play(|| {
                let before = recorded(&events[0]);
                rename_thread();
                std::hint::black_box(probed as extern "C" fn())();
                recorded(&events[0]) - before
            })
        });
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_raw_tracepoints() {
    if !testing::in_guest() {
        return;
    }
    for (name, tracepoint) in [("raw", Some("task_rename")), ("typed", None)] {
        Case { outcomes: 1, ..case(name) }.check(|subject| {
            let _links =
                Vec::from_iter(subject.programs.iter().map(|one| attach::tracing(one, tracepoint)));
            subject.play(rename_thread)
        });
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_trampolines() {
    if !testing::in_guest() {
        return;
    }
    let rename: fn() -> _ = || {
        rename_thread();
        Ok(())
    };
    let read_link: fn() -> _ = || errno(fs::read_link("/proc/self")).map(drop);
    let make_inode: fn() -> _ = || errno(UnixDatagram::unbound()).map(drop);
    let cases = [
        ("fentry", rename, 1),
        ("fexit", rename, 1),
        ("modify", read_link, 3),
        ("lsm", read_link, 3),
        ("lsm_void", make_inode, 1),
    ];
    for (name, trigger, outcomes) in cases {
        Case { verdicts: &[0, -1, -13], outcomes, ..case(name) }.check(|subject| {
            // The newest runs first.
            let _links =
                Vec::from_iter(subject.programs.iter().rev().map(|one| attach::tracing(one, None)));
            subject.play(trigger)
        });
    }
}
