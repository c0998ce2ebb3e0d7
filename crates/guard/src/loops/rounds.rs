//! Shows that a loop ends the way the verifier does: by going round until no path leads back.

use std::collections::HashMap;

use ebpf_ir::analysis::{Environment, Flow, State};
use ebpf_ir::dataflow::Forward;
use ebpf_ir::{BlockId, Cfg, Entity, Loop, Op, Order, Reg, Terminator, Width};

use crate::kinds::Point;

/// The verifier's limits: on instructions visited, and on branches that wait their turn.
const MAX_STEPS: usize = 1_000_000;
const MAX_OPEN_ROUNDS: usize = 8192;
/// A test of a number that is still unknown after this many rounds stays undecided.
const SHIFTS_TO_ZERO: usize = 64;

/// The loops of a function, each with the most rounds that it takes if the verifier can count them.
pub(crate) struct Loops(pub Vec<(Loop, Option<usize>)>);

impl Loops {
    pub fn find(cfg: &Cfg, order: &Order, env: &Environment) -> Loops {
        let all = Loop::all(cfg, order);
        let states = if all.is_empty() { HashMap::new() } else { entry_states(cfg, order, env) };
        let predecessors = order.predecessors(cfg);
        let count = |it: &Loop| {
            // Going round from the header says nothing of a loop that is also entered elsewhere.
            let mut ways_in = it.blocks[1..].iter().flat_map(|block| &predecessors[block.index()]);
            ways_in.all(|&from| it.contains(from)).then_some(())?;
            walk_rounds((cfg, order), &all, it, states.get(&it.header)?, env, |_, _| {})
        };
        let rounds: Vec<_> = all.iter().map(count).collect();
        Loops(all.into_iter().zip(rounds).collect())
    }
}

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
    (cfg, order): (&Cfg, &Order),
    all: &[Loop],
    shape: &Loop,
    entry: &State,
    env: &Environment,
    mut visit: impl FnMut(Point, &State),
) -> Option<usize> {
    let (mut start, mut steps, mut open_rounds) = (entry.clone(), 0, 0);
    let mut forward = Forward::once(cfg, order, shape.header, Box::new(start.clone()));
    for round in 1.. {
        let (mut is_open, mut may_end) = (false, false);
        let transfer = |block: BlockId, state: &mut Box<State>| {
            if let Some(inner) = all.iter().find(|it| it.header == block && block != shape.header) {
                forget_all_that_changes(cfg, inner, state, env);
            }
            for (index, insn) in cfg[block].insns.iter().enumerate() {
                visit((block, index), state);
                state.step(&insn.op, env);
            }
            steps += cfg[block].insns.len() + 1;
            if let Terminator::Branch { condition, taken, next } = cfg[block].terminator {
                let sides = [state[condition.left], state.operand(condition.right)]
                    .map(|side| side.bounds());
                let is_narrow =
                    sides.iter().all(|side| side.max() - side.min() <= MAX_OPEN_ROUNDS as u64);
                may_end |= is_narrow && !(shape.contains(taken) && shape.contains(next));
            }
        };
        #[allow(clippy::borrowed_box, reason = "the box is what the solver carries")]
        let refine = |block: BlockId, is_taken, state: &Box<State>| {
            let (terminator, mut state) = (cfg[block].terminator, state.clone());
            match terminator {
                Terminator::Branch { condition, .. } => match state.decide(condition) {
                    Some(outcome) if outcome != is_taken => return None,
                    Some(_) => {}
                    None => {
                        is_open = true;
                        state.assume(condition, is_taken);
                    }
                },
                Terminator::MayGoto { .. } => state.forget_ranges(),
                Terminator::Jump(_) | Terminator::Exit => {}
            }
            let to = if is_taken { terminator.taken() } else { terminator.fall_through() };
            to.filter(|&to| shape.contains(to)).map(|_| state)
        };
        forward.sweep_refining(cfg, &shape.blocks, transfer, refine);
        // What has come back to an inner loop is no part of the next round.
        shape.blocks[1..].iter().for_each(|&block| *forward.waiting(block) = None);
        let Some(again) = forward.waiting(shape.header).as_deref() else { return Some(round) };
        open_rounds += usize::from(is_open);
        let is_hopeless = !may_end && round > SHIFTS_TO_ZERO;
        if is_hopeless || *again == start || steps > MAX_STEPS || open_rounds > MAX_OPEN_ROUNDS {
            break;
        }
        start.clone_from(again);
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
