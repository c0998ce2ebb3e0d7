//! Forms an address where it is passed on, instead of keeping it in a saved register until then.
//!
//! ```text
//! r6 = r10
//! r6 += -16
//! call 5              call 5
//! r1 = r6             r1 = r10
//!                     r1 += -16
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use ebpf_ir::{AluOp, BlockId, Insn, Op, Operand, Reg, RegSet, Width};

use crate::unit::{Change, Unit};
use crate::webs::{FIXED, WebId};

/// The instructions that form an address in a saved register.
struct Address {
    block: BlockId,
    range: Range<usize>,
    /// The copies of it into arguments.
    copies: Vec<(BlockId, usize)>,
    /// How often instructions and branches name its web.
    mentions: usize,
}

/// How many instructions at the start of `insns` form an address. Each names its register once.
fn forms_address(insns: &[Insn]) -> Option<usize> {
    let reg = insns[0].op.pure_result().filter(|&reg| RegSet::CALLEE_SAVED.contains(reg))?;
    match (insns[0].op, insns.get(1).map(|insn| insn.op)) {
        (Op::Wide { .. }, _) => Some(1),
        (first, Some(Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Imm(_) })) => {
            (first == Op::mov(reg, Reg::R10) && dst == reg).then_some(2)
        }
        _ => None,
    }
}

fn addresses(unit: &Unit) -> BTreeMap<WebId, Address> {
    let mut addresses = BTreeMap::new();
    for (id, block) in unit.cfg().blocks() {
        for index in 0..block.insns.len() {
            if let Some(length) = forms_address(&block.insns[index..]) {
                let range = index..index + length;
                let web = unit.webs().of(id)[range.end - 1].regs[0];
                addresses
                    .insert(web, Address { block: id, range, copies: Vec::new(), mentions: 0 });
            }
        }
    }
    addresses.remove(&FIXED);
    if addresses.is_empty() {
        return addresses;
    }
    for (id, block) in unit.cfg().blocks() {
        for (index, operands) in unit.webs().of(id)[..=block.insns.len()].iter().enumerate() {
            let is_passed = block.insns.get(index).is_some_and(|insn| insn.op.as_copy().is_some())
                && operands.regs[1] == FIXED
                && !unit.order().in_loop(id);
            for web in operands.regs.into_iter().filter(|&web| web != FIXED) {
                if let Some(address) = addresses.get_mut(&web) {
                    address.mentions += 1;
                    address.copies.extend(is_passed.then_some((id, index)));
                }
            }
        }
    }
    addresses
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let mut addresses = addresses(unit);
    addresses.retain(|_, it| it.copies.len() == 1 && it.mentions == it.range.len() + 1);
    let mut edits = Vec::new();
    for Address { block, range, copies, .. } in addresses.values() {
        let (place, index) = copies[0];
        let copy = unit.cfg()[place].insns[index];
        let moved =
            unit.cfg()[*block].insns[range.clone()].iter().map(|&Insn { mut op, .. }| {
                op.visit_named_regs(|reg, _| {
                    *reg = copy.op.pure_result().filter(|_| *reg != Reg::R10).unwrap_or(*reg)
                });
                Insn { op, ..copy }
            });
        edits.push((place, index..index + 1, Vec::from_iter(moved)));
        edits.push((*block, range.clone(), Vec::new()));
    }
    edits.sort_by_key(|(block, range, _)| std::cmp::Reverse((*block, range.start)));
    unit.edit(|cfg, _| {
        edits.into_iter().for_each(|(block, range, new)| _ = cfg[block].insns.splice(range, new));
        if addresses.is_empty() { Change::Nothing } else { Change::Instructions }
    });
    addresses.len()
}
