use std::fs;

use ebpf_opt_verify::testing::has_kernel;
use ebpf_opt_verify::{Failure, Options, ProgramType, Report, Verdict, verify, verify_raw};

use crate::fixture;

fn mixed(options: &Options) -> Report {
    verify(&fixture("verify/mixed_verdicts.o"), options).unwrap()
}

fn verdict<'a>(report: &'a Report, program: &str) -> &'a Verdict {
    &report.program(program).unwrap().verdict
}

#[test]
fn one_failure_hides_no_other_program() {
    if !has_kernel() {
        return;
    }
    let report = mixed(&Options::new());
    let Verdict::Rejected(failure) = verdict(&report, "unchecked") else { panic!("{report:#?}") };
    assert!(failure.reason.starts_with("invalid access to packet"), "{}", failure.reason);
    assert!(failure.log.contains("*(u8 *)(r1 +0)"), "{}", failure.log);
    assert_eq!(
        failure.source.as_ref().unwrap().to_string(),
        "./src/mixed_verdicts.c:11: return *first & 3;"
    );
    assert!(verdict(&report, "optional_check").is_accepted());
    assert!(matches!(verdict(&report, "homeless"), Verdict::Unverifiable(_)));
}

#[test]
fn costs_cover_subprograms() {
    if !has_kernel() {
        return;
    }
    let report = verify(&fixture("callbacks.o"), &Options::new()).unwrap();
    let cost = verdict(&report, "census").cost().unwrap();
    assert!(cost.processed > 40 && cost.jit_bytes > 200 && cost.total_states > 0, "{cost:?}");
    // The program's own frame has 24 bytes, and a callback's 8.
    assert!(cost.stack_depth >= 32, "{cost:?}");
}

#[test]
fn load_time_values_reach_the_verifier() {
    if !has_kernel() {
        return;
    }
    let report = mixed(&Options::new().set("checked", 0).set("absent", 1));
    let before = mixed(&Options::new());
    let regressed: Vec<_> = report.regressions(&before).map(|program| &program.name).collect();
    assert_eq!(regressed, ["optional_check"]);
    assert_eq!(report.unknown_variables, ["absent"]);
}

#[test]
fn low_capabilities_are_stricter_and_do_not_last() {
    if !has_kernel() {
        return;
    }
    let low = mixed(&Options::new().low_capabilities(true));
    assert!(matches!(verdict(&low, "privileged"), Verdict::Rejected(_)));
    let low = verify(&fixture("tail_calls.o"), &Options::new().low_capabilities(true)).unwrap();
    assert!(verdict(&low, "on_ipv4").is_accepted());
    assert!(verdict(&mixed(&Options::new()), "privileged").is_accepted());
}

#[test]
fn objects_for_other_loaders_verify() {
    if !has_kernel() {
        return;
    }
    for (object, program, program_type) in [
        ("verify/loader_choices.o", "local", ProgramType::XDP),
        ("verify/loader_choices.o", "untyped", ProgramType::XDP),
        ("legacy.o", "account", ProgramType::SOCKET_FILTER),
    ] {
        let report = verify(&fixture(object), &Options::new().only(program)).unwrap();
        let [only] = &report.programs[..] else { panic!("{report:#?}") };
        assert!(only.verdict.is_accepted(), "{report:#?}");
        assert_eq!(only.program_type, Some(program_type));
        assert!(!report.assumptions.is_empty());
    }
}

#[test]
fn programs_of_several_types_may_name_one_program_array() {
    if !has_kernel() {
        return;
    }
    let report = verify(&fixture("verify/two_types.o"), &Options::new()).unwrap();
    for program in &report.programs {
        assert_eq!(program.verdict.is_accepted(), program.name != "bad_result", "{report:#?}");
    }
    assert!(report.assumptions[0].contains("on_sample, on_other_sample"), "{report:#?}");
    assert!(verdict(&report, "bad_result").to_string().contains("R0"), "{report:#?}");
}

#[test]
fn a_program_that_reads_xdp_metadata_is_bound_to_a_device() {
    if !has_kernel() {
        return;
    }
    let report = verify(&fixture("verify/device_bound.o"), &Options::new()).unwrap();
    match verdict(&report, "hints") {
        Verdict::Accepted(_) => {
            let unchecked = verdict(&report, "unchecked").to_string();
            assert!(unchecked.starts_with("rejected: invalid access to packet"), "{unchecked}");
            assert!(report.assumptions[0].contains("binds hints"), "{report:#?}");
        }
        // A guest has no veth module, and a kernel before 6.3 no such kfunc.
        Verdict::Unverifiable(Failure { reason, .. }) => {
            assert!(reason.contains("veth") || reason.contains("rx_hash"), "{reason}");
        }
        Verdict::Rejected(failure) => panic!("{failure}"),
    }
}

#[test]
fn the_other_byte_order_is_unverifiable() {
    if !has_kernel() {
        return;
    }
    let report = verify(&fixture("packed.big-endian.o"), &Options::new()).unwrap();
    assert_eq!(
        verdict(&report, "reflect").to_string(),
        "unverifiable here: the object is for the other byte order"
    );
}

#[test]
fn a_fault_in_the_graph_is_a_rejection() {
    if !has_kernel() {
        return;
    }
    let (zero, exit) = ([0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]);
    let judge = |code: &[[u8; 8]]| {
        verify_raw(code.as_flattened(), ProgramType::XDP, &Options::new()).unwrap()
    };
    assert!(verdict(&judge(&[zero, exit]), "raw").is_accepted());
    assert_eq!(
        verdict(&judge(&[zero, exit, exit]), "raw").to_string(),
        "rejected: unreachable insn 2"
    );
    // A map and its value, by descriptor and by index, and a callback.
    for source in [1, 2, 5, 6, 4] {
        let load = [0x18, source << 4 | 1, 0, 0, 3, 0, 0, 0];
        let report = judge(&[load, [0; 8], zero, exit, zero, exit]);
        assert!(matches!(verdict(&report, "raw"), Verdict::Unverifiable(_)), "{report:?}");
    }
}

#[test]
#[ignore = "counts descriptors and pins, so it needs a guest to itself"]
fn nothing_is_left_behind() {
    let count =
        || ["/proc/self/fd", "/sys/fs/bpf"].map(|folder| fs::read_dir(folder).unwrap().count());
    let before = count();
    for name in ["xdp_ports.o", "legacy.o", "tail_calls.o", "verify/mixed_verdicts.o"] {
        verify(&fixture(name), &Options::new()).unwrap();
    }
    assert_eq!(count(), before);
}

#[test]
#[ignore = "not every host takes fentry programs"]
fn an_attach_target_can_be_supplied() {
    assert!(
        verdict(&mixed(&Options::new().attach_target("homeless", "vfs_read")), "homeless")
            .is_accepted()
    );
}
