//! The Redis example against redis-server. Both listen at once, and the rounds alternate.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ebpf_opt_benches::in_repository;
use ebpf_opt_verify::isolated;

use crate::guarded;
use crate::network::{INTERFACE, confine, run, spread, with_pair};
use crate::servers::{Server, build, connect, encode};

const ROUNDS: usize = 5;
const CONNECTIONS: usize = 50;
const KEYS: usize = 10_000;
const VALUE_BYTES: usize = 32;
const PORTS: [u16; 2] = [7001, 7000];
/// The unit of /proc/stat.
const TICK_MICROSECONDS: f64 = 10_000.0;

#[derive(Clone, Copy)]
struct Load {
    host: &'static str,
    port: u16,
    command: &'static str,
    pipeline: usize,
    requests: usize,
}

/// Returns requests per second.
type Client = fn(Load) -> Result<f64>;

fn redis_benchmark(Load { host, port, command, pipeline, requests }: Load) -> Result<f64> {
    let flags = format!("-c {CONNECTIONS} -r {KEYS} -d {VALUE_BYTES} -n {requests} -P {pipeline}");
    let report = run(&format!("redis-benchmark -h {host} -p {port} {flags} -t {command} --csv"));
    let rate = report.lines().last().and_then(|line| line.split('"').nth(3)?.parse().ok());
    rate.with_context(|| format!("no rate in {report}"))
}

/// Sends such requests with two system calls each. redis-benchmark makes more, and costs more than
/// either server.
fn light_client(load: Load) -> Result<f64> {
    let value = "x".repeat(VALUE_BYTES);
    let request = |index: usize| {
        let number = format!("{:012}", index * 7919 % KEYS);
        match load.command {
            "SET" => encode(&["SET", &format!("key:{number}"), &value]),
            "GET" => encode(&["GET", &format!("key:{number}")]),
            _ => encode(&[
                "ZADD",
                "myzset",
                &(index * 31 % 9973).to_string(),
                &format!("element:{number}"),
            ]),
        }
    };
    let reply = match load.command {
        "SET" => "+OK\r\n".to_owned(),
        "GET" => format!("${VALUE_BYTES}\r\n{value}\r\n"),
        _ => ":0\r\n".to_owned(),
    };
    let batch = |first| Vec::from_iter((first..first + load.pipeline).flat_map(request));
    // Each member comes up with several scores, so that ZADD moves it.
    let batches = Vec::from_iter((0..4 * KEYS).step_by(load.pipeline).map(batch));
    let (mut batches, mut replies) =
        (batches.iter().cycle(), reply.repeat(load.pipeline).into_bytes());
    let mut send = |mut stream: &TcpStream| stream.write_all(batches.next().expect("it cycles"));
    let streams = Vec::from_iter((0..CONNECTIONS).map(|_| connect(load.host, load.port)));
    let start = Instant::now();
    streams.iter().try_for_each(&mut send)?;
    for mut stream in streams.iter().cycle().take(load.requests / load.pipeline) {
        stream.read_exact(&mut replies)?;
        ensure!(
            replies[0] == reply.as_bytes()[0] && replies.ends_with(b"\r\n"),
            "a reply is wrong"
        );
        send(stream)?;
    }
    Ok(load.requests as f64 / start.elapsed().as_secs_f64())
}

/// The busy time of `cpu1`, or with `cpu` of all processors.
fn busy_microseconds(processor: &str) -> Result<f64> {
    let table = fs::read_to_string("/proc/stat")?;
    let row = table.lines().find_map(|line| line.strip_prefix(processor)?.strip_prefix(' '));
    let ticks = row.context("two processors are needed")?.split_whitespace().map(str::parse);
    let ticks = ticks.collect::<Result<Vec<f64>, _>>()?;
    // User, nice, system, interrupts and soft interrupts.
    Ok([0, 1, 2, 5, 6].map(|column| ticks[column]).iter().sum::<f64>() * TICK_MICROSECONDS)
}

fn is_idle() -> Result<bool> {
    let before = busy_microseconds("cpu")?;
    thread::sleep(Duration::from_millis(100));
    Ok(busy_microseconds("cpu")? - before <= 2.0 * TICK_MICROSECONDS)
}

/// The rate, and the processor's time per request.
fn round(client: Client, load: Load, processor: &str) -> Result<[f64; 2]> {
    let before = busy_microseconds(processor)?;
    let rate = client(load)?;
    Ok([rate, (busy_microseconds(processor)? - before) / load.requests as f64])
}

fn medians(rounds: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|figure| {
        let mut figures = Vec::from_iter(rounds.iter().map(|round| round[figure]));
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    })
}

fn compare(name: &str, client: Client, host: &'static str, processor: &str) -> Result<()> {
    for (pipeline, requests) in [(1, 32_000), (16, 256_000)] {
        for command in ["SET", "GET", "ZADD"] {
            let (mut rounds, mut was_idle) = ([Vec::new(), Vec::new()], true);
            for _ in 0..ROUNDS {
                for (rounds, port) in rounds.iter_mut().zip(PORTS) {
                    let load = Load { host, port, command, pipeline, requests };
                    rounds.push(round(client, load, processor)?);
                }
                // Priority cannot keep other work away, as kernel threads send the example's replies.
                was_idle = was_idle && is_idle()?;
            }
            let [[ours, our_time], [theirs, their_time]] = rounds.map(|it| medians(&it));
            let time = match was_idle {
                true => format!("{our_time:.1} / {their_time:.1} µs"),
                false => "the machine was busy".to_owned(),
            };
            let rates = format!("{ours:.0} / {theirs:.0} | {:.2}×", ours / theirs);
            println!("| {name} | {command} | {pipeline} | {rates} | {time} |");
        }
    }
    Ok(())
}

fn start(folder: &Path, host: &'static str) -> [Server; 2] {
    [Server::example(folder, "redis", host, PORTS[0], &[]), Server::redis(host, PORTS[1])]
}

/// Keeps this thread, and the packets that reach its device, on one processor.
fn settle(device: &str, processor: usize) {
    confine(&processor.to_string());
    let setting = format!("/sys/class/net/{device}/queues/rx-0/rps_cpus");
    // A new mount of sysfs shows this namespace's devices.
    let script = format!("mount -t sysfs sysfs /sys && echo {:x} >{setting}", 1 << processor);
    let status = Command::new("unshare").args(["--mount", "sh", "-c", &script]).status();
    assert!(status.is_ok_and(|status| status.success()), "cannot steer packets");
}

pub fn measure() -> Result<()> {
    let (folder, processors) = (tempfile::tempdir()?, thread::available_parallelism()?.get());
    let folder = folder.path();
    build(&in_repository(""), "redis", &guarded("redis")?.bytes, "-O2", folder);
    println!(
        "| Setting | Command | Pipeline | Per second, example / Redis | Ratio | CPU per request |"
    );
    println!("|---|---|--:|--:|--:|--:|");
    let serve = || {
        settle(INTERFACE, 1);
        start(folder, "10.0.0.1")
    };
    with_pair(serve, || {
        settle("client", 0);
        compare("Own core, light client", light_client, "10.0.0.1", "cpu1")?;
        compare("Own core, redis-benchmark", redis_benchmark, "10.0.0.1", "cpu1")
    })?;
    isolated(|| {
        spread(processors);
        let _servers = start(folder, "127.0.0.1");
        compare("Loopback, redis-benchmark", redis_benchmark, "127.0.0.1", "cpu")
    })?
}
