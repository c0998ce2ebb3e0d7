//! Long jumps, arithmetic, diagrams that blow up, and the limits.

use ebpf_opt_seccomp::{Equivalence, Error, Method, Raw, Warning, describe, equiv, fuse};
use fastrand::Rng;

use crate::plain;
use crate::support::*;

/// Gives `count` scattered values of one argument an errno each.
pub fn scattered(seed: u64, count: u32, errnos: u32) -> Vec<Raw> {
    let mut rng = Rng::with_seed(seed);
    let case = |index| [jump(JEQ, rng.u32(..), 0, 1), ret(ERRNO | (1 + index % errnos))];
    let cases: Vec<_> = (0..count).flat_map(case).collect();
    on_number(39, &[&[ld_arg(0)], &cases[..], &[ret(ALLOW)]].concat())
}

fn product_is(value: u32, [left, right]: [u32; 2]) -> Vec<Raw> {
    let body = [
        ld_arg(left),
        TAX,
        ld_arg(right),
        op(MUL_X, 0),
        jump(JEQ, value, 0, 1),
        ret(ERRNO | 1),
        ret(ALLOW),
    ];
    on_number(39, &body)
}

/// Denies if two arguments share this bit. With many, a diagram must remember all of the first.
fn shares_bit(bit: u32) -> Vec<Raw> {
    let mask = 1 << bit;
    let body = [
        ld_arg(0),
        jump(JSET, mask, 0, 3),
        ld_arg(1),
        jump(JSET, mask, 0, 1),
        ret(ERRNO | bit),
        ret(ALLOW),
    ];
    on_number(39, &body)
}

#[test]
fn jumps_reach_beyond_255() {
    for errnos in [3, 700] {
        let (code, report) = fused(&[scattered(1, 700, errnos), scattered(2, 300, errnos)], 4000);
        assert!(
            report.proved && report.method == Method::Search && report.longest_path < 25,
            "{report:?}"
        );
        assert!(code.len() > 1000);
    }
}

#[test]
fn the_general_path_jumps_far_too() {
    let mut long = scattered(3, 400, 400);
    long.splice(4..4, [TAX, ld_arg(1), op(MUL_X, 0)]);
    let (code, report) = fused(&[on_number(5, &[ret(TRAP)]), long, product_is(6, [2, 3])], 2000);
    assert!(
        report.method == Method::General && code.iter().any(|insn| insn.code == JA && insn.k > 255)
    );
}

#[test]
fn a_result_that_is_too_long_is_refused_with_its_size() {
    let stack = [1, 2, 3].map(|seed| scattered(seed, 2000, 3));
    let Err(error @ Error::TooLong(size)) = fuse(&checked(&stack)) else { panic!() };
    assert!(
        (6000..8000).contains(&size) && error.to_string().contains(&format!("{size} instructions"))
    );
}

#[test]
fn a_stack_that_is_too_long_is_refused_before_any_work() {
    let stack = checked(&vec![vec![ret(ALLOW); 4096]; 9]);
    assert_eq!(fuse(&stack), Err(Error::StackSize(9 * 4096)));
    assert_eq!(fuse(&stack[..8]).unwrap().0.raw(), [ret(ALLOW)]);
    assert_eq!(fuse(&[]), Err(Error::NoFilter));
}

#[test]
fn arithmetic_on_one_word_is_seen_through() {
    // 3 * nr + 5 == 26, and nr / 4 == 5.
    let scaled = vec![LD_NR, op(0x24, 3), op(0x04, 5), jump(JEQ, 26, 0, 1), ret(TRAP), ret(ALLOW)];
    let divided = vec![LD_NR, op(0x34, 4), jump(JEQ, 5, 0, 1), ret(TRAP), ret(ALLOW)];
    let direct = vec![
        LD_NR,
        jump(JEQ, 7, 2, 0),
        jump(JGT, 23, 2, 0),
        jump(JGT, 19, 0, 1),
        ret(TRAP),
        ret(ALLOW),
    ];
    let stack = [scaled, divided];
    assert_eq!(equiv(&checked(&stack), &checked(&[direct])), Ok(Equivalence::Equivalent));
    assert_eq!(fused(&stack, 100).1.method, Method::Search);
}

#[test]
fn hard_arithmetic_slows_only_the_calls_that_reach_it() {
    let stack = [vec![product_is(35, [0, 1])], fixture("systemd-redis")].concat();
    let (code, report) = fused(&stack, 3000);
    assert!(report.proved && report.method == Method::General && code.len() < 400, "{report:?}");
    assert!(checked(std::slice::from_ref(&code))[0].run(&call(9, &[])).1 <= 20);
    assert_eq!(plain::verdict(&[code], &call(39, &[5, 7])), ERRNO | 1);
}

