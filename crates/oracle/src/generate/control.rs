//! Tests, and the branches whose arms hold no further statements.

use super::arithmetic::noise;
use super::builder::{Builder, Idiom, Label};
use super::observation::observe_register;
use super::scalars::unknown;
use super::state::Kind;
use super::{arithmetic, memory};
use crate::isa::Alu::{Add, And, Arsh, Div, Lsh, Mov, Mul, Or, Rsh, Sub, Xor};
use crate::isa::Cond::{self, *};
use crate::isa::Operand::{Imm, Reg};

pub fn condition(b: &mut Builder) -> Cond {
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

/// A `break`, a `continue` or an early return.
pub fn escape(b: &mut Builder) {
    let label = b.rng.choice(b.function.escapes.clone()).unwrap_or(b.function.bail_out);
    if (!b.function.escapes.is_empty() || b.chance(25)) && b.may_branch(1) {
        test(b, label);
    }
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
        observe_register(b, left);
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
        let tail = b.pick::<Idiom>(&[arithmetic::operation, memory::store, memory::load]);
        b.idiom(tail);
        observe_register(b, varies);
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

/// Checks that each set the same error code, and leave by the same way.
pub fn error_code(b: &mut Builder) {
    if b.locked_count() > 3 || !b.may_branch(2) {
        return;
    }
    let (code, value, out) = (b.temporary(), super::inputs::interesting(&mut b.rng), b.label());
    for _ in 0..b.pick(&[2, 3, 4]) {
        let left = unknown(b);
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
    observe_register(b, code);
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
    observe_register(b, chosen);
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
    results.into_iter().for_each(|reg| observe_register(b, reg));
}
