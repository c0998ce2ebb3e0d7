//! Instructions that do not jump.
//!
//! Relocations are operands of their own kind, so that no pass can take a placeholder for a constant.
#![allow(missing_docs, reason = "fields and operators are named as in RFC 9669")]

use crate::{CoreId, FuncId, LineId, Reg, RegSet, SymbolId};

/// How much of a register an operation works on. A 32-bit result is zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    W32,
    W64,
}

impl Width {
    pub fn bits(self) -> u32 {
        match self {
            Width::W32 => 32,
            Width::W64 => 64,
        }
    }

    /// All the bits of this width.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// The low bits of `value`, read as a signed number.
    pub fn signed(self, value: u64) -> i64 {
        match self {
            Width::W32 => i64::from(value as i32),
            Width::W64 => value as i64,
        }
    }

    /// The immediate that stands for `value` at this width, if there is one: immediates are sign-extended.
    pub fn immediate(self, value: u64) -> Option<i32> {
        i32::try_from(self.signed(value)).ok()
    }
}

/// The size of a memory access, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Size {
    B1 = 1,
    B2 = 2,
    B4 = 4,
    B8 = 8,
}

impl Size {
    pub const ALL: [Size; 4] = [Size::B1, Size::B2, Size::B4, Size::B8];

    pub fn from_bytes(bytes: usize) -> Option<Size> {
        Size::ALL.into_iter().find(|size| size.bytes() == bytes)
    }

    pub fn bytes(self) -> usize {
        self as usize
    }

    pub fn bits(self) -> u32 {
        self as u32 * 8
    }

    /// All the bits of this size.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    /// The low bytes of `value`, sign-extended.
    pub fn sign_extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        ((value << spare) as i64 >> spare) as u64
    }
}

/// An operation with a destination and a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AluOp {
    Mov,
    Add,
    Sub,
    Mul,
    Div,
    SignedDiv,
    Mod,
    SignedMod,
    And,
    Or,
    Xor,
    Lsh,
    Rsh,
    Arsh,
}

impl AluOp {
    pub fn is_shift(self) -> bool {
        matches!(self, AluOp::Lsh | AluOp::Rsh | AluOp::Arsh)
    }

    pub fn is_division(self) -> bool {
        matches!(self, AluOp::Div | AluOp::SignedDiv | AluOp::Mod | AluOp::SignedMod)
    }

    /// Whether Linux takes `imm` as the source. From a register, every value is legal.
    pub fn accepts_immediate(self, width: Width, imm: i32) -> bool {
        if self.is_shift() { (imm as u32) < width.bits() } else { imm != 0 || !self.is_division() }
    }

    /// The result for known operands.
    pub fn apply(self, width: Width, dst: u64, src: u64) -> u64 {
        let (a, b) = (dst & width.mask(), src & width.mask());
        let (signed_a, signed_b) = (width.signed(a), width.signed(b));
        let count = b as u32 & (width.bits() - 1);
        let result = match self {
            AluOp::Mov => b,
            AluOp::Add => a.wrapping_add(b),
            AluOp::Sub => a.wrapping_sub(b),
            AluOp::Mul => a.wrapping_mul(b),
            AluOp::Div | AluOp::SignedDiv if b == 0 => 0,
            AluOp::Mod | AluOp::SignedMod if b == 0 => a,
            AluOp::Div => a / b,
            AluOp::Mod => a % b,
            AluOp::SignedDiv => signed_a.wrapping_div(signed_b) as u64,
            AluOp::SignedMod => signed_a.wrapping_rem(signed_b) as u64,
            AluOp::And => a & b,
            AluOp::Or => a | b,
            AluOp::Xor => a ^ b,
            AluOp::Lsh => a << count,
            AluOp::Rsh => a >> count,
            AluOp::Arsh => (signed_a >> count) as u64,
        };
        result & width.mask()
    }
}

/// The order that a byte swap converts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SwapOrder {
    Little,
    Big,
    /// ISA v4's swap, which does not depend on the machine.
    Reverse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicOp {
    Add,
    Or,
    And,
    Xor,
    FetchAdd,
    FetchOr,
    FetchAnd,
    FetchXor,
    Exchange,
    /// Compares with `r0`, and leaves the old value there.
    CompareExchange,
}

/// A number that the loader computes for the running kernel. `local` is only its placeholder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CoreValue<T> {
    pub reloc: CoreId,
    pub local: T,
}

/// The source of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Reg(Reg),
    /// Sign-extended to the operation's width.
    Imm(i32),
    /// Only [`Op::Alu`] can take this: loaders refuse it in a jump or as the value of a store.
    Core(CoreValue<i32>),
}

impl Operand {
    pub fn reg(self) -> Option<Reg> {
        if let Operand::Reg(reg) = self { Some(reg) } else { None }
    }

    pub fn imm(self) -> Option<i32> {
        if let Operand::Imm(imm) = self { Some(imm) } else { None }
    }
}

impl From<Reg> for Operand {
    fn from(reg: Reg) -> Operand {
        Operand::Reg(reg)
    }
}