#[test]
fn a_diagram_that_blows_up_takes_the_general_path() {
    let stack: Vec<_> = (0..32).map(shares_bit).collect();
    let (code, report) = fused(&stack, 3000);
    assert!(report.proved && report.method == Method::General && code.len() < 400, "{report:?}");
    let description = describe(&checked(&stack)).unwrap();
    let getpid = &description.abis[0].calls[39].outcome;
    assert!(!getpid.exact && getpid.verdicts.len() == 33, "{getpid}");
}

/// Each branch doubles the values that X can have, so no walk of the paths ends.
fn countless_paths() -> Vec<Raw> {
    let round = |bit: u32| {
        [
            ld_arg(0),
            jump(JSET, 1 << bit, 0, 3),
            op(LD_K, 3u32.pow(bit / 2) << bit),
            op(ADD_X, 0),
            TAX,
        ]
    };
    let end = [ld_arg(1), jump(JEQ_X, 0, 0, 1), ret(ERRNO | 2), ret(ALLOW)];
    on_number(39, &(0..32).flat_map(round).chain(end).collect::<Vec<_>>())
}

#[test]
fn what_cannot_be_proved_is_said_to_be_and_stays_cached() {
    let (code, report) = fused(&[countless_paths(), on_number(5, &[ret(TRAP)])], 3000);
    assert!(!report.proved && matches!(report.warnings[..], [Warning::NotProved { .. }]));
    assert!(plain::is_cached(&[code], &call(0, &[])));
}

#[test]
fn equiv_claims_no_more_than_it_knows() {
    let compare = |first, second| equiv(&checked(&[first]), &checked(&[second])).unwrap();
    assert!(matches!(
        compare(product_is(35, [0, 1]), product_is(35, [1, 0])),
        Equivalence::Undecided { .. }
    ));
    assert!(matches!(
        compare(product_is(0, [0, 1]), product_is(0, [0, 2])),
        Equivalence::Different(_)
    ));
    assert!(matches!(compare(countless_paths(), vec![ret(ALLOW)]), Equivalence::Different(_)));
}

/// Uses all sixteen scratch words, `at_once` of them at a time.
fn hoards(at_once: usize) -> Vec<Raw> {
    let mut code = vec![ld_arg(0)];
    for slots in Vec::from_iter(0..16).chunks(at_once) {
        code.extend(slots.iter().flat_map(|&slot| [op(ST, slot), op(0x04, slot + 1)]));
        code.extend(slots.iter().flat_map(|&slot| [op(LDX_M, slot), op(ADD_X, 0)]));
    }
    [code, vec![op(AND, 0xfff), op(OR, ERRNO), RET_A]].concat()
}

#[test]
fn scratch_words_are_moved_to_make_room_for_the_verdict() {
    let other = on_number(5, &[ret(TRAP)]);
    assert_eq!(fused(&[hoards(16), other.clone(), hoards(15)], 300).1.method, Method::General);
    assert_eq!(fuse(&checked(&[other, hoards(16)])), Err(Error::NoScratch { filter: 1 }));
}

#[test]
fn the_deepest_terms_and_longest_chains_fit_a_threads_stack() {
    let deep = [
        vec![ld_arg(0)],
        [op(0x04, 1), op(0xa4, 5)].repeat(2000),
        vec![jump(JEQ, 9, 0, 1), ret(TRAP), ret(ALLOW)],
    ];
    fused(&[deep.concat(), on_number(5, &[ret(LOG)])], 20);
    let tests = (0..2000).flat_map(|value| [jump(JEQ, value, 0, 1), ret(TRAP)]);
    let chain: Vec<_> =
        product_is(0, [0, 1])[..7].iter().copied().chain(tests).chain([ret(ALLOW)]).collect();
    assert!(matches!(
        equiv(&checked(&[chain]), &checked(&[vec![ret(ALLOW)]])),
        Ok(Equivalence::Different(_))
    ));
}

#[test]
fn a_filter_that_is_too_long_for_the_kernel_is_shortened() {
    let rule =
        |request| [ld_arg(1), jump(JEQ, request, 0, 2), ret(ERRNO | 1), ld_arg(0), ld_arg(2)];
    let rules = Vec::from_iter((0..900).flat_map(|index| rule(0x7000 + 2 * index)));
    let long = on_number(16, &[&rules[..], &[ret(ALLOW)]].concat());
    assert!(long.len() > 4096 && fused(&[long], 500).0.len() <= 4096);
}
