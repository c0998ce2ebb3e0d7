//! Idioms that load and store.

use super::arithmetic::noise;
use super::builder::{Builder, Idiom};
use super::inputs::interesting;
use super::observation::observe_register;
use super::place::{SIZES, order, place, read, readable, scratch_slot, write};
use super::state::{Area, Kind, SCRATCH};
use crate::image::Context;
use crate::isa::{Access, Alu, Atomic, FRAME, Op, Operand};

pub fn load(b: &mut Builder) {
    let size = b.pick(&SIZES);
    let (from, dst) = (readable(b, size, size).at(0, size), b.spare());
    read(b, dst, from);
}

pub fn store(b: &mut Builder) {
    let size = b.pick(&SIZES);
    let to = place(b, size, size).at(0, size);
    let src = if b.chance(80) { Operand::Reg(b.scalar()) } else { b.operand() };
    write(b, to, src);
}

/// Rarely, an access that may touch the bytes of the idiom around it.
pub fn interference(b: &mut Builder) {
    if b.locked_count() < 8 && b.chance(5) {
        let idiom = b.pick::<Idiom>(&[store, load]);
        b.idiom(idiom);
    }
    noise(b, 3);
}

pub fn spill(b: &mut Builder) {
    let src = b.find(|kind| kind != Kind::Unusable).unwrap_or_else(|| b.scalar());
    let (kind, slot) = (b.kind(src), b.rng.usize(..8).min(b.rng.usize(..8)));
    let to = scratch_slot(slot);
    // A loop's next round, or a pointer that is not tracked, may expect data in the slot.
    let mut holders = b.function.state.registers.iter().chain(&b.function.state.slots);
    let is_aliased = holders.any(|kind| matches!(kind, Kind::Pointer(p) if p.area == Area::Stack));
    if kind == Kind::Scalar {
        let size = b.pick(&[8, 8, 8, 4]);
        write(b, Access { size, ..to }, Operand::Reg(src));
    } else if b.function.loops == 0 && !is_aliased {
        b.emit(Op::Store { to, src: Operand::Reg(src) });
        b.function.state.slots[slot] = kind;
        b.function.state.written &= !(0xff << (slot * 8));
    }
}

pub fn fill(b: &mut Builder) {
    let state = &b.function.state;
    let is_whole = |slot: usize| match state.slots[slot] {
        Kind::Scalar => state.written >> (slot * 8) & 0xff == 0xff,
        kind => kind != Kind::Unusable,
    };
    let whole: Vec<usize> = (0..8).filter(|&slot| is_whole(slot)).collect();
    let Some(slot) = b.rng.choice(whole) else { return spill(b) };
    let (dst, kind) = (b.spare(), b.function.state.slots[slot]);
    let size = if kind == Kind::Scalar { b.pick(&[8, 8, 8, 4, 1]) } else { 8 };
    let from = Access { size, ..scratch_slot(slot) };
    b.emit(Op::Load { dst, from, signed: false });
    b.set(dst, kind);
}

pub fn constant_stores(b: &mut Builder) {
    let unit = b.pick(&[1, 1, 2, 4, 4, 8]);
    let count = b.rng.i16(1..=(16 / unit).min(8));
    let (to, holder) = (place(b, unit * count, unit), b.temporary());
    let (zeros, direct, mut value) = (b.chance(40), b.chance(25), None);
    for index in order(b, count) {
        let next = if zeros { 0 } else { interesting(&mut b.rng) };
        if direct {
            write(b, to.at(index * unit, unit), Operand::Imm(next as i32));
            continue;
        }
        if value.replace(next) != Some(next) {
            b.constant(holder, next);
        }
        write(b, to.at(index * unit, unit), Operand::Reg(holder));
        interference(b);
    }
}

pub fn read_modify_write(b: &mut Builder) {
    let size = b.pick(&[2, 4, 4, 8, 8]);
    let (at, value) = (readable(b, size, size).at(0, size), b.temporary());
    read(b, value, at);
    noise(b, 10);
    let (op, wide) = (b.pick(&[Alu::Add, Alu::Add, Alu::Add, Alu::Or, Alu::Sub]), b.wide());
    let src = b.operand();
    b.alu(op, wide, value, src);
    interference(b);
    write(b, at, Operand::Reg(value));
    if b.chance(70) {
        b.set(value, Kind::Unusable);
    }
}

pub fn atomic(b: &mut Builder) {
    let size = b.pick(&[4, 8]);
    let (place, src) = (readable(b, size, size), b.variable());
    let update = Atomic::Update(b.pick(&[Alu::Add, Alu::Or, Alu::And, Alu::Xor]), b.chance(50));
    let can_compare = b.is_free(0) && b.kind(0) == Kind::Scalar;
    let op = b.pick(&[update, update, Atomic::Exchange]);
    let op = if can_compare && b.chance(50) { Atomic::CompareExchange } else { op };
    if place.is_aligned(size) && !(b.modest && place.pointer.on_stack()) {
        b.emit(Op::Atomic { op, at: place.at(0, size), src });
    }
}

pub fn context_field(b: &mut Builder) {
    if !b.function.has_context {
        return;
    }
    let base = b.context_register();
    let field = |offset, size| Access { base, offset, size };
    let size = b.pick(&[1, 2, 4, 4]);
    let first = 48 + b.rng.i16(0..3) * i16::from(size);
    let neighbours = [field(first, size), field(first + i16::from(size), size)];
    let fields = match b.context {
        Context::Skb => b.pick(&[neighbours, neighbours, [field(8, 4), field(32, 4)]]),
        _ => [field(12, 4), field(16, 4)],
    };
    let stores = b.context == Context::Skb && b.chance(50);
    for field in fields {
        if stores {
            let src = if b.chance(50) { b.scalar() } else { b.spare() };
            if b.kind(src) != Kind::Scalar {
                let value = interesting(&mut b.rng);
                b.constant(src, value);
            }
            b.emit(Op::Store { to: field, src: Operand::Reg(src) });
        } else {
            let dst = b.spare();
            b.emit(Op::Load { dst, from: field, signed: false });
            b.set(dst, Kind::Scalar);
        }
    }
}

/// Zeros in one of few places, so that they often fall on other zeros.
pub fn clear(b: &mut Builder) {
    let to = Access { base: FRAME, offset: b.pick(&[0, 0, 8]) - SCRATCH, size: b.pick(&[8, 8, 4]) };
    write(b, to, Operand::Imm(0));
    if b.chance(50) {
        let dst = b.spare();
        read(b, dst, to);
        observe_register(b, dst);
    }
}
