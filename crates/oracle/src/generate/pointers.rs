//! Idioms that make pointers, among them those whose safety the verifier must work out.

use super::arithmetic::noise;
use super::builder::{Builder, Label};
use super::control::test;
use super::observation::observe_register;
use super::place::{SIZES, global, initialize, place_at, read, write};
use super::state::{Area, Kind, Pointer, SCRATCH};
use crate::image::Context;
use crate::isa::Alu::{Add, And, Arsh, Lsh, Mod, Mov, Or, Rsh};
use crate::isa::Cond::{Ge, Gt, Le, Lt, Sgt, Slt};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op};

/// Adds a constant to a pointer.
pub fn advance(b: &mut Builder, reg: u8, by: i16) {
    let Kind::Pointer(pointer) = b.kind(reg) else { unreachable!("r{reg} is a pointer") };
    b.alu(Add, true, reg, Imm(by.into()));
    b.set(reg, Kind::Pointer(pointer.advanced(by)));
}

pub fn packet(b: &mut Builder) {
    if !b.function.has_context || b.locked_count() > 4 {
        return;
    }
    let mut index = None;
    if !b.modest && b.chance(20) {
        let reg = b.variable();
        let mask = b.pick(&[7, 15, 0x1c]);
        b.alu(And, true, reg, Imm(mask));
        index = Some(b.lock(reg));
    }
    let base = b.context_register();
    let (data, end, limit) = (b.temporary(), b.temporary(), b.temporary());
    let offset = if b.context == Context::Xdp { 0 } else { 76 };
    for (dst, offset) in [(end, offset + 4), (data, offset)] {
        b.emit(Op::Load { dst, from: Access { base, offset, size: 4 }, signed: false });
    }
    if let Some(index) = index {
        b.alu(Add, true, data, Reg(index));
    }
    let length = b.pick(&[1, 14, 16, 20, 34, 34]);
    b.mov(limit, data);
    b.alu(Add, true, limit, Imm(length.into()));
    for reg in [data, end, limit] {
        b.set(reg, Kind::Unusable);
    }
    let (out, fits) = (b.function.bail_out, b.label());
    match b.rng.u8(..5) {
        0 => b.branch(Lt, true, end, Reg(limit), out),
        1 => {
            let (cond, left, right) = b.pick(&[(Le, limit, end), (Ge, end, limit)]);
            b.branch(cond, true, left, Reg(right), fits);
            b.goto(out);
        }
        _ => b.branch(Gt, true, limit, Reg(end), out),
    }
    b.bind(fits);
    b.set(data, Kind::Pointer(Pointer::to(Area::Packet, length)));
}

fn any_pointer(b: &mut Builder, length: i16, frame_percent: u32) -> u8 {
    let known = b.find(|kind| matches!(kind, Kind::Pointer(p) if p.end - p.start >= length));
    let base = if b.chance(frame_percent) { Some(FRAME) } else { known };
    let base = base.unwrap_or_else(|| {
        let base = b.spare();
        global(b, base);
        base
    });
    b.lock(base)
}

pub fn derive(b: &mut Builder) {
    let base = any_pointer(b, 1, 30);
    let dst = b.temporary();
    b.mov(dst, base);
    for _ in 0..b.pick(&[1, 1, 2]) {
        let by = place_at(b, dst, 1, 1).offset;
        if b.modest || b.chance(80) {
            advance(b, dst, by);
        } else if let Kind::Pointer(pointer) = b.kind(dst) {
            let holder = b.spare();
            b.constant(holder, by as u64);
            b.alu(Add, true, dst, Reg(holder));
            b.set(dst, Kind::Pointer(pointer.advanced(by)));
        }
    }
    if b.chance(60) {
        access_through(b, dst);
    }
}

fn access_through(b: &mut Builder, base: u8) {
    let Kind::Pointer(pointer) = b.kind(base) else { return };
    let size = b.pick(&SIZES).min(1 << (pointer.end - pointer.start).ilog2());
    let place = place_at(b, base, size, size);
    if b.chance(50) {
        let src = b.operand();
        return write(b, place.at(0, size), src);
    }
    initialize(b, place, size);
    let dst = if b.chance(50) { base } else { b.spare() };
    read(b, dst, place.at(0, size));
    observe_register(b, dst);
}

/// Points `dst` at `length` bytes that are set, and that the generator need not track.
pub fn window(b: &mut Builder, dst: u8, base: u8, length: i16) {
    let place = place_at(b, base, length, 8);
    initialize(b, place, length);
    if b.modest && place.pointer.area == Area::Frame && place.is_aligned(8) {
        // Whoever gets the pointer may write single bytes.
        (0..length / 8).for_each(|slot| write(b, place.at(slot * 8, 8), Imm(0)));
    }
    b.mov(dst, base);
    advance(b, dst, place.offset);
    let area = if place.pointer.on_stack() { Area::Stack } else { place.pointer.area };
    b.set(
        dst,
        Kind::Pointer(Pointer { area, start: 0, end: length, aligned: place.is_aligned(8) }),
    );
}

/// A pointer whose target depends on the path, even as far as being stack, packet or map.
pub fn select(b: &mut Builder) {
    if b.locked_count() > 4 || !b.may_branch(1) {
        return;
    }
    let (first, second, dst) = (any_pointer(b, 8, 50), any_pointer(b, 8, 50), b.temporary());
    let end = b.label();
    window(b, dst, first, 8);
    let on_stack = |b: &Builder, reg| matches!(b.kind(reg), Kind::Pointer(p) if p.on_stack());
    let keeps = on_stack(b, first) && on_stack(b, second);
    let area = if on_stack(b, first) || on_stack(b, second) { Area::Stack } else { Area::Packet };
    let either = Kind::Pointer(Pointer::to(area, 8));
    b.set(dst, either);
    test(b, end);
    window(b, dst, second, 8);
    b.set(dst, either);
    b.bind(end);
    access_through(b, dst);
    if !keeps && b.kind(dst) == either {
        b.set(dst, Kind::Unusable);
    }
}

