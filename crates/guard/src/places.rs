//! Sets of registers and slots of the frame, and dataflow over them.

use std::ops::{BitOr, BitOrAssign, Sub};

use ebpf_ir::{Address, BlockId, Cfg, Entity, Op, Operand, Order, Reg, RegSet};

/// Registers, and 8-byte slots that are addressed from `r10`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Places(u128);

impl Places {
    pub const EMPTY: Places = Places(0);
    const SLOTS: i16 = 64;

    /// The slot in which an access starts, or nothing.
    pub fn slot(at: Address) -> Places {
        match at.frame_offset().map(|offset| !offset.div_euclid(8)) {
            Some(index @ 0..Places::SLOTS) => Places(1 << (Reg::COUNT as i16 + index)),
            _ => Places::EMPTY,
        }
    }

    /// What `op` computes its result from, and where the result goes. Memory elsewhere is in neither.
    pub fn flow_of(op: &Op) -> (Places, Places) {
        match *op {
            Op::Load { dst, from, .. } => (Places::slot(from), dst.into()),
            Op::Store { to, src, .. } => (src.into(), Places::slot(to)),
            Op::Call { .. } | Op::Atomic { .. } | Op::PacketLoad { .. } => {
                (Places::EMPTY, op.defs().into())
            }
            _ => (op.uses().into(), op.defs().into()),
        }
    }

    pub fn overlaps(self, other: impl Into<Places>) -> bool {
        self.0 & other.into().0 != 0
    }

    /// Adds `places`, or takes them out.
    pub fn set(&mut self, places: Places, are_members: bool) {
        *self = if are_members { *self | places } else { *self - places };
    }

    pub fn regs(self) -> RegSet {
        RegSet::WRITABLE.iter().filter(|&reg| self.overlaps(reg)).collect()
    }
}

impl From<Reg> for Places {
    fn from(reg: Reg) -> Places {
        Places(1 << reg.index())
    }
}

impl From<RegSet> for Places {
    fn from(regs: RegSet) -> Places {
        regs.iter().fold(Places::EMPTY, |places, reg| places | reg)
    }
}

impl From<Operand> for Places {
    fn from(operand: Operand) -> Places {
        RegSet::from(operand.reg()).into()
    }
}

impl<T: Into<Places>> BitOr<T> for Places {
    type Output = Places;

    fn bitor(self, other: T) -> Places {
        Places(self.0 | other.into().0)
    }
}

impl<T: Into<Places>> BitOrAssign<T> for Places {
    fn bitor_assign(&mut self, other: T) {
        self.0 |= other.into().0;
    }
}

impl<T: Into<Places>> Sub<T> for Places {
    type Output = Places;

    fn sub(self, other: T) -> Places {
        Places(self.0 & !other.into().0)
    }
}

/// Solves a backward problem. `before` works out a block's set from those of all blocks.
pub(crate) fn solve_backward<T: Copy + Default + PartialEq>(
    cfg: &Cfg,
    order: &Order,
    mut before: impl FnMut(BlockId, &[T]) -> T,
) -> Vec<T> {
    let mut sets = vec![T::default(); cfg.block_bound()];
    let mut is_settled = false;
    while !std::mem::replace(&mut is_settled, true) {
        for &block in order.blocks().iter().rev() {
            let set = before(block, &sets);
            is_settled &= std::mem::replace(&mut sets[block.index()], set) == set;
        }
    }
    sets
}

/// The places at the start of each block that `step` brings there along some path.
pub(crate) fn spread_forward(
    cfg: &Cfg,
    order: &Order,
    at_entry: Places,
    step: impl Fn(&mut Places, &Op),
) -> Vec<Places> {
    let mut sets = vec![Places::EMPTY; cfg.block_bound()];
    sets[cfg.entry().index()] = at_entry;
    let mut is_settled = false;
    while !std::mem::replace(&mut is_settled, true) {
        for &block in order.blocks() {
            let mut set = sets[block.index()];
            cfg[block].insns.iter().for_each(|insn| step(&mut set, &insn.op));
            for next in cfg[block].terminator.successors() {
                is_settled &= set - sets[next.index()] == Places::EMPTY;
                sets[next.index()] |= set;
            }
        }
    }
    sets
}

/// The registers that are read later, at the start of each block.
pub(crate) fn live_registers(cfg: &Cfg, order: &Order) -> Vec<RegSet> {
    solve_backward(cfg, order, |block, live| live_before(cfg, live, block, 0))
}

/// Those before an instruction, given those at the start of each block.
pub(crate) fn live_before(cfg: &Cfg, live: &[RegSet], block: BlockId, index: usize) -> RegSet {
    let terminator = cfg[block].terminator;
    let after = terminator.successors().fold(terminator.uses(), |all, to| all | live[to.index()]);
    let insns = cfg[block].insns[index..].iter().rev();
    insns.fold(after, |live, insn| (live - insn.op.defs()) | insn.op.uses())
}
