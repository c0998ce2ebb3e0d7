//! Numbers of which only some bits are known: the kernel's `tnum`.

use ebpf_ir::Width;

/// The numbers that agree with `ones` outside `unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tnum {
    pub ones: u64,
    pub unknown: u64,
}

impl Tnum {
    pub const ANY: Tnum = Tnum { ones: 0, unknown: u64::MAX };

    pub const fn constant(ones: u64) -> Tnum {
        Tnum { ones, unknown: 0 }
    }

    fn new(ones: u64, unknown: u64) -> Tnum {
        Tnum { ones: ones & !unknown, unknown }
    }

    /// The leading bits that `min` and `max` have in common.
    pub fn between(min: u64, max: u64) -> Tnum {
        Tnum::new(min, u64::MAX.checked_shr((min ^ max).leading_zeros()).unwrap_or(0))
    }

    pub fn possible_ones(self) -> u64 {
        self.ones | self.unknown
    }

    pub fn masked(self, mask: u64) -> Tnum {
        Tnum { ones: self.ones & mask, unknown: self.unknown & mask }
    }

    /// These bits, with the low ones of `width` taken from `low`.
    pub fn with_low(self, width: Width, low: Tnum) -> Tnum {
        let (high, low) = (self.masked(!width.mask()), low.masked(width.mask()));
        Tnum { ones: high.ones | low.ones, unknown: high.unknown | low.unknown }
    }

    pub fn intersect(self, other: Tnum) -> Tnum {
        Tnum::new(self.ones | other.ones, self.unknown & other.unknown)
    }

    pub fn contains(self, other: Tnum) -> bool {
        other.unknown & !self.unknown == 0 && other.ones & !self.unknown == self.ones
    }

    pub fn overlaps(self, other: Tnum) -> bool {
        (self.ones ^ other.ones) & !(self.unknown | other.unknown) == 0
    }

    pub fn plus(self, other: Tnum) -> Tnum {
        let least = self.ones.wrapping_add(other.ones);
        let most = self.possible_ones().wrapping_add(other.possible_ones());
        Tnum::new(least, (least ^ most) | self.unknown | other.unknown)
    }

    pub fn minus(self, other: Tnum) -> Tnum {
        let least = self.ones.wrapping_sub(other.possible_ones());
        let most = self.possible_ones().wrapping_sub(other.ones);
        Tnum::new(least, (least ^ most) | self.unknown | other.unknown)
    }

    /// Long multiplication, in which the product of the known ones is kept apart from what may be added to it.
    pub fn times(self, other: Tnum) -> Tnum {
        let (mut doubt, mut rest) = (Tnum::constant(0), self.possible_ones());
        while rest != 0 {
            let bit = rest.trailing_zeros();
            let is_one = self.ones >> bit & 1 == 1;
            let unknown = if is_one { other.unknown } else { other.possible_ones() } << bit;
            (doubt, rest) = (doubt.plus(Tnum { ones: 0, unknown }), rest & (rest - 1));
            // Once every bit from here up is unknown, no later row can change that.
            if doubt.unknown >> bit == u64::MAX >> bit {
                break;
            }
        }
        Tnum::constant(self.ones.wrapping_mul(other.ones)).plus(doubt)
    }

    pub fn and(self, other: Tnum) -> Tnum {
        let ones = self.ones & other.ones;
        Tnum { ones, unknown: self.possible_ones() & other.possible_ones() & !ones }
    }

    pub fn or(self, other: Tnum) -> Tnum {
        let ones = self.ones | other.ones;
        Tnum { ones, unknown: (self.unknown | other.unknown) & !ones }
    }

    pub fn xor(self, other: Tnum) -> Tnum {
        Tnum::new(self.ones ^ other.ones, self.unknown | other.unknown)
    }

    /// After an operation that only moves bits about.
    pub fn moved(self, movement: impl Fn(u64) -> u64) -> Tnum {
        Tnum { ones: movement(self.ones), unknown: movement(self.unknown) }
    }
}