fn zero_extend(b: &mut Builder, reg: u8) {
    if b.chance(70) {
        b.alu(Lsh, true, reg, Imm(32));
        b.alu(Rsh, true, reg, Imm(32));
    } else {
        b.alu(Mov, false, reg, Reg(reg));
    }
}

/// Sends a register through the stack, into itself or another.
fn spill_and_fill(b: &mut Builder, src: u8, dst: u8, between: impl FnOnce(&mut Builder)) {
    let slot = Access { base: FRAME, offset: -SCRATCH - 16, size: 8 };
    b.emit(Op::Store { to: slot, src: Reg(src) });
    between(b);
    b.emit(Op::Load { dst, from: slot, signed: false });
    b.set(dst, Kind::Scalar);
}

/// Leaves `index` in `0..=limit`, or goes to `skip`. `limit` is one less than a power of two.
fn bound(b: &mut Builder, index: u8, other: u8, limit: i32, skip: Label) {
    let check = |b: &mut Builder, reg| match b.rng.u8(..4) {
        0 => b.branch(Ge, true, reg, Imm(limit + 1), skip),
        1 => {
            b.branch(Slt, true, reg, Imm(0), skip);
            b.branch(Sgt, true, reg, Imm(limit), skip);
        }
        _ => b.branch(Gt, true, reg, Imm(limit), skip),
    };
    match b.rng.u8(..13) {
        0 => b.alu(Rsh, true, index, Imm(i64::from(limit).leading_zeros() as i32)),
        1 => {
            let (op, operand) = b.pick(&[(Mod, limit), (Mod, limit + 1), (Or, 1), (Arsh, 60)]);
            b.alu(op, true, index, Imm(operand));
            b.alu(And, true, index, Imm(limit));
        }
        2 => {
            b.mov(other, index);
            check(b, other);
        }
        3 => {
            b.mov(other, index);
            check(b, index);
            b.mov(index, other);
        }
        4 => {
            b.mov(other, index);
            spill_and_fill(b, index, index, |b| check(b, index));
        }
        5 => {
            spill_and_fill(b, index, other, |_| {});
            check(b, other);
            b.mov(index, other);
        }
        6 => {
            b.branch(Gt, false, index, Imm(limit), skip);
            zero_extend(b, index);
        }
        7 => {
            b.mov(other, index);
            zero_extend(b, other);
            check(b, other);
            b.alu(And, true, index, Imm(limit));
        }
        8 => {
            b.constant(other, limit as u64 + 1);
            let fits = b.label();
            b.branch(Gt, true, other, Reg(index), fits);
            b.constant(index, limit as u64);
            b.bind(fits);
        }
        9 => {
            zero_extend(b, index);
            check(b, index);
        }
        10 => check(b, index),
        11 => {
            let value = b.rng.i32(0..=limit);
            let slot = Access {
                base: FRAME,
                offset: -SCRATCH - 16,
                size: if b.modest { 8 } else { b.pick(&[4, 8]) },
            };
            b.constant(other, value as u64);
            b.emit(Op::Store { to: slot, src: Reg(other) });
            b.emit(Op::Store {
                to: Access { offset: -SCRATCH - 20, size: 4, ..slot },
                src: Reg(other),
            });
            read(b, index, slot);
        }
        _ => {
            let wide = b.wide();
            b.alu(And, wide, index, Imm(limit));
        }
    }
}

/// An access at a variable offset, which is accepted only while the bound stays visible.
pub fn indexed(b: &mut Builder) {
    if b.locked_count() > 4 || !b.may_branch(1) {
        return;
    }
    let base = any_pointer(b, 16, 15);
    let Kind::Pointer(pointer) = b.kind(base) else { return };
    let index = b.variable();
    b.lock(index);
    // Most values would fail the check, which would leave the access untested.
    match b.rng.u8(..4) {
        0 => b.alu(And, true, index, Imm(0x1f)),
        1 => b.alu(Mod, true, index, Imm(11)),
        _ => {}
    }
    let (other, skip, limit) = (b.temporary(), b.label(), b.pick(&[1, 3, 7]));
    bound(b, index, other, limit, skip);
    noise(b, 25);
    match b.rng.u8(..8) {
        0 => zero_extend(b, index),
        1 => b.alu(And, true, index, Imm(0xff)),
        2 => spill_and_fill(b, index, index, |b| noise(b, 50)),
        _ => {}
    }
    // A variable offset into a packet needs a check of its own.
    let source =
        if pointer.area == Area::Packet || b.modest && pointer.on_stack() { other } else { base };
    if source == other {
        global(b, other);
    }
    window(b, other, source, 16);
    let Kind::Pointer(window) = b.kind(other) else { return };
    let sum = if b.chance(80) { other } else { index };
    b.alu(Add, true, sum, Reg(other + index - sum));
    b.set(other, Kind::Unusable);
    let end = if window.on_stack() { 1 } else { 16 - limit as i16 };
    b.set(sum, Kind::Pointer(Pointer { end, aligned: false, ..window }));
    access_through(b, sum);
    b.bind(skip);
    if b.kind(sum) != Kind::Scalar {
        b.set(sum, Kind::Unusable);
    }
}
