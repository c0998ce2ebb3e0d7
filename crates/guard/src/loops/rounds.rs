//! Shows that a loop ends the way the verifier does: by going round until no path leads back.

use std::collections::HashMap;

use ebpf_ir::analysis::{Environment, Flow, State};
use ebpf_ir::{BlockId, Cfg, Op, Order, Reg, Terminator, Width};

use super::Loop;
use crate::kinds::Point;

/// The verifier's limits: on instructions visited, and on branches that wait their turn.
const MAX_STEPS: usize = 1_000_000;
const MAX_OPEN_ROUNDS: usize = 8192;
/// A test of a number that is still unknown after this many rounds stays undecided.
const SHIFTS_TO_ZERO: usize = 64;

fn join_into(states: &mut HashMap<BlockId, State>, block: BlockId, state: &State) {
    states.entry(block).and_modify(|known| known.join(state)).or_insert_with(|| state.clone());
}

/// The state in which each loop is first entered, by its header.
pub(crate) fn entry_states(cfg: &Cfg, order: &Order, env: &Environment) -> HashMap<BlockId, State> {
    let (mut flow, mut states) = (Flow::new(cfg, order, env), HashMap::new());
    join_into(&mut states, cfg.entry(), &State::entry(env));
    for &block in order.blocks() {
        let Some(mut state) = flow.enter(block) else { continue };
        cfg[block].insns.iter().for_each(|insn| state.step(&insn.op, env));
        flow.leave_by(block, cfg[block].terminator, state, |to, state| {
            if order.is_loop_header(to) && !order.is_back_edge(block, to) {
                join_into(&mut states, to, state);
            }
            to
        });
    }
    states
}

/// Shows `visit` the state before each instruction in each round, and counts the rounds if they end.
pub(crate) fn walk_rounds(
    cfg: &Cfg,
    all: &[Loop],
    shape: &Loop,
    entry: &State,
    env: &Environment,
    mut visit: impl FnMut(Point, &State),
) -> Option<usize> {
    let (mut start, mut steps, mut open_rounds) = (entry.clone(), 0, 0);
    for round in 1.. {
        let mut waiting = HashMap::from([(shape.header, start.clone())]);
        let (mut is_open, mut may_end) = (false, false);
        for &block in &shape.blocks {
            let Some(mut state) = waiting.remove(&block) else { continue };
            if let Some(inner) = all.iter().find(|it| it.header == block && block != shape.header) {
                forget_all_that_changes(cfg, inner, &mut state, env);
            }
            for (index, insn) in cfg[block].insns.iter().enumerate() {
                visit((block, index), &state);
                state.step(&insn.op, env);
            }
            steps += cfg[block].insns.len() + 1;
            let terminator = cfg[block].terminator;
            if let Terminator::Branch { condition, taken, next } = terminator {
                let sides = [state[condition.left], state.operand(condition.right)]
                    .map(|side| side.bounds());
                let is_narrow =
                    sides.iter().all(|side| side.max() - side.min() <= MAX_OPEN_ROUNDS as u64);
                may_end |= is_narrow && !(shape.contains(taken) && shape.contains(next));
            }
            for (next, is_taken) in terminator.successors().zip([false, true]) {
                let mut state = state.clone();
                match terminator {
                    Terminator::Branch { condition, .. } => match state.decide(condition) {
                        Some(outcome) if outcome != is_taken => continue,
                        Some(_) => {}
                        None => {
                            is_open = true;
                            state.assume(condition, is_taken);
                        }
                    },
                    Terminator::MayGoto { .. } => state.forget_ranges(),
                    Terminator::Jump(_) | Terminator::Exit => {}
                }
                if shape.contains(next) {
                    join_into(&mut waiting, next, &state);
                }
            }
        }
        let Some(again) = waiting.remove(&shape.header) else { return Some(round) };
        open_rounds += usize::from(is_open);
        let is_hopeless = !may_end && round > SHIFTS_TO_ZERO;
        if is_hopeless || again == start || steps > MAX_STEPS || open_rounds > MAX_OPEN_ROUNDS {
            break;
        }
        start = again;
    }
    None
}

/// Makes `state` stand for every round of an inner loop.
fn forget_all_that_changes(cfg: &Cfg, inner: &Loop, state: &mut State, env: &Environment) {
    let forget = |state: &mut State, dst: Reg| state.step(&Op::Neg { width: Width::W64, dst }, env);
    inner.ops(cfg).flat_map(|op| op.defs().iter()).for_each(|reg| forget(state, reg));
    for op in inner.ops(cfg).filter(|op| matches!(op, Op::Store { .. } | Op::Atomic { .. })) {
        if let Some((at, size)) = op.access().filter(|(at, _)| at.base == Reg::R10) {
            state.step(&Op::Atomic { op: ebpf_ir::AtomicOp::Add, size, at, src: Reg::R0 }, env);
        }
    }
    if inner.blocks.iter().any(|&block| matches!(cfg[block].terminator, Terminator::MayGoto { .. }))
    {
        state.forget_ranges();
    }
}
