//! Branches and loops.

use super::arithmetic::noise;
use super::builder::{Builder, Label};
use super::state::{Kind, SCRATCH};
use super::{arithmetic, memory};
use crate::isa::Alu::{Add, And, Arsh, Div, Lsh, Mov, Mul, Or, Rsh, Sub, Xor};
use crate::isa::Cond::{self, *};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op};

fn condition(b: &mut Builder) -> Cond {
    b.pick(&[Eq, Eq, Ne, Ne, Gt, Ge, Lt, Le, Sgt, Sge, Slt, Sle, Set])
}

/// Goes to `label` on some condition.
pub fn test(b: &mut Builder, label: Label) {
    let (left, locked) = (b.scalar(), b.function.locked);
    b.lock(left);
    let (mut cond, wide, mut right) = (condition(b), b.wide(), b.operand());
    match b.rng.u8(..8) {
        0 => {
            let (bit, mask) = (b.spare(), 1 << b.rng.u8(..32));
            b.mov(bit, left);
            b.alu(And, wide, bit, Imm(mask));
            (cond, b.function.locked) = (b.pick(&[Eq, Ne]), locked);
            return b.branch(cond, wide, bit, Imm(0), label);
        }
        1 => {
            let (holder, value) = (b.spare(), super::inputs::interesting(&mut b.rng));
            b.constant(holder, value);
            right = Reg(holder);
        }
        _ => {}
    }
    b.function.locked = locked;
    match right {
        Reg(right) if b.chance(50) => b.branch(cond, wide, right, Reg(left), label),
        _ => b.branch(cond, wide, left, right, label),
    }
}

fn body(b: &mut Builder, end: Label) {
    b.function.escapes.push(end);
    let count = b.pick(&[0, 1, 1, 2, 3, 5]);
    b.statements(count);
    b.function.escapes.pop();
}

