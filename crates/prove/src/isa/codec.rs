//! Bytes to instructions and back.

use super::{Access, Alu, Atomic, Cond, Op, Operand, Order, Wide};

/// Why bytes are not a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum DecodeError {
    #[error("the code ends in the middle of an instruction")]
    Truncated,
    #[error("slot {0} holds no valid instruction")]
    Invalid(usize),
    #[error("slot {0} jumps to no instruction")]
    BadTarget(usize),
}

const ALU: [(Alu, u8, i16); 18] = [
    (Alu::Add, 0x00, 0),
    (Alu::Sub, 0x10, 0),
    (Alu::Mul, 0x20, 0),
    (Alu::Div, 0x30, 0),
    (Alu::SignedDiv, 0x30, 1),
    (Alu::Or, 0x40, 0),
    (Alu::And, 0x50, 0),
    (Alu::Lsh, 0x60, 0),
    (Alu::Rsh, 0x70, 0),
    (Alu::Neg, 0x80, 0),
    (Alu::Mod, 0x90, 0),
    (Alu::SignedMod, 0x90, 1),
    (Alu::Xor, 0xa0, 0),
    (Alu::Mov, 0xb0, 0),
    (Alu::MovSigned(8), 0xb0, 8),
    (Alu::MovSigned(16), 0xb0, 16),
    (Alu::MovSigned(32), 0xb0, 32),
    (Alu::Arsh, 0xc0, 0),
];
const CONDITIONS: [(Cond, u8); 11] = [
    (Cond::Eq, 0x10),
    (Cond::Gt, 0x20),
    (Cond::Ge, 0x30),
    (Cond::Set, 0x40),
    (Cond::Ne, 0x50),
    (Cond::Sgt, 0x60),
    (Cond::Sge, 0x70),
    (Cond::Lt, 0xa0),
    (Cond::Le, 0xb0),
    (Cond::Slt, 0xc0),
    (Cond::Sle, 0xd0),
];
const ATOMICS: [(Atomic, i32); 10] = [
    (Atomic::Update(Alu::Add, false), 0x00),
    (Atomic::Update(Alu::Add, true), 0x01),
    (Atomic::Update(Alu::Or, false), 0x40),
    (Atomic::Update(Alu::Or, true), 0x41),
    (Atomic::Update(Alu::And, false), 0x50),
    (Atomic::Update(Alu::And, true), 0x51),
    (Atomic::Update(Alu::Xor, false), 0xa0),
    (Atomic::Update(Alu::Xor, true), 0xa1),
    (Atomic::Exchange, 0xe1),
    (Atomic::CompareExchange, 0xf1),
];
const SIZES: [(u8, u8); 4] = [(4, 0x00), (2, 0x08), (1, 0x10), (8, 0x18)];
const SWAPS: [(Option<Order>, u8); 3] =
    [(Some(Order::Little), 0xd4), (Some(Order::Big), 0xdc), (None, 0xd7)];
const LOAD_WIDE: u8 = 0x18;
const LONG_GOTO: u8 = 0x06;

fn meaning<T: Copy, C: PartialEq>(table: &[(T, C)], code: C) -> Option<T> {
    table.iter().find(|row| row.1 == code).map(|row| row.0)
}

