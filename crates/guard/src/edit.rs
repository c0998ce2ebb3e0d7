//! Adding stack words to a function.

use ebpf_ir::{Address, Cfg, Condition, Op, Operand, Reg, Relation, SymbolId, Wide, Width};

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

pub(crate) fn in_frame(offset: i16) -> Address {
    Address::new(Reg::R10, offset)
}

pub(crate) fn address_of(dst: Reg, symbol: SymbolId, addend: u64) -> Op {
    Op::Wide { dst, value: Wide::Symbol { symbol, addend } }
}

pub(crate) fn test(left: Reg, relation: Relation, right: impl Into<Operand>) -> Condition {
    Condition { relation, width: Width::W64, left, right: right.into() }
}
