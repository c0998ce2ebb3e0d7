//! The few constants that a function can return.
//!
//! Ranges would not do: a filter that returns 0 or 7 never returns 3.

use ebpf_ir::dataflow::{Domain, Forward};
use ebpf_ir::helpers::Helper;
use ebpf_ir::{AluOp, BlockId, Cfg, Op, Operand, Order, Reg, Terminator};

const MAX_CONSTANTS: usize = 8;

/// The values that a register may hold, in order. None stands for any.
type Values = Option<Vec<u64>>;

#[derive(Clone, Default, PartialEq)]
struct Registers([Values; Reg::COUNT]);

impl Domain for Registers {
    fn join(&mut self, other: &Registers) {
        let differing = self.0.iter_mut().zip(&other.0).filter(|(a, b)| a != b);
        differing.for_each(|(a, b)| *a = union(a, b));
    }
}

fn gather(values: impl Iterator<Item = u64>) -> Values {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values.dedup();
    (values.len() <= MAX_CONSTANTS).then_some(values)
}

fn union(one: &Values, other: &Values) -> Values {
    gather(one.as_ref()?.iter().chain(other.as_ref()?).copied())
}

fn pairs(registers: &Registers, left: &Values, right: Operand) -> Option<Vec<(u64, u64)>> {
    let (left, right) = match right {
        Operand::Reg(reg) => (left.as_ref()?, registers.0[reg.index()].as_deref()?),
        Operand::Imm(imm) => (left.as_ref()?, &[imm as u64][..]),
        Operand::Core(_) => return None,
    };
    Some(left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b))).collect())
}

fn step(registers: &mut Registers, op: &Op) {
    let result = match *op {
        Op::Alu { op, width, dst, src } => {
            let left = if op == AluOp::Mov { &Some(vec![0]) } else { &registers.0[dst.index()] };
            let pairs = pairs(registers, left, src);
            pairs.and_then(|pairs| gather(pairs.into_iter().map(|(a, b)| op.apply(width, a, b))))
        }
        _ => op.as_constant().map(|(_, value)| vec![value]),
    };
    op.defs().iter().for_each(|reg| registers.0[reg.index()] = None);
    if let Some(dst) = op.pure_result() {
        registers.0[dst.index()] = result;
    }
}

/// The [`verdicts`] of the runs in which the call that is instruction `index` of `block` returns 0.
pub(crate) fn verdicts_after_success(cfg: &Cfg, block: BlockId, index: usize) -> Option<Vec<i32>> {
    let mut cfg = cfg.clone();
    cfg[block].insns[index].op = Op::mov(Reg::R0, 0);
    // A verdict is often set just ahead of the call, so the walk begins with the whole block.
    cfg.layout.insert(0, block);
    verdicts(&cfg)
}

/// The 32-bit verdicts at the function's exits, unless they are many or unknown.
pub(crate) fn verdicts(cfg: &Cfg) -> Option<Vec<i32>> {
    verdicts_by(cfg, step)
}

/// Whether the verdicts are a few constants, none of which waits in a register while other code runs.
pub(crate) fn has_plain_verdicts(cfg: &Cfg) -> bool {
    let step = |registers: &mut Registers, op: &Op| match op {
        Op::Call { callee, .. } if callee.helper().is_none_or(Helper::calls_back) => {
            *registers = Registers::default()
        }
        _ => step(registers, op),
    };
    verdicts_by(cfg, step).is_some()
}

fn verdicts_by(cfg: &Cfg, step: impl Fn(&mut Registers, &Op)) -> Option<Vec<i32>> {
    let (order, mut found) = (Order::new(cfg), Some(Vec::new()));
    let transfer = |id: BlockId, registers: &mut Registers| {
        cfg[id].insns.iter().for_each(|insn| step(registers, &insn.op));
        if cfg[id].terminator == Terminator::Exit {
            found = union(&found, &registers.0[0]);
        }
    };
    let refine = |id: BlockId, is_taken, registers: &Registers| {
        let Terminator::Branch { condition, .. } = cfg[id].terminator else {
            return Some(registers.clone());
        };
        let goes_here = |(a, b)| condition.relation.holds(condition.width, a, b) == is_taken;
        let pairs = pairs(registers, &registers.0[condition.left.index()], condition.right);
        pairs.is_none_or(|pairs| pairs.into_iter().any(goes_here)).then(|| registers.clone())
    };
    let mut forward = Forward::assuming(cfg, &order, Registers::default());
    forward.sweep_refining(cfg, order.blocks(), transfer, refine);
    Some(found?.into_iter().map(|value| value as i32).collect())
}
