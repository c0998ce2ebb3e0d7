//! The numbers whose bounds the verifier needs, and which must therefore not be hidden from it.

use std::cell::Cell;

use ebpf_ir::dataflow::{Backward, Forward};
use ebpf_ir::{
    AluOp, BlockId, Callee, Cfg, Condition, Insn, Loop, Object, Op, Operand, Order, ProgramType,
    Reg, Relation, Terminator, kfuncs,
};

use crate::bodies::{Bodies, Body};
use crate::kinds::{Analysis, Instance, InstanceId, Role};
use crate::places::Places;

/// Such numbers in one instance.
#[derive(Default)]
pub(crate) struct Wanted {
    /// At the start of each block.
    pub at: Backward<Places>,
    /// The places that hold one anywhere.
    pub ever: Places,
}

/// Those of each instance. With `counts_loops`, they include what ends the loops that have no `may_goto`.
pub(crate) fn wanted_everywhere(
    object: &Object,
    bodies: &Bodies,
    analysis: &Analysis,
    counts_loops: bool,
) -> Vec<Wanted> {
    let mut all = Vec::from_iter(analysis.instances.iter().map(|_| Wanted::default()));
    let bounded_results = &vec![Cell::new(false); all.len()];
    let assumptions = Assumptions { masks_suffice: true, counts_loops, bounded_results };
    let body = |id: InstanceId| &bodies[analysis.instances[id].function];
    loop {
        let known = bounded_results.clone();
        for instance @ (id, _) in analysis.instances.iter().enumerate().rev() {
            let of_callee = |id: InstanceId| all[id].at[body(id).cfg.entry()];
            all[id] = wanted_bounds(object, body(id), instance, assumptions, of_callee);
        }
        if known == *bounded_results {
            return all;
        }
    }
}

/// What [`wanted_bounds`] takes for granted.
#[derive(Clone, Copy)]
pub(super) struct Assumptions<'a> {
    /// Whether a mask is all the bound that an index needs.
    pub masks_suffice: bool,
    /// Whether the verifier must go round each loop that the kernel does not bound until it ends.
    pub counts_loops: bool,
    /// For each instance, whether a caller wants bounds for its result. Those found are added.
    pub bounded_results: &'a [Cell<bool>],
}

/// `of_callee` gives those at the start of a callee.
pub(super) fn wanted_bounds(
    object: &Object,
    body: &Body,
    (id, instance): (InstanceId, &Instance),
    Assumptions { masks_suffice, counts_loops, bounded_results }: Assumptions,
    of_callee: impl Fn(InstanceId) -> Places,
) -> Wanted {
    use ProgramType::*;
    let result_is_checked = match instance.role {
        Role::Called => bounded_results[id].get(),
        Role::Callback(_) | Role::Detached => true,
        Role::Program => !object.program_type(instance.function).is_some_and(|ty| {
            matches!(ty, Xdp | SchedCls | SchedAct | SocketFilter | Syscall)
                || ty.has_scalar_context()
        }),
    };
    let mut ever = Places::EMPTY;
    let ends = if counts_loops { ends_of_counted_loops(object, body) } else { Vec::new() };
    let wanted =
        Backward::solve(&body.cfg, &body.order, |id: BlockId, wanted: &Backward<Places>| {
            let block = &body.cfg[id];
            let mut set = match block.terminator {
                Terminator::Exit if result_is_checked => Reg::R0.into(),
                Terminator::Branch { condition, taken, next } => {
                    before_test(condition, true, wanted[taken])
                        | before_test(condition, false, wanted[next])
                        | if ends.contains(&id) { condition.uses().into() } else { Places::EMPTY }
                }
                _ => wanted.after(&body.cfg, id),
            };
            for (index, insn) in block.insns.iter().enumerate().rev() {
                let (from, to) = Places::flow_of(&insn.op);
                let is_wanted =
                    set.overlaps(to) && !(masks_suffice && masks(&block.insns[..=index]));
                let result_is_wanted = set.overlaps(Reg::R0);
                set = (set - to) | if is_wanted { from } else { Places::EMPTY };
                ever |= set;
                let Some(fact) = instance.facts.get(&(id, index)) else { continue };
                set |= fact.bounded;
                for &callee in &fact.callees {
                    bounded_results[callee].update(|known| known || result_is_wanted);
                    set |= of_callee(callee).regs() & insn.op.uses();
                }
            }
            set
        });
    Wanted { at: wanted, ever }
}

/// The blocks that may leave a loop which the kernel does not bound, other than from a loop within it.
fn ends_of_counted_loops(object: &Object, Body { cfg, order, loops, .. }: &Body) -> Vec<BlockId> {
    let counted =
        loops.0.iter().map(|it| &it.0).filter(|it| !is_bounded_by_kernel(it, object, cfg, order));
    let ends = |shape: &Loop| {
        let is_end = |&&block: &&BlockId| {
            let innermost = loops.0.iter().rfind(|it| it.0.contains(block));
            innermost.is_some_and(|it| it.0.header == shape.header)
                && cfg[block].terminator.successors().any(|to| !shape.contains(to))
        };
        Vec::from_iter(shape.blocks.iter().filter(is_end).copied())
    };
    counted.flat_map(ends).collect()
}

/// Whether the last instruction masks a number: with a constant, or with one that was loaded just before.
fn masks(insns: &[Insn]) -> bool {
    let Some((Insn { op: Op::Alu { op: AluOp::And, dst, src, .. }, .. }, before)) =
        insns.split_last()
    else {
        return false;
    };
    let set_by = before.iter().rfind(|insn| insn.op.defs().contains(*dst)).map(|insn| insn.op);
    matches!(src, Operand::Imm(0..))
        || matches!(set_by, Some(Op::Alu { op: AluOp::Mov, src: Operand::Imm(0..), .. }))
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

/// Whether every round passes a `may_goto` or steps an iterator.
pub(super) fn is_bounded_by_kernel(
    shape: &Loop,
    object: &Object,
    cfg: &Cfg,
    order: &Order,
) -> bool {
    let steps_iterator = |op: &Op| {
        let Op::Call { callee: Callee::Extern(symbol), .. } = *op else { return false };
        kfuncs::effect(object.symbol_name(symbol)) == kfuncs::Effect::AdvancesIterator
    };
    let mut unchecked = Forward::once(cfg, order, shape.header, true);
    unchecked.sweep(cfg, &shape.blocks, |id, is_unchecked| {
        *is_unchecked &= !matches!(cfg[id].terminator, Terminator::MayGoto { .. })
            && !cfg[id].insns.iter().any(|insn| steps_iterator(&insn.op));
    });
    *unchecked.waiting(shape.header) != Some(true)
}
