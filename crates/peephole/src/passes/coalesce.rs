//! Renames registers so that moves become needless, and keeps spilled values in free registers.
//!
//! ```text
//! r6 = 2                      r0 = 2
//! *(u64 *)(r10 - 8) = r1
//! r2 = *(u64 *)(r10 - 8)
//! r6 += r2                    r0 += r1
//! r0 = r6
//! ```
//!
//! One register keeps all that the verifier knew of two, except where a move was there to give its
//! source an id; [`crate::webs`] does not count such a move as a copy.

use std::collections::BTreeMap;

use ebpf_ir::{AluOp, Insn, Op, Operand, Reg, RegSet, Size, Terminator};

use crate::fuel::Fuel;
use crate::unit::Unit;
use crate::webs::{FIXED, Operands, WebId, Webs};

/// Saving and restoring one more register costs as much as this many accesses to the stack.
const SAVE_COST: u32 = 2;

/// One side of a copy: a web, and its register unless it is a stack word.
type Side = (WebId, Option<Reg>);

struct Renamer<'a> {
    webs: &'a Webs,
    fuel: &'a Fuel,
    /// The new register of each web that gets one.
    names: Vec<Option<Reg>>,
    /// The webs that must stay where they now are for a move to go.
    is_settled: Vec<bool>,
    /// For each register, the stretches of code in which webs were moved into it. Conflicts name the
    /// registers that webs had to begin with, so two that move into one must not meet.
    taken: [BTreeMap<u32, u32>; Reg::COUNT],
}

impl Renamer<'_> {
    fn try_move(&mut self, id: WebId, reg: Reg) -> bool {
        let (web, taken) = (self.webs.webs[id as usize], &mut self.taken[reg.index()]);
        let is_free = id != FIXED
            && reg != Reg::R10
            && !self.is_settled[id as usize]
            && !web.conflicts.contains(reg)
            && taken.range(..=web.last).next_back().is_none_or(|(_, &last)| last < web.first)
            && self.fuel.take();
        if is_free {
            taken.insert(web.first, web.last);
            (self.names[id as usize], self.is_settled[id as usize]) = (Some(reg), true);
        }
        is_free
    }

    fn coalesce(&mut self, sides: [Side; 2]) {
        let [a, b] = sides.map(|(web, reg)| (web, self.names[web as usize].or(reg)));
        // The lower register is the better one to keep: it need not be saved, and encodes shorter.
        let attempts = if a.1 < b.1 { [(b, a), (a, b)] } else { [(a, b), (b, a)] };
        for ((moving, _), (staying, reg)) in attempts {
            if a.1 == b.1 || reg.is_some_and(|reg| self.try_move(moving, reg)) {
                self.is_settled[staying as usize] = true;
                return;
            }
        }
    }
}

fn sides(op: &Op, operands: &Operands) -> Option<[Side; 2]> {
    match *op {
        _ if !operands.is_copy => None,
        Op::Alu { dst, src, .. } => {
            Some([(operands.regs[0], src.reg()), (operands.regs[1], Some(dst))])
        }
        Op::Store { src, .. } => Some([(operands.regs[0], src.reg()), (operands.word?, None)]),
        Op::Load { dst, .. } => Some([(operands.word?, None), (operands.regs[1], Some(dst))]),
        _ => None,
    }
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, webs) = (unit.cfg(), unit.webs());
    let count = webs.webs.len();
    let mut renamer = Renamer {
        webs,
        fuel: unit.cx.fuel,
        names: vec![None; count],
        is_settled: vec![false; count],
        taken: Default::default(),
    };
    let insns = || cfg.blocks().flat_map(|(id, block)| block.insns.iter().zip(webs.of(id)));
    let (mut accesses, mut used, mut has_idle_copy) =
        (BTreeMap::<WebId, u32>::new(), RegSet::CALLER_SAVED, false);
    for (insn, operands) in insns() {
        used |= insn.op.defs();
        operands.word.into_iter().for_each(|word| *accesses.entry(word).or_default() += 1);
        if let Some(sides) = sides(&insn.op, operands) {
            has_idle_copy |= sides[0].1 == sides[1].1;
            renamer.coalesce(sides);
        }
    }
    let mut words = Vec::from_iter(accesses);
    words.sort_by_key(|&(_, accesses)| std::cmp::Reverse(accesses));
    for (word, accesses) in words {
        let candidates = if accesses > SAVE_COST { RegSet::WRITABLE } else { used };
        used |= candidates.iter().find(|&reg| renamer.try_move(word, reg));
    }
    let names = renamer.names;
    let rewrites =
        names.iter().flatten().count() + usize::from(has_idle_copy && unit.cx.fuel.take());
    if rewrites == 0 {
        return 0;
    }
    unit.edit_webs(|cfg, webs| {
        cfg.for_each_block(|id, block| {
            let mut operands = webs.of(id).iter().copied();
            block
                .insns
                .retain_mut(|insn| rename(insn, &operands.next().unwrap_or_default(), &names));
            if let (Terminator::Branch { condition, .. }, Some(operands)) =
                (&mut block.terminator, operands.next())
            {
                let [left, right] = operands.regs.map(|web| names[web as usize]);
                (condition.left, condition.right) =
                    (left.unwrap_or(condition.left), right.map_or(condition.right, Operand::Reg));
            }
        })
    });
    rewrites
}

/// Says whether the instruction is still needed.
fn rename(Insn { op, .. }: &mut Insn, operands: &Operands, names: &[Option<Reg>]) -> bool {
    let mut webs = operands.regs.into_iter();
    op.visit_named_regs(|reg, _| {
        *reg = webs.next().and_then(|web| names[web as usize]).unwrap_or(*reg)
    });
    match (*op, operands.word.and_then(|word| names[word as usize])) {
        (Op::Store { size: Size::B8, src, .. }, Some(home)) => *op = Op::mov(home, src),
        (Op::Store { src, .. }, Some(home)) => *op = Op::alu32(AluOp::Mov, home, src),
        (Op::Load { dst, .. }, Some(home)) => *op = Op::mov(dst, home),
        _ => {}
    }
    !(operands.is_copy && matches!(*op, Op::Alu { dst, src, .. } if src.reg() == Some(dst)))
}
