//! One program for each thing that the walk rejects, and a twin that it takes. Kernels must agree on both.

use ebpf_ir::{KernelVersion, Object};
use ebpf_opt_verify as kernel;
use ebpf_opt_walk::{Conditions, Fault, Program, Surroundings};

use crate::programs::program;

/// An XDP [`program`] in which `@` stands for what is wrong, or for what is right.
struct Case {
    fault: Fault,
    code: &'static str,
    wrong: &'static str,
    right: &'static str,
    privileged: bool,
}

const fn case(fault: Fault, code: &'static str, wrong: &'static str, right: &'static str) -> Case {
    Case { fault, code, wrong, right, privileged: true }
}

#[rustfmt::skip]
const CASES: &[Case] = &[
    case(Fault::UncheckedNull, "LOOK_UP; @; r1 = *(u8 *)(r0 + 0)", "", "if r0 == 0 goto out"),
    case(Fault::UnboundedIndex, "LOOK_UP; if r0 == 0 goto out; @; r0 += r6; r1 = *(u8 *)(r0 + 0)", "", "r6 &= 63"),
    case(Fault::OutOfBounds, "LOOK_UP; if r0 == 0 goto out; if r6 > @ goto out; r0 += r6; r1 = *(u8 *)(r0 + 0)", "64", "63"),
    case(Fault::NotAPointer, "LOOK_UP; if r0 @ 0 goto out; r1 = *(u8 *)(r0 + 0)", "!=", "=="),
    case(Fault::UnboundedSize,
        "r7 = r1; LOOK_UP; if r0 == 0 goto out; @; if r6 == 0 goto out; r6 |= 1; r1 = r7; r2 = 0; r3 = r0; r4 = r6; call 189",
        "", "r6 &= 31"),
    case(Fault::EmptyBuffer, "r7 = r1; LOOK_UP; if r0 == 0 goto out; r6 &= 31; @; r1 = r7; r2 = 0; r3 = r0; r4 = r6; call 189", "", "r6 += 1"),
    case(Fault::UncheckedPacket,
        "r2 = *(u32 *)(r1 + 0); r3 = *(u32 *)(r1 + 4); r4 = r2; r4 += 14; if r4 > r3 goto out; r0 = *(u8 *)(r2 + @)", "14", "13"),
    case(Fault::UncheckedPacket,
        "r2 = *(u32 *)(r1 + 0); r3 = *(u32 *)(r1 + 4); r4 = r2; r4 += 14; if r4 > r3 goto out; r5 = *(u8 *)(r2 + 0); @; r0 = *(u8 *)(r2 + 0)",
        "r2 += r5", ""),
    case(Fault::MovedContext, "@; r0 = *(u32 *)(r1 + 12)", "r1 += 4", ""),
    case(Fault::PointerArithmetic, "r2 = r10; r2 @ -8", "&=", "+="),
    case(Fault::PartialPointer, "*(u64 *)(r10 - 8) = r1; r2 = *(@ *)(r10 - 8)", "u32", "u64"),
    case(Fault::EscapingStack, "r1 = r10; r1 += -8; call fn1; goto out | r0 = 0; *(u64 *)(r1 + 0) = @; exit", "r1", "r0"),
    case(Fault::EscapingStack, "r1 = r10; r1 += -8; call fn1; goto out | r0 = @; exit", "r1", "0"),
    case(Fault::MisalignedStack, "*(u32 *)(r10 - @) = 0", "6", "8"),
    case(Fault::UnsetRegister, "call 7; r0 = @", "r1", "r0"),
    case(Fault::EndlessLoop, "call 7; r6 = r0; top:; @; if r6 > 7 goto top", "r0 = 0", "r6 >>= 8"),
    case(Fault::StackTooDeep, "*(u64 *)(r10 - 256) = 0; call fn1; goto out | *(u64 *)(r10 - @) = 0; r0 = 0; exit", "264", "256"),
    case(Fault::TooManyBranches, "r6 = 0; top:; call 7; if r0 == 0 goto out; r6 += 1; if r6 < @ goto top", "8200", "100"),
    Case { privileged: false, ..case(Fault::UnsetStack, "@; r0 = *(u64 *)(r10 - 8)", "*(u32 *)(r10 - 8) = 0", "*(u64 *)(r10 - 8) = 0") },
    Case { privileged: false, ..case(Fault::NeedsPrivilege, "LOOK_UP; if r0 == 0 goto out; *(u64 *)(r0 + 0) = @", "r0", "r6") },
    Case { privileged: false, ..case(Fault::OverwrittenSpill, "*(u64 *)(r10 - 8) = @; r2 = r10; r2 += -8; r1 = sym0 ll; call 1", "r1", "0") },
    Case { privileged: false, ..case(Fault::UnmaskedIndex, "LOOK_UP; if r0 == 0 goto out; r6 &= @; r0 += r6", "127", "63") },
];

