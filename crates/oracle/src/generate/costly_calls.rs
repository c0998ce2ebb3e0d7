//! Calls of the helpers that can be replaced, in all their forms and near misses.

use super::arithmetic::noise;
use super::builder::{Builder, Idiom};
use super::calls::key;
use super::control::escape;
use super::declarations::{ARRAY, CELLS, DATA, HASH, WHOLE_PAGE, maps_with_page};
use super::observation::observe_register;
use super::operands::Argument::{self, Context as Ctx, Global, Map, Number, Saved};
use super::operands::{buffer, call, call_only, crowded, observe_buffer};
use super::scalars::unknown;
use super::state::{Area, Kind, Pointer, SCRATCH};
use super::{memory, pointers};
use crate::image::Context;
use crate::isa::Alu::{Add, And, Arsh, Lsh, Mov, Rsh, Xor};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op};
use crate::machine::helper::*;
use crate::machine::{FIELDS, KERNEL_MEMORY, PAGE};

const SPARE_WORD: i16 = -SCRATCH - 16;

/// Each idiom with its weight.
pub const IDIOMS: &[(u32, Idiom)] = &[
    (14, kernel_read),
    (6, chain),
    (6, task_chain),
    (8, own_read),
    (8, user_reads),
    (6, task_id),
    (8, task_name),
    (20, packet_bytes),
    (4, packet_pull),
    (12, checksum_difference),
    (16, checksum_update),
    (6, array_update),
    (6, crowd),
];

/// With this in a program, the kernel copies each cloned packet anyway.
pub fn direct_store(b: &mut Builder) {
    if b.chance(60) {
        pointers::packet(b);
        if let Some(base) = b.find(|kind| matches!(kind, Kind::Pointer(p) if p.area == Area::Packet && p.start == 0 && p.end > 8)) {
            b.emit(Op::Store { to: Access { base, offset: 0, size: 1 }, src: Imm(1) });
        }
    }
}

fn crowd(b: &mut Builder) {
    let idiom = b.pick(&IDIOMS[..IDIOMS.len() - 1]).1;
    crowded(b, idiom);
}

fn length(b: &mut Builder) -> i16 {
    match b.rng.u8(..10) {
        0..5 => b.pick(&[1, 2, 4, 4, 8, 8]),
        5..9 => b.rng.i16(1..=24),
        _ => b.pick(&[32, 63, 64, 65, 128, 129, 144, 145, 150]),
    }
}

fn size(length: i16) -> Argument {
    Number(length as u64)
}

/// `base`, and a number that only a run knows, of which `mask` is left.
fn varying(b: &mut Builder, base: u64, mask: i32, index: i16) -> Argument {
    let locked = b.function.locked;
    let reg = unknown(b);
    b.lock(reg);
    b.alu(And, true, reg, Imm(mask));
    let holder = b.spare();
    b.constant(holder, base);
    b.alu(Add, true, reg, Reg(holder));
    b.function.locked = locked;
    Argument::held_in(b, reg, index)
}

/// Often near the end of a page. In a real kernel only the program's own maps can be read there.
fn address(b: &mut Builder, half: u64, length: i16) -> Argument {
    let before_end = b.rng.i16(0..length + 4);
    let end = half + b.rng.u64(1..64) * PAGE;
    match b.rng.u8(..12) {
        0 => Number(b.pick(&[0, 8, 1 << 47, 1 << 62, u64::MAX - 3])),
        1 => Number(end ^ KERNEL_MEMORY),
        2..5 => Global(WHOLE_PAGE, PAGE as i16 - before_end),
        5 => Global(WHOLE_PAGE, b.rng.i16(0..1000)),
        6 | 7 => Number(end - before_end as u64),
        _ => varying(b, end - 40, 0x307f, 2),
    }
}

fn reader(b: &mut Builder) -> i32 {
    if b.context == Context::Memory && b.chance(40) { PROBE_READ } else { PROBE_READ_KERNEL }
}

