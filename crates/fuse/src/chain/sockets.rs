//! What an `sk_lookup` program may do with its choice of a socket.

use ebpf_ir::analysis::{Environment, Flow, Globals};
use ebpf_ir::dataflow::Forward;
use ebpf_ir::helpers::SK_ASSIGN;
use ebpf_ir::{
    BlockId, Callee, Cfg, FuncId, Object, Op, Operand, Order, Reg, RegSet, Relation, Target,
    Terminator, Width,
};

use super::member::Link;
use crate::constants::verdicts_after_success;
use crate::survey::Survey;

/// The flag without which an earlier choice stands.
pub(super) const SK_LOOKUP_REPLACE: i32 = 1;

fn assigns(op: &Op) -> bool {
    matches!(op, Op::Call { callee: Callee::Helper(SK_ASSIGN), .. })
}

/// Whether every run in which the member makes a choice ends in `SK_PASS`.
pub(super) fn passes_after_choosing(object: &Object, link: &Link, survey: &Survey) -> bool {
    let passes = |verdicts: Option<&[i32]>| {
        verdicts.is_some_and(|all| all.iter().all(|&verdict| verdict == 1))
    };
    let each_call_passes = |cfg: Cfg| {
        cfg.blocks().all(|(id, block)| {
            let mut calls = block.insns.iter().enumerate().filter(|(_, insn)| assigns(&insn.op));
            calls.all(|(index, _)| passes(verdicts_after_success(&cfg, id, index).as_deref()))
        })
    };
    let function = &object.functions[link.function];
    let is_alone = !survey.tail_calls && function.code.referenced_functions().next().is_none();
    passes(link.verdicts.as_deref()) || is_alone && function.lift().is_ok_and(each_call_passes)
}

/// Whether the program, or a function that it calls, may replace the chosen socket by NULL.
pub(super) fn may_choose_none(
    object: &Object,
    globals: &Globals,
    program: FuncId,
    target: Target,
) -> bool {
    let mut functions = object.reachable_functions(program);
    functions.retain(|&id| object.functions[id].code.calls_helper(SK_ASSIGN));
    functions.into_iter().any(|id| match object.functions[id].lift() {
        Ok(cfg) => replaces_unchecked(&cfg, &Environment::new(object, globals, id, target)),
        Err(_) => true,
    })
}

fn replaces_unchecked(cfg: &Cfg, env: &Environment) -> bool {
    let (order, mut found) = (Order::new(cfg), false);
    // The registers that may be NULL.
    let (mut states, mut current) =
        (Forward::assuming(cfg, &order, RegSet::WRITABLE | Reg::R10), None);
    Flow::walk(cfg, &order, env, |block, op, state| {
        let unchecked = current.take().or_else(|| states.enter(block)).unwrap_or(RegSet::WRITABLE);
        if let Some(op) = op {
            let flags = state[Reg::R3].as_constant();
            let replaces = flags.is_none_or(|flags| flags & SK_LOOKUP_REPLACE as u64 != 0);
            found |= assigns(op) && replaces && unchecked.contains(Reg::R2);
            let copy = op.as_copy().filter(|&(_, src)| !unchecked.contains(src));
            current = Some((unchecked | op.defs()) - RegSet::from(copy.map(|(dst, _)| dst)));
            return;
        }
        let terminator = cfg[block].terminator;
        for next in terminator.successors() {
            let tested = null_test(terminator).filter(|&(_, if_not_null)| if_not_null == next);
            let checked = tested.map_or(RegSet::EMPTY, |(reg, _)| state.copies(reg) | reg);
            states.send(block, next, unchecked - checked);
        }
    });
    found
}

/// The register that a branch compares with zero, and the block that only other values reach.
fn null_test(terminator: Terminator) -> Option<(Reg, BlockId)> {
    let Terminator::Branch { condition, taken, next } = terminator else { return None };
    match (condition.relation, condition.width, condition.right) {
        _ if taken == next => None,
        (Relation::Eq, Width::W64, Operand::Imm(0)) => Some((condition.left, next)),
        (Relation::Ne, Width::W64, Operand::Imm(0)) => Some((condition.left, taken)),
        _ => None,
    }
}
