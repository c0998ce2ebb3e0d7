//! The arguments of a helper's call, described first and put into their registers last.

use super::builder::Builder;
use super::declarations::{RESULTS, maps};
use super::observation::observe_register;
use super::place::{initialize, place, prepare_write};
use super::state::{Area, Kind, SCRATCH};
use crate::isa::Alu::{Add, Mul, Xor};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op, Wide};

/// Below the slots of contexts and counters there are three for arguments, and then room for large buffers.
const STASH: i16 = -SCRATCH - 48;
const LARGE: i16 = STASH - 16 - 176;

#[derive(Clone, Copy)]
pub enum Argument {
    Number(u64),
    Context,
    Map(u32),
    /// An offset into a map's first value.
    Global(u32, i16),
    /// A register that outlasts calls, and what is added to it.
    Saved(u8, i16),
    /// The same for a stack word.
    Stashed(i16, i16),
}

fn word(offset: i16) -> Access {
    Access { base: FRAME, offset, size: 8 }
}

impl Argument {
    /// What `reg` holds now. It may take the stash with this `index`, of three.
    pub fn held_in(b: &mut Builder, reg: u8, index: i16) -> Self {
        if reg > 5 && (reg == FRAME || b.locked_count() < 6) {
            return Self::Saved(b.lock(reg), 0);
        }
        b.emit(Op::Store { to: word(STASH - 8 * index), src: Reg(reg) });
        Self::Stashed(STASH - 8 * index, 0)
    }

    pub fn plus(self, more: i16) -> Self {
        match self {
            Self::Number(number) => Self::Number(number.wrapping_add(more as u64)),
            Self::Global(map, offset) => Self::Global(map, offset + more),
            Self::Saved(reg, offset) => Self::Saved(reg, offset + more),
            Self::Stashed(slot, offset) => Self::Stashed(slot, offset + more),
            Self::Context | Self::Map(_) => self,
        }
    }

    pub fn load(self, b: &mut Builder, dst: u8) {
        let mut addend = 0;
        match self {
            Self::Number(number) => b.constant(dst, number),
            Self::Context => b.load_context(dst),
            Self::Map(map) => b.emit(Op::LoadWide { dst, value: Wide::Map(map) }),
            Self::Global(map, offset) => {
                b.emit(Op::LoadWide { dst, value: Wide::MapValue(map, 0) });
                addend = offset;
            }
            Self::Saved(reg, offset) => {
                b.mov(dst, reg);
                addend = offset;
            }
            Self::Stashed(slot, offset) => {
                b.emit(Op::Load { dst, from: word(slot), signed: false });
                addend = offset;
            }
        }
        if addend != 0 {
            b.alu(Add, true, dst, Imm(addend.into()));
        }
        b.set(dst, Kind::Unusable);
    }
}

/// Calls a helper. Its result is observed, tested, left for later idioms or ignored.
pub fn call(b: &mut Builder, helper: i32, arguments: &[Argument]) {
    call_only(b, helper, arguments);
    match b.rng.u8(..6) {
        0 | 1 => observe_register(b, 0),
        2 => {}
        _ => b.set(0, Kind::Unusable),
    }
}

pub fn call_only(b: &mut Builder, helper: i32, arguments: &[Argument]) {
    b.function.state.registers[..6].fill(Kind::Unusable);
    let mut numbered = Vec::from_iter((1..).zip(arguments));
    b.rng.shuffle(&mut numbered);
    numbered.into_iter().for_each(|(reg, argument)| argument.load(b, reg));
    b.call(Op::Helper(helper));
    b.function.locked &= !0x3f;
}

/// Bytes that are set, at any alignment: in this frame or a caller's, or in a map.
pub fn buffer(b: &mut Builder, length: i16, index: i16) -> Argument {
    let unit = b.pick(&[1, 2, 4, 4, 8, 8, 8]);
    if length <= 48 && b.chance(50) {
        let locked = b.function.locked;
        let place = place(b, length, unit);
        let is_usable = place.pointer.area != Area::Packet;
        if is_usable {
            initialize(b, place, length);
            (0..length).for_each(|byte| prepare_write(b, place.at(byte, 1)));
        }
        b.function.locked = locked;
        if is_usable {
            return Argument::held_in(b, place.base, index).plus(place.offset);
        }
    }
    if b.function.depth > 0 || b.chance(35) {
        let room = maps()[RESULTS as usize].value_size as i16 - length;
        return Argument::Global(RESULTS, b.rng.i16(0..=room) / unit * unit);
    }
    let (start, is_zero) = (b.rng.i16(0..24) / unit * unit, b.chance(40));
    for offset in (start / 8 * 8..start + length).step_by(8) {
        let src = if is_zero { Imm(0) } else { b.operand() };
        b.emit(Op::Store { to: word(LARGE + offset), src });
    }
    Argument::Saved(FRAME, LARGE + start)
}

/// Observes the bytes of a buffer, as one number that depends on each.
pub fn observe_buffer(b: &mut Builder, buffer: Argument, length: i16) {
    if matches!(buffer, Argument::Global(..)) || b.chance(10) {
        return;
    }
    let (base, sum, piece) = (3, 4, 5);
    buffer.load(b, base);
    b.constant(sum, 0);
    let mut done = 0;
    while done < length {
        let is_aligned =
            |size| matches!(buffer, Argument::Saved(FRAME, at) if (at + done) % size == 0);
        let size = [8, 4, 2].into_iter().find(|&size| done + size <= length && is_aligned(size));
        let from = Access { base, offset: done, size: size.unwrap_or(1) as u8 };
        b.emit(Op::Load { dst: piece, from, signed: false });
        b.alu(Mul, true, sum, Imm(0x0100_0193));
        b.alu(Xor, true, sum, Reg(piece));
        done += size.unwrap_or(1);
    }
    b.set(piece, Kind::Unusable);
    observe_register(b, sum);
}

/// Runs an idiom while each saved register and each word below the buffers holds something that is needed.
pub fn crowded(b: &mut Builder, idiom: fn(&mut Builder)) {
    let saved = Vec::from_iter((6..FRAME).filter(|&reg| b.is_free(reg)));
    let words = (-512..LARGE).step_by(8).filter(|_| b.function.depth == 0);
    let words = if b.modest { Vec::new() } else { Vec::from_iter(words) };
    for &reg in &saved {
        let src = b.scalar();
        b.mov(reg, src);
        b.alu(Add, true, reg, Imm(reg.into()));
        b.lock(reg);
    }
    let src = b.scalar();
    words.iter().for_each(|&offset| b.emit(Op::Store { to: word(offset), src: Reg(src) }));
    b.idiom(idiom);
    if let Some(&first) = words.first() {
        observe_buffer(b, Argument::Saved(FRAME, first), 8 * words.len() as i16);
    }
    saved.into_iter().for_each(|reg| observe_register(b, reg));
}
