//! Calls of helpers, the arguments of any call, and the memory that they reach.

use super::builder::Builder;
use super::declarations::{ARRAY, HASH, JUMPS, PAIRS, RING, maps};
use super::place::{Place, global, initialize, order, place_at, prepare_write, write};
use super::pointers::{advance, window};
use super::state::{Area, Kind, Pointer};
use crate::image::Context;
use crate::isa::Alu::{Add, And};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{FRAME, Op, Wide};
use crate::machine::helper::*;

fn in_frame(b: &mut Builder, length: i16) -> Place {
    let place = place_at(b, FRAME, length, 4);
    initialize(b, place, length);
    place
}

pub fn pass(b: &mut Builder, dst: u8, place: Place) {
    b.mov(dst, place.base);
    advance(b, dst, place.offset);
}

pub fn pass_map(b: &mut Builder, dst: u8, map: u32) {
    b.emit(Op::LoadWide { dst, value: Wide::Map(map) });
    b.set(dst, Kind::Unusable);
}

/// A key that is usually small enough to be found.
pub fn key(b: &mut Builder, map: u32) -> Place {
    let size = maps()[map as usize].key_size as i16;
    let place = place_at(b, FRAME, size, 4);
    for word in order(b, size / 4) {
        let reg = b.variable();
        match b.rng.u8(..10) {
            0 => continue,
            _ if word > 0 => b.constant(reg, 0),
            1..5 => b.alu(And, true, reg, Imm(3)),
            choice => b.constant(reg, u64::from(choice) % 4),
        }
        write(b, place.at(word * 4, 4), Reg(reg));
    }
    initialize(b, place, size);
    place
}

/// Whether pointers may be made stale here, which a caller or a next round would not notice.
fn may_invalidate(b: &Builder) -> bool {
    b.function.depth == 0 && b.function.loops == 0
}

pub fn update(b: &mut Builder) {
    let map = if may_invalidate(b) { b.pick(&[ARRAY, HASH, PAIRS]) } else { ARRAY };
    let (key, deletes) = (key(b, map), map != ARRAY && b.chance(25));
    if !deletes {
        let value = in_frame(b, maps()[map as usize].value_size as i16);
        let flags = b.pick(&[0, 0, 1, 2]);
        pass(b, 3, value);
        b.constant(4, flags);
    }
    pass_map(b, 1, map);
    pass(b, 2, key);
    b.call(Op::Helper(if deletes { MAP_DELETE } else { MAP_UPDATE }));
    if map != ARRAY {
        b.function.state.forget(Pointer::in_hash_map);
    }
}

pub fn buffer_helper(b: &mut Builder) {
    let length = b.pick(&[1, 2, 4, 6, 8, 12, 16]);
    let is_xdp = b.context == Context::Xdp;
    let helper = match b.rng.u8(..4) {
        _ if !b.function.has_context => RINGBUF_OUTPUT,
        0 => RINGBUF_OUTPUT,
        1 if is_xdp => XDP_STORE_BYTES,
        1 if may_invalidate(b) => SKB_STORE_BYTES,
        _ if is_xdp => XDP_LOAD_BYTES,
        _ => SKB_LOAD_BYTES,
    };
    let (buffer, has_variable_size) = (place_at(b, FRAME, length, 1), length > 4 && b.chance(30));
    if helper == SKB_LOAD_BYTES && !has_variable_size {
        (0..length).for_each(|byte| prepare_write(b, buffer.at(byte, 1)));
    }
    initialize(b, buffer, length);
    let size = if helper == RINGBUF_OUTPUT { 3 } else { 4 };
    if has_variable_size {
        let reg = b.scalar();
        b.mov(size, reg);
        b.alu(And, true, size, Imm(3));
        b.alu(Add, true, size, Imm(i32::from(length) - 3));
    } else {
        b.constant(size, length as u64);
    }
    pass(b, size - 1, buffer);
    if helper == RINGBUF_OUTPUT {
        pass_map(b, 1, RING);
        b.constant(4, 0);
    } else {
        let offset = b.pick(&[0, 3, 14, 30, 70, 200]);
        b.constant(2, offset);
        b.load_context(1);
    }
    if helper == SKB_STORE_BYTES {
        b.constant(5, 0);
        b.function.state.forget(|pointer| pointer.area == Area::Packet);
    }
    b.call(Op::Helper(helper));
    // Nothing drains the kernel's ring, so the result there depends on earlier programs.
    if helper == RINGBUF_OUTPUT {
        b.set(0, Kind::Unusable);
    }
}

