//! What `/proc` tells of a thread and its filters.

use std::time::{Duration, Instant};
use std::{fs, thread};

/// How long any thread is watched for new filters.
const WATCH: Duration = Duration::from_millis(250);

/// A thread is watched until it is this old, since most filters come as a program starts.
const START_UP: Duration = Duration::from_secs(2);

const POLL: Duration = Duration::from_millis(10);

/// The unit of times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

pub fn status_field(pid: u32, name: &str) -> Option<u32> {
    let status = read(pid, "status")?;
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
}

/// `None` once the thread has gone, and before Linux 5.9.
pub fn filter_count(pid: u32) -> Option<usize> {
    status_field(pid, "Seccomp_filters").map(|count| count as usize)
}

/// All threads of its process, in order.
pub fn threads(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut threads: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    threads.sort_unstable();
    threads
}

/// Whether it has the name that systemd or runc gives a process until that runs its program.
pub fn is_launcher(pid: u32) -> bool {
    read(pid, "comm").is_some_and(|name| {
        name.starts_with("runc:[") || name.starts_with('(') && name.ends_with(")\n")
    })
}

/// Watches the thread, and says whether it comes to have more than `known` filters.
pub fn gains_filters(pid: u32, known: usize) -> bool {
    let youth = age(pid).map(|age| START_UP.saturating_sub(age));
    let end = Instant::now() + WATCH.max(youth.unwrap_or_default());
    loop {
        match filter_count(pid) {
            Some(count) if count > known => return true,
            Some(_) if Instant::now() < end => thread::sleep(POLL),
            _ => return false,
        }
    }
}

fn age(pid: u32) -> Option<Duration> {
    const START_TIME_AFTER_NAME: usize = 19;
    let stat = read(pid, "stat")?;
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(START_TIME_AFTER_NAME)?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let now = Duration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?).ok()?;
    Some(now.saturating_sub(TICK.mul_f64(ticks.parse::<u64>().ok()? as f64)))
}

/// The thread's name is in these files, and may be any bytes.
fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
