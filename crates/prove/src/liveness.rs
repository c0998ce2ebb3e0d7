//! Which registers some path reads before it sets them.

use std::collections::{BTreeMap, BTreeSet};

use crate::function::CAST;
use crate::isa::{Atomic, Op, Operand, Wide};
use crate::shape::successors;
use crate::signatures::signature;

/// `r1` to `r5`, as a bit for each.
pub const ARGUMENTS: u64 = 0b11_1110;
const CLOBBERED: u64 = ARGUMENTS | 1;

/// Those of `registers` that are read from `start` on. `arguments` has the letters of each callee.
pub fn read_from(
    code: &[Op],
    start: usize,
    registers: u64,
    arguments: &BTreeMap<u32, String>,
) -> u64 {
    let bit = |reg: u8| 1u64 << reg;
    let of = |operand| if let Operand::Reg(reg) = operand { bit(reg) } else { 0 };
    let passed =
        |letters: &str| (1..).zip(letters.bytes()).filter(|l| l.1 != b'-').map(|l| bit(l.0)).sum();
    let (mut read, mut visited, mut pending) = (0, BTreeMap::new(), vec![(start, registers)]);
    while let Some((at, intact)) = pending.pop() {
        let seen: &mut u64 = visited.entry(at).or_default();
        let Some(&op) = code.get(at).filter(|_| intact & !*seen != 0) else { continue };
        *seen |= intact;
        let (reads, sets) = match op {
            Op::Alu { op, dst, src, .. } => {
                (of(src) | if op.reads_destination() { bit(dst) } else { 0 }, bit(dst))
            }
            Op::Swap { dst, .. } => (bit(dst), 0),
            Op::LoadWide { dst, .. } => (0, bit(dst)),
            Op::Load { dst, from, .. } => (bit(from.base), bit(dst)),
            Op::Store { to, src } => (bit(to.base) | of(src), 0),
            Op::Atomic { op, at, src } => {
                (bit(at.base) | bit(src) | u64::from(op == Atomic::CompareExchange), 0)
            }
            Op::LoadPacket { index, .. } => (index.map_or(0, bit), CLOBBERED),
            Op::Branch { left, right, .. } => (bit(left) | of(right), 0),
            Op::Helper(number) => (passed(signature(number)), CLOBBERED),
            Op::Kfunc(CAST) => (passed(".."), CLOBBERED),
            Op::Kfunc(key) => {
                (arguments.get(&(key as u32)).map_or(ARGUMENTS, |l| passed(l)), CLOBBERED)
            }
            Op::Exit => (bit(0), 0),
            Op::Goto(_) | Op::MayGoto(_) | Op::Call(_) => (0, 0),
        };
        read |= reads & intact;
        pending.extend(successors(code, at).into_iter().map(|next| (next, intact & !sets)));
    }
    read
}

/// The keys of the callees whose result `code` may read, or hand to a helper as a callback's.
pub fn used_results(code: &[Op], arguments: &BTreeMap<u32, String>) -> BTreeSet<i32> {
    let used = |(at, op): (usize, &Op)| match *op {
        Op::Kfunc(key) => (read_from(code, at + 1, 1, arguments) != 0).then_some(key),
        Op::LoadWide { value: Wide::Function(key), .. } => Some(key as i32),
        _ => None,
    };
    code.iter().enumerate().filter_map(used).collect()
}
