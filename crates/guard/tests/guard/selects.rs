//! Comparisons that choose an address take no branch, and choose as they did.

use ebpf_ir::Object;
use ebpf_opt::{Level, Options};

use crate::support::*;

#[test]
fn kernel_chooses_as_each_comparison_says() {
    need_kernel!();
    let relations = |[a, b]: [u64; 2], [x, y]: [i64; 2]| {
        [a == b, a != b, a > b, a >= b, a < b, a <= b, x > y, x >= y, x < y, x <= y, a & b != 0]
    };
    let wide = |pair: [u64; 2]| relations(pair, pair.map(|it| it as i64));
    let narrow = |pair: [u64; 2]| {
        relations(pair.map(|it| (it as u32).into()), pair.map(|it| (it as i32).into()))
    };
    let edges = [0, 1 << 31, 1 << 32, 1 << 63u64];
    let numbers = Vec::from_iter(
        edges.iter().flat_map(|it: &u64| [-2, -1, 0, 1].map(|step| it.wrapping_add_signed(step))),
    );
    let program = Running::new("selects");
    for (a, b) in numbers.iter().flat_map(|&a| numbers.iter().map(move |&b| (a, b))) {
        let (both, fixed) = ([a, b], [a, -2i64 as u64]);
        let holds = [wide(both), wide(fixed), narrow(both), narrow(fixed)].concat();
        let bits = holds.into_iter().fold(0, |bits, holds| bits << 1 | u64::from(holds));
        assert_eq!(program.call("related", a, b), bits, "{a:#x} {b:#x}");
    }
}

#[test]
fn only_a_small_size_keeps_the_branches() {
    let branches = |level| {
        let output = passing(&fixture("selects")).guard(&Options::new().level(level)).unwrap();
        let object = Object::read(&output.bytes).unwrap();
        let cfg = object.functions[object.programs().next().unwrap()].lift().unwrap();
        cfg.blocks().filter(|(_, block)| block.terminator.taken().is_some()).count()
    };
    assert!(branches(Level::Speed) + 40 <= branches(Level::Size));
}
