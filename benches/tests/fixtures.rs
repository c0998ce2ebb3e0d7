//! The promise, on the fixtures: optimized at either level, each still loads and behaves the same,
//! on the running kernel and on 6.1 and 6.12.

use std::fs;

use ebpf_opt::compare::{self, Outcome};
use ebpf_opt::fuse::Member;
use ebpf_opt::{Level, Options, optimize};
use ebpf_opt_benches::in_repository;
use ebpf_opt_verify::{self as kernel, testing};

struct Case {
    name: String,
    old: Vec<u8>,
    /// One output for each level, or one for both.
    new: Vec<Vec<u8>>,
}

/// The fixtures that this kernel could load.
fn cases() -> Vec<Case> {
    let folder = in_repository("fixtures");
    let names = fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let lacks_v4 = kernel::kernel_release().starts_with("6.1.");
    let is_loadable = |name: &String| {
        name.ends_with(".o")
            && !name.contains(".big-endian.")
            && !(lacks_v4 && name.contains(".v4."))
    };
    let case = |name: String| {
        let old = fs::read(folder.join(&name)).unwrap();
        let levels = [Level::Speed, Level::Size].map(|level| Options::new().level(level));
        let mut new: Vec<_> =
            levels.iter().map(|options| optimize(&old, options).unwrap().bytes).collect();
        new.dedup();
        Case { name, old, new }
    };
    let cases: Vec<_> = names.filter(is_loadable).map(case).collect();
    assert!(cases.len() >= 20 && cases.iter().any(|case| case.new[0] != case.old));
    cases
}

#[test]
fn stock_kernels() {
    testing::on_stock_kernels(&["optimized_"], |command| command);
}

#[test]
fn optimized_fixtures_load_and_agree() {
    if !testing::has_kernel() {
        return;
    }
    for Case { name, old, new } in cases() {
        for low in [false, true] {
            let verify = |object| {
                kernel::verify(object, &kernel::Options::new().low_capabilities(low)).unwrap()
            };
            let before = verify(&old);
            let accepted =
                before.programs.iter().filter(|program| program.verdict.is_accepted()).count();
            assert!(low || accepted == before.programs.len(), "{name}: {before:#?}");
            for new in new.iter().filter(|_| accepted > 0) {
                let after = verify(new);
                assert_eq!(after.programs.len(), before.programs.len(), "{name}");
                let lost: Vec<_> = after.regressions(&before).collect();
                assert!(lost.is_empty(), "{name}, low capabilities {low}: {lost:#?}");
            }
        }
        for new in &new {
            match name.split('.').next() {
                // The kernel has no test run for a congestion control.
                Some("struct_ops") => {}
                Some("core") => assert_eq!(describe_task(&old), describe_task(new), "{name}"),
                _ => assert_same_on_packets(&name, &old, new),
            }
        }
    }
}

fn assert_same_on_packets(name: &str, old: &[u8], new: &[u8]) {
    let options =
        compare::Options::new().packets(if testing::in_guest() { 25 } else { 200 }).timed_loads(0);
    let report =
        compare::compare(Member::new(name, old), Member::new(name, new), &options).unwrap();
    assert_eq!(report.skipped, [], "{name}");
    assert!(
        report.programs.iter().all(|program| program.outcome == Outcome::Same),
        "{name}: {report:#?}"
    );
    assert!(
        report.programs.iter().any(|program| program.verdicts.len() > 1),
        "{name} was hardly run"
    );
}

/// What `core.c` finds out about this process.
fn describe_task(object: &[u8]) -> (u32, Vec<u8>) {
    let loaded = kernel::load(object, &kernel::Options::new()).unwrap();
    let run = loaded.programs()[0].run_with(kernel::Input::default()).unwrap();
    let found = loaded.variable("found").unwrap();
    assert_ne!(found[..4], [0; 4]);
    (run.verdict, found)
}
