//! Picks the bytes that an idiom accesses, and tracks what its stores leave on the stack.

use super::builder::Builder;
use super::declarations::{DATA, maps};
use super::state::{Area, Kind, Pointer, SCRATCH};
use crate::isa::{Access, FRAME, Op, Operand, Reg, Wide, low_mask};

pub const SIZES: [i16; 6] = [1, 2, 4, 4, 8, 8];

/// Bytes that an idiom may access, through a locked register.
#[derive(Clone, Copy)]
pub struct Place {
    pub base: Reg,
    pub offset: i16,
    pub pointer: Pointer,
}

impl Place {
    pub fn at(self, offset: i16, size: i16) -> Access {
        Access { base: self.base, offset: self.offset + offset, size: size as u8 }
    }

    pub fn is_aligned(self, size: i16) -> bool {
        self.pointer.aligned && (self.offset - self.pointer.start) % size == 0
    }
}

pub fn global(b: &mut Builder, dst: Reg) {
    let offset = b.pick(&[0, 0, 8, 20]);
    b.emit(Op::LoadWide { dst, value: Wide::MapValue(DATA, offset as u32) });
    let data = Pointer::to(Area::Map(DATA), maps()[DATA as usize].value_size as i16);
    b.set(dst, Kind::Pointer(data.advanced(offset)));
}

/// Any `length` bytes, which on the stack are aligned to `unit`.
pub fn place(b: &mut Builder, length: i16, unit: i16) -> Place {
    let fits = |kind| matches!(kind, Kind::Pointer(p) if p.end - p.start >= length);
    let base = match b.find(fits) {
        _ if b.chance(35) => FRAME,
        Some(base) if b.chance(90) => base,
        _ => {
            let base = b.spare();
            global(b, base);
            base
        }
    };
    place_at(b, base, length, unit)
}

pub fn place_at(b: &mut Builder, base: Reg, length: i16, unit: i16) -> Place {
    let Kind::Pointer(pointer) = b.kind(base) else { unreachable!("r{base} is a pointer") };
    let step = if pointer.on_stack() || b.chance(60) { unit } else { 1 };
    let step = if b.chance(40) { 8 } else { step };
    let last = (pointer.end - pointer.start - length) / step;
    // Places near one end overlap more often.
    let position = b.rng.i16(0..=last).min(b.rng.i16(0..=last));
    Place { base: b.lock(base), offset: pointer.start + position * step, pointer }
}

/// The numbers below `count`: rising, falling or shuffled.
pub fn order(b: &mut Builder, count: i16) -> Vec<i16> {
    let mut indices: Vec<i16> = (0..count).collect();
    match b.rng.u8(..3) {
        0 => indices.reverse(),
        1 => b.rng.shuffle(&mut indices),
        _ => {}
    }
    indices
}

/// The whole of one eight-byte slot of the scratch bytes.
pub fn scratch_slot(slot: usize) -> Access {
    Access { base: FRAME, offset: slot as i16 * 8 - SCRATCH, size: 8 }
}

fn scratch_bytes(b: &Builder, access: Access) -> Option<(usize, u64)> {
    let Kind::Pointer(pointer) = b.kind(access.base) else { return None };
    let start = access.offset - pointer.start;
    (pointer.area == Area::Frame)
        .then(|| (start as usize / 8, low_mask(access.size.into()) << start))
}

/// Notes that plain data is about to be written, and first clears a slot that holds a pointer.
pub fn prepare_write(b: &mut Builder, access: Access) {
    let Some((slot, mut bytes)) = scratch_bytes(b, access) else { return };
    let holds_spill = b.modest && b.function.state.spilled & 1 << slot != 0;
    let makes_spill = bytes >> (slot * 8) & 1 == 1;
    if (holds_spill || b.function.state.slots[slot] != Kind::Scalar) && access.size < 8 {
        b.emit(Op::Store { to: scratch_slot(slot), src: Operand::Imm(0) });
        bytes = 0xff << (slot * 8);
    }
    b.function.state.slots[slot] = Kind::Scalar;
    b.function.state.written |= bytes;
    b.function.state.spilled &= !(1 << slot);
    b.function.state.spilled |= u8::from(makes_spill) << slot;
}

pub fn write(b: &mut Builder, to: Access, src: Operand) {
    prepare_write(b, to);
    b.emit(Op::Store { to, src });
}

pub fn read(b: &mut Builder, dst: Reg, from: Access) {
    let signed = b.newest_isa && from.size < 8 && b.chance(15);
    b.emit(Op::Load { dst, from, signed });
    b.set(dst, Kind::Scalar);
}

/// Gives a value to every byte of a place that has none.
pub fn initialize(b: &mut Builder, place: Place, length: i16) {
    let mut done = 0;
    while done < length {
        let is_unset = |b: &Builder, offset| {
            scratch_bytes(b, place.at(offset, 1))
                .is_some_and(|(_, byte)| b.function.state.written & byte == 0)
        };
        let mut size = if is_unset(b, done) { b.pick(&SIZES) } else { 1 };
        while done + size > length || (place.offset + done - place.pointer.start) % size != 0 {
            size /= 2;
        }
        if is_unset(b, done) {
            let src = if b.chance(40) { Operand::Imm(0) } else { b.operand() };
            write(b, place.at(done, size), src);
        }
        done += size;
    }
}

pub fn readable(b: &mut Builder, length: i16, unit: i16) -> Place {
    let place = place(b, length, unit);
    initialize(b, place, length);
    place
}
