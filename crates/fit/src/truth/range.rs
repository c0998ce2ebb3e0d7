//! Evenly spaced numbers between two bounds.

use ebpf_ir::{AluOp, Width};

/// `min`, `min + stride` and so on up to `max`, as signed numbers. A constant has the stride zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the type's own comment describes them")]
pub struct Range {
    pub min: i64,
    pub max: i64,
    pub stride: u64,
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// All bits up to the highest of a number that is not negative.
fn smear(value: i64) -> i64 {
    u64::MAX.checked_shr(value.leading_zeros()).unwrap_or(0) as i64
}

impl Range {
    /// Every number.
    pub const ANY: Range = Range::between(i64::MIN, i64::MAX);

    /// Every number from `min` to `max`.
    pub const fn between(min: i64, max: i64) -> Range {
        Range { min, max, stride: (min != max) as u64 }
    }

    /// One number.
    pub const fn constant(value: i64) -> Range {
        Range::between(value, value)
    }

    /// The numbers of this many bits.
    pub fn of_bits(bits: u32, is_signed: bool) -> Range {
        match is_signed {
            _ if bits == 64 => Range::ANY,
            true => Range::between(-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
            false => Range::between(0, i64::MAX >> (63 - bits)),
        }
    }

    /// Any number at all, if the bounds have wrapped.
    fn exactly(min: i128, max: i128, stride: u128) -> Range {
        match (min.try_into(), max.try_into(), stride.try_into()) {
            (Ok(min), Ok(max), _) if min == max => Range::constant(min),
            (Ok(min), Ok(max), Ok(stride)) => Range { min, max, stride },
            _ => Range::ANY,
        }
    }

    /// Its only number.
    pub fn as_constant(self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    /// Whether it lies between these bounds.
    pub fn is_within(self, min: i64, max: i64) -> bool {
        min <= self.min && self.max <= max
    }

    /// Whether sums and differences of a few such numbers cannot wrap.
    pub fn is_modest(self) -> bool {
        self.is_within(-1 << 60, 1 << 60)
    }

    /// Whether it has all of `other`'s numbers.
    pub fn contains(self, other: Range) -> bool {
        self.hull(other) == self
    }

    /// Its numbers.
    pub fn values(self) -> impl Iterator<Item = i64> {
        (self.min..=self.max).step_by(self.stride.max(1) as usize)
    }

    /// The least range that has the numbers of both.
    pub fn hull(self, other: Range) -> Range {
        let stride = gcd(gcd(self.stride, other.stride), self.min.abs_diff(other.min));
        Range { min: self.min.min(other.min), max: self.max.max(other.max), stride }
    }

    /// Its numbers from `min` to `max`, if there are any.
    pub fn clipped(self, min: i64, max: i64) -> Option<Range> {
        self.respaced(min.max(self.min), max.min(self.max))
    }

    /// The numbers from `min` to `max` that are spaced as its own are.
    pub fn respaced(self, min: i64, max: i64) -> Option<Range> {
        let (stride, own) = (i128::from(self.stride.max(1)), i128::from(self.min));
        let (mut min, mut max) = (i128::from(min), i128::from(max));
        if stride > 1 {
            (min, max) =
                (min + (own - min).rem_euclid(stride), max - (max - own).rem_euclid(stride));
        }
        (min <= max).then(|| Range::exactly(min, max, stride as u128))
    }

    /// A range that has the numbers which are in both, if there are any.
    pub fn meet(self, other: Range) -> Option<Range> {
        let (sparse, dense) =
            if self.stride >= other.stride { (self, other) } else { (other, self) };
        sparse.clipped(dense.min, dense.max)
    }

    /// The sums.
    pub fn plus(self, other: Range) -> Range {
        let sum = |a: i64, b: i64| i128::from(a) + i128::from(b);
        Range::exactly(
            sum(self.min, other.min),
            sum(self.max, other.max),
            gcd(self.stride, other.stride).into(),
        )
    }

    /// The multiples.
    pub fn times(self, factor: i64) -> Range {
        if factor == 1 {
            return self;
        }
        let [a, b] = [self.min, self.max].map(|bound| i128::from(bound) * i128::from(factor));
        Range::exactly(
            a.min(b),
            a.max(b),
            u128::from(self.stride) * u128::from(factor.unsigned_abs()),
        )
    }

    /// How many of the lowest bits are zero in all of its numbers.
    pub fn zero_bits(self) -> u32 {
        (self.stride | self.min as u64).trailing_zeros()
    }

    /// A mask that changes none of its numbers.
    pub fn possible_ones(self) -> u64 {
        let ones = if self.min < 0 { -1 } else { smear(self.max) };
        self.as_constant().unwrap_or(ones & (-1i64).checked_shl(self.zero_bits()).unwrap_or(0))
            as u64
    }

    /// What is left of its numbers if only the lowest bits count.
    pub fn truncated(self, bits: u32, is_signed: bool) -> Range {
        let all = Range::of_bits(bits, is_signed);
        let wrapped =
            |value: i64| (value.wrapping_sub(all.min) & (i64::MAX >> (63 - bits))) + all.min;
        let (min, max) = (wrapped(self.min), wrapped(self.max));
        if min <= max && min.abs_diff(max) == self.min.abs_diff(self.max) {
            return Range { min, max, ..self };
        }
        Range::within_mask(all.min, all.max, u64::MAX << self.zero_bits().min(bits - 1))
    }

    /// The numbers from `min` to `max` whose lowest bits are zero where `ones` has them so.
    fn within_mask(min: i64, max: i64, ones: u64) -> Range {
        let spaced = Range { min: 0, max: 0, stride: 1 << ones.trailing_zeros().min(62) };
        spaced.respaced(min, max).unwrap_or(Range::between(min, max))
    }

    /// The results of an operation. Its operands are already cut to its width, and the result is not.
    pub fn apply(self, op: AluOp, width: Width, other: Range) -> Range {
        if let (Some(left), Some(right)) = (self.as_constant(), other.as_constant()) {
            return Range::constant(op.apply(width, left as u64, right as u64) as i64);
        }
        let (are_natural, is_count) =
            (self.min >= 0 && other.min >= 0, other.is_within(0, i64::from(width.bits()) - 1));
        let (ones, other_ones) = (self.possible_ones(), other.possible_ones());
        let product = |a: i64, b: i64| i128::from(a) * i128::from(b);
        match op {
            AluOp::And if self.min >= 0 || other.min >= 0 => {
                let most = [self, other].into_iter().filter(|it| it.min >= 0).map(|it| it.max);
                Range::within_mask(
                    0,
                    most.fold((ones & other_ones) as i64, i64::min),
                    ones & other_ones,
                )
            }
            AluOp::Or | AluOp::Xor if are_natural => {
                let min = if op == AluOp::Or { self.min.max(other.min) } else { 0 };
                let max = self.max.saturating_add(other.max).min((ones | other_ones) as i64);
                Range::within_mask(min, max, ones | other_ones)
            }
            AluOp::Mul if are_natural => {
                Range::exactly(product(self.min, other.min), product(self.max, other.max), 1)
            }
            AluOp::Lsh if are_natural && is_count => {
                let [min, max] = [(self.min, other.min), (self.max, other.max)]
                    .map(|(value, count)| i128::from(value) << count);
                Range::exactly(min, max, 1 << other.min)
            }
            AluOp::Rsh | AluOp::Arsh if are_natural && is_count => {
                Range::between(self.min >> other.max, self.max >> other.min)
            }
            AluOp::Arsh if is_count => {
                Range::between((self.min >> other.min).min(0), (self.max >> other.min).max(-1))
            }
            AluOp::Rsh if is_count && other.min > 0 => {
                Range::between(0, (u64::MAX >> other.min) as i64)
            }
            AluOp::Mod if other.min > 0 => Range::between(
                0,
                if self.min >= 0 { self.max.min(other.max - 1) } else { other.max - 1 },
            ),
            AluOp::Div | AluOp::SignedDiv if are_natural && other.min > 0 => {
                Range::between(self.min / other.max, self.max / other.min)
            }
            AluOp::SignedMod if other.min > 0 => {
                Range::between(if self.min >= 0 { 0 } else { 1 - other.max }, other.max - 1)
            }
            AluOp::Rsh | AluOp::Div | AluOp::Mod if self.min >= 0 => Range::between(0, self.max),
            _ => Range::ANY,
        }
    }
}

impl std::fmt::Display for Range {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.as_constant() {
            Some(value) => write!(f, "{value}"),
            None => write!(f, "{} to {}", self.min, self.max),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A range around the places where arithmetic changes its ways, and one of its numbers.
    fn member() -> impl Strategy<Value = (Range, i64)> {
        let edge = prop::sample::select(vec![
            0,
            1 << 8,
            1 << 31,
            1 << 32,
            -1 << 31,
            1 << 62,
            i64::MIN + 9,
        ]);
        (edge, -9..70i64, 1..13i64, 0..40i64, 0..40i64).prop_map(
            |(edge, near, stride, below, above)| {
                let first = Range::constant(edge + near);
                (
                    first.plus(Range::between(0, below + above).times(stride)),
                    first.min + below * stride,
                )
            },
        )
    }

    fn has(range: Range, value: i64) -> bool {
        range.contains(Range::constant(value))
    }

    proptest! {
        #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_result_lies_in_its_range((left, a) in member(), (right, b) in member(), bits in 1..64u32) {
            use AluOp::*;
            for op in [Mul, Div, SignedDiv, Mod, SignedMod, And, Or, Xor, Lsh, Rsh, Arsh] {
                let result = op.apply(Width::W64, a as u64, b as u64) as i64;
                prop_assert!(has(left.apply(op, Width::W64, right), result), "{op:?}");
            }
            prop_assert!(has(left.plus(right), a.wrapping_add(b)) && has(left.times(b), a.wrapping_mul(b)));
            prop_assert!(has(left.hull(right), a) && (!has(right, a) || left.meet(right).is_some_and(|it| has(it, a))));
            prop_assert!(has(left.truncated(bits, true), a << (64 - bits) >> (64 - bits)));
            prop_assert!(has(left.truncated(bits, false), ((a as u64) << (64 - bits) >> (64 - bits)) as i64));
            prop_assert_eq!(a as u64 & left.possible_ones(), a as u64);
        }
    }
}
