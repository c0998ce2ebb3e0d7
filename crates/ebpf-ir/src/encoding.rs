//! Instructions to slots and back.
//!
//! Decoding is strict, because new instructions reuse old opcodes with a field that used to be zero.
//! It gets that from the encoder: a slot is understood only if its reading encodes to the same bits.

use object::elf::{R_BPF_64_32, R_BPF_64_64};

use crate::{
    Address, AluOp, AtomicOp, Callee, Condition, CoreId, CoreValue, Offset, Op, Operand, RawInsn,
    Reg, Relation, Reloc, Size, Slot, SwapOrder, Wide, Width,
};

const LD: u8 = 0;
const LDX: u8 = 1;
const ST: u8 = 2;
const STX: u8 = 3;
const ALU32: u8 = 4;
const JMP64: u8 = 5;
const JMP32: u8 = 6;
const ALU64: u8 = 7;

const FROM_REG: u8 = 0x08;
const NEG: u8 = 0x80;
const MOV: u8 = 0xb0;
const SWAP: u8 = 0xd0;

const MODE_ABS: u8 = 0x20;
const MODE_IND: u8 = 0x40;
const MODE_MEM: u8 = 0x60;
const MODE_SIGNED: u8 = 0x80;
const MODE_ATOMIC: u8 = 0xc0;

/// The high bits of the opcode, and the offset field.
const ALU_OPS: [(AluOp, (u8, i16)); 14] = [
    (AluOp::Mov, (MOV, 0)),
    (AluOp::Add, (0x00, 0)),
    (AluOp::Lsh, (0x60, 0)),
    (AluOp::Rsh, (0x70, 0)),
    (AluOp::Or, (0x40, 0)),
    (AluOp::And, (0x50, 0)),
    (AluOp::Sub, (0x10, 0)),
    (AluOp::Mul, (0x20, 0)),
    (AluOp::Div, (0x30, 0)),
    (AluOp::SignedDiv, (0x30, 1)),
    (AluOp::Mod, (0x90, 0)),
    (AluOp::SignedMod, (0x90, 1)),
    (AluOp::Xor, (0xa0, 0)),
    (AluOp::Arsh, (0xc0, 0)),
];

const RELATIONS: [(Relation, u8); 11] = [
    (Relation::Eq, 0x10),
    (Relation::Gt, 0x20),
    (Relation::Ge, 0x30),
    (Relation::Overlaps, 0x40),
    (Relation::Ne, 0x50),
    (Relation::SignedGt, 0x60),
    (Relation::SignedGe, 0x70),
    (Relation::Lt, 0xa0),
    (Relation::Le, 0xb0),
    (Relation::SignedLt, 0xc0),
    (Relation::SignedLe, 0xd0),
];

const ATOMIC_OPS: [(AtomicOp, i32); 10] = [
    (AtomicOp::Add, 0x00),
    (AtomicOp::Or, 0x40),
    (AtomicOp::And, 0x50),
    (AtomicOp::Xor, 0xa0),
    (AtomicOp::FetchAdd, 0x01),
    (AtomicOp::FetchOr, 0x41),
    (AtomicOp::FetchAnd, 0x51),
    (AtomicOp::FetchXor, 0xa1),
    (AtomicOp::Exchange, 0xe1),
    (AtomicOp::CompareExchange, 0xf1),
];

const SIZES: [(Size, u8); 4] =
    [(Size::B4, 0x00), (Size::B2, 0x08), (Size::B1, 0x10), (Size::B8, 0x18)];

const SWAPS: [(SwapOrder, u8); 3] = [
    (SwapOrder::Little, SWAP | ALU32),
    (SwapOrder::Big, SWAP | ALU32 | FROM_REG),
    (SwapOrder::Reverse, SWAP | ALU64),
];

/// The spelling of `meaning` in a table that lists every case.
pub(crate) fn spelling<M: PartialEq, S: Copy>(table: &[(M, S)], meaning: M) -> S {
    table.iter().find(|row| row.0 == meaning).expect("the table lists every case").1
}

/// What `spelled` stands for in such a table.
pub(crate) fn meaning<M: Copy, S: PartialEq>(table: &[(M, S)], spelled: S) -> Option<M> {
    table.iter().find(|row| row.1 == spelled).map(|row| row.0)
}