impl Case {
    fn object(&self, filling: &str) -> Object {
        program("xdp", &self.code.replace('@', filling))
    }

    fn walk(&self, filling: &str, kernel: KernelVersion) -> Option<Fault> {
        let object = self.object(filling);
        let (surroundings, program) =
            (Surroundings::new(&object), object.programs().next().unwrap());
        let conditions = Conditions { privileged: self.privileged, ..Conditions::new(kernel) };
        Program::link(&object, &surroundings, program)
            .walk(conditions)
            .rejection()
            .map(|failure| failure.fault)
    }
}

#[test]
fn the_walk_names_each_fault() {
    for kernel in
        [(5, 10), (6, 1), (6, 12), (6, 18)].map(|(major, minor)| KernelVersion::new(major, minor))
    {
        for case in CASES {
            let found = [case.wrong, case.right].map(|filling| case.walk(filling, kernel));
            assert_eq!(found, [Some(case.fault), None], "{} on {kernel}", case.code);
        }
    }
}

#[test]
#[ignore = "the newest kernels take some of these"]
fn in_guest_the_kernel_agrees() {
    for case in CASES {
        let options = kernel::Options::new().low_capabilities(!case.privileged);
        let is_accepted = |filling| {
            let report = kernel::verify(&case.object(filling).write().unwrap(), &options).unwrap();
            report.programs[0].verdict.is_accepted()
        };
        assert_eq!([case.wrong, case.right].map(is_accepted), [false, true], "{}", case.code);
    }
}

/// Tracing each test back to the loop's start would take hours.
#[test]
fn a_loop_without_checkpoints_is_walked_to_the_limit() {
    let code = "call 7; r6 = r0; r6 &= 0xffff; r6 |= 0x400000; top:; r6 += 0x1000000; if r6 & 0x400000 goto top";
    let object = program("xdp", code);
    let (surroundings, id) = (Surroundings::new(&object), object.programs().next().unwrap());
    let conditions = Conditions::new(KernelVersion::new(6, 1));
    let walk = Program::link(&object, &surroundings, id).walk(conditions);
    assert_eq!(walk.rejection().map(|failure| failure.fault), Some(Fault::TooMuchWork));
}

#[test]
fn a_narrow_store_over_a_guess_needs_no_privilege() {
    let code = "LOOK_UP; if r0 == 0 goto out; r1 = *(u64 *)(r0 + 0); *(u64 *)(r10 - 16) = r1; *(u8 *)(r10 - 16) = 0";
    let mut object = program("xdp", code);
    // As in bare bytecode, nothing is known of the map.
    let maps = object.section_named("maps").unwrap();
    object.sections[maps] = ebpf_ir::Section::data("maps", vec![0; 40]);
    let (surroundings, id) = (Surroundings::new(&object), object.programs().next().unwrap());
    let conditions = Conditions { privileged: false, ..Conditions::new(KernelVersion::new(6, 1)) };
    assert_eq!(Program::link(&object, &surroundings, id).walk(conditions).failures, []);
}

#[test]
fn only_linux_6_18_holds_a_large_sum_against_an_index() {
    let code = "LOOK_UP; if r0 == 0 goto out; r1 = r6; r1 += 0x60000000; r1 &= 63; r0 += r1";
    let case = case(Fault::LeftoverOffset, code, "", "");
    let faults = [(6, 12), (6, 18), (7, 3)]
        .map(|(major, minor)| case.walk("", KernelVersion::new(major, minor)));
    assert_eq!(faults, [None, Some(case.fault), None]);

    let options = ebpf_opt::Options::new().privileged(true);
    let fitted = ebpf_opt::fit::Fit::new(&case.object("").write().unwrap()).fit(&options).unwrap();
    assert_eq!(Vec::from_iter(fitted.report.changes.iter().map(|it| it.remedy)), ["forget-sum"]);
}
