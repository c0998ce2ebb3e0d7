//! Carries states along the edges.

use super::domain::{Domain, MAX_ROUNDS};
use crate::{BlockId, Cfg, Entity, Order};

/// The states that wait at the start of blocks.
///
/// A sweep [enters](Forward::enter) each block of the order and [sends](Forward::send) a state along
/// each edge. [`Forward::sweep`] does so, and a walker that rewrites as it goes can do so itself.
/// A state is dropped once its block is entered, unless a loop comes back to it.
pub struct Forward<'a, S> {
    order: &'a Order,
    waiting: Vec<Option<S>>,
    loops: Loops<S>,
    rounds: usize,
    /// Whether no back edge has brought anything new.
    is_settled: bool,
}

/// What the header of a loop starts with.
enum Loops<S> {
    /// All that has come in any sweep.
    Widened,
    /// What comes ahead of it in the order.
    Ignored,
    Assumed(S),
}

impl<'a, S: Clone> Forward<'a, S> {
    /// For a single sweep from `start`. What a back edge brings is left waiting at its header.
    pub fn once(cfg: &Cfg, order: &'a Order, start: BlockId, state: S) -> Self {
        let mut forward = Forward::new(cfg, order, Loops::Ignored);
        forward.waiting[start.index()] = Some(state);
        forward
    }

    /// For a single sweep, in which the function and each loop start with `unknown`.
    pub fn assuming(cfg: &Cfg, order: &'a Order, unknown: S) -> Self {
        let once = Forward::once(cfg, order, cfg.entry(), unknown.clone());
        Forward { loops: Loops::Assumed(unknown), ..once }
    }

    /// For sweeps that are repeated for as long as [`Forward::restart`] says.
    pub fn repeated(cfg: &Cfg, order: &'a Order) -> Self {
        Forward::new(cfg, order, Loops::Widened)
    }

    fn new(cfg: &Cfg, order: &'a Order, loops: Loops<S>) -> Self {
        let waiting = vec![None; cfg.block_bound()];
        Forward { order, waiting, loops, rounds: 0, is_settled: !order.has_loops() }
    }

    /// What has come to a block so far.
    pub fn waiting(&mut self, block: BlockId) -> &mut Option<S> {
        &mut self.waiting[block.index()]
    }

    /// The state at the start of a block, unless no edge has led to it.
    pub fn enter(&mut self, block: BlockId) -> Option<S> {
        let waiting = &mut self.waiting[block.index()];
        match &self.loops {
            Loops::Widened if self.order.is_loop_header(block) => waiting.clone(),
            Loops::Assumed(state) if self.order.is_loop_header(block) => Some(state.clone()),
            _ => waiting.take(),
        }
    }

    /// Brings a state to a block, where `join` meets it with any other. Returns it if it is spent.
    pub fn arrive_by(&mut self, to: BlockId, state: S, join: impl FnOnce(&mut S, &S)) -> Option<S> {
        match &mut self.waiting[to.index()] {
            Some(known) => {
                join(known, &state);
                Some(state)
            }
            empty => empty.replace(state),
        }
    }
}

impl<'a, S: Domain> Forward<'a, S> {
    /// The state at the start of each block, if `transfer` leads from there to all of its edges.
    pub fn solve(
        cfg: &Cfg,
        order: &'a Order,
        entry: S,
        transfer: impl Fn(BlockId, &mut S),
    ) -> Vec<S>
    where
        S: Default,
    {
        let mut forward = Forward::repeated(cfg, order);
        while forward.restart(entry.clone()) {
            forward.sweep(cfg, order.blocks(), &transfer);
        }
        let mut starts = vec![S::default(); cfg.block_bound()];
        forward.sweep(cfg, order.blocks(), |block, state| {
            starts[block.index()] = state.clone();
            transfer(block, state);
        });
        starts
    }

    /// Begins a sweep with `entry`, and says whether the headers may still change in it.
    pub fn restart(&mut self, entry: S) -> bool {
        self.arrive_by(self.order.blocks()[0], entry, S::join);
        if std::mem::replace(&mut self.is_settled, true) {
            return false;
        }
        self.rounds += 1;
        let Some(worst) = (self.rounds > MAX_ROUNDS).then(S::worst).flatten() else { return true };
        self.order.headers().for_each(|header| *self.waiting(header) = Some(worst.clone()));
        false
    }

    /// Hands a state on along an edge. Returns it if it is spent, so that its memory can serve again.
    pub fn send(&mut self, from: BlockId, to: BlockId, state: S) -> Option<S> {
        match (&self.loops, &mut self.waiting[to.index()]) {
            (Loops::Widened, Some(header)) if self.order.is_back_edge(from, to) => {
                self.is_settled &= !header.widen(&state);
                Some(state)
            }
            _ => self.arrive_by(to, state, S::join),
        }
    }

    /// Sends the state at the end of a block along each of its edges.
    pub fn leave(&mut self, cfg: &Cfg, block: BlockId, state: &S) {
        cfg[block].terminator.successors().for_each(|to| _ = self.send(block, to, state.clone()));
    }

    /// Goes through those of `blocks` that are reached. `transfer` takes a state to a block's end.
    pub fn sweep(&mut self, cfg: &Cfg, blocks: &[BlockId], transfer: impl FnMut(BlockId, &mut S)) {
        self.sweep_refining(cfg, blocks, transfer, |_, _, state| Some(state.clone()));
    }

    /// Like [`Forward::sweep`]. `refine` gives the state on a block's taken edge or on its other
    /// one, unless nothing goes that way.
    pub fn sweep_refining(
        &mut self,
        cfg: &Cfg,
        blocks: &[BlockId],
        mut transfer: impl FnMut(BlockId, &mut S),
        mut refine: impl FnMut(BlockId, bool, &S) -> Option<S>,
    ) {
        for &block in blocks {
            let Some(mut state) = self.enter(block) else { continue };
            transfer(block, &mut state);
            for (to, is_taken) in cfg[block].terminator.successors().zip([false, true]) {
                if let Some(state) = refine(block, is_taken, &state) {
                    self.send(block, to, state);
                }
            }
        }
    }
}