fn kernel_read(b: &mut Builder) {
    if b.modest {
        return;
    }
    let (length, helper) = (length(b), reader(b));
    let (from, to) = (address(b, KERNEL_MEMORY, length), buffer(b, length, 0));
    let size =
        if length > 1 && b.chance(6) { varying(b, length as u64 - 1, 1, 1) } else { size(length) };
    call(b, helper, &[to, size, from]);
    if b.chance(25) {
        // A part of it, for which a narrower load would fault less.
        let start = b.rng.i16(0..length);
        return observe_buffer(b, to.plus(start), 1);
    }
    observe_buffer(b, to, length);
}

/// Each read gives the address of the next.
fn chain(b: &mut Builder) {
    if b.modest {
        return;
    }
    let to = Saved(FRAME, SPARE_WORD);
    let mut from = address(b, KERNEL_MEMORY, 8);
    for _ in 0..b.pick(&[2, 3, 4]) {
        let helper = reader(b);
        call(b, helper, &[to, size(8), from]);
        to.load(b, 3);
        b.emit(Op::Load { dst: 3, from: Access { base: 3, offset: 0, size: 8 }, signed: false });
        // No address of a real kernel has this bit clear.
        b.constant(4, !(1 << 62));
        b.alu(And, true, 3, Reg(4));
        from = Argument::held_in(b, 3, 2).plus(b.pick(&[0, 8, 16, 60]));
    }
    observe_register(b, 3);
}

/// Reads from the current task on, as `BPF_CORE_READ` makes them.
fn task_chain(b: &mut Builder) {
    if b.context != Context::Memory {
        return;
    }
    let mut fields = vec!["task_struct.real_parent"; b.rng.usize(..3)];
    fields.extend(b.pick::<&[&str]>(&[
        &["task_struct.tgid"],
        &["task_struct.cred", "cred.uid.val"],
        &["task_struct.mm", "mm_struct.arg_start"],
    ]));
    call_only(b, CURRENT_TASK, &[]);
    b.mov(3, 0);
    for (index, name) in fields.iter().enumerate() {
        let offset = FIELDS.iter().find(|field| field.0 == *name).expect("it is modelled").1;
        b.alu(Mov, true, 1, Imm(offset as i32));
        b.alu(Add, true, 3, Reg(1));
        let from = Argument::held_in(b, 3, 2);
        b.function.state.registers[..6].fill(Kind::Unusable);
        if index + 1 == fields.len() {
            let length =
                if b.chance(80) && !name.starts_with("mm") { 4 } else { b.pick(&[8, 8, 2]) };
            let to = buffer(b, length, 0);
            call(b, PROBE_READ_KERNEL, &[to, size(length), from]);
            return observe_buffer(b, to, length);
        }
        call(b, PROBE_READ_KERNEL, &[Saved(FRAME, SPARE_WORD), size(8), from]);
        b.emit(Op::Load {
            dst: 3,
            from: Access { base: FRAME, offset: SPARE_WORD, size: 8 },
            signed: false,
        });
    }
}

/// The two buffers overlap only if they are the same, since kernels copy in different pieces.
fn own_read(b: &mut Builder) {
    if b.modest {
        return;
    }
    let (length, helper) = (length(b).min(64), reader(b));
    let (both, gap) = (buffer(b, 2 * length + 8, 0), b.rng.i16(0..=8));
    let (from, to) = match b.rng.u8(..8) {
        0 => (both, both),
        1 | 2
            if !matches!(both, Global(..) | Argument::Stashed(..))
                && matches!(both, Saved(FRAME, _)) =>
        {
            (both, Global(DATA, b.rng.i16(0..=64 - length)))
        }
        3..6 => (both, both.plus(length + gap)),
        _ => (both.plus(length + gap), both),
    };
    call(b, helper, &[to, size(length), from]);
    observe_buffer(b, to, length);
}

