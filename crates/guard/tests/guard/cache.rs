//! The memcached example.

use std::io::Write;
use std::net::UdpSocket;
use std::thread;

use ebpf_opt_verify::attach::generic_xdp;
use fastrand::Rng;

use crate::expiry::{BUCKETS, bucket, expire};
use crate::network::{INTERFACE, SERVER, count, memcaslap, run, with_pair};
use crate::servers::{PATIENCE, Server, connect};
use crate::streams::*;
use crate::support::*;

const FRAME: [u8; 8] = [0x12, 0x34, 0, 0, 0, 1, 0, 0];
const NOW: u64 = 1_800_000_000;

/// The reply, which is empty if there is none.
fn ask(cache: &Running, request: &str) -> String {
    let packet = datagram(11211, &[&FRAME, request.as_bytes()].concat());
    let run = cache.loaded.program("serve").unwrap().run(&packet).unwrap();
    if run.verdict == XDP_DROP {
        return String::new();
    }
    assert_eq!((run.verdict, &run.packet[42..50]), (XDP_TX, &FRAME[..]));
    String::from_utf8(run.packet[50..].to_vec()).unwrap()
}

#[test]
fn kernel_cache_speaks_the_protocol_and_expires() {
    need_kernel!();
    let cache = Running::of(guarded_server("memcached"));
    let (heap, root) = (cache.heap(), cache.variable("cache"));
    assert_eq!(expire(&heap, root, NOW).unwrap(), 0);
    let long = format!("long 0 1000\r\n{}\r\n", "x".repeat(1000));
    for (request, reply) in [
        ("get colour\r\n", "END\r\n"),
        ("set colour 5 0 3\r\nred\r\n", "STORED\r\n"),
        ("get colour\r\n", "VALUE colour 5 3\r\nred\r\nEND\r\n"),
        ("set colour 6 0 6 noreply\r\nbl\r\nue\r\n", ""),
        ("get colour\r\n", "VALUE colour 6 6\r\nbl\r\nue\r\nEND\r\n"),
        (&format!("set {}", long.replacen(" 0", " 0 0", 1)), "STORED\r\n"),
        ("get long\r\n", &format!("VALUE {long}END\r\n")),
        ("delete long\r\n", "DELETED\r\n"),
        ("delete long\r\n", "NOT_FOUND\r\n"),
        ("set brief 0 10 1\r\nb\r\n", "STORED\r\n"),
        ("set dated 0 1800000020 1\r\nd\r\n", "STORED\r\n"),
        ("set past 0 -1 1\r\np\r\n", "STORED\r\n"),
        ("get past\r\n", "END\r\n"),
        ("set colour 0 0 9\r\nred\r\n", "CLIENT_ERROR bad data chunk\r\n"),
        ("set colour x 0 3\r\nred\r\n", "CLIENT_ERROR bad command line format\r\n"),
        ("set colour", "ERROR\r\n"),
        ("get none colour", "VALUE colour 6 6\r\nbl\r\nue\r\nEND\r\n"),
        ("flush_all\r\n", "ERROR\r\n"),
    ] {
        assert_eq!(ask(&cache, request), reply, "{request}");
    }
    for (seconds, freed, brief) in [(9, 1, "VALUE"), (10, 1, "END"), (19, 0, "END"), (20, 1, "END")]
    {
        assert_eq!(expire(&heap, root, NOW + seconds).unwrap(), freed, "{seconds}");
        assert!(ask(&cache, "get brief\r\n").starts_with(brief));
    }

    // As if the thread had been preempted in whichever bucket the key has.
    let held = Vec::from_iter((0..BUCKETS).map(|index| heap.lock(bucket(root, index)).unwrap()));
    assert_eq!(ask(&cache, "get colour\r\n"), "END\r\n");
    assert_eq!(ask(&cache, "set colour 0 0 1\r\nx\r\n"), "SERVER_ERROR busy\r\n");
    drop(held);
    assert!(ask(&cache, "get colour\r\n").starts_with("VALUE colour 6 6"));
    assert_eq!(heap.control().cancellations(), 0);
}

#[test]
fn real_clients_use_the_cache_over_a_veth_pair() {
    need_kernel!();
    let cache = Running::of(guarded_server("memcached"));
    let (heap, root) = (cache.heap(), cache.variable("cache"));
    let serve = || generic_xdp(cache.loaded.program("serve").unwrap(), INTERFACE);
    let slap = || memcaslap("--udp -T 1 -c 4 -x 20000 --verify=1");
    with_pair(serve, || {
        let report = slap();
        assert!(count(&report, "cmd_get") > 15_000 && count(&report, "cmd_set") > 1000, "{report}");
        assert_eq!(
            ["get_misses", "verify_misses", "verify_failed"].map(|it| count(&report, it)),
            [0; 3]
        );

        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("note"), "hello").unwrap();
        run(&format!(
            "memccp --udp --servers={SERVER} --basename --expire=5 {}/note",
            folder.path().display()
        ));
        assert_eq!(ask(&cache, "get note\r\n"), "VALUE note 0 5\r\nhello\r\nEND\r\n");

        // The thread shares the client's processor, and so is preempted again and again.
        let mut freed = 0;
        let report = thread::scope(|scope| {
            let client = scope.spawn(slap);
            while !client.is_finished() {
                freed += expire(&heap, root, NOW).unwrap();
            }
            client.join().unwrap()
        });
        assert_eq!(freed, 1, "only the note expires");
        assert_eq!((count(&report, "verify_failed"), heap.control().cancellations()), (0, 0));
    });
}

