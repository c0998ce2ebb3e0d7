//! Arithmetic and comparisons on symbolic words, in forms that equal values tend to share.

use super::terms::{Atom, Bit, Bits, Sum, Terms, Word};
use crate::isa::{Alu, Cond, low_mask, width};

/// The low bits of a sum or product depend on the low bits of its operands alone. Computing each
/// of these widths apart makes them equal even where the bits above differ.
const LEVELS: [u32; 4] = [8, 16, 32, 64];
/// Longer sums are left nested, which keeps unrolled checksums from taking quadratic time.
const MAX_TERMS: usize = 8;

impl Sum {
    pub fn offset_by(&self, distance: u64) -> Self {
        Self { terms: self.terms.clone(), constant: self.constant.wrapping_add(distance) }
    }

    /// Adds `factor` times `other`, modulo two to the power of `bits`.
    fn plus(mut self, other: &Self, factor: u64, bits: u32) -> Self {
        let add = |old: u64, new: u64| old.wrapping_add(new.wrapping_mul(factor)) & low_mask(bits);
        self.constant = add(self.constant, other.constant);
        for &(word, multiple) in &other.terms {
            match self.terms.binary_search_by_key(&word, |term| term.0) {
                Ok(at) => self.terms[at].1 = add(self.terms[at].1, multiple),
                Err(at) => self.terms.insert(at, (word, add(0, multiple))),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        self
    }
}

impl Terms {
    /// The low `bits` bits of a word as a sum.
    pub fn as_sum(&mut self, word: Word, bits: u32) -> Sum {
        let word = if bits == 64 { word } else { self.slice(word, 0, bits) };
        match (self.known(word), self.sums.get(&(word, bits))) {
            (Some(constant), _) => Sum { terms: Vec::new(), constant },
            (None, Some(sum)) => sum.clone(),
            (None, None) => Sum { terms: vec![(word, 1)], constant: 0 },
        }
    }

    /// The bits of a sum whose parts do not overlap, so that nothing carries.
    fn carry_free(&self, sum: &Sum, bits: u32) -> Option<Bits> {
        let mut result: Bits = std::array::from_fn(|i| Bit::constant(sum.constant >> i & 1 == 1));
        for &(word, multiple) in &sum.terms {
            let shift = multiple.is_power_of_two().then(|| multiple.ilog2() as usize)?;
            for (place, bit) in result[shift..bits as usize].iter_mut().zip(self.bits(word)) {
                match (*place, bit) {
                    (_, Bit::ZERO) => {}
                    (Bit::ZERO, _) => *place = bit,
                    _ => return None,
                }
            }
        }
        Some(result)
    }

    pub fn sum_bits(&mut self, sum: &Sum, bits: u32) -> Bits {
        if let Some(result) = self.carry_free(sum, bits) {
            return result;
        }
        let (mut max, mut fixed, mut targets) = (sum.constant, bits, 0);
        for &(word, multiple) in &sum.terms {
            let greatest = self.range(word).1;
            max = max.saturating_add(greatest.saturating_mul(multiple));
            fixed = fixed.min(greatest.trailing_zeros() + multiple.trailing_zeros());
            targets |= self.targets(word);
        }
        let word = self.atom(Atom::Sum(bits, sum.clone()), bits.min(used_bits(max)), targets);
        let mut result = self.bits(word);
        for (index, bit) in result[..fixed as usize].iter_mut().enumerate() {
            *bit = Bit::constant(sum.constant >> index & 1 == 1);
        }
        result
    }

    fn by_levels(&mut self, wide: bool, at: impl Fn(&mut Self, u32) -> Sum) -> Word {
        let (mut result, mut done) = ([Bit::ZERO; 64], 0);
        for bits in LEVELS.into_iter().filter(|&bits| bits <= width(wide)) {
            let sum = at(self, bits);
            let level = done..bits as usize;
            result[level.clone()].copy_from_slice(&self.sum_bits(&sum, bits)[level]);
            done = bits as usize;
            if sum.terms.len() <= MAX_TERMS && self.carry_free(&sum, bits).is_none() {
                let word = self.word(result);
                self.sums.entry((word, bits)).or_insert(sum);
            }
        }
        self.word(result)
    }

    fn combination(&mut self, wide: bool, parts: &[(Word, u64)]) -> Word {
        self.by_levels(wide, |terms, bits| {
            let add = |sum: Sum, &(word, factor)| sum.plus(&terms.as_sum(word, bits), factor, bits);
            parts.iter().fold(Sum::default(), add)
        })
    }

    fn product(&mut self, wide: bool, a: Word, b: Word) -> Word {
        self.by_levels(wide, |terms, bits| {
            let (a, b) = (terms.slice(a, 0, bits), terms.slice(b, 0, bits));
            for (factor, other) in [(a, b), (b, a)] {
                if let Some(factor) = terms.known(factor) {
                    return Sum::default().plus(&terms.as_sum(other, bits), factor, bits);
                }
            }
            let used = bits.min(used_bits(terms.range(a).1.saturating_mul(terms.range(b).1)));
            let atom = Atom::Operation(Alu::Mul, bits == 64, a.min(b), a.max(b));
            let word = terms.atom(atom, used, 0);
            terms.as_sum(word, bits)
        })
    }

    fn shift(&mut self, op: Alu, bits: u32, a: Word, count: u32) -> Word {
        let (a, bits, count) = (self.bits(a), bits as usize, count as usize);
        self.build(|_, index| match op {
            _ if index >= bits => Bit::ZERO,
            Alu::Lsh => index.checked_sub(count).map_or(Bit::ZERO, |from| a[from]),
            Alu::Rsh if index + count >= bits => Bit::ZERO,
            _ => a[(index + count).min(bits - 1)],
        })
    }

    pub fn alu(&mut self, op: Alu, wide: bool, dst: Word, src: Word) -> Word {
        let bits = width(wide);
        let (a, b) =
            if wide { (dst, src) } else { (self.slice(dst, 0, 32), self.slice(src, 0, 32)) };
        let (left, right) = (self.bits(a), self.bits(b));
        let (a_max, b_max) = (self.range(a).1, self.range(b).1);
        match (op, self.known(a), self.known(b)) {
            (Alu::Mov, ..) => b,
            (Alu::MovSigned(from), ..) => {
                let extended = self.sign_extend(b, from.into());
                self.slice(extended, 0, bits)
            }
            (_, Some(a), Some(b)) => self.number(op.apply(wide, a, b)),
            (Alu::And, ..) => self.build(|terms, i| terms.and(left[i], right[i])),
            (Alu::Or, ..) => self.build(|terms, i| !terms.and(!left[i], !right[i])),
            (Alu::Xor, ..) => self.build(|terms, i| terms.xor(left[i], right[i])),
            (Alu::Add, ..) if a_max & b_max == 0 => self.alu(Alu::Or, wide, a, b),
            (Alu::Add, ..) => self.combination(wide, &[(a, 1), (b, 1)]),
            (Alu::Sub, _, Some(0)) => a,
            (Alu::Sub, ..) => self.combination(wide, &[(a, 1), (b, u64::MAX)]),
            (Alu::Neg, ..) => self.combination(wide, &[(a, u64::MAX)]),
            (Alu::Mul, _, Some(b)) if b.is_power_of_two() => {
                self.shift(Alu::Lsh, bits, a, b.ilog2())
            }
            (Alu::Mul, Some(a), _) if a.is_power_of_two() => {
                self.shift(Alu::Lsh, bits, b, a.ilog2())
            }
            (Alu::Mul, ..) => self.product(wide, a, b),
            (Alu::Div, _, Some(b)) if b.is_power_of_two() => {
                self.shift(Alu::Rsh, bits, a, b.ilog2())
            }
            (Alu::Mod, _, Some(b)) if b.is_power_of_two() => self.slice(a, 0, b.ilog2()),
            (Alu::Mod | Alu::SignedMod, _, Some(0)) => a,
            (Alu::Div | Alu::SignedDiv, _, Some(0)) => b,
            (Alu::Div | Alu::Mod, _, divisor) => {
                let max = divisor.map_or(a_max, |divisor| match op {
                    Alu::Div => a_max / divisor,
                    _ => a_max.min(divisor - 1),
                });
                let wide = a_max | b_max > u32::MAX.into();
                self.atom(Atom::Operation(op, wide, a, b), used_bits(max), 0)
            }
            (Alu::SignedDiv | Alu::SignedMod, ..) => {
                self.atom(Atom::Operation(op, wide, a, b), bits, 0)
            }
            (Alu::Lsh | Alu::Rsh | Alu::Arsh, ..) => {
                let count = self.slice(b, 0, bits.ilog2());
                let used = if op == Alu::Lsh { bits } else { used_bits(a_max) };
                match self.known(count) {
                    Some(count) => self.shift(op, bits, a, count as u32),
                    None => self.atom(Atom::Operation(op, wide, a, count), used, 0),
                }
            }
        }
    }

    /// The low `bits` bits, each flipped.
    pub fn complement(&mut self, word: Word, bits: u32) -> Word {
        let old = self.bits(word);
        self.build(|_, index| if index < bits as usize { !old[index] } else { Bit::ZERO })
    }

    /// The sum of the low `bits` bits of two words, with the carry added back.
    pub fn add_around(&mut self, a: Word, b: Word, bits: u32) -> Word {
        let (a, b) = (self.slice(a, 0, bits), self.slice(b, 0, bits));
        let sum = self.alu(Alu::Add, true, a, b);
        let (low, carry) = (self.slice(sum, 0, bits), self.slice(sum, bits, 1));
        let total = self.alu(Alu::Add, true, low, carry);
        self.slice(total, 0, bits)
    }

    fn below(&mut self, signed: bool, mut bits: usize, a: Word, b: Word) -> Bit {
        let (mut a, mut b) = (self.bits(a), self.bits(b));
        // Copies of the sign, and upper bits that both share, decide nothing.
        while signed && bits > 1 && a[bits - 1] == a[bits - 2] && b[bits - 1] == b[bits - 2] {
            bits -= 1;
        }
        if signed {
            (a[bits - 1], b[bits - 1]) = (!a[bits - 1], !b[bits - 1]);
        }
        while bits > 0 && a[bits - 1] == b[bits - 1] {
            bits -= 1;
        }
        a[bits..].fill(Bit::ZERO);
        b[bits..].fill(Bit::ZERO);
        let (a, b) = (self.word(a), self.word(b));
        match (self.range(a), self.range(b)) {
            ((_, a_max), (b_min, _)) if a_max < b_min => Bit::ONE,
            ((a_min, _), (_, b_max)) if a_min >= b_max => Bit::ZERO,
            ((min, max), _) if min == max => {
                let next = self.number(min + 1);
                !self.below(false, 64, b, next)
            }
            (_, (min, max)) if min == max && min.is_power_of_two() => {
                !self.any(self.bits(a).into_iter().skip(min.ilog2() as usize))
            }
            _ => self.flag(Atom::Below(a, b), 0),
        }
    }

    /// Whether a branch is taken.
    pub fn condition(&mut self, cond: Cond, wide: bool, left: Word, right: Word) -> Bit {
        let bits = width(wide);
        let (a, b) = (self.slice(left, 0, bits), self.slice(right, 0, bits));
        let signed = matches!(cond, Cond::Sgt | Cond::Sge | Cond::Slt | Cond::Sle);
        match cond {
            Cond::Eq => !self.differ(a, b),
            Cond::Ne => self.differ(a, b),
            Cond::Set => {
                let common = self.alu(Alu::And, true, a, b);
                self.any(self.bits(common))
            }
            Cond::Lt | Cond::Slt => self.below(signed, bits as usize, a, b),
            Cond::Ge | Cond::Sge => !self.below(signed, bits as usize, a, b),
            Cond::Gt | Cond::Sgt => self.below(signed, bits as usize, b, a),
            Cond::Le | Cond::Sle => !self.below(signed, bits as usize, b, a),
        }
    }
}

fn used_bits(max: u64) -> u32 {
    64 - max.leading_zeros()
}