/// Something that a read may or may not be moved past.
fn between(b: &mut Builder) {
    match b.rng.u8(..8) {
        0 => b.idiom(memory::store),
        1 => b.idiom(escape),
        2 => b.idiom(task_id),
        _ => noise(b, 30),
    }
}

fn user_reads(b: &mut Builder) {
    if b.modest {
        return;
    }
    let mut from = if b.chance(80) {
        let start = b.rng.u64(1..64) * PAGE - 40;
        varying(b, start, 0x303f, 2)
    } else {
        address(b, 0, 16)
    };
    for _ in 0..b.pick(&[1, 2, 2, 3, 4]) {
        let (length, locked) = (length(b).min(40), b.function.locked);
        let to = buffer(b, length, 0);
        call(b, PROBE_READ_USER, &[to, size(length), from]);
        observe_buffer(b, to, length);
        b.function.locked = locked;
        from = from.plus(length + b.pick(&[0, 0, 0, 4, 8, 60, -1]));
        between(b);
    }
}

fn task_id(b: &mut Builder) {
    if b.context == Context::Memory {
        let helper = b.pick(&[PID_TGID, UID_GID]);
        call_only(b, helper, &[]);
        match b.rng.u8(..4) {
            0 => b.alu(Rsh, true, 0, Imm(32)),
            1 => b.alu(Mov, false, 0, Reg(0)),
            _ => {}
        }
        observe_register(b, 0);
    }
}

fn task_name(b: &mut Builder) {
    if b.context == Context::Memory {
        let length = if b.chance(50) { 16 } else { b.rng.i16(1..20) };
        let to = buffer(b, length, 0);
        call(b, TASK_NAME, &[to, size(length)]);
        observe_buffer(b, to, length);
    }
}

/// Whether a socket buffer may be written here. If so, the pointers into it are given up.
fn may_write(b: &mut Builder) -> bool {
    let may = b.context == Context::Skb && b.function.depth == 0 && b.function.loops == 0;
    b.function.state.forget(|pointer| may && pointer.area == Area::Packet);
    may
}

fn packet_offset(b: &mut Builder) -> Argument {
    match b.rng.u8(..12) {
        0 => Number(b.pick(&[0x7ff0, 0x7fff, 0x8000, 0xffff, 0x1_0000, 1 << 31, (1 << 32) + 14])),
        1 => varying(b, 10, 0x3e, 2),
        2 => {
            let mask = b.pick(&[-1, i32::MIN | 0x3f, 0x8000 | 0x3e]);
            varying(b, 0, mask, 2)
        }
        _ => Number(b.rng.u64(..40) * 2 + u64::from(b.chance(20))),
    }
}

fn packet_bytes(b: &mut Builder) {
    if !b.function.has_context {
        return;
    }
    let mut offset = packet_offset(b);
    for _ in 0..b.pick(&[1, 1, 2, 3]) {
        let (length, locked, is_xdp) = (length(b), b.function.locked, b.context == Context::Xdp);
        let writes = b.chance(45) && (is_xdp || may_write(b));
        let bytes = buffer(b, length, 0);
        let flags = Number(b.pick(&[0, 0, 0, 0, 0, 1, 2, 4]));
        let arguments = [Ctx, offset, bytes, size(length), flags];
        match (is_xdp, writes) {
            (true, true) => call(b, XDP_STORE_BYTES, &arguments[..4]),
            (true, false) => call(b, XDP_LOAD_BYTES, &arguments[..4]),
            (false, true) => call(b, SKB_STORE_BYTES, &arguments),
            (false, false) => call(b, SKB_LOAD_BYTES, &arguments[..4]),
        }
        if !writes {
            observe_buffer(b, bytes, length);
        }
        b.function.locked = locked;
        offset = offset.plus(b.pick(&[length, length, length + 2, 0, -2, 50]));
        between(b);
    }
}

fn packet_pull(b: &mut Builder) {
    if may_write(b) {
        let length = packet_offset(b);
        call(b, SKB_PULL_DATA, &[Ctx, length]);
    }
}

