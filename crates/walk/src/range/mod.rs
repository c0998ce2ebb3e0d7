//! What a verifier knows of a number: known bits, and signed and unsigned bounds at both widths.

mod arithmetic;
mod comparison;
#[cfg(test)]
mod tests;

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Size, Width};

use crate::tnum::Tnum;

/// Bounds at one width. A test that no path passes can leave a minimum above its maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Interval {
    pub umin: u64,
    pub umax: u64,
    pub smin: i64,
    pub smax: i64,
}

impl Interval {
    const ANY_32: Interval =
        Interval { umin: 0, umax: u32::MAX as u64, smin: i32::MIN as i64, smax: i32::MAX as i64 };
    const ANY_64: Interval = Interval { umin: 0, umax: u64::MAX, smin: i64::MIN, smax: i64::MAX };

    fn any(width: Width) -> Interval {
        if width == Width::W64 { Interval::ANY_64 } else { Interval::ANY_32 }
    }

    fn limit_unsigned(&mut self, min: u64, max: u64) {
        (self.umin, self.umax) = (self.umin.max(min), self.umax.min(max));
    }

    fn limit_signed(&mut self, min: i64, max: i64) {
        (self.smin, self.smax) = (self.smin.max(min), self.smax.min(max));
    }

    fn limit_by_bits(&mut self, width: Width, bits: Tnum) {
        let (bits, sign) = (bits.masked(width.mask()), 1 << (width.bits() - 1));
        self.limit_unsigned(bits.ones, bits.possible_ones());
        let [min, max] = [sign, !sign].map(|ones| width.signed(bits.ones | bits.unknown & ones));
        self.limit_signed(min, max);
    }

    /// Lets the signed and the unsigned bounds narrow each other.
    fn reconcile(&mut self, width: Width) {
        let (low, high) = (width.signed(self.umin), width.signed(self.umax));
        if low <= high {
            self.limit_signed(low, high);
        }
        let (low, high) = (self.smin as u64 & width.mask(), self.smax as u64 & width.mask());
        if low <= high {
            self.limit_unsigned(low, high);
        }
    }

    pub fn is_empty(self) -> bool {
        self.umin > self.umax || self.smin > self.smax
    }

    fn contains(self, other: Interval) -> bool {
        self.umin <= other.umin
            && other.umax <= self.umax
            && self.smin <= other.smin
            && other.smax <= self.smax
    }

    fn overlaps(self, other: Interval) -> bool {
        self.umin <= other.umax
            && other.umin <= self.umax
            && self.smin <= other.smax
            && other.smin <= self.smax
    }
}

/// A set of numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub bits: Tnum,
    pub wide: Interval,
    /// Of the low 32 bits.
    low: Interval,
}

impl Range {
    pub const ANY: Range = Range { bits: Tnum::ANY, wide: Interval::ANY_64, low: Interval::ANY_32 };
    pub const ZERO: Range = Range::constant(0);

    pub const fn constant(value: u64) -> Range {
        let (signed, low, signed_low) = (value as i64, value as u32 as u64, value as i32 as i64);
        Range {
            bits: Tnum::constant(value),
            wide: Interval { umin: value, umax: value, smin: signed, smax: signed },
            low: Interval { umin: low, umax: low, smin: signed_low, smax: signed_low },
        }
    }

    /// What a load of this size gives.
    pub fn of_size(size: Size) -> Range {
        let max = size.mask();
        let small = Interval { umin: 0, umax: max, smin: 0, smax: max as i64 };
        match size {
            Size::B8 => Range::ANY,
            Size::B4 => Range { bits: Tnum::ANY.masked(max), wide: small, low: Interval::ANY_32 },
            _ => Range { bits: Tnum::ANY.masked(max), wide: small, low: small },
        }
    }

    /// The numbers from `min` to `max`, both of which fit 32 bits with a sign.
    pub fn between(min: i32, max: i32, series: Series) -> Range {
        let mut range = Range::ANY;
        range.wide.limit_signed(min.into(), max.into());
        range.low.limit_signed(min.into(), max.into());
        range.synced(series)
    }

    pub fn as_constant(&self) -> Option<u64> {
        (self.bits.unknown == 0).then_some(self.bits.ones)
    }

    fn constant_at(&self, width: Width) -> Option<u64> {
        (self.bits.unknown & width.mask() == 0).then_some(self.bits.ones & width.mask())
    }

    pub fn fits(&self, size: Size) -> bool {
        self.wide.umax <= size.mask()
    }

    pub fn contains(&self, other: &Range) -> bool {
        self.wide.contains(other.wide)
            && self.low.contains(other.low)
            && self.bits.contains(other.bits)
    }

    fn at(&self, width: Width) -> Interval {
        if width == Width::W64 { self.wide } else { self.low }
    }

    fn at_mut(&mut self, width: Width) -> &mut Interval {
        if width == Width::W64 { &mut self.wide } else { &mut self.low }
    }

    /// The low half, with zeros above.
    fn zero_extended(self) -> Range {
        let Interval { umin, umax, smin, smax } = self.low;
        let (smin, smax) = if smin >= 0 && smax >= 0 { (smin, smax) } else { (0, u32::MAX.into()) };
        let wide = Interval { umin, umax, smin, smax };
        Range { bits: self.bits.masked(Width::W32.mask()), wide, low: self.low }
    }

    /// Lets bits and bounds narrow each other, as the kernel does after each step.
    fn synced(mut self, series: Series) -> Range {
        self.limit_by_bits();
        self.reconcile();
        if series.has(Ability::BoundsAcrossWidths) {
            self.limit_low_by_wide();
            self.reconcile();
            self.limit_wide_by_low();
            self.reconcile();
        }
        let low = Tnum::ANY.with_low(Width::W32, Tnum::between(self.low.umin, self.low.umax));
        self.bits =
            self.bits.intersect(Tnum::between(self.wide.umin, self.wide.umax)).intersect(low);
        self.limit_by_bits();
        self
    }

    fn limit_by_bits(&mut self) {
        self.wide.limit_by_bits(Width::W64, self.bits);
        self.low.limit_by_bits(Width::W32, self.bits);
    }

    fn reconcile(&mut self) {
        self.wide.reconcile(Width::W64);
        self.low.reconcile(Width::W32);
    }

    /// A span of less than 2^32 numbers has low halves that run from those of its ends, unless they wrap.
    fn limit_low_by_wide(&mut self) {
        let Interval { umin, umax, smin, smax } = self.wide;
        for (min, max) in [(umin, umax), (smin as u64, smax as u64)] {
            if max.wrapping_sub(min) <= Width::W32.mask() {
                if min as u32 <= max as u32 {
                    self.low.limit_unsigned((min as u32).into(), (max as u32).into());
                }
                if min as i32 <= max as i32 {
                    self.low.limit_signed((min as i32).into(), (max as i32).into());
                }
            }
        }
    }

    fn limit_wide_by_low(&mut self) {
        let (Interval { umin, umax, smin, smax }, low) = (self.wide, self.low);
        let with_low = |wide: u64, low: u64| wide & !Width::W32.mask() | low;
        self.wide.limit_unsigned(with_low(umin, low.umin), with_low(umax, low.umax));
        let (min, max) = (with_low(smin as u64, low.umin), with_low(smax as u64, low.umax));
        self.wide.limit_signed(min as i64, max as i64);
        if low.smin >= 0 && smin >= Interval::ANY_32.smin && smax <= Interval::ANY_32.smax {
            self.wide.limit_signed(low.smin, low.smax);
        }
    }
}
