//! Which registers are read later, going by the instructions alone.

use super::Backward;
use crate::{BlockId, Cfg, Order, RegSet};

/// The registers that are read from the start of each block on.
///
/// [`Liveness`](crate::analysis::Liveness) also knows of bits, the frame and the verifier, and needs
/// a forward analysis for that.
pub type LiveRegisters = Backward<RegSet>;

impl LiveRegisters {
    /// Looks at a function.
    pub fn new(cfg: &Cfg, order: &Order) -> LiveRegisters {
        Backward::solve(cfg, order, |block, live: &LiveRegisters| live.before(cfg, block, 0))
    }

    /// Those that are read from instruction `index` on. The terminator comes after the last.
    pub fn before(&self, cfg: &Cfg, block: BlockId, index: usize) -> RegSet {
        let at_end = self.after(cfg, block) | cfg[block].terminator.uses();
        let insns = cfg[block].insns[index..].iter();
        insns.rfold(at_end, |live, insn| (live - insn.op.defs()) | insn.op.uses())
    }
}
