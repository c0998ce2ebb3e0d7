//! What the walk holds against an output whose input it rejects too, since that may be the model's mistake.

use ebpf_ir::{KernelVersion, Object, Place, Section, Target};
use ebpf_opt::Options;
use ebpf_opt::guard::{Guard, OnCancel};
use ebpf_opt_benches::in_repository;
use ebpf_opt_walk::{Conditions, Fault, Objection, Original, Program, Surroundings};

use crate::programs::program;

/// Compares two XDP programs that differ in what `@` stands for.
fn objection(code: &str, fillings: [&str; 2], kernel: KernelVersion) -> Option<Objection> {
    let [input, output] = fillings.map(|filling| program("xdp", &code.replace('@', filling)));
    let surroundings = Surroundings::new(&input);
    let link =
        |object: &Object| Program::link(object, &surroundings, object.programs().next().unwrap());
    let target = Target { kernel, ..Target::default() };
    Original::new(&link(&input), target).objection(&link(&output))
}

#[test]
fn a_failure_of_the_input_hides_none_behind_it() {
    let kernel = KernelVersion::new(6, 1);
    for (fault, code, right, wrong) in [
        (
            Fault::OutOfBounds,
            "LOOK_UP; if r0 == 0 goto out; r1 = *(u8 *)(r0 + 64); r1 = *(u8 *)(r0 + @)",
            "63",
            "65",
        ),
        (
            Fault::UncheckedNull,
            "r2 = r10; r2 &= -8; LOOK_UP; @; r1 = *(u8 *)(r0 + 0)",
            "if r0 == 0 goto out",
            "",
        ),
        // These need privilege.
        (
            Fault::UnsetStack,
            "r0 = *(u64 *)(r10 - 16); *(u32 *)(r10 - 8) = 0; r0 = *(@ *)(r10 - 8)",
            "u32",
            "u64",
        ),
        (
            Fault::NeedsPrivilege,
            "r2 = 5; *(u64 *)(r10 - 16) = r2; *(u8 *)(r10 - 16) = 0; r0 = *(u8 *)(r10 - 24); LOOK_UP; if r0 == 0 goto out; *(u64 *)(r0 + 0) = @",
            "r6",
            "r0",
        ),
    ] {
        assert_eq!(objection(code, [right, right], kernel), None, "{code}");
        let failure = objection(code, [right, wrong], kernel).and_then(|it| it.failure);
        assert_eq!(failure.map(|it| it.fault), Some(fault), "{code}");
    }
}

#[test]
fn an_input_that_surely_needs_privilege_is_compared_only_with_it() {
    let code = "LOOK_UP; if r0 == 0 goto out; r1 = *(u8 *)(r10 - @); *(u64 *)(r0 + 0) = r0";
    assert_eq!(objection(code, ["4", "16"], KernelVersion::new(6, 1)), None);
}

#[test]
fn an_input_past_the_limit_still_shows_what_fails_before_it() {
    let code = "LOOK_UP; if r0 == 0 goto out; r1 = *(u8 *)(r0 + @); r6 = 0; top:; r6 += 1; if r6 < 600000 goto top";
    let found = objection(code, ["63", "64"], KernelVersion::new(6, 18)).and_then(|it| it.failure);
    assert_eq!(found.map(|it| it.fault), Some(Fault::OutOfBounds));
}

#[test]
fn a_loop_that_converges_in_neither_is_no_ground_to_rewrite() {
    let code = "r6 = 0; top:; may_goto out; r6 += 1; if r6 == @ goto out; goto top";
    let found = objection(code, ["9000000", "9000000"], KernelVersion::new(6, 18));
    assert_eq!(found.map(|it| it.failure), Some(None));
}

/// Its loops converge only if widening forgets a number whose link has changed.
#[test]
fn a_guarded_skip_list_converges() {
    let input = std::fs::read(in_repository("fixtures/guard/skip_list.o")).unwrap();
    let output = Guard::new(&input).on_cancel(OnCancel::Pass).guard(&Options::new()).unwrap();
    let object = Object::read(&output.bytes).unwrap();
    let surroundings = Surroundings::new(&object);
    for id in object.programs() {
        let conditions = Conditions::new(KernelVersion::new(6, 12));
        assert_eq!(Program::link(&object, &surroundings, id).walk(conditions).failures, []);
    }
}

#[test]
fn an_infrared_decoder_may_take_an_address_for_a_number() {
    let rejection = |section| {
        let mut object = program(section, "r1 = sym3 ll; r1 <<= 32");
        let data = object.sections.push(Section::data(".data", vec![0; 4]));
        let mut symbol = object.symbols.values().next().unwrap().clone();
        (symbol.name, symbol.size) = ("margin".to_owned(), 4);
        symbol.place = Place::Section { section: data, offset: 0 };
        object.symbols.push(symbol);
        let (surroundings, id) = (Surroundings::new(&object), object.programs().next().unwrap());
        let walk = Program::link(&object, &surroundings, id)
            .walk(Conditions::new(KernelVersion::new(6, 1)));
        walk.rejection().map(|failure| failure.fault)
    };
    assert_eq!(["lirc_mode2/raw", "xdp"].map(rejection), [None, Some(Fault::PointerArithmetic)]);
}
