//! The memcached example.

use std::thread;

use ebpf_opt_verify::attach::generic_xdp;

use crate::expiry::{BUCKETS, bucket, expire};
use crate::network::{INTERFACE, SERVER, count, memcaslap, run, with_pair};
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
    let cache = Running::new("memcached");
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
        ("set colour", "CLIENT_ERROR bad command line format\r\n"),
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
    let cache = Running::new("memcached");
    let (heap, root) = (cache.heap(), cache.variable("cache"));
    let serve = || generic_xdp(cache.loaded.program("serve").unwrap(), INTERFACE);
    let slap = || memcaslap("-T 1 -c 4 -x 20000 --verify=1");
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
