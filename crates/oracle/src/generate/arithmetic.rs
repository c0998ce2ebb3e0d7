//! Idioms on scalars in registers.

use super::builder::{Builder, Idiom};
use super::inputs::interesting;
use super::observation::observe_register;
use super::state::Kind;
use crate::isa::Alu::{self, *};
use crate::isa::Operand::{self, Imm, Reg};
use crate::isa::{Op, Order, low_mask, width};

fn operator(b: &mut Builder) -> Alu {
    if b.newest_isa && b.chance(20) {
        return b.pick(&[SignedDiv, SignedMod]);
    }
    b.pick(&[Add, Add, Add, Sub, Mul, Div, Mod, Or, Or, And, And, Xor, Lsh, Rsh, Arsh, Neg])
}

/// Emits an operation, with an operand that it may not have replaced by one that it may.
fn legal(b: &mut Builder, op: Alu, wide: bool, dst: u8, src: Operand) {
    let src = match (op, src) {
        (Neg, _) => Imm(0),
        (Lsh | Rsh | Arsh, Imm(count)) => Imm(count & (width(wide) as i32 - 1)),
        (Div | Mod | SignedDiv | SignedMod, Imm(0)) => Imm(1),
        _ => src,
    };
    b.alu(op, wide, dst, src);
}

pub fn operation(b: &mut Builder) {
    let (dst, mut op) = (b.variable(), operator(b));
    for _ in 0..b.pick(&[1, 1, 2, 3]) {
        let (wide, src) = (b.wide(), b.operand());
        legal(b, op, wide, dst, src);
        op = if b.chance(50) { op } else { operator(b) };
    }
}

pub fn constant(b: &mut Builder) {
    let (dst, value) = (b.spare(), interesting(&mut b.rng));
    b.constant(dst, value);
}

pub fn copy(b: &mut Builder) {
    let src = b.find(|kind| kind != Kind::Unusable).unwrap_or_else(|| b.scalar());
    let (dst, wide) = (b.spare(), b.wide());
    if b.kind(src) != Kind::Scalar {
        b.mov(dst, src);
    } else if b.newest_isa && b.chance(30) {
        let bits = b.pick(&[8, 16, if wide { 32 } else { 16 }]);
        b.alu(MovSigned(bits), wide, dst, Reg(src));
    } else {
        b.alu(Mov, wide, dst, Reg(src));
    }
}

/// Now and then puts something into the middle of an idiom, which may or may not spoil it.
pub fn noise(b: &mut Builder, percent: u32) {
    if b.chance(percent) && b.locked_count() < 8 {
        let idiom = b.pick::<Idiom>(&[operation, constant, copy, mask]);
        b.idiom(idiom);
    }
}

pub fn shift_pair(b: &mut Builder) {
    let (first, wide) = (b.variable(), b.chance(85));
    let left = b.pick(&[32, 32, 32, 32, 48, 56, 16, 24, 8, 1]);
    let right = if b.chance(75) { left } else { b.rng.i32(0..64) };
    let (there, back) = b.pick(&[(Lsh, Rsh), (Lsh, Rsh), (Lsh, Rsh), (Lsh, Arsh), (Rsh, Lsh)]);
    legal(b, there, wide, first, Imm(left));
    noise(b, 15);
    let second = if b.kind(first) == Kind::Scalar && b.chance(90) { first } else { b.variable() };
    let wide = wide ^ b.chance(5);
    legal(b, back, wide, second, Imm(right));
}

pub fn mask(b: &mut Builder) {
    let (dst, wide) = (b.variable(), b.wide());
    b.lock(dst);
    let low = b.pick(&[0, 0, 0, 1, 4, 8, 16, 24]);
    let high = b.pick(&[1, 4, 8, 8, 16, 16, 24, 31, 32, 32, 32, 40, 64]).max(low + 1);
    let mask = low_mask(high) & !low_mask(low);
    if b.chance(60) && mask == mask as i32 as u64 || b.chance(10) {
        b.alu(And, wide, dst, Imm(mask as i32));
    } else {
        let holder = b.spare();
        b.constant(holder, mask);
        b.alu(And, wide, dst, Reg(holder));
    }
    if b.chance(50) {
        let count = if b.chance(70) { low as i32 } else { b.rng.i32(0..64) };
        let (op, wide) = (b.pick(&[Rsh, Rsh, Rsh, Lsh, Arsh]), b.wide());
        legal(b, op, wide, dst, Imm(count));
    }
}

pub fn constant_operand(b: &mut Builder) {
    let other = b.variable();
    b.lock(other);
    let (holder, value) = (b.temporary(), interesting(&mut b.rng));
    b.constant(holder, value);
    noise(b, 10);
    let (dst, src) = if b.chance(70) { (other, holder) } else { (holder, other) };
    let (op, wide) = (operator(b), b.wide());
    legal(b, op, wide, dst, Reg(src));
}

pub fn through_temporary(b: &mut Builder) {
    let source = b.variable();
    b.lock(source);
    let (temporary, wide) = (b.temporary(), b.chance(80));
    b.alu(Mov, wide, temporary, Reg(source));
    let (op, wide, src) = (operator(b), b.wide(), b.operand());
    legal(b, op, wide, temporary, src);
    noise(b, 20);
    let (dst, wide) = (if b.chance(60) { source } else { b.spare() }, b.chance(80));
    b.alu(Mov, wide, dst, Reg(temporary));
    if dst != temporary && b.chance(70) {
        b.set(temporary, Kind::Unusable);
    }
}

pub fn swap(b: &mut Builder) {
    let dst = b.variable();
    for _ in 0..b.pick(&[1, 1, 2]) {
        let order = b.pick(&[Order::Big, Order::Big, Order::Little]);
        let to = (!b.newest_isa || b.chance(50)).then_some(order);
        let bits = b.pick(&[16, 32, 64]);
        b.emit(Op::Swap { to, bits, dst });
    }
}

pub fn power_of_two(b: &mut Builder) {
    let (dst, op, wide) = (b.variable(), b.pick(&[Mul, Div, Mod]), b.wide());
    let power = 1 << b.rng.u8(1..32);
    b.alu(op, wide, dst, Imm(power));
    if b.chance(50) {
        observe_register(b, dst);
        b.set(dst, Kind::Unusable);
    }
}

/// Hands a value from register to register, each of which then dies.
pub fn relay(b: &mut Builder) {
    let mut src = b.variable();
    for _ in 0..b.pick(&[2, 2, 3]) {
        let (dst, wide) = (b.spare(), b.chance(30));
        b.alu(Mov, wide, dst, Reg(src));
        if dst != src && b.chance(85) {
            b.set(src, Kind::Unusable);
        }
        if b.chance(30) {
            let (op, wide, operand) = (operator(b), b.wide(), b.operand());
            legal(b, op, wide, dst, operand);
        }
        src = dst;
    }
}
