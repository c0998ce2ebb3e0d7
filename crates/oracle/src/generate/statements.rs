//! Draws idioms from their table, and holds those that draw further idioms in turn.

use fastrand::Rng;

use super::arithmetic::{self, noise};
use super::builder::{Builder, Function, Idiom, Label};
use super::calls::{self, arguments, key, pass, pass_map, plain_helper};
use super::control::{self, condition, test};
use super::declarations::{ARRAY, HASH, PAIRS, RING, SETTINGS, maps};
use super::observation::{observe, observe_register};
use super::place::{SIZES, initialize, place_at, read};
use super::state::{Area, Kind, Pointer, SCRATCH};
use super::{bytewise, links, memory, pointers};
use crate::isa::Alu::{Add, And, Mov, Xor};
use crate::isa::Cond::{Eq, Ge, Lt, Ne, Sgt, Sle};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op, Wide};
use crate::machine::helper::{MAP_LOOKUP, RINGBUF_OUTPUT};

/// Each idiom with its weight.
pub const IDIOMS: &[(u32, Idiom)] = &[
    (10, arithmetic::operation),
    (4, arithmetic::constant),
    (5, arithmetic::copy),
    (6, arithmetic::shift_pair),
    (6, arithmetic::mask),
    (4, arithmetic::constant_operand),
    (4, arithmetic::through_temporary),
    (2, arithmetic::swap),
    (1, arithmetic::power_of_two),
    (3, arithmetic::relay),
    (2, memory::clear),
    (8, memory::load),
    (8, memory::store),
    (5, memory::spill),
    (5, memory::fill),
    (4, memory::constant_stores),
    (3, memory::read_modify_write),
    (1, memory::atomic),
    (2, memory::context_field),
    (2, settings),
    (6, observe),
    (5, bytewise::load),
    (5, bytewise::store),
    (5, bytewise::copy),
    (3, pointers::packet),
    (4, pointers::derive),
    (2, pointers::select),
    (5, pointers::indexed),
    (6, branch),
    (3, control::escape),
    (3, flag_then_branch),
    (2, control::repeated_test),
    (3, control::repeated_tail),
    (3, control::error_code),
    (2, control::choice),
    (3, control::chosen_operand),
    (4, bounded_loop),
    (4, lookup),
    (3, calls::update),
    (3, calls::buffer_helper),
    (2, early_address),
    (2, links::guarded_size),
    (2, plain_helper),
    (3, subprogram),
    (2, calls::probe_read),
    (2, calls::tail_call),
];

impl Builder {
    /// Emits up to `count` of the recipe's idioms. The choices after them do not depend on them.
    pub fn statements(&mut self, count: usize) {
        let outer = self.rng.clone();
        for _ in 0..count {
            let Some(seed) = self.steps.next().filter(|_| self.function.reachable) else { break };
            self.rng = Rng::with_seed(seed);
            let mut ticket =
                self.rng.u32(..self.idioms.iter().map(|row| row.0).sum::<u32>().max(1));
            let drawn = self.idioms.iter().position(|&(weight, _)| {
                let wins = ticket < weight;
                ticket = ticket.wrapping_sub(weight);
                wins
            });
            self.idiom(self.idioms[drawn.unwrap_or(0)].1);
        }
        self.rng = outer;
    }
}

fn body(b: &mut Builder, end: Label) {
    b.function.escapes.push(end);
    let count = b.pick(&[0, 1, 1, 2, 3, 5]);
    b.statements(count);
    b.function.escapes.pop();
}

fn branch(b: &mut Builder) {
    if !b.may_branch(1) {
        return;
    }
    let (otherwise, end) = (b.label(), b.label());
    if b.chance(15) {
        let then = b.label();
        test(b, then);
        b.goto(otherwise);
        b.bind(then);
    } else {
        test(b, otherwise);
    }
    body(b, end);
    let has_else = b.chance(50);
    if b.chance(10) {
        b.leave();
    } else if has_else {
        b.goto(end);
    }
    b.bind(otherwise);
    if has_else {
        body(b, end);
    }
    b.bind(end);
}

