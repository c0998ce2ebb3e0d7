//! Carries needs backwards through a function.

use super::{Environment, MAX_ROUNDS, Needs, Notes};
use crate::{BlockId, Cfg, Entity, Order};

/// What is needed at the start of each block.
#[derive(Clone, Debug, Default)]
pub struct Liveness {
    entries: Vec<Needs>,
}

impl Liveness {
    /// Works out the needs of every block.
    pub fn new(cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        Liveness::default().renewed(cfg, order, notes, env)
    }

    /// Like [`Liveness::new`], in this memory.
    pub fn renewed(self, cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        let mut liveness = self.emptied_for(cfg);
        if !(0..MAX_ROUNDS).any(|_| liveness.round(cfg, order, notes, env)) {
            let headers = order.blocks().iter().filter(|&&block| order.is_loop_header(block));
            headers.for_each(|block| liveness.entries[block.index()] = Needs::EVERYTHING);
            liveness.round(cfg, order, notes, env);
        }
        liveness
    }

    /// Works out only what a walk in postorder cannot, which is the needs of loops' headers. The
    /// walker gives those of each block to [`Liveness::set`], and may rewrite it first.
    pub fn for_walk(self, cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        if order.has_loops() { self.renewed(cfg, order, notes, env) } else { self.emptied_for(cfg) }
    }

    fn emptied_for(mut self, cfg: &Cfg) -> Liveness {
        self.entries.clear();
        self.entries.resize(cfg.block_bound(), Needs::default());
        self
    }

    /// Says whether the headers' needs have stopped growing.
    fn round(&mut self, cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> bool {
        let mut settled = true;
        for &block in order.blocks().iter().rev() {
            let mut needs = self.after(cfg, block);
            needs.step_terminator(cfg[block].terminator, notes.at_end(block));
            for (insn, note) in cfg[block].insns.iter().zip(notes.of(block)).rev() {
                needs.step(&insn.op, note, env);
            }
            if order.is_loop_header(block) {
                needs.round_up();
                needs.join(self.before(block));
                settled &= needs == *self.before(block);
            }
            self.set(block, needs);
        }
        settled
    }

    /// What is needed at the start of a block.
    pub fn before(&self, block: BlockId) -> &Needs {
        &self.entries[block.index()]
    }

    /// What is needed after a block's terminator.
    pub fn after(&self, cfg: &Cfg, block: BlockId) -> Needs {
        let mut successors = cfg[block].terminator.successors().map(|next| self.before(next));
        let mut needs = successors.next().copied().unwrap_or_default();
        successors.for_each(|other| needs.join(other));
        needs
    }

    /// Records what is needed at the start of a block.
    pub fn set(&mut self, block: BlockId, needs: Needs) {
        self.entries[block.index()] = needs;
    }
}