fn code<T: PartialEq, C: Copy>(table: &[(T, C)], meaning: T) -> C {
    table.iter().find(|row| row.0 == meaning).expect("every operation has an encoding").1
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Fields {
    opcode: u8,
    dst: u8,
    src: u8,
    offset: i16,
    imm: i32,
}

impl Fields {
    fn read(slot: &[u8], order: Order) -> Self {
        let (low, high) = (slot[1] & 15, slot[1] >> 4);
        let (dst, src) = if order == Order::Little { (low, high) } else { (high, low) };
        let (offset, imm) = (order.read(&slot[2..4]) as i16, order.read(&slot[4..]) as i32);
        Self { opcode: slot[0], dst, src, offset, imm }
    }

    fn write(self, order: Order) -> [u8; 8] {
        let Self { opcode, dst, src, offset, imm } = self;
        let registers = if order == Order::Little { src << 4 | dst } else { dst << 4 | src };
        let mut slot = [opcode, registers, 0, 0, 0, 0, 0, 0];
        order.write(&mut slot[2..4], offset as u64);
        order.write(&mut slot[4..], imm as u64);
        slot
    }

    /// The second slot of a wide load.
    fn second(upper: u32) -> Self {
        Self { imm: upper as i32, ..Self::default() }
    }

    /// The instruction at slot `at`, with a slot number as its target.
    fn parse(self, upper: u32, at: usize) -> Option<Op> {
        let Self { opcode, dst, src, offset, imm } = self;
        let operand = if opcode & 8 == 0 { Operand::Imm(imm) } else { Operand::Reg(src) };
        let size = meaning(&SIZES, opcode & 0x18)?;
        let access = |base| Access { base, offset, size };
        let jump = |distance: i32| (at + 1).wrapping_add_signed(distance as isize);
        Some(match (opcode, opcode & 7, opcode & 0xe0) {
            (LOAD_WIDE, ..) => {
                let value = match src {
                    0 => Wide::Number(u64::from(upper) << 32 | u64::from(imm as u32)),
                    1 => Wide::Map(imm as u32),
                    2 => Wide::MapValue(imm as u32, upper),
                    4 => Wide::Function(jump(imm)),
                    _ => return None,
                };
                Op::LoadWide { dst, value }
            }
            (0xd4 | 0xdc | 0xd7, ..) if matches!(imm, 16 | 32 | 64) => {
                Op::Swap { to: meaning(&SWAPS, opcode)?, bits: imm as u8, dst }
            }
            (0x05, ..) => Op::Goto(jump(offset.into())),
            (LONG_GOTO, ..) => Op::Goto(jump(imm)),
            (0xe5, ..) => Op::MayGoto(jump(offset.into())),
            (0x85, ..) if src == 0 => Op::Helper(imm),
            (0x85, ..) if src == 1 => Op::Call(jump(imm)),
            (0x85, ..) => Op::Kfunc(imm),
            (0x95, ..) => Op::Exit,
            (_, 0, 0x20) if size < 8 => Op::LoadPacket { size, index: None, offset: imm },
            (_, 0, 0x40) if size < 8 => Op::LoadPacket { size, index: Some(src), offset: imm },
            (_, 1, 0x60) => Op::Load { dst, from: access(src), signed: false },
            (_, 1, 0x80) if size < 8 => Op::Load { dst, from: access(src), signed: true },
            (_, 2, 0x60) => Op::Store { to: access(dst), src: Operand::Imm(imm) },
            (_, 3, 0x60) => Op::Store { to: access(dst), src: Operand::Reg(src) },
            (_, 3, 0xc0) if size >= 4 => {
                Op::Atomic { op: meaning(&ATOMICS, imm)?, at: access(dst), src }
            }
            (_, class @ (4 | 7), _) => {
                let op = ALU.iter().find(|row| (row.1, row.2) == (opcode & 0xf0, offset))?.0;
                let wide = class == 7;
                let is_defined = match (op, operand) {
                    (Alu::Neg, _) => operand == Operand::Imm(0),
                    (Alu::MovSigned(_), Operand::Imm(_)) => false,
                    (Alu::MovSigned(bits), Operand::Reg(_)) => wide || bits < 32,
                    _ => true,
                };
                is_defined.then_some(Op::Alu { op, wide, dst, src: operand })?
            }
            (_, class @ (5 | 6), _) => Op::Branch {
                cond: meaning(&CONDITIONS, opcode & 0xf0)?,
                wide: class == 5,
                left: dst,
                right: operand,
                target: jump(offset.into()),
            },
            _ => return None,
        })
    }

    /// The first slot of `op`, whose target is `distance` slots on, and the upper immediate.
    fn of(op: Op, distance: i32) -> (Self, u32) {
        let new = |opcode, dst, src, offset, imm| Self { opcode, dst, src, offset, imm };
        let with = |opcode: u8, dst, operand, offset| match operand {
            Operand::Reg(src) => new(opcode | 8, dst, src, offset, 0),
            Operand::Imm(imm) => new(opcode, dst, 0, offset, imm),
        };
        let memory = |opcode: u8, at: Access, dst, src, imm| {
            new(opcode | code(&SIZES, at.size), dst, src, at.offset, imm)
        };
        let fields = match op {
            Op::LoadWide { dst, value } => {
                let (src, imm, upper) = match value {
                    Wide::Number(number) => (0, number as i32, (number >> 32) as u32),
                    Wide::Map(map) => (1, map as i32, 0),
                    Wide::MapValue(map, offset) => (2, map as i32, offset),
                    Wide::Function(_) => (4, distance, 0),
                };
                return (new(LOAD_WIDE, dst, src, 0, imm), upper);
            }
            Op::Alu { op, wide, dst, src } => {
                let row = ALU.iter().find(|row| row.0 == op).expect("a known operation");
                with(row.1 | if wide { 7 } else { 4 }, dst, src, row.2)
            }
            Op::Swap { to, bits, dst } => new(code(&SWAPS, to), dst, 0, 0, bits.into()),
            Op::Load { dst, from, signed } => {
                memory(if signed { 0x81 } else { 0x61 }, from, dst, from.base, 0)
            }
            Op::Store { to, src: Operand::Imm(imm) } => memory(0x62, to, to.base, 0, imm),
            Op::Store { to, src: Operand::Reg(src) } => memory(0x63, to, to.base, src, 0),
            Op::Atomic { op, at, src } => memory(0xc3, at, at.base, src, code(&ATOMICS, op)),
            Op::LoadPacket { size, index, offset } => {
                let mode = if index.is_some() { 0x40 } else { 0x20 };
                new(mode | code(&SIZES, size), 0, index.unwrap_or(0), 0, offset)
            }
            Op::Goto(_) => match i16::try_from(distance) {
                Ok(offset) => new(0x05, 0, 0, offset, 0),
                Err(_) => new(LONG_GOTO, 0, 0, 0, distance),
            },
            Op::MayGoto(_) => new(0xe5, 0, 0, distance as i16, 0),
            Op::Branch { cond, wide, left, right, .. } => {
                let class = if wide { 5 } else { 6 };
                with(code(&CONDITIONS, cond) | class, left, right, distance as i16)
            }
            Op::Helper(number) => new(0x85, 0, 0, 0, number),
            Op::Call(_) => new(0x85, 0, 1, 0, distance),
            Op::Kfunc(id) => new(0x85, 0, 2, 0, id),
            Op::Exit => new(0x95, 0, 0, 0, 0),
        };
        (fields, 0)
    }
}

/// Decodes a whole program. A field that should be zero and is not makes an instruction invalid.
///
/// So do the wide loads that no image can hold: of a platform variable, or of a map by index.
pub fn decode(bytes: &[u8], order: Order) -> Result<Vec<Op>, DecodeError> {
    if !bytes.len().is_multiple_of(8) {
        return Err(DecodeError::Truncated);
    }
    let slots: Vec<Fields> = bytes.chunks(8).map(|slot| Fields::read(slot, order)).collect();
    let (mut ops, mut starts, mut at) = (Vec::new(), Vec::new(), 0);
    while let Some(&fields) = slots.get(at) {
        let second = match fields.opcode {
            LOAD_WIDE => *slots.get(at + 1).ok_or(DecodeError::Truncated)?,
            _ => Fields::default(),
        };
        let op = fields.parse(second.imm as u32, at).ok_or(DecodeError::Invalid(at))?;
        let distance = op.target().map_or(0, |target| target.wrapping_sub(at + 1) as i32);
        let (first, upper) = match fields.opcode {
            // The encoder would pick the short form for a near target.
            LONG_GOTO => (Fields { opcode: LONG_GOTO, imm: distance, ..Fields::default() }, 0),
            _ => Fields::of(op, distance),
        };
        let is_exact = first == fields && Fields::second(upper) == second;
        if !is_exact || fields.dst > 10 || fields.src > 10 {
            return Err(DecodeError::Invalid(at));
        }
        starts.push(at);
        at += op.slots();
        ops.push(op);
    }
    for (op, &start) in ops.iter_mut().zip(&starts) {
        if let Some(target) = op.target_mut() {
            *target = starts.binary_search(target).map_err(|_| DecodeError::BadTarget(start))?;
        }
    }
    Ok(ops)
}

/// The slot at which each instruction starts, and last the number of slots.
pub fn slot_starts(ops: &[Op]) -> Vec<usize> {
    let mut starts = vec![0];
    for op in ops {
        starts.push(starts[starts.len() - 1] + op.slots());
    }
    starts
}

/// Encodes a whole program, whose conditional branches must fit in 16 bits.
pub fn encode(ops: &[Op], order: Order) -> Vec<u8> {
    let starts = slot_starts(ops);
    let mut bytes = Vec::with_capacity(starts[ops.len()] * 8);
    for (&op, &start) in ops.iter().zip(&starts) {
        let distance = op.target().map_or(0, |to| starts[to] as i32 - start as i32 - 1);
        let (fields, upper) = Fields::of(op, distance);
        bytes.extend(fields.write(order));
        if op.slots() == 2 {
            bytes.extend(Fields::second(upper).write(order));
        }
    }
    bytes
}
