//! Fuel, verdicts, and what a cancelled run gives back.

use std::fs;
use std::net::{TcpListener, TcpStream};

use ebpf_opt::guard::{Cancellation, Guard, OnCancel};
use ebpf_opt_verify::{isolated, testing};

use crate::network::run;
use crate::support::*;

fn spin(rounds: u64) -> u64 {
    (1..=rounds).rev().fold(0, |sum: u64, round| sum.wrapping_mul(3).wrapping_add(round))
}

fn nested(a: u64, b: u64) -> u64 {
    (1..=a).map(|a| spin(b + a % 2) ^ spin(b + a % 2 + 1)).fold(0, u64::wrapping_add)
}

#[test]
fn kernel_runs_unbounded_loops_without_a_heap() {
    need_kernel!();
    for options in each_way() {
        let loops = Running::with("loops", &options);
        assert_eq!(loops.call("plain", 27, 0), 111);
        assert_eq!(loops.call("first_few", 27, 0), 41 + 111);
        assert_eq!(loops.call("nested", 5, 9), nested(5, 9));
        assert_eq!(loops.call("five_arguments", 27, 4), 2 + 3 * 4 + 1 + 111);
        assert_eq!(loops.call("global", 27, 6), 111 + 8);
        assert_eq!(loops.call("from_the_end", 27, 5), 111 + 5);
        assert_eq!(loops.call("configured", 3, 0), 7 * 3);
        assert_eq!(loops.call("searched", 0, 5), 5 + 5);
        assert_eq!(loops.call("callback", 9, 100), 100 + (6..=9).map(collatz).sum::<u64>());
        assert_eq!(loops.call("either_callback", 9, 1), (6..=9).map(collatz).sum::<u64>());
        assert_eq!(loops.call("either_callback", 9, 0), 1 + 2 + 3);
        assert_eq!(
            loops.call("indexed", 5, 200),
            (0..200).map(|i| collatz(5 + i % 64)).sum::<u64>()
        );
        let count = (0..600_000).fold(1, |a: u64, i| a.wrapping_mul(31).wrapping_add(i));
        assert_eq!(loops.call("long_count", 1, 0), count);
        assert_eq!(loops.control().cancelled(), None);

        loops.control().set_fuel(1000).unwrap();
        let endless = [
            ("plain", 0),
            ("nested", 0),
            ("five_arguments", 0),
            ("global", 0),
            ("callback", 2),
            ("either_callback", 2),
        ];
        for (count, (program, a)) in (1..).zip(endless) {
            assert_eq!(loops.try_call(program, a, 1), Err(XDP_PASS), "{program}");
            assert_eq!(loops.control().cancellations(), count, "{program}");
            assert!(matches!(
                loops.control().cancelled(),
                Some(Cancellation::OutOfFuel { line: 1.. })
            ));
            // The flag is still set, and the program runs all the same.
            assert!(loops.try_call(program, 7, 1).is_ok(), "{program}");
            loops.control().clear();
        }
        // All the functions of a run burn the same fuel: here 9 + 10 * (49 + 50) + 5 * 2 units,
        // less up to three for each entry to a loop that was unrolled.
        loops.control().set_fuel(1010).unwrap();
        assert_eq!(loops.try_call("nested", 10, 50), Ok(nested(10, 50)));
        loops.control().set_fuel(1009 - 20 * 3).unwrap();
        assert_eq!(loops.try_call("nested", 10, 50), Err(XDP_PASS));
    }
}

#[test]
fn kernel_accepts_and_returns_each_hooks_verdict() {
    need_kernel!();
    let original = fixture("hooks");
    let cases = [(None, [2, 0, u32::MAX, 1]), (Some(OnCancel::Drop), [1, 2, 0, 0])];
    for (choice, verdicts) in cases {
        let guard = choice.into_iter().fold(Guard::new(&original).fuel(10), Guard::on_cancel);
        let bytes = guard.guard(&Default::default()).unwrap().bytes;
        let report = ebpf_opt_verify::verify(&bytes, &Default::default()).unwrap();
        for program in
            report.programs.iter().filter(|it| testing::in_guest() || it.name != "at_lsm")
        {
            assert!(program.verdict.is_accepted(), "{}: {}", program.name, program.verdict);
        }
        for (name, verdict) in
            ["at_xdp", "at_tc", "at_socket", "at_cgroup_skb"].iter().zip(verdicts)
        {
            let loaded =
                ebpf_opt_verify::load(&bytes, &ebpf_opt_verify::Options::new().only(*name))
                    .unwrap();
            let run = loaded.program(name).unwrap().run(&datagram(1, &[0; 20])).unwrap();
            assert_eq!(run.verdict, verdict, "{name}");
        }
    }
}

/// The references that the kernel counts for the connected sockets of this thread's namespace.
fn socket_references() -> u64 {
    let table = fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
    let count = |line: &str| line.split_whitespace().nth(10).unwrap().parse::<u64>().unwrap();
    table.lines().skip(1).map(count).sum()
}

#[test]
fn kernel_releases_what_a_cancelled_run_holds() {
    need_kernel!();
    for options in each_way() {
        let holding = Running::with("holding", &options);
        holding.control().set_fuel(1000).unwrap();
        let test = || {
            run("ip link set lo up");
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (_server, far) = listener.accept().unwrap();
            let ports = u64::from(client.peer_addr().unwrap().port()) << 16 | u64::from(far.port());
            let (before, deeper) = (socket_references(), |n| 2 * collatz(n) + 1);
            assert_eq!(holding.call("no_loop", 0, ports), 1);
            for (program, b, result) in [
                ("sockets", ports, deeper(deeper(6))),
                ("socket_each_round", ports, 4 + (6..=9).map(collatz).sum::<u64>()),
                ("reservation", 0, deeper(6)),
                ("dynptr", 0, deeper(6)),
                ("spin_lock", 0, collatz(6)),
                ("object", 0, deeper(6)),
                ("iterator", 1, 1 + 2 * collatz(6)),
                ("section", 0, collatz(6)),
                ("in_callback", 0, collatz(6)),
            ] {
                assert_eq!(holding.try_call(program, 0, b), Err(XDP_PASS), "{program}");
                assert_eq!(holding.try_call(program, 6, b), Ok(result), "{program}");
                // A timer of the handshake may give up its own reference meanwhile.
                assert!(socket_references() <= before, "{program}");
            }
        };
        isolated(test).unwrap();
        assert_eq!(holding.control().cancellations(), 9);
    }
}
