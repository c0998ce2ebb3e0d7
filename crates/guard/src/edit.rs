//! Finding stack words and registers for code that is added to a function.

use ebpf_ir::{
    Address, Cfg, Condition, Offset, Op, Operand, Reg, RegSet, Relation, Size, SymbolId, Wide,
    Width,
};

/// Hands out stack words below those that the function uses.
pub(crate) struct Stack {
    pub bytes: usize,
    /// The bytes taken above `r10`, if stack words are taken there until [`Stack::settle`].
    above: Option<i16>,
    spills: Vec<Address>,
}

impl Stack {
    pub fn below(bytes: usize) -> Stack {
        Stack { bytes: bytes.next_multiple_of(8), above: None, spills: Vec::new() }
    }

    /// For a function that may reach below the lowest address that it forms.
    pub fn above(bytes: usize) -> Stack {
        Stack { above: Some(0), ..Stack::below(bytes) }
    }

    /// Moves the frame down, so that the stack words above it come to lie within it.
    pub fn settle(&self, cfg: &mut Cfg) -> Option<()> {
        self.above.filter(|&bytes| bytes > 0).map_or(Some(()), |bytes| cfg.move_frame(bytes))
    }

    /// The offset of the first of `count` new stack words.
    pub fn take(&mut self, count: usize) -> i16 {
        self.bytes += count * 8;
        match &mut self.above {
            Some(taken) => {
                std::mem::replace(taken, (*taken as usize + count * 8).min(0x7000) as i16)
            }
            None => -(self.bytes.min(0x7000) as i16),
        }
    }

    /// One of the stack words that hold a register for a few instructions.
    pub fn spill(&mut self, index: usize) -> Address {
        while self.spills.len() <= index {
            let offset = self.take(1);
            self.spills.push(in_frame(offset));
        }
        self.spills[index]
    }
}

/// Registers to work with, and the code that saves and restores them if none is free.
pub(crate) struct Scratch<const N: usize> {
    pub regs: [Reg; N],
    pub save: Vec<Op>,
    pub restore: Vec<Op>,
}

impl<const N: usize> Scratch<N> {
    pub fn new(live: RegSet, avoid: RegSet, stack: &mut Stack) -> Scratch<N> {
        let in_use = Vec::from_iter(((live & RegSet::WRITABLE) - avoid).iter());
        let mut candidates =
            (RegSet::WRITABLE - live - avoid).iter().chain(in_use.into_iter().rev());
        let regs = [(); N].map(|()| candidates.next().expect("few are avoided"));
        let borrowed = regs.iter().filter(|&&reg| live.contains(reg)).enumerate();
        let pair = |(index, &reg): (usize, &Reg)| {
            let word = stack.spill(index);
            (Op::store(Size::B8, word, reg), Op::load(Size::B8, reg, word))
        };
        let (save, restore) = borrowed.map(pair).unzip();
        Scratch { regs, save, restore }
    }

    pub fn around(self, ops: impl IntoIterator<Item = Op>) -> impl Iterator<Item = Op> {
        self.save.into_iter().chain(ops).chain(self.restore)
    }
}

/// The stack word in which a function with a frame in the heap keeps that frame's end. It starts as the
/// end of the caller's, and each store to it moves the top of the run's stack.
pub(crate) const FRAME_END: Address = Address { base: Reg::R10, offset: Offset::Const(-8) };

pub(crate) fn in_frame(offset: i16) -> Address {
    Address::new(Reg::R10, offset)
}

pub(crate) fn address_of(dst: Reg, symbol: SymbolId, addend: u64) -> Op {
    Op::Wide { dst, value: Wide::Symbol { symbol, addend } }
}

pub(crate) fn test(left: Reg, relation: Relation, right: impl Into<Operand>) -> Condition {
    Condition { relation, width: Width::W64, left, right: right.into() }
}
