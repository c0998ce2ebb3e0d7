//! One clock and one stream of random numbers for both sides.
//!
//! In the copies that are compared, a call of a helper that reads either becomes a jump to a stub at
//! the end of its function. The stub reads a variable that is written before each packet:
//!
//! ```text
//! call bpf_ktime_get_ns        goto stub
//! ...                    ->    back: ...
//!                              stub: r1 = world ll
//!                              r0 = *(u64 *)(r1 + 0)
//!                              goto back
//! ```
//!
//! No other instruction moves, and the stub takes no stack and only registers that the call would.

use ebpf_ir::helpers::{Effect, Helper};
use ebpf_ir::{Object, RawInsn, Reloc, Section, Slot, Symbol, SymbolId};
use fastrand::Rng;

/// The section, and so the map, that the stubs read.
pub(super) const SECTION: &str = ".data.compare";
pub(super) const TIMER_START: &str = "timer_start";

/// The helpers whose answer stands still during a packet, in the order of their words in the
/// section. Each test run has a new socket, and so a new cookie.
const READINGS: [&str; 6] = [
    "ktime_get_ns",
    "ktime_get_boot_ns",
    "ktime_get_coarse_ns",
    "ktime_get_tai_ns",
    "jiffies64",
    "get_socket_cookie",
];
/// The first so many are clocks.
pub(super) const CLOCKS: i16 = 5;
/// After them come the count of random numbers drawn, and the numbers, which repeat after so many.
const DRAWN: i16 = 8 * READINGS.len() as i16;
const NUMBERS: usize = 256;
const BYTES: usize = DRAWN as usize + 8 + 8 * NUMBERS;

const SECOND: u64 = 1_000_000_000;
const TICK: u64 = SECOND / 250;
/// The clocks differ, so that reading the wrong one shows.
const TIME_SUSPENDED: u64 = 7 * SECOND;
const BOOTED_AT: u64 = 1_700_000_000 * SECOND;
/// The gaps between packets stay of one order for about so many, as in a burst or a lull.
const PACKETS_PER_PHASE: u32 = 32;
/// From 64 ns to about a minute, in bits.
const GAP_BITS: std::ops::RangeInclusive<u32> = 6..=36;
const SOCKETS: u64 = 16;

/// What the stubs read, packet after packet. It depends on nothing but the seed.
pub(super) struct World {
    rng: Rng,
    now: u64,
    gap_bits: u32,
}

impl World {
    pub(super) fn new(seed: u64) -> World {
        let mut rng = Rng::with_seed(!seed);
        World { now: rng.u64(100 * SECOND..100_000 * SECOND), gap_bits: rng.u32(GAP_BITS), rng }
    }

    /// Moves on to the next packet, and gives the section's contents for it.
    pub(super) fn advance(&mut self) -> Vec<u8> {
        let World { rng, now, gap_bits } = self;
        if rng.u32(..PACKETS_PER_PHASE) == 0 {
            *gap_bits = rng.u32(GAP_BITS);
        }
        // Now and then hours go by, which expires whatever can.
        let bits = if rng.u32(..500) == 0 { 44 } else { *gap_bits };
        *now += rng.u64(1..1 << bits);
        let (now, cookie) = (*now, rng.u64(1..=SOCKETS));
        let readings: [u64; READINGS.len()] =
            [now, now + TIME_SUSPENDED, now - now % TICK, now + BOOTED_AT, now / TICK, cookie];
        // Sampling one packet in a million must be seen to happen too.
        let number = |_| match rng.u8(..32) {
            0 => 0,
            1 => u32::MAX,
            2 | 3 => rng.u32(..) >> rng.u32(..32),
            _ => rng.u32(..),
        };
        let words = readings.into_iter().chain([0]).chain((0..NUMBERS).map(number).map(u64::from));
        words.flat_map(u64::to_ne_bytes).collect()
    }
}

/// The name of the helper that `slot` calls, if two runs on one packet may get different answers.
pub(super) fn varying_helper(slot: &Slot) -> Option<&'static str> {
    let helper = Helper::get(slot.raw.imm).filter(|it| it.has(Effect::Nondeterministic))?;
    (slot.raw.calls_helper(slot.raw.imm) && slot.reloc.is_none()).then_some(helper.name)
}

/// `object` with the stubs, unless it needs none or cannot be written with them.
pub(super) fn with_stubs(object: &Object) -> Option<Vec<u8>> {
    let mut slots = object.functions.values().flat_map(|function| &function.code.slots);
    slots.find_map(varying_helper)?;
    let mut object = object.clone();
    add_stubs(&mut object);
    object.write().ok()
}

/// Adds the section and the stubs, and gives the section's symbol.
pub(super) fn add_stubs(object: &mut Object) -> SymbolId {
    let section = object.sections.push(Section::data(SECTION, vec![0; BYTES]));
    let world = object.symbols.push(Symbol::of_section(section));
    for id in Vec::from_iter(object.functions.iter().map(|(id, _)| id)) {
        let function = &mut object.functions[id];
        let slots = &mut function.code.slots;
        for index in (0..slots.len()).filter(|_| !function.pinned) {
            let call = slots[index];
            let Some(helper) = varying_helper(&call) else { continue };
            slots[index].raw = jump(index, slots.len());
            let stub = stub(helper, call.raw, world).into_iter();
            slots.extend(stub.map(|slot| Slot { line: call.line, ..slot }));
            slots.push(Slot { raw: jump(slots.len(), index + 1), ..call });
        }
    }
    world
}

fn stub(helper: &str, call: RawInsn, world: SymbolId) -> Vec<Slot> {
    const WIDE: u8 = 0x18;
    const LOAD: u8 = 0x79;
    const STORE: u8 = 0x7b;
    const ADD: u8 = 0x07;
    const ADD_REGISTER: u8 = 0x0f;
    const AND: u8 = 0x57;
    const R_BPF_64_64: u16 = 1;
    let slot =
        |opcode, dst, src, offset, imm| Slot::from(RawInsn { opcode, dst, src, offset, imm });
    if helper == TIMER_START {
        // A callback would run at a moment of its own on each side. So it is due in 2^62 ns.
        return vec![slot(WIDE, 2, 0, 0, 0), slot(0, 0, 0, 0, 1 << 30), call.into()];
    }
    let reloc = Some(Reloc::Symbol { symbol: world, kind: R_BPF_64_64 });
    let mut stub = vec![Slot { reloc, ..slot(WIDE, 1, 0, 0, 0) }, Slot::default()];
    match READINGS.iter().position(|&reading| reading == helper) {
        Some(word) => stub.push(slot(LOAD, 0, 1, 8 * word as i16, 0)),
        None => stub.extend([
            slot(LOAD, 2, 1, DRAWN, 0),
            slot(ADD, 2, 0, 0, 8),
            slot(STORE, 1, 2, DRAWN, 0),
            slot(AND, 2, 0, 0, 8 * (NUMBERS as i32 - 1)),
            slot(ADD_REGISTER, 1, 2, 0, 0),
            slot(LOAD, 0, 1, DRAWN + 8, 0),
        ]),
    }
    stub
}

fn jump(from: usize, to: usize) -> RawInsn {
    const GOTO: u8 = 0x05;
    const GOTOL: u8 = 0x06;
    let distance = to as i32 - from as i32 - 1;
    match i16::try_from(distance) {
        Ok(offset) => RawInsn { opcode: GOTO, offset, ..RawInsn::default() },
        Err(_) => RawInsn { opcode: GOTOL, imm: distance, ..RawInsn::default() },
    }
}
