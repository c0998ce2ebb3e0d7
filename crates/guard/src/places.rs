//! Sets of registers and stack words, and dataflow over them.

use std::ops::{BitOr, BitOrAssign, Sub};

use ebpf_ir::dataflow::{Backward, Domain, Forward};
use ebpf_ir::{Address, Cfg, Op, Operand, Order, Reg, RegSet, Size};

/// Registers, and the stack words that are addressed from `r10`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Places(u128);

impl Places {
    pub const EMPTY: Places = Places(0);
    const STACK_WORDS: i16 = 64;

    /// The stack word in which an access starts, or nothing.
    pub fn stack_word(at: Address) -> Places {
        match at.frame_offset().map(|offset| !offset.div_euclid(8)) {
            Some(index @ 0..Places::STACK_WORDS) => Places(1 << (Reg::COUNT as i16 + index)),
            _ => Places::EMPTY,
        }
    }

    /// What `op` computes its result from, and where the result goes. Memory elsewhere is in neither.
    pub fn flow_of(op: &Op) -> (Places, Places) {
        match *op {
            Op::Load { dst, from, .. } => (Places::stack_word(from), dst.into()),
            Op::Store { to, src, .. } => (src.into(), Places::stack_word(to)),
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

    /// A bit for each stack word, from `r10` down.
    pub fn words(self) -> u64 {
        (self.0 >> Reg::COUNT) as u64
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

impl Domain for Places {
    fn join(&mut self, other: &Places) {
        *self |= *other;
    }
}

/// The places at the start of each block that `step` brings there along some path.
pub(crate) fn spread_forward(
    cfg: &Cfg,
    order: &Order,
    at_entry: Places,
    step: impl Fn(&mut Places, &Op),
) -> Vec<Places> {
    Forward::solve(cfg, order, at_entry, |block, set| {
        cfg[block].insns.iter().for_each(|insn| step(set, &insn.op));
    })
}

/// The stack word that `op` reads by name, if any.
pub(crate) fn word_read_by(op: &Op) -> Places {
    match *op {
        Op::Load { from: at, .. } | Op::Atomic { at, .. } => Places::stack_word(at),
        _ => Places::EMPTY,
    }
}

/// The stack words that are read by name before `op`, given those after it.
pub(crate) fn words_read_before(after: Places, op: &Op) -> Places {
    let is_whole = matches!(op, Op::Store { size: Size::B8, .. });
    (after - if is_whole { Places::flow_of(op).1 } else { Places::EMPTY }) | word_read_by(op)
}

/// At the start of each block, the stack words that are read by name before they are wholly written.
pub(crate) fn words_read(cfg: &Cfg, order: &Order) -> Backward<Places> {
    Backward::solve(cfg, order, |block, read: &Backward<Places>| {
        cfg[block]
            .insns
            .iter()
            .map(|insn| &insn.op)
            .rfold(read.after(cfg, block), words_read_before)
    })
}