fn alu_class(width: Width) -> u8 {
    if width == Width::W64 { ALU64 } else { ALU32 }
}

fn slot(opcode: u8, dst: Reg, src: Reg, offset: i16, imm: i32) -> Slot {
    RawInsn { opcode, dst: dst as u8, src: src as u8, offset, imm }.into()
}

fn with_operand(opcode: u8, dst: Reg, offset: i16, src: Operand) -> Slot {
    match src {
        Operand::Reg(src) => slot(opcode | FROM_REG, dst, src, offset, 0),
        Operand::Imm(imm) => slot(opcode, dst, Reg::R0, offset, imm),
        Operand::Core(CoreValue { reloc, local }) => {
            Slot { reloc: Some(reloc.into()), ..slot(opcode, dst, Reg::R0, offset, local) }
        }
    }
}

fn with_offset(opcode: u8, size: Size, dst: Reg, src: Reg, offset: Offset, imm: i32) -> Slot {
    let (offset, reloc) = match offset {
        Offset::Const(offset) => (offset, None),
        Offset::Core(CoreValue { reloc, local }) => (local, Some(Reloc::Core(reloc))),
    };
    Slot { reloc, ..slot(opcode | spelling(&SIZES, size), dst, src, offset, imm) }
}

fn encode_wide(dst: Reg, value: Wide) -> (Slot, Option<Slot>) {
    let (src, value, reloc) = match value {
        Wide::Int(value) => (0, value, None),
        Wide::Symbol { symbol, addend } => {
            (0, addend, Some(Reloc::Symbol { symbol, kind: R_BPF_64_64 as u16 }))
        }
        Wide::Function(function) => (0, 0, Some(Reloc::Function(function))),
        Wide::Core(CoreValue { reloc, local }) => (0, local, Some(reloc.into())),
        Wide::Pseudo { source, value } => (source, value, None),
    };
    let raw = RawInsn { opcode: RawInsn::WIDE, dst: dst as u8, src, offset: 0, imm: value as i32 };
    let high = RawInsn { imm: (value >> 32) as i32, ..RawInsn::default() };
    (Slot { raw, reloc, line: None }, Some(high.into()))
}

fn encode_call(callee: Callee) -> Slot {
    let (src, offset, imm, reloc) = match callee {
        Callee::Helper(number) => (0, 0, number, None),
        Callee::Function(function) => {
            (RawInsn::PSEUDO_CALL, 0, -1, Some(Reloc::Function(function)))
        }
        Callee::Extern(symbol) => {
            (RawInsn::PSEUDO_CALL, 0, -1, Some(Reloc::Symbol { symbol, kind: R_BPF_64_32 as u16 }))
        }
        Callee::Kfunc { btf_id, module } => (RawInsn::PSEUDO_KFUNC, module, btf_id, None),
    };
    Slot { raw: RawInsn { opcode: RawInsn::CALL, dst: 0, src, offset, imm }, reloc, line: None }
}

impl Op {
    /// The instruction's slot, and its second one if it is a wide load.
    pub fn encode(&self) -> (Slot, Option<Slot>) {
        let none = Reg::R0;
        let only = match *self {
            Op::Alu { op, width, dst, src } => {
                let (code, offset) = spelling(&ALU_OPS, op);
                with_operand(code | alu_class(width), dst, offset, src)
            }
            Op::Neg { width, dst } => slot(NEG | alu_class(width), dst, none, 0, 0),
            Op::Swap { order, size, dst } => {
                slot(spelling(&SWAPS, order), dst, none, 0, size.bits() as i32)
            }
            Op::SignExtend { width, from, dst, src } => {
                slot(MOV | FROM_REG | alu_class(width), dst, src, from.bits() as i16, 0)
            }
            Op::Cast { dst, src, spaces } => slot(MOV | FROM_REG | ALU64, dst, src, 1, spaces),
            Op::Wide { dst, value } => return encode_wide(dst, value),
            Op::Load { size, signed, dst, from } => {
                let mode = if signed { MODE_SIGNED } else { MODE_MEM };
                with_offset(LDX | mode, size, dst, from.base, from.offset, 0)
            }
            Op::Store { size, to, src } => match src {
                Operand::Reg(src) => with_offset(STX | MODE_MEM, size, to.base, src, to.offset, 0),
                Operand::Imm(imm) | Operand::Core(CoreValue { local: imm, .. }) => {
                    with_offset(ST | MODE_MEM, size, to.base, none, to.offset, imm)
                }
            },
            Op::Atomic { op, size, at, src } => {
                let imm = spelling(&ATOMIC_OPS, op);
                with_offset(STX | MODE_ATOMIC, size, at.base, src, at.offset, imm)
            }
            Op::PacketLoad { size, index, offset } => {
                let mode = if index.is_some() { MODE_IND } else { MODE_ABS };
                slot(LD | mode | spelling(&SIZES, size), none, index.unwrap_or(none), 0, offset)
            }
            Op::Call { callee, .. } => encode_call(callee),
        };
        (only, None)
    }