fn random_request(random: &mut Rng) -> Vec<u8> {
    let mut key = || format!("{}{}", "key".repeat(random.usize(..5)), random.u32(..10));
    let (key, other) = (key(), key());
    let longest = if random.u32(..50) == 0 { 70_000 } else { random.choice([3, 40, 900]).unwrap() };
    let data = Vec::from_iter((0..random.usize(..longest)).map(|_| random.u8(..)));
    let quiet = if random.u32(..8) == 0 { " noreply" } else { "" };
    let (flags, expiry) = (random.u32(..), random.choice([0, 0, 0, 9000, -1]).unwrap());
    let line = match random.u32(..100) {
        0..40 => {
            let line = format!("set {key} {flags:03} {expiry} {}{quiet}\r\n", data.len());
            return [line.as_bytes(), &data, b"\r\n"].concat();
        }
        40..70 => format!("get {key}"),
        70..85 => format!("get {key}  {other} {key}"),
        85..95 => format!("delete {key}{quiet}"),
        _ => {
            let odd = [
                "get",
                "",
                "nothing",
                "set k x 0 1",
                "set k 0 0",
                "set k 0 0 2\r\nabcd",
                "flush_all",
            ];
            random.choice(odd).unwrap().to_owned()
        }
    };
    format!("{line}\r\n").into_bytes()
}

#[test]
fn tcp_replies_are_those_of_memcached() {
    need_kernel!();
    with_example("memcached", |server| {
        let (reference, mut random) = (Server::memcached(LOOPBACK, 7000, 1), Rng::with_seed(3));
        let too_large = format!("set 0 0 0 2000000\r\n{}\r\nget 0\r\n", "x".repeat(2_000_000));
        for round in 0..scaled(200) {
            let batch =
                (0..random.choice([1, 8, 60]).unwrap()).flat_map(|_| random_request(&mut random));
            let mut batch = Vec::from_iter(batch);
            batch.extend(if round == 9 { too_large.as_bytes() } else { b"" });
            let expected = finish(&open(&reference), &batch);
            let stream = open(server);
            // The answer shows that the connection is the kernel's.
            (&stream).write_all(b"get none\r\n").unwrap();
            expect(&stream, b"END\r\n");
            send_in_pieces(&stream, &batch, &mut random);
            let found = finish(&stream, b"");
            assert!(
                found == expected,
                "{}\n{}\n{}",
                shown(&batch),
                shown(&found),
                shown(&expected)
            );
        }
    });
}

#[test]
fn tcp_clients_that_leave_halfway_leak_nothing() {
    need_kernel!();
    with_example("memcached", |server| {
        // The heap has room for fewer unfinished requests than this.
        for _ in 0..scaled(4500) {
            let mut stream = open(server);
            stream.write_all(b"get k\r\nset k 0 0 5\r\nab").unwrap();
            expect(&stream, b"END\r\n");
        }
        let mut stream = open(server);
        stream.write_all(b"add k 0 0 5\r\nget k\r\n").unwrap();
        expect(&stream, b"ERROR\r\n");
        without_user_space(server, || {
            stream.write_all(b"set k 1 0 2\r\nab\r\nget k\r\ndelete k\r\n").unwrap();
            expect(&stream, b"STORED\r\nVALUE k 1 2\r\nab\r\nEND\r\nDELETED\r\n");
        });
    });
}

#[test]
fn what_is_set_over_tcp_is_got_at_xdp() {
    need_kernel!();
    let folder = built("memcached");
    let serve = || Server::example(&folder, "memcached", "10.0.0.1", 11211, &["--xdp", INTERFACE]);
    with_pair(serve, || {
        let stored = finish(&connect("10.0.0.1", 11211), b"set colour 5 0 3\r\nred\r\n");
        assert_eq!(stored, b"STORED\r\n");
        let (socket, mut reply) = (UdpSocket::bind("10.0.0.2:0").unwrap(), [0; 100]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(&[&FRAME[..], b"get colour\r\n"].concat(), SERVER).unwrap();
        let length = socket.recv(&mut reply).unwrap();
        assert_eq!(&reply[FRAME.len()..length], b"VALUE colour 5 3\r\nred\r\nEND\r\n");

        let report = memcaslap("-T 1 -c 4 -x 5000 --verify=1");
        assert!(count(&report, "cmd_set") > 300, "{report}");
        assert_eq!(["get_misses", "verify_failed"].map(|it| count(&report, it)), [0; 2]);
    });
}
