//! A tnum, which is the known bits, and an unsigned range, derived no more cleverly than Linux 6.1 derives them.

use crate::{AluOp, Relation, Size, Width};

/// A set of numbers. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// The bits that are one in every member.
    ones: u64,
    /// The bits that differ between members.
    unknown: u64,
    min: u64,
    max: u64,
}

/// All bits from the highest one of `value` down.
pub(super) fn smear(value: u64) -> u64 {
    u64::MAX.checked_shr(value.leading_zeros()).unwrap_or(0)
}

impl Bounds {
    /// Every number.
    pub const ANY: Bounds = Bounds::within(u64::MAX);

    /// One number.
    pub const fn constant(value: u64) -> Bounds {
        Bounds { ones: value, unknown: 0, min: value, max: value }
    }

    /// The numbers that have no bit outside `mask`.
    pub const fn within(mask: u64) -> Bounds {
        Bounds { ones: 0, unknown: mask, min: 0, max: mask }
    }

    /// Lets the bits and the range narrow each other, unless they leave nothing.
    fn tighten(ones: u64, unknown: u64, min: u64, max: u64) -> Option<Bounds> {
        let (min, max) = (min.max(ones), max.min(ones | unknown));
        let varying = smear(min ^ max);
        let agree = min <= max && (min ^ ones) & !varying & !unknown == 0;
        let (ones, unknown) = (ones | min & !varying, unknown & varying);
        let (min, max) = (min.max(ones), max.min(ones | unknown));
        (agree && min <= max).then_some(Bounds { ones, unknown, min, max })
    }

    fn new(ones: u64, unknown: u64, range: Option<(u64, u64)>) -> Bounds {
        let (min, max) = range.unwrap_or((0, u64::MAX));
        Bounds::tighten(ones & !unknown, unknown, min, max).unwrap_or(Bounds::ANY)
    }

    /// The only member, if there is just one.
    pub fn as_constant(self) -> Option<u64> {
        (self.unknown == 0).then_some(self.ones)
    }

    /// No member is smaller.
    pub fn min(self) -> u64 {
        self.min
    }

    /// No member is larger.
    pub fn max(self) -> u64 {
        self.max
    }

    /// The bits that are one in some member.
    pub fn possible_ones(self) -> u64 {
        self.ones | self.unknown
    }

    /// Whether every member is a multiple of `size`.
    pub fn is_aligned(self, size: Size) -> bool {
        self.possible_ones() & (size.bytes() as u64 - 1) == 0
    }

    /// A set that holds both.
    pub fn join(self, other: Bounds) -> Bounds {
        let unknown = self.unknown | other.unknown | (self.ones ^ other.ones);
        Bounds {
            ones: self.ones & !unknown,
            unknown,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
        }
    }

    /// The numbers that have the same known bits.
    pub(super) fn tnum(self) -> Bounds {
        Bounds::new(self.ones, self.unknown, None)
    }

    /// The members' low bits.
    pub fn truncate(self, mask: u64) -> Bounds {
        if self.max <= mask {
            self
        } else {
            Bounds::new(self.ones & mask, self.unknown & mask, None)
        }
    }

    /// The members plus a constant. Most addresses are known exactly or not at all, which is quick.
    #[inline]
    pub fn plus(self, addend: u64) -> Bounds {
        match self.as_constant() {
            Some(value) => Bounds::constant(value.wrapping_add(addend)),
            None if addend == 0 || self == Bounds::ANY => self,
            None => self.apply(AluOp::Add, Width::W64, Bounds::constant(addend)),
        }
    }

