//! The piecewise loads, stores and copies that compilers emit for unaligned data, and near misses.

use super::builder::Builder;
use super::memory::interference;
use super::observation::observe_register;
use super::place::{Place, order, place, read, readable, write};
use super::state::Kind;
use crate::isa::Alu::{Add, And, Lsh, Mov, Or, Rsh, Xor};
use crate::isa::Operand::{Imm, Reg};

/// A number that is made of `count` pieces of `unit` bytes.
struct Shape {
    unit: i16,
    count: i16,
    big_endian: bool,
}

impl Shape {
    fn new(b: &mut Builder) -> Self {
        let unit = b.pick(&[1, 1, 1, 1, 2, 4]);
        let count = b.pick(&[2, 2, 4, 4, 4, 8, 8, 3, 6]).min(8 / unit);
        Self { unit, count, big_endian: b.chance(35) }
    }

    /// The offset of a piece, counted from the least significant, and rarely that of another.
    fn offset(&self, b: &mut Builder, piece: i16) -> i16 {
        let piece = if b.chance(2) { b.rng.i16(0..self.count) } else { piece };
        self.unit * if self.big_endian { self.count - 1 - piece } else { piece }
    }

    fn shift(&self, pieces: i16) -> i32 {
        i32::from(pieces * self.unit * 8)
    }

    fn wide(&self, b: &mut Builder, shift: i32) -> bool {
        shift >= 32 || if self.unit * self.count > 4 { b.chance(98) } else { b.wide() }
    }

    fn shift_by(&self, b: &mut Builder, op: crate::isa::Alu, reg: u8, pieces: i16) {
        let wide = self.wide(b, self.shift(pieces));
        if pieces > 0 {
            b.alu(op, wide, reg, Imm(self.shift(pieces)));
        }
    }

    fn combine(&self, b: &mut Builder, dst: u8, src: u8) {
        let (op, wide) = (if b.chance(90) { Or } else { b.pick(&[Add, Xor]) }, self.wide(b, 0));
        b.alu(op, wide, dst, Reg(src));
    }

    fn load_piece(&self, b: &mut Builder, from: Place, dst: u8, piece: i16) {
        let offset = self.offset(b, piece);
        read(b, dst, from.at(offset, self.unit));
        interference(b);
    }
}

pub fn load(b: &mut Builder) {
    let shape = Shape::new(b);
    let from = readable(b, shape.unit * shape.count, shape.unit);
    let (sum, part) = (b.temporary(), b.temporary());
    match b.rng.u8(..3) {
        0 => {
            shape.load_piece(b, from, sum, shape.count - 1);
            for piece in (0..shape.count - 1).rev() {
                shape.shift_by(b, Lsh, sum, 1);
                shape.load_piece(b, from, part, piece);
                shape.combine(b, sum, part);
            }
        }
        1 if shape.count % 2 == 0 => {
            let low = b.temporary();
            for (done, pair) in order(b, shape.count / 2).into_iter().enumerate() {
                let high = if done == 0 { sum } else { part };
                shape.load_piece(b, from, high, pair * 2 + 1);
                shape.shift_by(b, Lsh, high, 1);
                shape.load_piece(b, from, low, pair * 2);
                shape.combine(b, high, low);
                shape.shift_by(b, Lsh, high, pair * 2);
                if done > 0 {
                    shape.combine(b, sum, part);
                }
            }
            b.set(low, Kind::Unusable);
        }
        _ => {
            for (done, piece) in order(b, shape.count).into_iter().enumerate() {
                let dst = if done == 0 { sum } else { part };
                shape.load_piece(b, from, dst, piece);
                shape.shift_by(b, Lsh, dst, piece);
                if done > 0 {
                    shape.combine(b, sum, part);
                }
            }
        }
    }
    if b.chance(85) {
        b.set(part, Kind::Unusable);
    }
    if b.chance(25) {
        b.alu(And, true, sum, Imm(0xffff));
    }
    if b.chance(50) {
        observe_register(b, sum);
    }
}

pub fn store(b: &mut Builder) {
    let shape = Shape::new(b);
    let (to, value) = (place(b, shape.unit * shape.count, shape.unit), b.variable());
    b.lock(value);
    let (part, in_place) = (b.temporary(), b.chance(25));
    for piece in if in_place { (0..shape.count).collect() } else { order(b, shape.count) } {
        let src = if in_place || piece == 0 { value } else { part };
        if src == part {
            let wide = shape.wide(b, 0);
            b.alu(Mov, wide, part, Reg(value));
        }
        shape.shift_by(b, Rsh, src, if in_place { piece.min(1) } else { piece });
        let offset = shape.offset(b, piece);
        write(b, to.at(offset, shape.unit), Reg(src));
        interference(b);
    }
    if b.chance(85) {
        b.set(part, Kind::Unusable);
    }
}

pub fn copy(b: &mut Builder) {
    let unit = b.pick(&[1, 1, 1, 2, 4]);
    let count = b.rng.i16(2..=(16 / unit).min(10));
    let (from, to) = (readable(b, unit * count, unit), place(b, unit * count, unit));
    let mut holders = vec![b.temporary()];
    while b.locked_count() < 8 && b.chance(40) {
        holders.push(b.temporary());
    }
    let reversed = b.chance(10);
    for batch in order(b, count).chunks(holders.len()) {
        for (&index, &holder) in batch.iter().zip(&holders) {
            read(b, holder, from.at(index * unit, unit));
        }
        interference(b);
        for (&index, &holder) in batch.iter().zip(&holders) {
            let index = if reversed { count - 1 - index } else { index };
            write(b, to.at(index * unit, unit), Reg(holder));
        }
    }
    for holder in holders {
        if b.chance(85) {
            b.set(holder, Kind::Unusable);
        }
    }
}
