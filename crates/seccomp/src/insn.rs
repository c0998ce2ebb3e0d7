//! The classic BPF instructions that seccomp accepts.

use crate::call::Word;
use crate::error::Fault;
use crate::limits::SCRATCH_WORDS;

/// The kernel's `struct sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Raw {
    /// The opcode.
    pub code: u16,
    /// How many instructions a conditional jump skips if its test holds.
    pub jt: u8,
    /// How many it skips otherwise.
    pub jf: u8,
    /// The constant.
    pub k: u32,
}

impl Raw {
    pub(crate) const BYTES: usize = 8;

    pub(crate) fn from_bytes([c0, c1, jt, jf, k @ ..]: [u8; Raw::BYTES]) -> Raw {
        Raw { code: u16::from_le_bytes([c0, c1]), jt, jf, k: u32::from_le_bytes(k) }
    }

    pub(crate) fn to_bytes(self) -> [u8; Raw::BYTES] {
        let ([c0, c1], [k0, k1, k2, k3]) = (self.code.to_le_bytes(), self.k.to_le_bytes());
        [c0, c1, self.jt, self.jf, k0, k1, k2, k3]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Register {
    A,
    X,
}

/// What a load reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Constant(u32),
    /// Only into A.
    Word(Word),
    Scratch(u8),
    /// The size of the call's description, in bytes.
    Length,
    /// The other register.
    Other,
}

/// The right side of arithmetic or of a test. The left is always A.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Constant(u32),
    X,
}

/// Each value is the operation's part of an opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Add = 0x00,
    Sub = 0x10,
    Mul = 0x20,
    Div = 0x30,
    Or = 0x40,
    And = 0x50,
    Lsh = 0x60,
    Rsh = 0x70,
    Xor = 0xa0,
}

impl Operation {
    const ALL: [Operation; 9] = {
        use Operation::*;
        [Add, Sub, Mul, Div, Or, And, Lsh, Rsh, Xor]
    };

    /// `None` for a division by zero, which makes the filter return 0.
    pub fn apply(self, left: u32, right: u32) -> Option<u32> {
        Some(match self {
            Operation::Add => left.wrapping_add(right),
            Operation::Sub => left.wrapping_sub(right),
            Operation::Mul => left.wrapping_mul(right),
            Operation::Div => left.checked_div(right)?,
            Operation::Or => left | right,
            Operation::And => left & right,
            Operation::Lsh => left.wrapping_shl(right),
            Operation::Rsh => left.wrapping_shr(right),
            Operation::Xor => left ^ right,
        })
    }
}

/// An unsigned comparison. Each value is the test's part of an opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    AnyBit = 0x40,
}

impl Test {
    const ALL: [Test; 4] = [Test::Equal, Test::Above, Test::AtLeast, Test::AnyBit];

    pub fn holds(self, left: u32, right: u32) -> bool {
        match self {
            Test::Equal => left == right,
            Test::Above => left > right,
            Test::AtLeast => left >= right,
            Test::AnyBit => left & right != 0,
        }
    }
}

/// Jumps count the instructions that they skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Insn {
    Load(Register, Source),
    Store(Register, u8),
    Compute(Operation, Operand),
    Negate,
    Jump(u32),
    Branch { test: Test, operand: Operand, yes: u8, no: u8 },
    Return(u32),
    ReturnA,
}

const ALU: u16 = 0x04;
const JMP: u16 = 0x05;
const FROM_X: u16 = 0x08;

impl Insn {
    /// Makes the checks of the kernel that need no other instruction.
    pub fn decode(Raw { code, jt, jf, k }: Raw) -> Result<Insn, Fault> {
        let register = if code & 1 == 0 { Register::A } else { Register::X };
        let operand = if code & FROM_X == 0 { Operand::Constant(k) } else { Operand::X };
        let slot = || if k < SCRATCH_WORDS as u32 { Ok(k as u8) } else { Err(Fault::Slot(k)) };
        Ok(match code {
            0x00 | 0x01 => Insn::Load(register, Source::Constant(k)),
            0x20 => Insn::Load(register, Source::Word(Word::at(k).ok_or(Fault::Offset(k))?)),
            0x60 | 0x61 => Insn::Load(register, Source::Scratch(slot()?)),
            0x80 | 0x81 => Insn::Load(register, Source::Length),
            0x07 => Insn::Load(Register::X, Source::Other),
            0x87 => Insn::Load(Register::A, Source::Other),
            0x02 | 0x03 => Insn::Store(register, slot()?),
            0x34 if k == 0 => return Err(Fault::DivisionByZero),
            0x64 | 0x74 if k >= 32 => return Err(Fault::Shift(k)),
            0x84 => Insn::Negate,
            0x05 => Insn::Jump(k),
            0x06 => Insn::Return(k),
            0x16 => Insn::ReturnA,
            _ => {
                let is = |class: u16, part: u16| code & !FROM_X == class | part;
                if let Some(&operation) = Operation::ALL.iter().find(|&&o| is(ALU, o as u16)) {
                    Insn::Compute(operation, operand)
                } else if let Some(&test) = Test::ALL.iter().find(|&&t| is(JMP, t as u16)) {
                    Insn::Branch { test, operand, yes: jt, no: jf }
                } else {
                    return Err(Fault::Opcode(code));
                }
            }
        })
    }

    pub fn encode(self) -> Raw {
        let plain = |code, k| Raw { code, jt: 0, jf: 0, k };
        let with = |code, operand| match operand {
            Operand::Constant(k) => plain(code, k),
            Operand::X => plain(code | FROM_X, 0),
        };
        match self {
            Insn::Load(to, Source::Constant(k)) => plain(to as u16, k),
            Insn::Load(to, Source::Word(word)) => plain(0x20 | to as u16, word.offset()),
            Insn::Load(to, Source::Scratch(slot)) => plain(0x60 | to as u16, slot.into()),
            Insn::Load(to, Source::Length) => plain(0x80 | to as u16, 0),
            Insn::Load(Register::X, Source::Other) => plain(0x07, 0),
            Insn::Load(Register::A, Source::Other) => plain(0x87, 0),
            Insn::Store(from, slot) => plain(0x02 | from as u16, slot.into()),
            Insn::Compute(operation, operand) => with(ALU | operation as u16, operand),
            Insn::Negate => plain(0x84, 0),
            Insn::Jump(skip) => plain(JMP, skip),
            Insn::Branch { test, operand, yes, no } => {
                Raw { jt: yes, jf: no, ..with(JMP | test as u16, operand) }
            }
            Insn::Return(value) => plain(0x06, value),
            Insn::ReturnA => plain(0x16, 0),
        }
    }

    /// Where control can go from this instruction, if it stands at `pc`.
    pub fn successors(self, pc: usize) -> impl Iterator<Item = usize> {
        let skips = match self {
            Insn::Return(_) | Insn::ReturnA => [None, None],
            Insn::Jump(skip) => [Some(skip as usize), None],
            Insn::Branch { yes, no, .. } => [Some(yes.into()), Some(no.into())],
            _ => [Some(0), None],
        };
        skips.into_iter().flatten().map(move |skip| (pc + 1).saturating_add(skip))
    }
}