    /// The results of an operation on members of both sets.
    pub fn apply(self, op: AluOp, width: Width, src: Bounds) -> Bounds {
        let mask = width.mask();
        let (a, b) = (self.truncate(mask), src.truncate(mask));
        let both =
            |min: Option<u64>, max: Option<u64>| min.zip(max).filter(|range| range.1 <= mask);
        let known = b.as_constant();
        // Even for a 32-bit shift, the verifier looks at all 64 bits of the count.
        let count = src.as_constant().filter(|&count| count < width.bits().into());
        let (ones, unknown, range) = match (op, known, count) {
            (AluOp::Mov, ..) => return b,
            (AluOp::Add, ..) => {
                let sum = a.ones.wrapping_add(b.ones);
                let carries = sum.wrapping_add(a.unknown).wrapping_add(b.unknown) ^ sum;
                let range = match known.map(|addend| width.signed(addend)) {
                    Some(addend) => {
                        both(a.min.checked_add_signed(addend), a.max.checked_add_signed(addend))
                    }
                    None => both(a.min.checked_add(b.min), a.max.checked_add(b.max)),
                };
                // The verifier follows a negative addend through signed bounds, which must not wrap.
                let seen = a.max <= mask >> 1 || b.max <= mask >> 1;
                (sum, carries | a.unknown | b.unknown, range.filter(|_| seen))
            }
            (AluOp::Sub, ..) => {
                let difference = a.ones.wrapping_sub(b.ones);
                let borrows =
                    difference.wrapping_add(a.unknown) ^ difference.wrapping_sub(b.unknown);
                (
                    difference,
                    borrows | a.unknown | b.unknown,
                    both(a.min.checked_sub(b.max), a.max.checked_sub(b.min)),
                )
            }
            (AluOp::And, ..) => {
                let ones = a.ones & b.ones;
                (ones, a.possible_ones() & b.possible_ones() & !ones, Some((0, a.max.min(b.max))))
            }
            (AluOp::Or, Some(bits), _) => (a.ones | bits, a.unknown & !bits, None),
            (AluOp::Xor, Some(bits), _) => (a.ones ^ bits, a.unknown, None),
            (AluOp::Mul, Some(factor), _) if a.max.max(factor) >> (width.bits() / 2) == 0 => {
                let zeros = a.possible_ones().trailing_zeros() + factor.trailing_zeros();
                (
                    0,
                    u64::MAX.checked_shl(zeros).unwrap_or(0),
                    Some((a.min * factor, a.max * factor)),
                )
            }
            (AluOp::Lsh, _, Some(count)) => {
                let fits = a.max <= mask >> 1 >> count;
                (
                    a.ones << count,
                    a.unknown << count,
                    fits.then_some((a.min << count, a.max << count)),
                )
            }
            (AluOp::Rsh, _, Some(count)) => {
                (a.ones >> count, a.unknown >> count, Some((a.min >> count, a.max >> count)))
            }
            (AluOp::Arsh, _, Some(count)) => {
                (op.apply(width, a.ones, count), op.apply(width, a.unknown, count), None)
            }
            // Not even the upper half of a 32-bit result.
            _ => return Bounds::ANY,
        };
        Bounds::new(ones & mask, unknown & mask, range)
    }

    /// The members that stand in `relation` to `other`, as far as the verifier tells them apart.
    pub fn assuming(self, relation: Relation, width: Width, other: u64) -> Bounds {
        let other = other & width.mask();
        let limit = width.mask() >> u32::from(relation.is_signed());
        if self.max > width.mask() || other > limit {
            return self;
        }
        let (min, max) = match relation {
            Relation::Eq => (other, other),
            Relation::Gt => (other.saturating_add(1), limit),
            Relation::Ge => (other, limit),
            Relation::Lt => (0, other.saturating_sub(1)),
            Relation::Le => (0, other),
            _ if relation.is_signed() && self.max <= limit => {
                let learnt = self.assuming(relation.unsigned(), width, other);
                return self.unless_low_bits_are_new(learnt, i32::MAX as u64);
            }
            _ => return self,
        };
        // On some path the test may leave no member at all. Linux 6.12 can miss that, and then
        // walks on with bounds that only the next mask puts right.
        let is_in_gap =
            |end: u64| self.min < end && end < self.max && end & !self.unknown != self.ones;
        if is_in_gap(min) || is_in_gap(max) {
            return Bounds::ANY;
        }
        Bounds::tighten(self.ones, self.unknown, self.min.max(min), self.max.min(max))
            .map_or(self, |learnt| self.unless_low_bits_are_new(learnt, u32::MAX.into()))
    }