pub fn plain_helper(b: &mut Builder) {
    match (b.rng.u8(..6), b.context) {
        (0, _) => {
            let helper = b.pick(&[KTIME, RANDOM, PROCESSOR_ID]);
            b.call(Op::Helper(helper));
        }
        _ if !b.function.has_context => {}
        (1 | 2, Context::Xdp) if may_invalidate(b) => {
            let (helper, delta) = b.pick(&[(XDP_ADJUST_HEAD, 4), (XDP_ADJUST_TAIL, -4i64)]);
            b.load_context(1);
            b.constant(2, delta as u64);
            b.call(Op::Helper(helper));
            b.function.state.forget(|pointer| pointer.area == Area::Packet);
        }
        (_, Context::Xdp) => {
            b.load_context(1);
            b.call(Op::Helper(XDP_LENGTH));
        }
        _ if b.function.depth == 0 && b.kind(6) == Kind::Context => {
            let (size, offset) = (b.pick(&[1, 2, 4]), b.rng.i32(0..40));
            let index = b.chance(40).then(|| b.variable());
            index.inspect(|&index| b.alu(And, true, index, Imm(31)));
            b.call(Op::LoadPacket { size, index, offset });
        }
        _ => {}
    }
}

/// The source is an argument of any type, so nothing but its value says that it is on the stack.
pub fn probe_read(b: &mut Builder) {
    if b.modest {
        return;
    }
    let (length, from) = (b.pick(&[1, 4, 8]), in_frame(b, 8));
    let to = place_at(b, FRAME, length, length);
    if to.offset + length <= from.offset || from.offset + 8 <= to.offset {
        prepare_write(b, to.at(0, length));
        pass(b, 3, from);
        pass(b, 1, to);
        b.constant(2, length as u64);
        b.call(Op::Helper(PROBE_READ_KERNEL));
    }
}

/// Only XDP programs make one, as a program array belongs to the first type that uses it.
pub fn tail_call(b: &mut Builder) {
    if b.context != Context::Xdp || b.function.depth > 0 {
        return;
    }
    let (index, constant) = (b.scalar(), b.rng.u64(..3));
    if b.chance(50) {
        b.constant(3, constant);
    } else {
        b.mov(3, index);
        b.alu(And, true, 3, Imm(3));
    }
    b.load_context(1);
    pass_map(b, 2, JUMPS);
    b.call(Op::Helper(TAIL_CALL));
    b.set(0, Kind::Unusable);
}

/// Sets the argument registers from `r1` on, each of which is then locked.
pub fn arguments(b: &mut Builder, wanted: &[Kind]) -> Vec<Kind> {
    let pass_one = |(reg, &kind): (u8, &Kind)| {
        match kind {
            Kind::Context => b.load_context(reg),
            Kind::Pointer(pointer) if pointer.area == Area::Stack => window(b, reg, FRAME, 16),
            Kind::Pointer(_) => match b.find(|held| held == kind) {
                Some(src) => b.mov(reg, src),
                None => global(b, reg),
            },
            _ => {
                let src = b.scalar();
                b.mov(reg, src);
            }
        }
        b.lock(reg);
        b.kind(reg)
    };
    (1..).zip(wanted).map(pass_one).collect()
}
