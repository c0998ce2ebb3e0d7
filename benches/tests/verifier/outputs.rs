//! Programs that have shorter equivalents which verifiers reject.

use std::fs;

use ebpf_ir::{KernelVersion, Object};
use ebpf_opt::{Level, Options, optimize};
use ebpf_opt_benches::in_repository;
use ebpf_opt_verify as kernel;
use ebpf_opt_walk::{Conditions, Program, Surroundings};

pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(in_repository("fixtures/promise").join(name).with_extension("o")).unwrap()
}

fn estimate(object: &[u8], kernel: KernelVersion) -> u64 {
    let object = Object::read(object).unwrap();
    let (surroundings, program) = (Surroundings::new(&object), object.programs().next().unwrap());
    let walk = Program::link(&object, &surroundings, program).walk(Conditions::new(kernel));
    assert_eq!(walk.failures, []);
    walk.processed
}

fn processed(object: &[u8]) -> u64 {
    let report = kernel::verify(object, &kernel::Options::new()).unwrap();
    let kernel::Verdict::Accepted(cost) = &report.programs[0].verdict else {
        panic!("{report:#?}")
    };
    cost.processed.into()
}

#[test]
#[ignore = "the newest kernels take all of these either way"]
fn in_guest_outputs_load_at_about_their_inputs_cost() {
    let kernel = crate::running_kernel();
    let mut names = vec![
        "helper_reads_bounded_key",
        "setting_read_twice",
        "narrow_costs_pruning",
        "loop_path_gets_shorter",
        "constant_stored_for_callee",
    ];
    names.extend((kernel >= KernelVersion::new(6, 4)).then_some("iterator_widens_index"));
    for name in names {
        let input = fixture(name);
        let (before, estimated) = (processed(&input), estimate(&input, kernel));
        assert!(
            estimated.abs_diff(before) <= before / 10,
            "{name}: estimated {estimated}, and took {before}"
        );
        let after = processed(&optimize(&input, &Options::new()).unwrap().bytes);
        assert!(after <= before + before / 4 + 200, "{name}: {before} became {after}");
    }
}

#[test]
fn the_least_is_given_up_and_reported() {
    for (name, function, pass) in
        [("narrow_costs_pruning", "walk", "narrow"), ("setting_read_twice", "match", "reuse")]
    {
        let input = fixture(name);
        let output = optimize(&input, &Options::new()).unwrap();
        let [back_off] = &output.report.back_offs[..] else { panic!("{:#?}", output.report) };
        assert_eq!(
            (&back_off.functions, &back_off.skipped),
            (&vec![function.to_owned()], &Some(vec![pass.to_owned()]))
        );
        assert!(output.report.slots_after <= output.report.slots_before);
    }
}

#[test]
fn no_level_costs_any_series_much_more() {
    for name in ["setting_read_twice", "loop_path_gets_shorter", "helper_reads_bounded_key"] {
        let input = fixture(name);
        for level in [Level::Speed, Level::Size] {
            let output = optimize(&input, &Options::new().level(level)).unwrap().bytes;
            for kernel in [1, 12, 18].map(|minor| KernelVersion::new(6, minor)) {
                let before = estimate(&input, kernel);
                assert!(
                    estimate(&output, kernel) <= before + before / 4 + 200,
                    "{name} on {kernel}"
                );
            }
        }
    }
}

#[test]
fn code_that_the_objects_own_settings_switch_off_is_walked_too() {
    let report = optimize(&fixture("gated"), &Options::new()).unwrap().report;
    let programs = Vec::from_iter(report.back_offs.iter().map(|back_off| &*back_off.program));
    assert_eq!(programs, ["by_setting", "by_field", "by_version", "after_loop"]);
}

#[test]
fn what_no_verifier_checks_is_kept_too() {
    let output = optimize(&fixture("unseen"), &Options::new().level(Level::Size)).unwrap();
    let object = Object::read(&output.bytes).unwrap();
    let code =
        |name| object.functions[object.function_named(name).unwrap()].lift().unwrap().to_string();
    assert!(!code("count").contains("lock"), "{}", code("count"));
    assert!(code("raw_time").contains("*(u8 *)"), "{}", code("raw_time"));
    assert!(code("reset").contains("*(u64 *)"), "{}", code("reset"));
    assert_eq!(object.sections[object.section_named(".bss").unwrap()].align, 8);
}
