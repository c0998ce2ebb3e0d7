//! Idioms that load and store.

use super::arithmetic::noise;
use super::builder::Builder;
use super::inputs::interesting;
use super::place::{SIZES, global, place, place_at, read, readable, scratch_slot, write};
use super::state::{Area, Kind, SCRATCH};
use super::{Idiom, RESULTS, SETTINGS, control};
use crate::image::Context;
use crate::isa::{Access, Alu, Atomic, FRAME, Op, Operand, Reg, Wide, low_mask};

/// Loads a value that nobody can know into a spare register.
pub fn unknown(b: &mut Builder) -> Reg {
    let (dst, locked, size) = (b.spare(), b.function.locked, b.pick(&[1, 2, 4, 8, 8, 8]));
    let fits = |kind| matches!(kind, Kind::Pointer(p) if !p.on_stack() && p.end - p.start >= 8);
    let base = b.find(fits).unwrap_or_else(|| {
        global(b, dst);
        dst
    });
    let from = place_at(b, base, size, size).at(0, size);
    read(b, dst, from);
    b.function.locked = locked;
    dst
}

pub fn load(b: &mut Builder) {
    let size = b.pick(&SIZES);
    let (from, dst) = (readable(b, size, size).at(0, size), b.spare());
    read(b, dst, from);
}

/// Reads of read-only variables, each through an address of its own.
pub fn settings(b: &mut Builder) {
    for _ in 0..b.pick(&[1, 2, 3]) {
        let (base, variable, size) = (b.spare(), b.pick(&[0, 8, 16]), b.pick(&SIZES));
        b.emit(Op::LoadWide { dst: base, value: Wide::MapValue(SETTINGS, variable) });
        b.set(base, Kind::Unusable);
        let dst = if b.chance(70) { base } else { b.spare() };
        let from = Access { base, offset: b.pick(&[0, 0, size]), size: size as u8 };
        read(b, dst, from);
        observe_register(b, dst);
        let between = b.pick::<Idiom>(&[control::escape, control::branch, store, load]);
        b.idiom(between);
        if !b.function.reachable {
            return;
        }
    }
}

pub fn store(b: &mut Builder) {
    let size = b.pick(&SIZES);
    let to = place(b, size, size).at(0, size);
    let src = if b.chance(80) { Operand::Reg(b.scalar()) } else { b.operand() };
    write(b, to, src);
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
    for index in super::bytewise::order(b, count) {
        let next = if zeros { 0 } else { interesting(&mut b.rng) };
        if direct {
            write(b, to.at(index * unit, unit), Operand::Imm(next as i32));
            continue;
        }
        if value.replace(next) != Some(next) {
            b.constant(holder, next);
        }
        write(b, to.at(index * unit, unit), Operand::Reg(holder));
        super::bytewise::interference(b);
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
    super::bytewise::interference(b);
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

/// Stores a register where tests see it. Often only its low part counts.
fn record(b: &mut Builder, base: Reg, src: Reg) {
    b.results += 1;
    let size = b.pick(&[8, 8, 8, 8, 4, 4, 2, 1]);
    let to = Access { base, offset: (b.results % 64 * 8) as i16, size };
    b.emit(Op::Store { to, src: Operand::Reg(src) });
}

fn results_pointer(b: &mut Builder) -> Reg {
    let dst = b.choose(|b, reg| b.is_free(reg) && b.kind(reg) == Kind::Unusable);
    let dst = dst.unwrap_or_else(|| b.spare());
    b.emit(Op::LoadWide { dst, value: Wide::MapValue(RESULTS, 0) });
    b.set(dst, Kind::Unusable);
    b.lock(dst)
}

pub fn observe_register(b: &mut Builder, src: Reg) {
    let locked = b.function.locked;
    b.lock(src);
    let base = results_pointer(b);
    record(b, base, src);
    b.function.locked = locked;
}

pub fn observe(b: &mut Builder) {
    let src = b.scalar();
    observe_register(b, src);
}

pub fn observe_all(b: &mut Builder, percent: u32) {
    let (base, locked) = (results_pointer(b), b.function.locked);
    for reg in 0..FRAME {
        if b.kind(reg) == Kind::Scalar && b.chance(percent) {
            record(b, base, reg);
        }
    }
    let dst = b.spare();
    for slot in 0..8 {
        let size = b.pick(&[8, 8, 8, 4, 2, 1]);
        let start = slot * 8 + b.rng.i16(0..8 / size) * size;
        let bytes = low_mask(size as u32) << start;
        if b.function.state.written & bytes == bytes && b.chance(percent) {
            read(b, dst, Access { base: FRAME, offset: start - SCRATCH, size: size as u8 });
            record(b, base, dst);
        }
    }
    b.function.locked = locked & !(1 << base);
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
