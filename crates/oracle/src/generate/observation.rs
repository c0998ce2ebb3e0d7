//! Stores values where tests see them, on the way and as a function returns.

use super::builder::Builder;
use super::declarations::RESULTS;
use super::place::read;
use super::state::{Kind, SCRATCH};
use crate::image::Context;
use crate::isa::{Access, Alu, FRAME, Op, Operand, Reg, Wide, low_mask};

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

fn observe_all(b: &mut Builder, percent: u32) {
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

impl Builder {
    pub fn finish_function(&mut self) {
        self.leave();
        self.bind(self.function.bail_out);
        if self.function.reachable {
            let verdict = self.rng.i32(0..3);
            self.alu(Alu::Mov, true, 0, Operand::Imm(verdict));
            self.emit(Op::Exit);
        }
    }

    /// Stores some of the state where tests see it, and returns.
    pub fn leave(&mut self) {
        let percent = self.pick(&[20, 60, 100]);
        observe_all(self, percent);
        let result = self.scalar();
        self.mov(0, result);
        // XDP test runs act on some verdicts, and a tracer has no use for a wide one.
        if self.function.depth == 0 && self.context != Context::Skb {
            self.alu(Alu::And, true, 0, Operand::Imm(3));
        }
        self.emit(Op::Exit);
        self.function.reachable = false;
    }
}
