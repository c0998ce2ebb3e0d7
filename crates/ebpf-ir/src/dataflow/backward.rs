//! Carries states against the edges.

use std::ops::{Index, IndexMut};

use super::domain::{Domain, MAX_ROUNDS};
use crate::{BlockId, Cfg, Entity, Order};

/// The state at the start of each block. The default state is that after an exit.
#[derive(Clone, Debug, Default)]
pub struct Backward<S>(Vec<S>);

impl<S: Domain + Default> Backward<S> {
    /// Finds the least states. `transfer` works out one block's from those known so far.
    pub fn solve(cfg: &Cfg, order: &Order, transfer: impl FnMut(BlockId, &Self) -> S) -> Self {
        Backward::default().emptied_for(cfg).settled(order, transfer)
    }

    /// The default state for each block, in this memory.
    pub fn emptied_for(mut self, cfg: &Cfg) -> Self {
        self.0.clear();
        self.0.resize(cfg.block_bound(), S::default());
        self
    }

    /// Like [`Backward::solve`], starting from these states.
    pub fn settled(mut self, order: &Order, mut transfer: impl FnMut(BlockId, &Self) -> S) -> Self {
        let mut rounds = 1;
        while self.sweep(order, &mut transfer) {
            if let Some(worst) = (rounds == MAX_ROUNDS).then(S::worst).flatten() {
                order.headers().for_each(|header| self[header] = worst.clone());
                self.sweep(order, &mut transfer);
                break;
            }
            rounds += 1;
        }
        self
    }

    /// Says whether any header changed.
    fn sweep(&mut self, order: &Order, transfer: &mut impl FnMut(BlockId, &Self) -> S) -> bool {
        let mut has_changed = false;
        for &block in order.blocks().iter().rev() {
            let state = transfer(block, self);
            match order.is_loop_header(block) {
                true => has_changed |= self[block].widen(&state),
                false => self[block] = state,
            }
        }
        has_changed
    }

    /// The state after a block's terminator.
    pub fn after(&self, cfg: &Cfg, block: BlockId) -> S {
        let mut successors = cfg[block].terminator.successors().map(|next| &self[next]);
        let mut state = successors.next().cloned().unwrap_or_default();
        successors.for_each(|other| state.join(other));
        state
    }
}

impl<S> Backward<S> {
    /// Translates each state.
    pub fn map<T>(self, translate: impl FnMut(S) -> T) -> Backward<T> {
        Backward(self.0.into_iter().map(translate).collect())
    }
}

impl<S> Index<BlockId> for Backward<S> {
    type Output = S;

    fn index(&self, block: BlockId) -> &S {
        &self.0[block.index()]
    }
}

impl<S> IndexMut<BlockId> for Backward<S> {
    fn index_mut(&mut self, block: BlockId) -> &mut S {
        &mut self.0[block.index()]
    }
}