fn flag_then_branch(b: &mut Builder) {
    if !b.may_branch(2) {
        return;
    }
    let (locked, flag, joined, end) = (b.function.locked, b.temporary(), b.label(), b.label());
    let values = b.pick(&[[0, 1], [1, 0], [0, u64::MAX], [0, 1 << 32], [2, 0xffff_ffff]]);
    b.constant(flag, values[0]);
    test(b, joined);
    noise(b, 30);
    if b.chance(85) {
        b.constant(flag, values[1]);
    } else {
        let src = b.operand();
        b.alu(Mov, true, flag, src);
    }
    b.bind(joined);
    noise(b, 25);
    if b.chance(30) {
        let (op, wide) = (b.pick(&[And, Xor]), b.wide());
        b.alu(op, wide, flag, Imm(1));
    }
    let cond = if b.chance(70) { b.pick(&[Eq, Ne]) } else { condition(b) };
    let (wide, right) = (b.wide(), b.pick(&values) as i32);
    b.branch(cond, wide, flag, Imm(right), end);
    if b.chance(70) {
        b.set(flag, Kind::Unusable);
    }
    b.function.locked = locked;
    observe(b);
    body(b, end);
    b.bind(end);
}

fn bounded_loop(b: &mut Builder) {
    if b.modest || b.function.loops == 2 || !b.may_branch(1) {
        return;
    }
    let clears = b.chance(25);
    if clears {
        b.idiom(memory::clear);
    }
    let (locked, rounds) = (b.function.locked, b.rng.i32(1..5));
    let slot = Access { base: FRAME, offset: -SCRATCH - 32 - 8 * b.function.loops, size: 8 };
    let saved = b.choose(|b, reg| reg > 5 && b.is_free(reg)).filter(|_| b.chance(70));
    let counter = saved.unwrap_or_else(|| b.spare());
    let (first, step, last, goes_on, stops) =
        b.pick(&[(0, 1, rounds, Lt, Ge), (0, 1, rounds, Ne, Eq), (rounds, -1, 0, Sgt, Sle)]);
    b.constant(counter, first as u64);
    match saved {
        Some(counter) => drop(b.lock(counter)),
        None => b.emit(Op::Store { to: slot, src: Reg(counter) }),
    }
    // Each round must find what the first did: scalars are set again, pointers kept or dropped.
    for reg in (0..FRAME).filter(|&reg| locked & 1 << reg == 0) {
        if b.kind(reg) != Kind::Scalar && Some(reg) != saved {
            if reg > 5 && b.kind(reg) != Kind::Unusable && b.locked_count() < 3 {
                b.lock(reg);
            } else {
                b.set(reg, Kind::Unusable);
            }
        }
    }
    for kind in b.function.state.slots.iter_mut().filter(|kind| **kind != Kind::Scalar) {
        *kind = Kind::Unusable;
    }
    let (at_head, head, latch, end) = (b.function.state.clone(), b.label(), b.label(), b.label());
    let tests_first = saved.is_some() && b.chance(30);
    b.bind(head);
    if tests_first {
        b.branch(stops, true, counter, Imm(last), end);
    }
    b.function.loops += 1;
    b.function.escapes.push(end);
    if clears {
        b.idiom(memory::clear);
    }
    body(b, latch);
    b.function.escapes.pop();
    b.function.loops -= 1;
    b.bind(latch);
    for reg in 0..FRAME {
        if at_head.registers[usize::from(reg)] == Kind::Scalar && b.kind(reg) != Kind::Scalar {
            let src = b.operand();
            b.alu(Mov, true, reg, src);
        }
    }
    if saved.is_none() {
        b.emit(Op::Load { dst: counter, from: slot, signed: false });
    }
    b.alu(Add, true, counter, Imm(step));
    if saved.is_none() {
        b.emit(Op::Store { to: slot, src: Reg(counter) });
    }
    if tests_first {
        b.goto(head);
    } else if b.chance(50) {
        b.branch(goes_on, true, counter, Imm(last), head);
    } else {
        b.branch(stops, true, counter, Imm(last), end);
        b.goto(head);
    }
    b.bind(end);
}

/// Reads of read-only variables, each through an address of its own.
fn settings(b: &mut Builder) {
    for _ in 0..b.pick(&[1, 2, 3]) {
        let (base, variable, size) = (b.spare(), b.pick(&[0, 8, 16]), b.pick(&SIZES));
        b.emit(Op::LoadWide { dst: base, value: Wide::MapValue(SETTINGS, variable) });
        b.set(base, Kind::Unusable);
        let dst = if b.chance(70) { base } else { b.spare() };
        let from = Access { base, offset: b.pick(&[0, 0, size]), size: size as u8 };
        read(b, dst, from);
        observe_register(b, dst);
        let between = b.pick::<Idiom>(&[control::escape, branch, memory::store, memory::load]);
        b.idiom(between);
        if !b.function.reachable {
            return;
        }
    }
}

