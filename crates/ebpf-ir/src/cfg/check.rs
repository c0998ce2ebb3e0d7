//! The IR checker.
//!
//! A graph is well formed when:
//! - its layout lists at least one block, and none twice;
//! - every edge leads to a block in the layout, and every block there is reachable;
//! - every instruction has a legal encoding, and no jump carries a CO-RE relocation.
//!
//! [`Cfg::unset_reads`] adds what a rewrite must not make worse: reads of registers that hold nothing.

use thiserror::Error;

use super::{Cfg, Order, Terminator};
use crate::dataflow::Forward;
use crate::{BlockId, Condition, Entity, Op, Operand, Reg, RegSet};

/// A broken invariant, with the block at fault.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Violation {
    #[error("the layout is empty")]
    Empty,
    #[error("{0} is in the layout twice, or does not exist")]
    Layout(BlockId),
    #[error("{0} leads to {1}, which is not in the layout")]
    Edge(BlockId, BlockId),
    #[error("{0} is unreachable")]
    Unreachable(BlockId),
    #[error("`{1}` in {0} has no legal encoding")]
    Illegal(BlockId, Op),
    #[error("the branch of {0} carries a relocation")]
    RelocatedBranch(BlockId),
}

impl Cfg {
    /// Checks every invariant from scratch.
    pub fn check(&self) -> Result<(), Violation> {
        if self.layout.is_empty() {
            return Err(Violation::Empty);
        }
        let mut listed = vec![false; self.block_bound()];
        for &block in &self.layout {
            let flag = listed.get_mut(block.index()).filter(|flag| !**flag);
            *flag.ok_or(Violation::Layout(block))? = true;
        }
        for (id, block) in self.blocks() {
            let is_missing = |to: &BlockId| listed.get(to.index()) != Some(&true);
            if let Some(to) = block.terminator.successors().find(is_missing) {
                return Err(Violation::Edge(id, to));
            }
            if let Some(insn) = block.insns.iter().find(|insn| !insn.op.is_legal()) {
                return Err(Violation::Illegal(id, insn.op));
            }
            if let Terminator::Branch {
                condition: Condition { right: Operand::Core(_), .. }, ..
            } = block.terminator
            {
                return Err(Violation::RelocatedBranch(id));
            }
        }
        let order = Order::new(self);
        let is_unreachable = |block: &&BlockId| order.position(**block) >= order.blocks().len();
        self.layout.iter().find(is_unreachable).map_or(Ok(()), |&b| Err(Violation::Unreachable(b)))
    }

    /// The instructions that name a register which no path has set, or a call has clobbered.
    pub fn unset_reads(&self) -> Vec<(BlockId, Op)> {
        let order = Order::new(self);
        let (mut forward, mut reads) = (Forward::repeated(self, &order), Vec::new());
        loop {
            let is_last = !forward.restart(RegSet::ARGUMENTS | Reg::R10);
            forward.sweep(self, order.blocks(), |block, set: &mut RegSet| {
                for op in self[block].insns.iter().map(|insn| insn.op) {
                    let (implicit_uses, clobbered) = op.implicit_regs();
                    if is_last && !(op.uses() - implicit_uses - *set).is_empty() {
                        reads.push((block, op));
                    }
                    *set = (*set | op.defs()) - (clobbered - Reg::R0);
                }
            });
            if is_last {
                return reads;
            }
        }
    }
}