    /// The instruction that `slots` begins with, unless it is a jump, illegal, or not understood.
    pub fn decode(slots: &[Slot]) -> Option<Op> {
        let op = read_op(slots)?;
        let (first, second) = op.encode();
        let same_reloc = match (first.reloc, slots[0].reloc) {
            // Old compilers give calls the relocation type of loads, and loaders do not mind.
            (Some(Reloc::Symbol { .. }), Some(Reloc::Symbol { .. })) => true,
            (ours, theirs) => ours == theirs,
        };
        let same_second = second.is_none_or(|s| s.raw == slots[1].raw && slots[1].reloc.is_none());
        (first.raw == slots[0].raw && same_reloc && same_second && op.is_legal()).then_some(op)
    }

    /// Whether a kernel could take the instruction.
    pub(crate) fn is_legal(&self) -> bool {
        !self.defs().contains(Reg::R10)
            && match *self {
                Op::Alu { op, width, src: Operand::Imm(imm), .. } => {
                    op.accepts_immediate(width, imm)
                }
                Op::Swap { size, .. } => size != Size::B1,
                Op::SignExtend { width, from, .. } => from.bits() < width.bits(),
                // A map has no second immediate. For a variable, Linux puts a module's BTF there.
                Op::Wide { value: Wide::Pseudo { source: 1 | 5, value }, .. } => value >> 32 == 0,
                Op::Load { size: Size::B8, signed, .. } => !signed,
                Op::Store { src, .. } => !matches!(src, Operand::Core(_)),
                Op::Atomic { size, .. } => size >= Size::B4,
                Op::PacketLoad { size, .. } => size != Size::B8,
                _ => true,
            }
    }
}

