//! Ordinary C must load as it is written, and give what it gives natively.

use std::sync::LazyLock;

use ebpf_opt::Options;
use ebpf_opt_verify::testing;

use crate::support::*;

const COMPILERS: [&str; 3] = ["clang-14", "clang-19", "clang-22"];
/// Set it to try each program with each compiler, and not with one.
const ALL: &str = "EBPF_OPT_ALL_COMPILERS";

/// The name of each build, with its results for the seeds 1, 2 and 3.
fn builds() -> Vec<(String, Vec<u64>)> {
    let results = std::fs::read_to_string(format!("{FIXTURES}/ordinary/results")).unwrap();
    let mut builds = Vec::new();
    for (index, line) in results.lines().enumerate() {
        let (name, results) = line.split_once(' ').unwrap();
        let results = Vec::from_iter(results.split(' ').map(|it| it.parse().unwrap()));
        let compilers = COMPILERS.iter().map(|compiler| format!("{name}.{compiler}"));
        // A guest tries all that was guarded for it.
        let is_tried = |(turn, name): &(usize, String)| match testing::in_guest() {
            true => {
                std::fs::exists(format!("{}/{name}", std::env::var(PREPARED).unwrap())).unwrap()
            }
            false => *turn == index % 3 || std::env::var_os(ALL).is_some(),
        };
        builds.extend(compilers.enumerate().filter(is_tried).map(|it| (it.1, results.clone())));
    }
    builds
}

/// The name and the guarded object of each build.
pub static GUARDED: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
    let guard = |name: &str| {
        let output = passing(&fixture(&format!("ordinary/{name}"))).guard(&Options::new());
        output.unwrap_or_else(|error| panic!("{name}: {error}")).bytes
    };
    let with_bytes =
        |(name, _): (String, _)| (name.clone(), prepared(&name).unwrap_or_else(|| guard(&name)));
    builds().into_iter().map(with_bytes).collect()
});

#[test]
fn kernel_agrees_with_native_builds() {
    need_kernel!();
    assert!(GUARDED.len() >= 14);
    for ((name, bytes), (_, results)) in GUARDED.iter().zip(builds()) {
        println!("{name}");
        let running = Running::of(bytes.clone());
        let result = |seed: u64| {
            let packet = [seed, 0].map(u64::to_ne_bytes).concat();
            let run = running.loaded.program("run").unwrap().run(&packet).unwrap();
            assert_eq!(run.verdict, XDP_TX, "{name}");
            word(&run.packet)
        };
        assert_eq!([1, 2, 3].map(result)[..], results, "{name}");
    }
}
