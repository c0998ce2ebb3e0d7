//! The cache at XDP against memcached, on the same kind of veth pair and with the same clients.

use std::net::UdpSocket;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use ebpf_opt::guard::{CONTROL_MAP, HEAP_MAP, Heap};
use ebpf_opt_verify::attach::generic_xdp;

use crate::network::{INTERFACE, SERVER, count, memcaslap, spread, with_pair};
use crate::servers::Server;
use crate::{expiry, guarded};

const SECONDS: u64 = 2;
const ROUNDS: usize = 3;
const KEYS: usize = 10_000;
const FRAME: [u8; 8] = [0, 0, 0, 0, 0, 1, 0, 0];

/// Gets per second from a client that keeps this many under way, and checks each answer.
fn plain_client(window: usize) -> Result<f64> {
    let (socket, mut reply) = (UdpSocket::bind("10.0.0.2:0")?, [0; 1500]);
    socket.connect(SERVER)?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    let request = |text: String| [&FRAME, text.as_bytes()].concat();
    for key in 0..KEYS {
        let set = request(format!("set {key:032} 0 0 32\r\n{key:032}\r\n"));
        // The server may still be starting.
        let attempt = |_| {
            let answer = socket.send(&set).and_then(|_| socket.recv(&mut reply));
            answer.inspect_err(|_| thread::sleep(Duration::from_millis(50))).is_ok()
        };
        ensure!((0..40).any(attempt), "the server does not answer");
    }
    let gets =
        Vec::from_iter((0..KEYS).map(|key| request(format!("get {:032}\r\n", key * 7919 % KEYS))));
    let (mut gets, mut answered, start) = (gets.iter().cycle(), 0, Instant::now());
    while start.elapsed().as_secs() < SECONDS {
        gets.by_ref().take(window).try_for_each(|get| socket.send(get).map(drop))?;
        for _ in 0..window {
            let length = socket.recv(&mut reply)?;
            answered += usize::from(length == 92 && reply[14..46] == reply[53..85]);
        }
    }
    Ok(answered as f64 / start.elapsed().as_secs_f64())
}

/// The hits per second of each client.
fn clients(processors: usize) -> Result<[f64; 3]> {
    spread(processors);
    let on_each_processor = |window| {
        thread::scope(|scope| {
            let clients =
                Vec::from_iter((0..processors).map(|_| scope.spawn(move || plain_client(window))));
            clients
                .into_iter()
                .map(|client| client.join().expect("it does not panic"))
                .sum::<Result<f64>>()
        })
    };
    let plain = [on_each_processor(1)?, on_each_processor(32)?];
    let flags = format!("--udp -T {processors} -c {} -t {SECONDS}s", processors * 8);
    let report = memcaslap(&flags);
    let hits = count(&report, "cmd_get") - count(&report, "get_misses");
    Ok([hits as f64 / SECONDS as f64, plain[0], plain[1]])
}

fn at_xdp(bytes: &[u8], processors: usize) -> Result<[f64; 3]> {
    let loaded = ebpf_opt_verify::load(bytes, &Default::default())?;
    let heap = Heap::map(loaded.map(CONTROL_MAP)?, loaded.map(HEAP_MAP)?)?;
    let (heap, cache, program) = (&heap, heap.variable(bytes, "cache")?, loaded.program("serve")?);
    let rates = thread::scope(|scope| {
        let (_running, stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                expiry::expire(heap, cache, now).expect("the heap is sound");
            }
        });
        with_pair(|| generic_xdp(program, INTERFACE), || clients(processors))
    });
    ensure!(heap.control().cancellations() == 0, "the cache was cancelled");
    rates
}

pub fn measure() -> Result<()> {
    let (bytes, processors) = (guarded("memcached")?.bytes, thread::available_parallelism()?.get());
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let memcached = || {
            spread(processors);
            Server::memcached("10.0.0.1", 11211, processors)
        };
        let theirs = with_pair(memcached, || clients(processors))?;
        rounds.push((at_xdp(&bytes, processors)?, theirs));
    }
    println!("| Client | XDP, hits a second | memcached | Ratio |\n|---|--:|--:|--:|");
    let names = ["memcaslap, 90% gets", "one get at a time", "32 gets at a time"];
    for (client, name) in names.into_iter().enumerate() {
        let mut rates =
            Vec::from_iter(rounds.iter().map(|(ours, theirs)| (ours[client], theirs[client])));
        rates.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        let (ours, theirs) = rates[ROUNDS / 2];
        println!("| {name} | {ours:.0} | {theirs:.0} | {:.1}× |", ours / theirs);
    }
    Ok(())
}
