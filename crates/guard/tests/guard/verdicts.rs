//! What a cancelled run returns to each hook.

use ebpf_opt::guard::{Guard, OnCancel};
use ebpf_opt::{ErrorKind, Level, Options};
use ebpf_opt_verify::{Verdict, testing};

use crate::support::*;

type Pair = [i32; 2];

/// Each program with its `pass` and its `drop`, and the least and the most that its hook takes.
const HOOKS: [(&str, Pair, Option<Pair>); 24] = [
    ("at_tcx", [-1, 2], None),
    ("at_tcx_alias", [-1, 2], None),
    ("at_netkit", [-1, 2], None),
    ("at_ingress", [1, 0], Some([0, 1])),
    ("at_egress", [1, 0], Some([0, 3])),
    ("at_bind", [1, 0], Some([0, 3])),
    ("at_recvmsg", [1, 1], Some([1, 1])),
    ("at_release", [1, 1], Some([0, 1])),
    ("at_sysctl", [1, 0], Some([0, 1])),
    ("at_getsockopt", [1, 0], Some([0, 1])),
    ("at_sockops", [1, 1], Some([0, 1])),
    ("at_lookup", [1, 0], Some([0, 1])),
    ("at_netfilter", [1, 0], Some([0, 1])),
    ("at_fentry", [0, 0], Some([0, 0])),
    ("at_iterator", [0, 0], Some([0, 1])),
    ("at_session", [0, 0], Some([0, 1])),
    ("at_void_cgroup", [1, 1], Some([1, 1])),
    ("at_lsm_cgroup", [1, 0], Some([0, 1])),
    ("at_void_lsm", [0, 0], None),
    ("at_audit", [0, 0], Some([0, 1])),
    ("at_skipcap", [0, 0], Some([0, 1])),
    ("at_flow_match", [1, 0], Some([0, 1])),
    ("at_prctl", [-38, -1], Some([-4095, 0])),
    ("at_open", [0, -1], Some([-4095, 0])),
];

fn unoptimized() -> Options {
    Options::new().level(Level::Off)
}

#[test]
fn pass_and_drop_are_each_hooks_own() {
    let bytes = fixture("verdicts");
    for (column, choice) in [OnCancel::Pass, OnCancel::Drop].into_iter().enumerate() {
        let output = Guard::new(&bytes).on_cancel(choice).guard(&unoptimized()).unwrap();
        let programs = &output.report.guarding.programs;
        let found = Vec::from_iter(programs.iter().map(|it| (&*it.name, it.on_cancel)));
        assert_eq!(found, HOOKS.map(|(name, verdicts, _)| (name, verdicts[column])));
    }
}

#[test]
fn a_number_that_the_verifier_would_reject_is_refused() {
    for (name, _, allowed) in HOOKS {
        let bytes = only("verdicts", name);
        for number in allowed.into_iter().flat_map(|[least, most]| [least - 1, most + 1]) {
            let guard = Guard::new(&bytes).on_cancel_of(name, OnCancel::Return(number));
            let error = guard.guard(&unoptimized()).map(|output| output.report).unwrap_err();
            assert_eq!(error.program_without_verdict(), Some(name), "{error}");
        }
    }
    let for_all = |name| {
        Guard::new(&only("verdicts", name)).on_cancel(OnCancel::Return(7)).guard(&unoptimized())
    };
    assert!(for_all("at_ingress").unwrap_err().to_string().contains("takes only 0 to 1"));
    assert_eq!(for_all("at_fentry").unwrap().report.guarding.programs[0].on_cancel, 0);
}

#[test]
fn kernel_takes_every_verdict_that_guard_does() {
    need_kernel!();
    let bytes = fixture("verdicts");
    let at_end = |end: usize| {
        HOOKS.iter().fold(Guard::new(&bytes), |guard, (name, _, allowed)| {
            guard.on_cancel_of(*name, OnCancel::Return(allowed.map_or(7, |it| it[end])))
        })
    };
    let with = |choice| Guard::new(&bytes).on_cancel(choice);
    for guard in [at_end(0), at_end(1), with(OnCancel::Pass), with(OnCancel::Drop)] {
        let output = guard.guard(&unoptimized()).unwrap();
        let report = ebpf_opt_verify::verify(&output.bytes, &Default::default()).unwrap();
        for program in &report.programs {
            // Not every kernel has every hook, or lets programs in.
            let is_optional = !testing::in_guest() || program.name == "at_flow_match";
            let is_absent = is_optional && !matches!(program.verdict, Verdict::Rejected(_));
            let verdict = &program.verdict;
            assert!(verdict.is_accepted() || is_absent, "{}: {verdict}", program.name);
        }
    }
}

#[test]
fn a_heap_program_that_decides_something_needs_a_verdict() {
    let error = Guard::new(&fixture("list")).guard(&unoptimized()).unwrap_err();
    assert_eq!((error.kind(), error.program_without_verdict()), (ErrorKind::Usage, Some("serve")));
    for (name, program) in [("pointers", "heapless"), ("addresses", "indexed_by_argument")] {
        assert!(Guard::new(&only(name, program)).guard(&unoptimized()).is_ok(), "{program}");
    }
}
