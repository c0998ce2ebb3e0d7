//! Carries needs backwards through a function.

use super::{Environment, Needs, Notes};
use crate::dataflow::{Backward, Domain};
use crate::{BlockId, Cfg, Order};

impl Domain for Needs {
    fn join(&mut self, other: &Needs) {
        Needs::join(self, other);
    }

    fn widen(&mut self, other: &Needs) -> bool {
        let before = std::mem::replace(self, *other);
        self.round_up();
        self.join(&before);
        *self != before
    }

    fn worst() -> Option<Needs> {
        Some(Needs::EVERYTHING)
    }
}

/// What is needed at the start of each block.
#[derive(Clone, Debug, Default)]
pub struct Liveness(Backward<Needs>);

impl Liveness {
    /// Works out the needs of every block.
    pub fn new(cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        Liveness::default().renewed(cfg, order, notes, env)
    }

    /// Like [`Liveness::new`], in this memory.
    pub fn renewed(self, cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        Liveness(self.0.emptied_for(cfg).settled(order, |block, known| {
            let mut needs = known.after(cfg, block);
            needs.step_terminator(cfg[block].terminator, notes.at_end(block));
            for (insn, note) in cfg[block].insns.iter().zip(notes.of(block)).rev() {
                needs.step(&insn.op, note, env);
            }
            needs
        }))
    }

    /// Works out only what a walk in postorder cannot, which is the needs of loops' headers. The
    /// walker gives those of each block to [`Liveness::set`], and may rewrite it first.
    pub fn for_walk(self, cfg: &Cfg, order: &Order, notes: &Notes, env: &Environment) -> Liveness {
        if order.has_loops() {
            self.renewed(cfg, order, notes, env)
        } else {
            Liveness(self.0.emptied_for(cfg))
        }
    }

    /// What is needed at the start of a block.
    pub fn before(&self, block: BlockId) -> &Needs {
        &self.0[block]
    }

    /// What is needed after a block's terminator.
    pub fn after(&self, cfg: &Cfg, block: BlockId) -> Needs {
        self.0.after(cfg, block)
    }

    /// Records what is needed at the start of a block.
    pub fn set(&mut self, block: BlockId, needs: Needs) {
        self.0[block] = needs;
    }
}