/// Folds `r0` once, as compilers do.
fn fold(b: &mut Builder, masks: bool) {
    let wide = b.wide();
    b.mov(1, 0);
    b.alu(Rsh, wide, 1, Imm(16));
    if masks {
        b.alu(And, wide, 0, Imm(0xffff));
    }
    b.alu(Add, wide, 0, Reg(1));
}

fn checksum_difference(b: &mut Builder) {
    if b.context == Context::Memory {
        return;
    }
    let updates = b.chance(40) && may_write(b);
    let mut seed =
        if b.chance(50) { varying(b, 0, -1, 2) } else { Number(b.pick(&[0, 0, 0xffff, u64::MAX])) };
    for _ in 0..b.pick(&[1, 1, 2]) {
        let locked = b.function.locked;
        let [from, to] = [0, 1].map(|index| match b.pick(&[0, 0, 4, 4, 4, 8, 16, 20, 6, 68]) {
            0 => [Number(0); 2],
            length => [buffer(b, length, index), size(length)],
        });
        let to = if b.chance(10) { from } else { to };
        call_only(b, CSUM_DIFF, &[from[0], from[1], to[0], to[1], seed]);
        b.function.locked = locked & !0x3f;
        seed = Argument::held_in(b, 0, 2);
    }
    if updates {
        let (helper, offset) =
            (b.pick(&[L3_CSUM_REPLACE, L4_CSUM_REPLACE]), Number(b.rng.u64(..40) * 2));
        let flags = Number(b.pick(&[0, 0, 0, 2, 4]));
        return call(b, helper, &[Ctx, offset, Number(0), seed, flags]);
    }
    if b.chance(30) {
        let down = b.pick(&[Rsh, Rsh, Arsh]);
        b.alu(Lsh, true, 0, Imm(32));
        b.alu(down, true, 0, Imm(32));
    }
    for round in 0..b.pick(&[0, 1, 2, 2, 2, 2, 3]) {
        let masks = b.chance(if round == 0 { 90 } else { 50 });
        fold(b, masks);
    }
    b.set(1, Kind::Unusable);
    if b.chance(70) {
        b.alu(Xor, true, 0, Imm(-1));
        b.alu(And, true, 0, Imm(0xffff));
    }
    observe_register(b, 0);
}

fn checksum_update(b: &mut Builder) {
    if !may_write(b) {
        return;
    }
    // Ones' complement has two zeros.
    let (offset, is_zero) = (packet_offset(b), b.chance(40));
    let [from, to] = [0, 1].map(|index| match !is_zero && b.chance(70) {
        true => varying(b, 0, -1, index),
        false => Number(b.pick(&[0, 0, 0, 0xffff, 0xffff_ffff, 1 << 32])),
    });
    if is_zero {
        let src = Imm(b.pick(&[0, -1, -1]));
        b.emit(Op::Store { to: Access { base: FRAME, offset: SPARE_WORD, size: 8 }, src });
        call(b, SKB_STORE_BYTES, &[Ctx, offset, Saved(FRAME, SPARE_WORD), size(2), Number(0)]);
    }
    let helper = if b.chance(85) { L3_CSUM_REPLACE } else { L4_CSUM_REPLACE };
    let flags = Number(b.pick(&[0, 0, 2, 2, 4, 4, 1]));
    call(b, helper, &[Ctx, offset, from, to, flags]);
}

fn array_update(b: &mut Builder) {
    let may_invalidate = b.function.depth == 0 && b.function.loops == 0;
    let map = b.pick(&[ARRAY, CELLS, CELLS, if may_invalidate { HASH } else { CELLS }]);
    b.function.state.forget(|pointer| map == HASH && Pointer::in_hash_map(pointer));
    let value = buffer(b, maps_with_page()[map as usize].value_size as i16, 0);
    let key = Saved(FRAME, key(b, ARRAY).offset);
    let flags = Number(b.pick(&[0, 0, 0, 2, 1, 3]));
    call(b, MAP_UPDATE, &[Map(map), key, value, flags]);
}