    /// Before Linux 6.3, `__reg_bound_offset` finds low bits only in a range that has carried over
    /// to 32 bits, which one that ends past `limit` does not.
    fn unless_low_bits_are_new(self, learnt: Bounds, limit: u64) -> Bounds {
        let are_new = (self.unknown ^ learnt.unknown) as u32 != 0 && learnt.unknown != 0;
        if are_new && learnt.max > limit { self } else { learnt }
    }

    /// The outcome of a comparison, if it is the same for all members of both sets.
    pub fn compare(self, relation: Relation, width: Width, other: Bounds) -> Option<bool> {
        let (a, b) = (self.truncate(width.mask()), other.truncate(width.mask()));
        if let (Some(a), Some(b)) = (a.as_constant(), b.as_constant()) {
            return Some(relation.holds(width, a, b));
        }
        if relation.is_signed() && a.max.max(b.max) > width.mask() >> 1 {
            return None;
        }
        let decide = |always: bool, never: bool| (always || never).then_some(always);
        let differ =
            a.max < b.min || b.max < a.min || (a.ones ^ b.ones) & !(a.unknown | b.unknown) != 0;
        match relation.unsigned() {
            Relation::Eq => decide(false, differ),
            Relation::Ne => decide(differ, false),
            Relation::Gt => decide(a.min > b.max, a.max <= b.min),
            Relation::Ge => decide(a.min >= b.max, a.max < b.min),
            Relation::Lt => decide(a.max < b.min, a.min >= b.max),
            Relation::Le => decide(a.max <= b.min, a.min > b.max),
            _ => decide(a.ones & b.ones != 0, a.possible_ones() & b.possible_ones() == 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn number() -> impl Strategy<Value = u64> {
        let near_power =
            (0..64u32, -3..3i64).prop_map(|(bit, step)| (1u64 << bit).wrapping_add_signed(step));
        prop_oneof![
            0..70u64,
            near_power,
            any::<u32>().prop_map(u64::from),
            any::<i8>().prop_map(|n| n as u64),
            any::<u64>()
        ]
    }

    /// A number and a set that holds it.
    fn member() -> impl Strategy<Value = (u64, Bounds)> {
        (number(), prop::collection::vec(number(), 0..3)).prop_map(|(member, others)| {
            (
                member,
                others
                    .into_iter()
                    .map(Bounds::constant)
                    .fold(Bounds::constant(member), Bounds::join),
            )
        })
    }

    fn holds(bounds: Bounds, value: u64) -> bool {
        value & !bounds.unknown == bounds.ones && (bounds.min..=bounds.max).contains(&value)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bounds_hold_every_result((a, left) in member(), (b, right) in member(), width in select(&[Width::W32, Width::W64][..])) {
            use {AluOp::*, Relation::*};
            for op in [Mov, Add, Sub, Mul, Div, Mod, And, Or, Xor, Lsh, Rsh, Arsh] {
                prop_assert!(holds(left.apply(op, width, right), op.apply(width, a, b)), "{op:?}");
            }
            for relation in [Eq, Ne, Gt, Ge, Lt, Le, SignedGt, SignedGe, SignedLt, SignedLe, Overlaps] {
                let outcome = relation.holds(width, a, b);
                prop_assert_ne!(left.compare(relation, width, right), Some(!outcome), "{:?}", relation);
                prop_assert!(!outcome || holds(left.assuming(relation, width, b), a), "{relation:?}");
            }
        }
    }

    #[test]
    fn a_wide_test_teaches_no_low_bits_of_a_range_past_32() {
        let word = Bounds::within(u32::MAX.into());
        assert_eq!(word.assuming(Relation::SignedGt, Width::W64, 0xffff_ffa5), word);
        assert_eq!(word.assuming(Relation::Gt, Width::W64, 0xffff_ffa5).ones, 0xffff_ff80);
        assert_eq!(word.assuming(Relation::SignedLe, Width::W64, 63), Bounds::within(63));
    }
}
