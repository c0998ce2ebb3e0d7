//! The ranges of results.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{AluOp, Size, Width};

use super::{Interval, Range};
use crate::tnum::Tnum;

impl Interval {
    /// The bounds that lie between exact ends, or none where an end wraps.
    fn from_ends(width: Width, unsigned: [i128; 2], signed: [i128; 2]) -> Interval {
        let mut result = Interval::any(width);
        if unsigned[0] >= 0 && unsigned[1] <= result.umax.into() {
            [result.umin, result.umax] = unsigned.map(|end| end as u64);
        }
        if signed[0] >= result.smin.into() && signed[1] <= result.smax.into() {
            [result.smin, result.smax] = signed.map(|end| end as i64);
        }
        result
    }

    fn ends(self) -> [i128; 4] {
        [self.umin.into(), self.umax.into(), self.smin.into(), self.smax.into()]
    }

    /// `count` is the source, if the operation is a shift.
    fn apply(self, op: AluOp, width: Width, src: Interval, count: u32) -> Interval {
        let ([umin, umax, smin, smax], by, any) = (self.ends(), src.ends(), Interval::any(width));
        let unsigned = |umin, umax| Interval { umin, umax, ..any };
        match op {
            AluOp::Add => Interval::from_ends(
                width,
                [umin + by[0], umax + by[1]],
                [smin + by[2], smax + by[3]],
            ),
            AluOp::Sub => Interval::from_ends(
                width,
                [umin - by[1], umax - by[0]],
                [smin - by[3], smax - by[2]],
            ),
            AluOp::Mul
                if smin.min(by[2]) >= 0 && self.umax.max(src.umax) >> (width.bits() / 2) == 0 =>
            {
                unsigned(self.umin.wrapping_mul(src.umin), self.umax * src.umax)
            }
            AluOp::And => unsigned(0, self.umax.min(src.umax)),
            AluOp::Or => unsigned(self.umin.max(src.umin), any.umax),
            AluOp::Lsh if count < width.bits() && self.umax <= 1 << (width.bits() - 1 - count) => {
                unsigned(self.umin << count, self.umax << count)
            }
            AluOp::Rsh => unsigned(self.umin >> count, self.umax >> count),
            AluOp::Arsh => Interval { smin: self.smin >> count, smax: self.smax >> count, ..any },
            _ => any,
        }
    }
}

impl Range {
    /// The result of an operation other than a move.
    pub fn apply(&self, op: AluOp, width: Width, src: &Range, series: Series) -> Range {
        let known = src.constant_at(width);
        let is_followed = match op {
            AluOp::Add | AluOp::Sub | AluOp::And => true,
            AluOp::Or | AluOp::Xor | AluOp::Mul => {
                known.is_some() || series.has(Ability::VariableOperands)
            }
            _ if op.is_shift() => known.is_some() && src.wide.umax < width.bits().into(),
            _ => false,
        };
        if !is_followed || src.at(width).is_empty() {
            let extends =
                width == Width::W32 && known.is_some() && !series.has(Ability::VariableOperands);
            return if extends { Range::of_size(Size::B4) } else { Range::ANY };
        }
        if let (Some(left), Some(right)) = (self.constant_at(width), known) {
            return Range::constant(op.apply(width, left, right));
        }
        let (a, b, count) = (self.bits, src.bits, known.unwrap_or(0));
        let bits = match op {
            AluOp::Add => a.plus(b),
            AluOp::Sub => a.minus(b),
            AluOp::Mul => a.times(b),
            AluOp::And => a.and(b),
            AluOp::Or => a.or(b),
            AluOp::Xor => a.xor(b),
            _ => a.moved(|bits| op.apply(width, bits, count)),
        };
        let count = count as u32 & 63;
        let mut result = Range { bits, ..Range::ANY };
        // A right shift of 64 bits brings the upper half into the lower.
        if width == Width::W32 || !matches!(op, AluOp::Rsh | AluOp::Arsh) {
            result.low = self.low.apply(op, Width::W32, src.low, count);
        }
        if width == Width::W32 {
            result.low.limit_by_bits(width, bits);
            result.low.reconcile(width);
            return result.zero_extended().synced(series);
        }
        result.wide = self.wide.apply(op, width, src.wide, count);
        // The first half of a sign extension.
        if (op, count) == (AluOp::Lsh, 32) {
            result.wide.limit_signed(self.low.smin << 32, self.low.smax << 32);
        }
        result.synced(series)
    }

    /// What a 32-bit move leaves.
    pub fn low_half(&self, series: Series) -> Range {
        match self.constant_at(Width::W32) {
            Some(value) => Range::constant(value),
            None => self.zero_extended().synced(series),
        }
    }

    /// What a narrow fill leaves.
    pub fn truncated(&self, size: Size, series: Series) -> Range {
        if self.fits(size) {
            return *self;
        }
        let (mask, mut result) = (size.mask(), Range::of_size(size));
        result.bits = self.bits.masked(mask);
        if (self.wide.umin ^ self.wide.umax) & !mask == 0 {
            result.wide.limit_unsigned(self.wide.umin & mask, self.wide.umax & mask);
        }
        if size == Size::B4 {
            result.low = self.low;
        }
        result.synced(series)
    }

    /// The low bytes with their sign extended to `width`.
    pub fn sign_extended(&self, from: Size, width: Width, series: Series) -> Range {
        let limit = (from.mask() >> 1) as i32;
        let Interval { smin, smax, .. } = self.at(width);
        let [min, max] = [smin, smax].map(|end| from.sign_extend(end as u64) as i32);
        let is_kept = (smin ^ smax) >> from.bits() == 0 && (min < 0) == (max < 0);
        let result = match self.as_constant() {
            Some(value) => Range::constant(from.sign_extend(value)),
            None if is_kept => Range::between(min, max, series),
            None => Range::between(-limit - 1, limit, series),
        };
        if width == Width::W32 { result.low_half(series) } else { result }
    }

    /// What a linked register learns from this one, to which it is `distance` greater. The kernel does
    /// not let the parts narrow each other here, so a negative distance can cost the unsigned bounds.
    pub fn shifted_by(&self, distance: i64) -> Range {
        let by = Range::constant(distance as u64);
        Range {
            bits: self.bits.plus(Tnum::constant(distance as u64)),
            wide: self.wide.apply(AluOp::Add, Width::W64, by.wide, 0),
            low: self.low.apply(AluOp::Add, Width::W32, by.low, 0),
        }
    }
}
