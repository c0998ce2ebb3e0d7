//! Which blocks the verifier walks whatever the loader decides.
//!
//! ```text
//! r1 = *(u8 *)(has_loop)    a read-only variable, a CO-RE value or a weak symbol's address
//! if r1 == 0 goto past      a guard: the verifier follows one edge only
//! call bpf_loop             not certain
//! past: ...                 certain again, since both edges lead here
//! ```
//!
//! This only words warnings, so it takes one pass and ignores what loops carry round.

use std::collections::BTreeMap;

use super::facts::Facts;
use crate::dataflow::{Domain, Forward};
use crate::{
    AluOp, BlockId, Cfg, Dominators, Entity, FuncId, Op, Operand, Order, Place, Reg, Terminator,
    Wide,
};

/// Finding where the edges of guards meet can take quadratic time, so a larger function has none.
const MAX_BLOCKS: usize = 20_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Value {
    Constant,
    /// A number that the loader decides.
    Setting,
    SettingAddress,
    Context,
    #[default]
    Other,
}

impl Value {
    /// What comes of two values, at a join or in arithmetic.
    fn with(self, other: Value) -> Value {
        use Value::*;
        match (self, other) {
            (Constant, Setting) | (Setting, Constant) => Setting,
            _ if self == other => self,
            _ => Other,
        }
    }
}

#[derive(Clone, Default, PartialEq)]
struct Values {
    regs: [Value; 11],
    /// The spills that are not [`Value::Other`], by frame offset.
    spills: BTreeMap<i16, Value>,
}

impl Domain for Values {
    fn join(&mut self, other: &Values) {
        self.regs.iter_mut().zip(other.regs).for_each(|(own, other)| *own = own.with(other));
        self.spills.retain(|offset, own| {
            *own = own.with(other.spills.get(offset).copied().unwrap_or_default());
            *own != Value::Other
        });
    }
}

impl Values {
    fn of(&self, operand: impl Into<Operand>) -> Value {
        match operand.into() {
            Operand::Reg(reg) => self.regs[reg.index()],
            Operand::Imm(_) => Value::Constant,
            Operand::Core(_) => Value::Setting,
        }
    }

    fn apply(&mut self, facts: &Facts, op: Op) {
        use Value::*;
        let result = match op {
            Op::Alu { op: AluOp::Mov, src, .. } => self.of(src),
            Op::Alu { dst, src, .. } => match (self.of(dst), self.of(src)) {
                (SettingAddress, Constant | Setting) => SettingAddress,
                (left, right) => left.with(right),
            },
            Op::Neg { dst: src, .. } | Op::Swap { dst: src, .. } | Op::SignExtend { src, .. } => {
                self.of(src)
            }
            Op::Wide { value: Wide::Int(_), .. } => Constant,
            Op::Wide { value: Wide::Core(_), .. } => Setting,
            Op::Wide { value: Wide::Symbol { symbol, .. }, .. } => {
                match facts.object.symbols[symbol].place {
                    _ if facts.is_read_only(symbol) => SettingAddress,
                    Place::Undefined
                        if facts.object.symbols[symbol].binding == crate::Binding::Weak =>
                    {
                        Setting
                    }
                    _ => Other,
                }
            }
            Op::Load { from, .. } if self.of(from.base) == SettingAddress => Setting,
            Op::Load { from, .. } => {
                from.frame_offset().and_then(|at| self.spills.get(&at).copied()).unwrap_or_default()
            }
            Op::Store { to, src, .. } => {
                match (to.frame_offset(), self.of(src)) {
                    (Some(at @ -512..0), value) if value != Other && at % 8 == 0 => {
                        _ = self.spills.insert(at, value)
                    }
                    (Some(at), _) => _ = self.spills.remove(&at),
                    (None, _) => {}
                }
                Other
            }
            _ => Other,
        };
        op.defs().iter().for_each(|reg| self.regs[reg.index()] = result);
    }
}

pub(super) struct Walk {
    /// The blocks that no guard keeps from the verifier.
    pub certain: Vec<BlockId>,
    pub stores_immediate_to_context: bool,
}

impl Walk {
    pub fn new(facts: &Facts, function: FuncId, cfg: &Cfg, order: &Order) -> Walk {
        let mut entry = Values::default();
        if facts.object.is_program(function) {
            entry.regs[Reg::R1.index()] = Value::Context;
        }
        let (mut is_guard, mut stores_to_context) =
            (vec![false; cfg.block_bound()], vec![false; cfg.block_bound()]);
        Forward::once(cfg, order, cfg.entry(), entry).sweep(cfg, order.blocks(), |id, values| {
            for insn in &cfg[id].insns {
                if let Op::Store { to, src: Operand::Imm(_), .. } = insn.op {
                    stores_to_context[id.index()] |= values.of(to.base) == Value::Context;
                }
                values.apply(facts, insn.op);
            }
            if let Terminator::Branch { condition, .. } = cfg[id].terminator {
                is_guard[id.index()] =
                    values.of(condition.left).with(values.of(condition.right)) == Value::Setting;
            }
        });
        let certain = match order.blocks().len() <= MAX_BLOCKS && is_guard.contains(&true) {
            true => past_guards(cfg, &is_guard),
            false => order.blocks().to_vec(),
        };
        let stores_immediate_to_context = certain.iter().any(|id| stores_to_context[id.index()]);
        Walk { certain, stores_immediate_to_context }
    }
}

/// The blocks that are reached if each guard leads straight to where its edges meet.
fn past_guards(cfg: &Cfg, is_guard: &[bool]) -> Vec<BlockId> {
    let (meetings, mut seen) = (Dominators::to_exit(cfg), vec![false; cfg.block_bound()]);
    let (mut certain, mut pending) = (Vec::new(), vec![cfg.entry()]);
    while let Some(id) = pending.pop() {
        if std::mem::replace(&mut seen[id.index()], true) {
            continue;
        }
        certain.push(id);
        if is_guard[id.index()] {
            pending.extend(meetings.nearest(id));
        } else {
            pending.extend(cfg[id].terminator.successors());
        }
    }
    certain
}
