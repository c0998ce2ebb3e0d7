//! Programs that load only because an instruction without effect cuts a copy off from its source,
//! or gives back what a test of the copy took.

use super::builder::Builder;
use super::calls::{pass, pass_map};
use super::declarations::{RING, SETTINGS};
use super::place::{initialize, place_at};
use super::state::Kind;
use crate::isa::Alu::{Add, And, Arsh, Lsh, Mul, Or, Rsh};
use crate::isa::Cond::{Gt, Lt};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Access, FRAME, Op, Wide};
use crate::machine::helper::RINGBUF_OUTPUT;

/// The argument of the call that must have bounds.
const SIZE: u8 = 3;
const OTHER: u8 = 4;

fn cut(b: &mut Builder, reg: u8) {
    let steps = b.pick::<&[_]>(&[
        &[(And, 0xff)],
        &[(And, -1)],
        &[(Or, 0)],
        &[(Mul, 1)],
        &[(Lsh, 32), (Rsh, 32)],
        &[(Lsh, 32), (Arsh, 32)],
        &[(Add, -4), (Add, 4)],
    ]);
    steps.iter().for_each(|&(op, imm)| b.alu(op, true, reg, Imm(imm)));
}

/// Gives both registers the same number of up to a byte, with or without a link. Says which.
fn pair(b: &mut Builder) -> bool {
    let (source, shape) = (b.scalar(), b.rng.u8(..5));
    let [first, second] = b.pick(&[[SIZE, OTHER], [OTHER, SIZE]]);
    if shape == 0 {
        for dst in [first, second] {
            b.emit(Op::LoadWide { dst, value: Wide::MapValue(SETTINGS, 0) });
            b.emit(Op::Load { dst, from: Access { base: dst, offset: 0, size: 1 }, signed: false });
            b.set(dst, Kind::Scalar);
        }
        return false;
    }
    b.mov(first, source);
    b.alu(And, true, first, Imm(15));
    if shape == 1 {
        b.constant(second, 0);
        b.alu(Add, true, second, Reg(first));
        return false;
    }
    b.mov(second, first);
    let is_cut = b.chance(60);
    is_cut.then(|| cut(b, second));
    !is_cut
}

/// A size whose bounds would not survive a test of a linked register.
pub fn guarded_size(b: &mut Builder) {
    if b.function.locked != 0 || !b.may_branch(3) {
        return;
    }
    let (buffer, end) = (place_at(b, FRAME, 8, 1), b.label());
    initialize(b, buffer, 8);
    let (is_linked, wide) = (pair(b), b.wide());
    if b.chance(60) {
        b.branch(Gt, true, SIZE, Imm(7), end);
        b.alu(Add, true, OTHER, Imm(4));
        let remedy = is_linked.then(|| b.rng.u8(..5));
        match remedy {
            Some(0 | 1) => cut(b, OTHER),
            Some(2) => b.mov(5, OTHER),
            _ => {}
        }
        b.branch(Gt, wide, OTHER, Imm(9), end);
        match remedy {
            Some(3) => b.branch(Gt, true, SIZE, Imm(7), end),
            Some(4) => b.alu(And, true, SIZE, Imm(7)),
            _ => {}
        }
    } else {
        is_linked.then(|| cut(b, OTHER));
        b.branch(Lt, wide, OTHER, Imm(8), end);
        b.branch(Gt, true, SIZE, Imm(7), end);
    }
    pass_map(b, 1, RING);
    pass(b, 2, buffer);
    b.constant(4, 0);
    b.call(Op::Helper(RINGBUF_OUTPUT));
    b.set(0, Kind::Unusable);
    b.bind(end);
}