pub fn lookup(b: &mut Builder) {
    let map = b.pick(&[ARRAY, ARRAY, HASH, PAIRS]);
    let key = key(b, map);
    pass(b, 2, key);
    pass_map(b, 1, map);
    b.call(Op::Helper(MAP_LOOKUP));
    b.set(0, Kind::Unusable);
    let home = b.choose(|b, reg| reg > 5 && b.is_free(reg)).filter(|_| b.chance(70)).unwrap_or(0);
    b.mov(home, 0);
    let (tested, found, end) = (b.pick(&[0, home]), b.label(), b.label());
    let is_scoped = b.chance(50) && b.may_branch(1);
    let missing = if is_scoped { end } else { b.function.bail_out };
    if b.chance(70) {
        b.branch(Eq, true, tested, Imm(0), missing);
    } else {
        b.branch(Ne, true, tested, Imm(0), found);
        b.goto(missing);
    }
    b.bind(found);
    let size = maps()[map as usize].value_size as i16;
    b.set(home, Kind::Pointer(Pointer::to(Area::Map(map), size)));
    if is_scoped {
        b.function.escapes.push(end);
        b.statements(3);
        b.function.escapes.pop();
    }
    b.bind(end);
}

/// An argument that is formed in a saved register long before the call, or calls, that take it.
fn early_address(b: &mut Builder) {
    let has_room = b.locked_count() <= 3;
    let Some(home) = b.choose(|b, reg| has_room && reg > 5 && b.is_free(reg)) else { return };
    b.lock(home);
    let (buffer, is_map) = (place_at(b, FRAME, 8, 4), b.chance(50));
    if is_map {
        pass_map(b, home, RING);
    } else {
        pass(b, home, buffer);
        b.set(home, Kind::Unusable);
    }
    for _ in 0..b.pick(&[1, 1, 2]) {
        let between = b.pick::<Idiom>(&[memory::store, plain_helper, control::escape, lookup]);
        b.idiom(between);
        if !b.function.reachable {
            return;
        }
        initialize(b, buffer, 8);
        if is_map {
            b.mov(1, home);
            pass(b, 2, buffer);
        } else {
            pass_map(b, 1, RING);
            b.mov(2, home);
        }
        b.constant(3, 8);
        b.constant(4, 0);
        b.call(Op::Helper(RINGBUF_OUTPUT));
        b.set(0, Kind::Unusable);
    }
}

fn subprogram(b: &mut Builder) {
    if b.function.depth == 2 || !b.may_branch(1) {
        return;
    }
    let held = b.find(|kind| matches!(kind, Kind::Pointer(pointer) if !pointer.on_stack()));
    let stack = Kind::Pointer(Pointer::to(Area::Stack, 16));
    let context = if b.function.has_context { Kind::Context } else { Kind::Scalar };
    let choices =
        [Kind::Scalar, Kind::Scalar, stack, context, held.map_or(stack, |reg| b.kind(reg))];
    let wanted: Vec<Kind> = (0..b.rng.usize(0..5)).map(|_| b.pick(&choices)).collect();
    let (locked, entry, bail_out) = (b.function.locked, b.label(), b.label());
    let passed = arguments(b, &wanted);
    b.function.locked = locked;
    b.call(Op::Call(entry.0));
    let only_local = |kind: &Kind| *kind == stack || !matches!(kind, Kind::Pointer(_));
    if wanted.iter().all(only_local) && b.chance(40) && b.may_branch(2) {
        observe_register(b, 0);
        arguments(b, &wanted);
        b.call(Op::Call(entry.0));
    }
    let callee = Function::new(b.function.depth + 1, bail_out);
    let caller = std::mem::replace(&mut b.function, callee);
    b.bind(entry);
    b.function.state.registers[1..=passed.len()].copy_from_slice(&passed);
    if let Some(reg) = b.find(|kind| kind == Kind::Context) {
        b.keep_context(reg);
    }
    let count = b.rng.usize(0..6);
    b.statements(count);
    b.finish_function();
    let callee = std::mem::replace(&mut b.function, caller);
    b.finished.push(callee.code);
}
