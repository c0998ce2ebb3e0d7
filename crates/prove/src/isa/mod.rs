//! The instruction set of RFC 9669, with jump targets as indices into the list of instructions.

mod arithmetic;
mod codec;
mod text;

pub use codec::{DecodeError, decode, encode, slot_starts};
pub use text::listing;

/// A register number, 0 to 10.
pub type Reg = u8;

/// The read-only frame pointer.
pub const FRAME: Reg = 10;

/// The byte order of a program and of the memory it runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Order {
    #[default]
    Little,
    Big,
}

impl Order {
    /// The number that up to eight bytes hold.
    pub fn read(self, bytes: &[u8]) -> u64 {
        let append = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        match self {
            Self::Little => bytes.iter().rev().fold(0, append),
            Self::Big => bytes.iter().fold(0, append),
        }
    }

    /// Fills up to eight bytes with the low part of `value`.
    pub fn write(self, bytes: &mut [u8], value: u64) {
        bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
        if self == Self::Big {
            bytes.reverse();
        }
    }

    /// The four bytes of an array's key, or of a program array's value.
    pub fn word(self, value: u32) -> Vec<u8> {
        Vec::from(if self == Self::Big { value.to_be_bytes() } else { value.to_le_bytes() })
    }
}

/// The second operand of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Operand {
    Reg(Reg),
    Imm(i32),
}

/// An arithmetic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Alu {
    Add,
    Sub,
    Mul,
    Div,
    SignedDiv,
    Or,
    And,
    Lsh,
    Rsh,
    Neg,
    Mod,
    SignedMod,
    Xor,
    Mov,
    /// A move that sign-extends from this many bits.
    MovSigned(u8),
    Arsh,
}

/// The condition of a branch. Those that start with `S` are signed, but for `Set`, a bit test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Cond {
    Eq,
    Gt,
    Ge,
    Set,
    Ne,
    Sgt,
    Sge,
    Lt,
    Le,
    Slt,
    Sle,
}

/// An atomic operation. The flag tells whether the old value is fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Atomic {
    Update(Alu, bool),
    Exchange,
    CompareExchange,
}

/// What a two-slot load puts into its register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Wide {
    Number(u64),
    Map(u32),
    /// An offset into the first value of a map.
    MapValue(u32, u32),
    Function(usize),
}

/// A memory operand of `size` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Access {
    pub base: Reg,
    pub offset: i16,
    pub size: u8,
}

/// One instruction. `wide` selects the 64-bit form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    Alu {
        op: Alu,
        wide: bool,
        dst: Reg,
        src: Operand,
    },
    /// A conversion to a byte order, or with none given an unconditional swap.
    Swap {
        to: Option<Order>,
        bits: u8,
        dst: Reg,
    },
    LoadWide {
        dst: Reg,
        value: Wide,
    },
    Load {
        dst: Reg,
        from: Access,
        signed: bool,
    },
    Store {
        to: Access,
        src: Operand,
    },
    Atomic {
        op: Atomic,
        at: Access,
        src: Reg,
    },
    /// `LD_ABS`, or with an index `LD_IND`.
    LoadPacket {
        size: u8,
        index: Option<Reg>,
        offset: i32,
    },
    Goto(usize),
    MayGoto(usize),
    Branch {
        cond: Cond,
        wide: bool,
        left: Reg,
        right: Operand,
        target: usize,
    },
    Helper(i32),
    Kfunc(i32),
    Call(usize),
    Exit,
}

impl Op {
    /// The index of the instruction that this one names, if any.
    pub fn target(mut self) -> Option<usize> {
        self.target_mut().copied()
    }

    /// The same, for editing.
    pub fn target_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Goto(target)
            | Self::MayGoto(target)
            | Self::Call(target)
            | Self::Branch { target, .. }
            | Self::LoadWide { value: Wide::Function(target), .. } => Some(target),
            _ => None,
        }
    }

    /// The number of eight-byte slots that this instruction takes.
    pub fn slots(&self) -> usize {
        1 + usize::from(matches!(self, Self::LoadWide { .. }))
    }
}

/// A word whose low `bits` bits are set.
pub fn low_mask(bits: u32) -> u64 {
    u64::MAX.checked_shr(64 - bits).unwrap_or(0)
}

/// The low `bits` bits of `value`, read as a signed number.
pub fn sign_extend(value: u64, bits: u32) -> i64 {
    (value << (64 - bits)) as i64 >> (64 - bits)
}

/// The number of bits that an instruction works on.
pub fn width(wide: bool) -> u32 {
    if wide { 64 } else { 32 }
}