/// The likely meaning of a slot. It ignores fields that should be zero.
fn read_op(slots: &[Slot]) -> Option<Op> {
    let Slot { raw, reloc, .. } = *slots.first()?;
    let (dst, src) = (Reg::new(raw.dst)?, Reg::new(raw.src)?);
    let core = match reloc {
        Some(Reloc::Core(core)) => Some(core),
        Some(Reloc::Placeholder) => Some(CoreId::PLACEHOLDER),
        _ => None,
    };
    let address = |base| {
        let relocated = |reloc| Offset::Core(CoreValue { reloc, local: raw.offset });
        Address { base, offset: core.map_or(Offset::Const(raw.offset), relocated) }
    };
    let size = meaning(&SIZES, raw.opcode & 0x18)?;
    Some(match (raw.opcode & 7, raw.opcode & 0xe0) {
        (class @ (ALU32 | ALU64), _) => {
            let width = if class == ALU64 { Width::W64 } else { Width::W32 };
            let operand = match core {
                _ if raw.opcode & FROM_REG != 0 => Operand::Reg(src),
                Some(reloc) => Operand::Core(CoreValue { reloc, local: raw.imm }),
                None => Operand::Imm(raw.imm),
            };
            match (raw.opcode & 0xf0, raw.offset) {
                (NEG, _) => Op::Neg { width, dst },
                (SWAP, _) => {
                    let size = Size::from_bytes(raw.imm as usize / 8)?;
                    Op::Swap { order: meaning(&SWAPS, raw.opcode)?, size, dst }
                }
                (MOV, 1) if raw.imm != 0 => Op::Cast { dst, src, spaces: raw.imm },
                (MOV, bits @ 8..) => {
                    Op::SignExtend { width, from: Size::from_bytes(bits as usize / 8)?, dst, src }
                }
                spelled => Op::Alu { op: meaning(&ALU_OPS, spelled)?, width, dst, src: operand },
            }
        }
        (LD, MODE_ABS) => Op::PacketLoad { size, index: None, offset: raw.imm },
        (LD, MODE_IND) => Op::PacketLoad { size, index: Some(src), offset: raw.imm },
        (LD, _) => {
            let value = u64::from(raw.imm as u32) | u64::from(slots.get(1)?.raw.imm as u32) << 32;
            let value = match (reloc, raw.src) {
                (Some(Reloc::Symbol { symbol, .. }), _) => Wide::Symbol { symbol, addend: value },
                (Some(Reloc::Function(function)), _) => Wide::Function(function),
                _ if let Some(reloc) = core => Wide::Core(CoreValue { reloc, local: value }),
                (None, 0) => Wide::Int(value),
                (None, source @ (1..=3 | 5 | 6)) => Wide::Pseudo { source, value },
                _ => return None,
            };
            Op::Wide { dst, value }
        }
        (LDX, mode) => Op::Load { size, signed: mode == MODE_SIGNED, dst, from: address(src) },
        (ST, _) => Op::store(size, address(dst), raw.imm),
        (STX, MODE_ATOMIC) => {
            Op::Atomic { op: meaning(&ATOMIC_OPS, raw.imm)?, size, at: address(dst), src }
        }
        (STX, _) => Op::store(size, address(dst), src),
        _ => Op::call(match (reloc, raw.src) {
            (Some(Reloc::Function(function)), _) => Callee::Function(function),
            (Some(Reloc::Symbol { symbol, .. }), _) => Callee::Extern(symbol),
            (_, RawInsn::PSEUDO_KFUNC) => Callee::Kfunc { btf_id: raw.imm, module: raw.offset },
            _ => Callee::Helper(raw.imm),
        }),
    })
}

/// An instruction that ends a block. Its target is [`RawInsn::jump_distance`] away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in RFC 9669")]
pub enum Control {
    Goto,
    LongGoto,
    If(Condition),
    MayGoto,
    Exit,
}

impl Control {
    /// The distance must fit the instruction.
    pub fn encode(self, distance: i64) -> RawInsn {
        let bare = |opcode, offset, imm| RawInsn { opcode, dst: 0, src: 0, offset, imm };
        match self {
            Control::Goto => bare(RawInsn::GOTO, distance as i16, 0),
            Control::LongGoto => bare(RawInsn::GOTOL, 0, distance as i32),
            Control::MayGoto => bare(RawInsn::MAY_GOTO, distance as i16, 0),
            Control::Exit => bare(RawInsn::EXIT, 0, 0),
            Control::If(Condition { relation, width, left, right }) => {
                let class = if width == Width::W64 { JMP64 } else { JMP32 };
                with_operand(spelling(&RELATIONS, relation) | class, left, distance as i16, right)
                    .raw
            }
        }
    }

    /// The instruction in `slot`, if it is one of these.
    pub fn decode(slot: &Slot) -> Option<Control> {
        let raw = slot.raw;
        let control = match raw.opcode {
            RawInsn::GOTO => Control::Goto,
            RawInsn::GOTOL => Control::LongGoto,
            RawInsn::MAY_GOTO => Control::MayGoto,
            RawInsn::EXIT => Control::Exit,
            opcode if matches!(opcode & 7, JMP64 | JMP32) => Control::If(Condition {
                relation: meaning(&RELATIONS, opcode & 0xf0)?,
                width: if opcode & 7 == JMP64 { Width::W64 } else { Width::W32 },
                left: Reg::new(raw.dst)?,
                right: if opcode & FROM_REG != 0 {
                    Reg::new(raw.src)?.into()
                } else {
                    raw.imm.into()
                },
            }),
            _ => return None,
        };
        let exact = control.encode(raw.jump_distance().unwrap_or(0)) == raw && slot.reloc.is_none();
        exact.then_some(control)
    }
}
