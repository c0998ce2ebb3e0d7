//! A loop's counters, and whether the verifier needs to know them.
//!
//! Linux 6.12 ends its walk of a `may_goto` loop once a round starts in a state that an earlier one
//! covers. A counter that starts at a known number never gives such a state. One that starts at an
//! unknown number does at once, but can no longer index anything except the heap.

use std::collections::HashMap;

use ebpf_ir::{
    Address, AluOp, BlockId, Cfg, Condition, Entity, Object, Op, Operand, ProgramType, Reg, RegSet,
    Relation, Size, Terminator,
};

use super::Loop;
use crate::bodies::Body;
use crate::kinds::{Instance, InstanceId, Role};
use crate::places::{Places, solve_backward};

/// The registers and slots whose next value is computed from their last.
pub(super) fn counters(cfg: &Cfg, shape: &Loop) -> (RegSet, Vec<(Address, Size)>) {
    let mut slots = Vec::new();
    for op in shape.ops(cfg) {
        // The verifier tracks only what is stored at the start of a slot.
        if let Op::Store { to, size, .. } = *op
            && to.frame_offset().is_some_and(|offset| offset % 8 == 0)
            && !slots.contains(&(to, size))
        {
            slots.push((to, size));
        }
    }
    slots.retain(|slot| counts(cfg, shape, Places::slot(slot.0)));
    (RegSet::WRITABLE.iter().filter(|&reg| counts(cfg, shape, reg.into())).collect(), slots)
}

fn counts(cfg: &Cfg, shape: &Loop, place: Places) -> bool {
    // The places that depend on its value at the header, and those that do so through arithmetic.
    let mut waiting = HashMap::from([(shape.header, (place, Places::EMPTY))]);
    for &block in &shape.blocks {
        let Some((mut derived, mut computed)) = waiting.remove(&block) else { continue };
        for op in cfg[block].insns.iter().map(|insn| &insn.op) {
            let (from, to) = Places::flow_of(op);
            let computes = matches!(op, Op::Alu { op, .. } if *op != AluOp::Mov);
            computed.set(to, from.overlaps(if computes { derived } else { computed }));
            derived.set(to, from.overlaps(derived));
        }
        for next in cfg[block].terminator.successors() {
            let known = waiting.entry(next).or_default();
            *known = (known.0 | derived, known.1 | computed);
        }
    }
    waiting.get(&shape.header).is_some_and(|(_, computed)| computed.overlaps(place))
}

/// At the start of each block, the numbers whose present bounds the verifier may need later.
pub(super) fn wanted_bounds(
    object: &Object,
    body: &Body,
    instance: &Instance,
    of_callee: impl Fn(InstanceId) -> Places,
) -> Vec<Places> {
    use ProgramType::*;
    let result_is_checked = match instance.role {
        Role::Called => false,
        Role::Callback(_) | Role::Detached => true,
        Role::Program => !object.program_type(instance.function).is_some_and(|ty| {
            matches!(ty, Xdp | SchedCls | SchedAct | SocketFilter | Syscall)
                || ty.has_scalar_context()
        }),
    };
    solve_backward(&body.cfg, &body.order, |id: BlockId, wanted: &[Places]| {
        let block = &body.cfg[id];
        let mut set = match block.terminator {
            Terminator::Exit if result_is_checked => Reg::R0.into(),
            Terminator::Branch { condition, taken, next } => {
                before_test(condition, true, wanted[taken.index()])
                    | before_test(condition, false, wanted[next.index()])
            }
            other => other.successors().fold(Places::EMPTY, |all, to| all | wanted[to.index()]),
        };
        for (index, insn) in block.insns.iter().enumerate().rev() {
            let (from, to) = Places::flow_of(&insn.op);
            let masks = matches!(insn.op, Op::Alu { op: AluOp::And, src: Operand::Imm(0..), .. });
            let is_wanted = set.overlaps(to) && !masks;
            set = set - to | if is_wanted { from } else { Places::EMPTY };
            if let Some(fact) = instance.facts.get(&(id, index)) {
                set |= fact.bounded;
                set |=
                    fact.callee.map_or(RegSet::EMPTY, |id| of_callee(id).regs() & insn.op.uses());
            }
        }
        set
    })
}

fn before_test(condition: Condition, outcome: bool, wanted: Places) -> Places {
    let holds = if outcome { Some(condition.relation) } else { condition.relation.negated() };
    match (holds, condition.right) {
        (Some(Relation::Lt | Relation::Le | Relation::Eq), Operand::Imm(_)) => {
            wanted - condition.left
        }
        _ if wanted.overlaps(condition.uses()) => wanted | condition.uses(),
        _ => wanted,
    }
}
