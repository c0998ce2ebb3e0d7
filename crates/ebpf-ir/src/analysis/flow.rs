//! Carries states through a function.
//!
//! Only the headers of loops keep a state. All others are worked out during a walk in reverse
//! postorder and dropped once used, so a pass can rewrite as it goes, and a function without loops
//! needs no analysis beforehand at all.

use super::frame::ByteSet;
use super::{Environment, State};
use crate::dataflow::{Domain, Forward};
use crate::{BlockId, Cfg, Op, Order, Terminator};

impl Domain for State {
    fn join(&mut self, other: &State) {
        State::join(self, other);
    }

    fn widen(&mut self, other: &State) -> bool {
        let before = self.clone();
        State::widen(self, other);
        *self != before
    }

    fn worst() -> Option<State> {
        Some(State::worst())
    }
}

/// One walk through a function: [`Flow::enter`] each block of the order, step through it, and [`Flow::leave`] it.
///
/// The walker may rewrite instructions so long as every register and memory keep their values, and
/// may drop edges or move them to later blocks that are outside loops.
pub struct Flow<'a> {
    order: &'a Order,
    states: Forward<'a, Box<State>>,
    /// States that are done with. They are too large for the allocator's fast path.
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare: Vec<Box<State>>,
    env: Environment<'a>,
}

impl<'a> Flow<'a> {
    /// Starts a walk, after finding what holds at the header of each loop.
    pub fn new(cfg: &Cfg, order: &'a Order, env: &Environment<'a>) -> Flow<'a> {
        let states = Forward::repeated(cfg, order);
        let mut flow = Flow { order, states, spare: Vec::new(), env: *env };
        while flow.states.restart(Box::new(State::entry(env))) {
            flow.visit(cfg, env, |_, _, _| {});
        }
        flow
    }

    /// Shows `visit` the state before each instruction, and with `None` the state before each terminator.
    pub fn walk(
        cfg: &Cfg,
        order: &Order,
        env: &Environment,
        visit: impl FnMut(BlockId, Option<&Op>, &State),
    ) {
        Flow::new(cfg, order, env).visit(cfg, env, visit);
    }

    fn visit(
        &mut self,
        cfg: &Cfg,
        env: &Environment,
        mut visit: impl FnMut(BlockId, Option<&Op>, &State),
    ) {
        for &block in self.order.blocks() {
            let Some(mut state) = self.enter(block) else { continue };
            for insn in &cfg[block].insns {
                visit(block, Some(&insn.op), &state);
                state.step(&insn.op, env);
            }
            visit(block, None, &state);
            self.leave(block, cfg[block].terminator, state);
        }
    }

    /// The state at the start of a block, unless no edge leads to it any more.
    pub fn enter(&mut self, block: BlockId) -> Option<Box<State>> {
        if self.order.is_loop_header(block) {
            // Relying on zeros makes them live, which a backward walk cannot tell a header any more.
            self.states.waiting(block).as_mut()?.nonzero_bytes = ByteSet::ALL;
        }
        self.states.enter(block)
    }

    /// Hands the state at the end of `block` on to its successors.
    pub fn leave(&mut self, block: BlockId, terminator: Terminator, state: Box<State>) {
        self.leave_by(block, terminator, state, |target, _| target);
    }

    /// Like [`Flow::leave`], but `route` may send each edge elsewhere. Returns the terminator that does so.
    pub fn leave_by(
        &mut self,
        block: BlockId,
        mut terminator: Terminator,
        mut state: Box<State>,
        mut route: impl FnMut(BlockId, &mut State) -> BlockId,
    ) -> Terminator {
        let mut send = |flow: &mut Flow, target: &mut BlockId, mut state: Box<State>| {
            *target = route(*target, &mut state);
            flow.spare.extend(flow.states.send(block, *target, state));
        };
        if let Terminator::Branch { condition, .. } = terminator {
            state.test(condition);
        }
        match &mut terminator {
            Terminator::Exit => self.spare.push(state),
            Terminator::Jump(next) => send(self, next, state),
            Terminator::MayGoto { taken, next } => {
                state.forget_ranges();
                send(self, taken, state.clone());
                send(self, next, state);
            }
            Terminator::Branch { condition, taken, next } if self.env.speculates => {
                condition.uses().iter().for_each(|reg| state.distrust(reg));
                send(self, taken, state.clone());
                send(self, next, state);
            }
            Terminator::Branch { condition, taken, next } => {
                let mut if_taken = self.duplicate(&state);
                if_taken.follow_edge(*condition, true, &self.env);
                send(self, taken, if_taken);
                state.follow_edge(*condition, false, &self.env);
                send(self, next, state);
            }
        }
        terminator
    }

    fn duplicate(&mut self, state: &State) -> Box<State> {
        let Some(mut spare) = self.spare.pop() else { return Box::new(state.clone()) };
        State::clone_from(&mut spare, state);
        spare
    }
}
