//! Without `CAP_PERFMON`, Linux 6.1 and 6.12 also walk the edge of a branch that they have ruled out,
//! knowing nothing there of what was compared. Joining programs must not let them rule out more.

use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{Level, Options};
use ebpf_opt_verify::{self as verify, testing};

use crate::support::*;

const QUEUE: &str = "r7 = *(u32 *)(r1 + 16); r7 &= 255";
/// Uses `r7` as an index where the test of it allows that.
const MARK_IF_SMALL: &str =
    "if r7 > 1 goto out; r1 = sym1 ll; r1 += r7; *(u8 *)(r1 + 0) = 1; out:; r0 = 2; exit";

/// Both the input and what `rewrite` makes of it load, with and without the optimizer.
#[track_caller]
fn assert_still_loads(input: &[u8], rewrite: impl Fn(&Options) -> Vec<u8>) {
    let outputs = [Level::Off, Level::Speed].map(|level| rewrite(&Options::new().level(level)));
    for bytes in [input, &outputs[0], &outputs[1]] {
        let report = verify::verify(bytes, &verify::Options::new().low_capabilities(true)).unwrap();
        let failure = report.programs.iter().find_map(|program| program.verdict.failure());
        assert!(failure.is_none(), "{failure:#?}");
    }
}

fn assert_fuses(input: &[u8], members: &[&str]) {
    assert_still_loads(input, |options| chain_of(input, members).fuse(options).unwrap().bytes);
}

#[test]
#[ignore = "needs a guest"]
fn stock_an_earlier_member_decides_no_test_of_an_index() {
    if testing::in_guest() {
        let drops_small = format!("{QUEUE}; r0 = 1; if r7 < 10 goto out; r0 = 2; out:; exit");
        let marks = format!("{QUEUE}; r7 <<= 1; {MARK_IF_SMALL}");
        assert_fuses(&assembled(&[("xdp", "a", &drops_small), ("xdp", "b", &marks)]), &["a", "b"]);
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_a_search_decides_no_test_of_an_index() {
    if testing::in_guest() {
        let cases = String::from_iter((1..=8).map(|n| format!("if r3 == {} goto out; ", 10 * n)));
        let text = format!("{QUEUE}; r3 = r7; {cases}{MARK_IF_SMALL}");
        assert_fuses(&assembled(&[("xdp", "a", &text)]), &["a", "a"]);
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_a_verdict_of_netfilter_keeps_its_range() {
    if testing::in_guest() && !is_linux_6_1() {
        assert_fuses(&assembled(&[("netfilter", "a", "call 7; r0 = 1; exit")]), &["a", "a"]);
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_a_missed_tail_call_decides_no_test_of_its_index() {
    if testing::in_guest() {
        let entry = format!("{QUEUE}; r3 = r7; r2 = sym6 ll; call 12; {MARK_IF_SMALL}");
        let bytes = assembled(&[("xdp", "entry", &entry), ("xdp", "target", "r0 = 1; exit")]);
        let slots = [0, 1].map(|index| Slot::new("jumps", index, "target"));
        let inliner = slots.into_iter().fold(Inliner::new("in.o", &bytes), Inliner::slot);
        assert_still_loads(&bytes, |options| inliner.inline(options).unwrap().bytes);
    }
}