impl From<i32> for Operand {
    fn from(imm: i32) -> Operand {
        Operand::Imm(imm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offset {
    Const(i16),
    /// The loader may change the size of the access too.
    Core(CoreValue<i16>),
}

/// A register plus an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub base: Reg,
    pub offset: Offset,
}

impl Address {
    pub fn new(base: Reg, offset: i16) -> Address {
        Address { base, offset: Offset::Const(offset) }
    }

    /// The offset, unless the loader chooses it.
    pub fn const_offset(self) -> Option<i16> {
        if let Offset::Const(offset) = self.offset { Some(offset) } else { None }
    }

    /// The offset from the frame pointer, if the address is spelled that way.
    pub fn frame_offset(self) -> Option<i16> {
        self.const_offset().filter(|_| self.base == Reg::R10)
    }
}

/// What a two-slot load puts in its register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wide {
    Int(u64),
    /// A map, a variable or an extern.
    Symbol {
        symbol: SymbolId,
        addend: u64,
    },
    /// A callback.
    Function(FuncId),
    Core(CoreValue<u64>),
    /// Already resolved by a loader, as in bare bytecode: `source` says what `value` describes.
    Pseudo {
        source: u8,
        value: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Helper(i32),
    Function(FuncId),
    /// A kfunc, or a function of another object.
    Extern(SymbolId),
    /// A kfunc that a loader has already resolved.
    Kfunc {
        btf_id: i32,
        module: i16,
    },
}

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Alu {
        op: AluOp,
        width: Width,
        dst: Reg,
        src: Operand,
    },
    Neg {
        width: Width,
        dst: Reg,
    },
    /// Truncates to `size`, whether or not bytes change places.
    Swap {
        order: SwapOrder,
        size: Size,
        dst: Reg,
    },
    SignExtend {
        width: Width,
        from: Size,
        dst: Reg,
        src: Reg,
    },
    /// An arena's `addr_space_cast`. Not a copy, even between equal registers.
    Cast {
        dst: Reg,
        src: Reg,
        spaces: i32,
    },
    Wide {
        dst: Reg,
        value: Wide,
    },
    Load {
        size: Size,
        signed: bool,
        dst: Reg,
        from: Address,
    },
    Store {
        size: Size,
        to: Address,
        src: Operand,
    },
    Atomic {
        op: AtomicOp,
        size: Size,
        at: Address,
        src: Reg,
    },
    /// `LD_ABS` or `LD_IND`: reads the packet of the context in `r6` into `r0`, and exits if it is too short.
    PacketLoad {
        size: Size,
        index: Option<Reg>,
        offset: i32,
    },
    /// `args` holds the registers that the callee may read.
    Call {
        callee: Callee,
        args: RegSet,
    },
}

impl Op {
    /// A 64-bit operation.
    pub fn alu64(op: AluOp, dst: Reg, src: impl Into<Operand>) -> Op {
        Op::Alu { op, width: Width::W64, dst, src: src.into() }
    }

    /// A 32-bit operation.
    pub fn alu32(op: AluOp, dst: Reg, src: impl Into<Operand>) -> Op {
        Op::Alu { op, width: Width::W32, dst, src: src.into() }
    }

    /// A 64-bit move.
    pub fn mov(dst: Reg, src: impl Into<Operand>) -> Op {
        Op::alu64(AluOp::Mov, dst, src)
    }

    /// The shortest instruction that sets `dst` to `value`.
    pub fn constant(dst: Reg, value: u64) -> Op {
        match (Width::W64.immediate(value), u32::try_from(value)) {
            (Some(imm), _) => Op::mov(dst, imm),
            (None, Ok(low)) => Op::alu32(AluOp::Mov, dst, low as i32),
            (None, Err(_)) => Op::Wide { dst, value: Wide::Int(value) },
        }
    }

    /// A zero-extending load.
    pub fn load(size: Size, dst: Reg, from: Address) -> Op {
        Op::Load { size, signed: false, dst, from }
    }

    pub fn store(size: Size, to: Address, src: impl Into<Operand>) -> Op {
        Op::Store { size, to, src: src.into() }
    }

    /// A call that reads a known helper's arguments, and all five otherwise.
    pub fn call(callee: Callee) -> Op {
        let args = callee.helper().map_or(RegSet::ARGUMENTS, |helper| helper.arguments());
        Op::Call { callee, args }
    }

    /// The destination and source of a 64-bit move between registers.
    pub fn as_copy(&self) -> Option<(Reg, Reg)> {
        match *self {
            Op::Alu { op: AluOp::Mov, width: Width::W64, dst, src: Operand::Reg(src) } => {
                Some((dst, src))
            }
            _ => None,
        }
    }

    /// The destination and value of an instruction that loads a literal number.
    pub fn as_constant(&self) -> Option<(Reg, u64)> {
        match *self {
            Op::Alu { op: AluOp::Mov, width, dst, src: Operand::Imm(imm) } => {
                Some((dst, imm as u64 & width.mask()))
            }
            Op::Wide { dst, value: Wide::Int(value) } => Some((dst, value)),
            _ => None,
        }
    }

    /// The place and size of a load, store or atomic operation.
    pub fn access(&self) -> Option<(Address, Size)> {
        match *self {
            Op::Load { size, from: at, .. }
            | Op::Store { size, to: at, .. }
            | Op::Atomic { size, at, .. } => Some((at, size)),
            _ => None,
        }
    }

    /// The place of a load, store or atomic operation, for editing.
    pub fn address_mut(&mut self) -> Option<&mut Address> {
        match self {
            Op::Load { from: at, .. } | Op::Store { to: at, .. } | Op::Atomic { at, .. } => {
                Some(at)
            }
            _ => None,
        }
    }

    /// How many slots the instruction takes.
    pub fn slots(&self) -> usize {
        if matches!(self, Op::Wide { .. }) { 2 } else { 1 }
    }
}

/// An operation with what rides on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Insn {
    pub op: Op,
    pub line: Option<LineId>,
    /// Part of a `bpf_fastcall` group, which the kernel recognises by its exact shape: do not touch.
    pub frozen: bool,
}

impl Insn {
    pub fn new(op: Op, line: Option<LineId>) -> Insn {
        Insn { op, line, frozen: false }
    }
}

impl From<Op> for Insn {
    fn from(op: Op) -> Insn {
        Insn::new(op, None)
    }
}