pub fn branch(b: &mut Builder) {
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

/// A `break`, a `continue` or an early return.
pub fn escape(b: &mut Builder) {
    let label = b.rng.choice(b.function.escapes.clone()).unwrap_or(b.function.bail_out);
    if (!b.function.escapes.is_empty() || b.chance(25)) && b.may_branch(1) {
        test(b, label);
    }
}

pub fn flag_then_branch(b: &mut Builder) {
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
    memory::observe(b);
    body(b, end);
    b.bind(end);
}

/// Tests of one register, where the first may or may not settle the next.
pub fn repeated_test(b: &mut Builder) {
    if !b.may_branch(2) {
        return;
    }
    let (left, near, end) = (b.variable(), b.immediate(), b.label());
    b.lock(left);
    for _ in 0..b.pick(&[2, 2, 3]) {
        let (cond, wide, right) = (condition(b), b.wide(), near.wrapping_add(b.rng.i32(-1..2)));
        let next = b.label();
        let target = b.pick(&[next, end]);
        b.branch(cond, wide, left, Imm(right), target);
        if b.chance(40) {
            let (op, wide) = (b.pick(&[And, Mov, Add]), b.wide());
            let operand = b.pick(&[near, 0xff, 1]);
            b.alu(op, wide, left, Imm(operand));
        }
        memory::observe_register(b, left);
        b.bind(next);
    }
    b.bind(end);
}

/// Two arms that end in the same instructions, or nearly.
pub fn repeated_tail(b: &mut Builder) {
    if b.locked_count() > 4 || !b.may_branch(1) {
        return;
    }
    let (varies, otherwise, end) = (b.variable(), b.label(), b.label());
    b.lock(varies);
    test(b, otherwise);
    let (seed, results, returns) = (b.rng.u64(..), b.results, b.chance(30));
    for arm in 0..2 {
        let (op, src) = (b.pick(&[Mov, Add]), b.operand());
        b.alu(op, true, varies, src);
        let outer = std::mem::replace(&mut b.rng, fastrand::Rng::with_seed(seed));
        b.results = results;
        let tail = b.pick::<super::Idiom>(&[arithmetic::operation, memory::store, memory::load]);
        b.idiom(tail);
        memory::observe_register(b, varies);
        if returns && (arm == 0 || b.function.escapes.is_empty() && b.chance(20)) {
            b.leave();
        }
        b.rng = outer;
        if arm == 0 {
            b.goto(end);
            b.bind(otherwise);
        }
    }
    b.bind(end);
}

pub fn bounded_loop(b: &mut Builder) {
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

/// Checks that each set the same error code, and leave by the same way.
pub fn error_code(b: &mut Builder) {
    if b.locked_count() > 3 || !b.may_branch(2) {
        return;
    }
    let (code, value, out) = (b.temporary(), super::inputs::interesting(&mut b.rng), b.label());
    for _ in 0..b.pick(&[2, 3, 4]) {
        let left = memory::unknown(b);
        let value = if b.chance(90) { value } else { !value };
        b.constant(code, value);
        let (cond, wide, right) = (condition(b), b.wide(), b.immediate());
        b.branch(cond, wide, left, Imm(right), out);
        b.set(code, Kind::Unusable);
        noise(b, 50);
    }
    let src = b.operand();
    b.alu(Mov, true, code, src);
    b.bind(out);
    if b.chance(50) {
        let (op, wide, count) = (b.pick(&[Add, Xor, Lsh, Arsh]), b.wide(), b.rng.i32(0..32));
        b.alu(op, wide, code, Imm(count));
    }
    memory::observe_register(b, code);
}

/// A choice between two constants, one of which the tested register may equal.
pub fn choice(b: &mut Builder) {
    if !b.may_branch(1) {
        return;
    }
    let tested = b.variable();
    b.lock(tested);
    let (chosen, end, imm) = (b.temporary(), b.label(), b.pick(&[0, 0, 1, -1, 77]));
    let values =
        [b.pick(&[imm as u64, u64::from(imm as u32)]), super::inputs::interesting(&mut b.rng)];
    let (first, cond, wide) = (b.rng.usize(..2), b.pick(&[Eq, Ne]), b.wide());
    b.constant(chosen, values[first]);
    b.branch(cond, wide, tested, Imm(imm), end);
    b.constant(chosen, values[1 - first]);
    b.bind(end);
    if b.chance(80) {
        b.set(tested, Kind::Unusable);
    }
    memory::observe_register(b, chosen);
}

/// Arithmetic with one of two constants, the first of which often changes nothing.
pub fn chosen_operand(b: &mut Builder) {
    if b.locked_count() > 4 || !b.may_branch(1) {
        return;
    }
    let (chosen, end, other) = (b.temporary(), b.label(), b.immediate() as u64);
    let values = [b.pick(&[0, 0, 0, 1, u64::MAX, 0xffff_ffff]), b.pick(&[1, 8, 32, other])];
    // Shifts by more than the width differ between machines.
    let is_count = values.iter().all(|&value| value < 32);
    let first = b.rng.usize(..2);
    b.constant(chosen, values[first]);
    b.set(chosen, Kind::Unusable);
    let (left, cond, wide, right) = (b.scalar(), condition(b), b.wide(), b.immediate());
    b.branch(cond, wide, left, Imm(right), end);
    b.constant(chosen, values[1 - first]);
    b.bind(end);
    let mut results = Vec::new();
    for _ in 0..b.pick(&[1, 2, 3]) {
        let (variable, wide) = (b.variable(), b.wide());
        let shift = if is_count { b.pick(&[Lsh, Rsh, Arsh]) } else { And };
        let op = b.pick(&[Add, Sub, Mul, Div, Or, Or, Xor, And, shift, shift]);
        results.push(b.lock(variable));
        if op != shift && b.chance(25) {
            b.alu(op, wide, chosen, Reg(variable));
            results.push(chosen);
            break;
        }
        b.alu(op, wide, variable, Reg(chosen));
    }
    results.into_iter().for_each(|reg| memory::observe_register(b, reg));
}
