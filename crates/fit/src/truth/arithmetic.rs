//! What arithmetic makes of sums, and what a test tells of them.

use ebpf_ir::{AluOp, Condition, Reg, Relation, Size, SwapOrder, Width};

use super::range::Range;
use super::state::State;
use super::sum::{Atom, Meaning, Sum};

/// Offsets within these bounds do not carry a pointer round the end of the address space.
const SANE_OFFSETS: (i64, i64) = (-1 << 16, 1 << 33);

impl State {
    /// The lowest bits of a sum, as a number.
    pub(super) fn low(&mut self, sum: &Sum, bits: u32, is_signed: bool) -> Sum {
        let all = Range::of_bits(bits, is_signed);
        let fits = |state: &State, sum: &Sum| state.range(sum).is_within(all.min, all.max);
        if bits == 64 || fits(self, sum) {
            return sum.clone();
        }
        let range = self.range(sum).truncated(bits, is_signed);
        let of = self.congruent(sum, bits);
        for wraps in [0, 1 << bits, -1 << bits] {
            if fits(self, &of.plus(wraps)) {
                return of.plus(wraps);
            }
        }
        // The same bits, give or take a constant, may have been tested.
        let shifted = |&atom: &Atom| match &*self.atoms.meaning(atom) {
            Meaning::Low { of: other, bits: own, .. }
                if *own == bits && other.terms() == of.terms() =>
            {
                let distance =
                    of.constant.wrapping_sub(other.constant) << (64 - bits) >> (64 - bits);
                Some(Sum::from(atom).plus(distance)).filter(|sum| fits(self, sum))
            }
            _ => None,
        };
        if let Some(known) = self
            .ranges
            .keys()
            .filter_map(shifted)
            .min_by_key(|it| self.range(it).max.abs_diff(self.range(it).min))
        {
            return known;
        }
        self.has_escaped |= self.atoms.is_local(&of);
        let range = range.meet(self.range(&of).truncated(bits, is_signed)).unwrap_or(range);
        self.atom(Meaning::Low { of, bits, is_signed }, range)
    }

    /// Clears the upper half of a register.
    pub fn narrow(&mut self, reg: Reg) {
        self.regs[reg.index()] = self.reg(reg).cloned().map(|value| self.low(&value, 32, false));
    }

    /// For a number of 32 bits, the sum nearest to zero that has the same lowest bits. That of an `int`
    /// which is -1 or an index has a narrow range, where the number itself has not.
    pub fn unwrapped(&self, sum: &Sum) -> Option<Sum> {
        let magnitude =
            |sum: &Sum| self.range(sum).min.unsigned_abs().max(self.range(sum).max.unsigned_abs());
        let is_narrow = self.atoms.is_number(sum) && self.range(sum).is_within(0, u32::MAX.into());
        [sum.clone(), self.congruent(sum, 32)]
            .into_iter()
            .min_by_key(magnitude)
            .filter(|it| is_narrow && self.atoms.is_number(it))
    }

    /// The one spelling of the sums whose lowest bits are those of `sum`.
    pub(super) fn congruent(&self, sum: &Sum, bits: u32) -> Sum {
        let inner = |atom: Atom| match &*self.atoms.meaning(atom) {
            Meaning::Low { of, bits: own, .. } if *own >= bits => Some(of.clone()),
            _ => None,
        };
        sum.replacing(inner).map(|factor| factor << (64 - bits) >> (64 - bits))
    }

    /// The result of an operation.
    pub(super) fn compute(&mut self, op: AluOp, width: Width, left: &Sum, right: &Sum) -> Sum {
        let [left, right] = [left, right].map(|operand| match operand.as_constant() {
            None if self.atoms.is_number(operand) => self.low(operand, width.bits(), false),
            _ => operand.clone(),
        });
        let result = self.compute_wide(op, width, &left, &right);
        self.low(&result, width.bits(), false)
    }

    /// A sum whose lowest bits are the result.
    fn compute_wide(&mut self, op: AluOp, width: Width, left: &Sum, right: &Sum) -> Sum {
        let (bits, known) = (width.bits(), right.as_constant().map(|it| width.signed(it as u64)));
        let count = known.map(|count| count as u32 & (bits - 1));
        match (op, known, count) {
            (AluOp::Mov, ..) => return right.clone(),
            (AluOp::Add, ..) => return left.plus(right),
            (AluOp::Sub, ..) => return left.minus(right),
            (AluOp::Mul, Some(factor), _) => return left.times(factor),
            (AluOp::Mul, ..) if let Some(factor) = left.as_constant() => {
                return right.times(factor);
            }
            (AluOp::Lsh, _, Some(count)) => return left.times(1 << count),
            (AluOp::Xor, Some(-1), _) => return Sum::from(-1).minus(left),
            (AluOp::Rsh | AluOp::Arsh, _, Some(count)) if count > 0 => {
                let cut = left.map(|factor| factor >> count);
                if cut.times(1 << count) == *left {
                    return self.low(&cut, bits - count, op == AluOp::Arsh);
                }
            }
            (AluOp::And, Some(mask), _)
                if mask > 0 && mask & mask.wrapping_add(1) == 0 && mask < 1 << 62 =>
            {
                return self.low(left, mask.count_ones(), false);
            }
            _ => {}
        }
        let is_signed = matches!(op, AluOp::Arsh | AluOp::SignedDiv | AluOp::SignedMod);
        let (left, right) = (self.low(left, bits, is_signed), self.low(right, bits, is_signed));
        let (left_range, right_range) = (self.range(&left), self.range(&right));
        let (ones, right_ones) = (self.possible_ones(&left), self.possible_ones(&right));
        match op {
            AluOp::And if right.as_constant().is_some_and(|mask| ones & !mask as u64 == 0) => left,
            AluOp::Or | AluOp::Xor if ones & right_ones == 0 => left.plus(right),
            _ => {
                self.has_escaped |= self.atoms.is_local(&left) || self.atoms.is_local(&right);
                let range = left_range.apply(op, width, right_range);
                let range = if width == Width::W32 { range.truncated(32, false) } else { range };
                match left.as_constant().and(right.as_constant()) {
                    Some(_) => range.min.into(),
                    None => {
                        let division = self.as_division(op, width, &left, &right);
                        let result = self.atom(Meaning::Computed(op, width, left, right), range);
                        if let Some((dividend, divisor)) = division {
                            self.note(
                                &dividend.plus_times(&result, -divisor),
                                Range::between(0, divisor - 1),
                            );
                        }
                        result
                    }
                }
            }
        }
    }

    /// The dividend and the divisor, if this divides by a constant. Compilers also do that by
    /// multiplying and shifting, and take a remainder by subtracting.
    fn as_division(&self, op: AluOp, width: Width, left: &Sum, right: &Sum) -> Option<(Sum, i64)> {
        let constant = right.as_constant().filter(|&it| it > 0)?;
        if op == AluOp::Div {
            return Some((left.clone(), constant));
        }
        let factor = left
            .terms()
            .iter()
            .map(|term| term.1)
            .min()
            .filter(|&it| it > 1 && op == AluOp::Rsh && constant < width.bits().into())?;
        let dividend = left.map(|it| it / factor);
        let (range, power, factor) = (self.range(&dividend), 1i128 << constant, i128::from(factor));
        let divisor = (power + factor - 1) / factor;
        let is_exact = dividend.times(factor as i64) == *left
            && range.min >= 0
            && i128::from(range.max) * factor <= u64::MAX.into()
            && (divisor * factor - power) * i128::from(range.max) < power;
        is_exact.then_some((dividend, divisor.try_into().ok()?))
    }

    /// The bits that may be one in a sum. A frame is aligned to eight bytes.
    pub fn possible_ones(&self, sum: &Sum) -> u64 {
        match self.pointer(sum) {
            Some((base, offset)) if *self.atoms.meaning(base) == Meaning::Frame => {
                !7 | offset.possible_ones()
            }
            _ => self.range(sum).possible_ones(),
        }
    }

    pub(super) fn swap(&mut self, order: SwapOrder, size: Size, sum: &Sum) -> Sum {
        if let Some(Meaning::Swapped(own_order, own_size, of)) =
            sum.as_atom().map(|atom| self.atoms.meaning(atom)).as_deref()
            && (*own_order, *own_size) == (order, size)
        {
            return self.low(of, size.bits(), false);
        }
        self.has_escaped |= self.atoms.is_local(sum);
        self.atom(Meaning::Swapped(order, size, sum.clone()), Range::of_bits(size.bits(), false))
    }

    /// The two numbers that a test compares. Those of pointers into the same memory are their offsets.
    pub(super) fn sides(&mut self, condition: Condition) -> Option<(Sum, Sum, Relation)> {
        let Condition { relation, width, left, right } = condition;
        let (left, right) = (self.reg(left)?.clone(), self.operand(right)?);
        if let (Some((base, left)), Some((other, right))) =
            (self.atoms.split(&left), self.atoms.split(&right))
            && base == other
            && (width == Width::W64 || matches!(relation, Relation::Eq | Relation::Ne))
        {
            let [left, right] = [left, right].map(|offset| self.low(&offset, width.bits(), false));
            // What may be null has no room below it.
            let lowest = if matches!(*self.atoms.meaning(base), Meaning::Frame | Meaning::Packet) {
                SANE_OFFSETS.0
            } else {
                0
            };
            let are_sane =
                [&left, &right].iter().all(|it| self.range(it).is_within(lowest, SANE_OFFSETS.1));
            return match relation {
                Relation::Eq | Relation::Ne => Some((left, right, relation)),
                _ if relation == Relation::Overlaps || relation.is_signed() || !are_sane => None,
                _ => Some((left, right, signed(relation))),
            };
        }
        let has_escaped = self.has_escaped;

        let [left, right] =
            [left, right].map(|side| self.low(&side, width.bits(), relation.is_signed()));
        self.has_escaped = has_escaped;
        Some((left, right, relation))
    }

    /// Notes that a test came out so. Fails if it cannot.
    pub(super) fn assume(&mut self, condition: Condition, outcome: bool) -> Option<()> {
        let Some((left, right, relation)) = self.sides(condition) else { return Some(()) };
        let Some(relation) = (if outcome { Some(relation) } else { relation.negated() }) else {
            return Some(());
        };
        use Relation::*;
        let (small, large, relation) = match relation {
            Gt | Ge | SignedGt | SignedGe => (&right, &left, relation.swapped()),
            _ => (&left, &right, relation),
        };
        let (low, high, difference) = (self.range(small), self.range(large), small.minus(large));
        match relation {
            Eq => {
                self.learn_deeply(small, high)?;
                self.learn_deeply(large, low)?;
                self.learn(&difference, Range::constant(0))?;
            }
            Ne if right.as_constant() == Some(0)
                && left.as_atom().is_some()
                && self.atoms.split(&left).is_some() =>
            {
                self.atom(non_null(&left), Range::constant(1));
            }
            Ne => {
                for (sum, value) in [(small, high), (large, low), (&difference, Range::constant(0))]
                {
                    let (range, Some(value)) = (self.range(sum), value.as_constant()) else {
                        continue;
                    };
                    if range.min == value {
                        self.learn_deeply(sum, range.clipped(value.checked_add(1)?, i64::MAX)?)?;
                    } else if range.max == value {
                        self.learn_deeply(sum, range.clipped(i64::MIN, value.checked_sub(1)?)?)?;
                    }
                }
            }
            Lt | Le | SignedLt | SignedLe if relation.is_signed() || high.min >= 0 => {
                let (gap, least) = (
                    i64::from(matches!(relation, Lt | SignedLt)),
                    if relation.is_signed() { i64::MIN } else { 0 },
                );
                let low = low.clipped(least, high.max.checked_sub(gap)?)?;
                let high = high.clipped(low.min + gap, i64::MAX)?;
                self.learn_deeply(small, low)?;
                self.learn_deeply(large, high)?;
                if low.is_modest() && high.is_modest() {
                    self.learn(&difference, Range::between(low.min - high.max, -gap))?;
                }
            }
            // Only a negative number is above a negative one.
            Lt | Le if low.max < 0 => {
                self.learn_deeply(large, high.clipped(low.min + i64::from(relation == Lt), -1)?)?;
            }
            _ => {}
        }
        self.unwrap_values();
        Some(())
    }

    /// Whether the memory that starts at `base` is sure to be there.
    pub fn is_non_null(&self, base: Atom) -> bool {
        let is_tested = self.ranges.contains_key(&self.atoms.get(non_null(&base.into())));
        is_tested || !matches!(*self.atoms.meaning(base), Meaning::Memory(_) | Meaning::Argument(_))
    }

    /// Like [`State::learn`], and draws conclusions for what the sum is the lowest bits of.
    fn learn_deeply(&mut self, sum: &Sum, range: Range) -> Option<()> {
        self.learn(sum, range)?;
        let &[(atom, _)] = sum.terms() else { return Some(()) };
        let Meaning::Low { of, bits, .. } = &*self.atoms.meaning(atom) else { return Some(()) };
        let (low, whole) = (self.range(&atom.into()), self.range(of));
        if *bits <= 32 && whole.is_within(-2 << bits, 2 << bits) {
            let candidates =
                (-3..=3).filter_map(|wraps| low.plus(Range::constant(wraps << bits)).meet(whole));
            self.learn(of, candidates.reduce(Range::hull)?)?;
        }
        Some(())
    }

    /// Respells the values that are now known to have lost no bits.
    fn unwrap_values(&mut self) {
        for index in 0..self.regs.len() {
            let Some(atom) = self.regs[index].as_ref().and_then(Sum::as_atom) else { continue };
            if let Meaning::Low { of, bits, is_signed } = &*self.atoms.meaning(atom)
                && Range::of_bits(*bits, *is_signed).contains(self.range(of))
            {
                self.note(of, self.range(&atom.into()));
                self.regs[index] = Some(of.clone());
            }
        }
    }
}

/// An atom that has a range only where a pointer has been found not to be null.
fn non_null(pointer: &Sum) -> Meaning {
    Meaning::Computed(AluOp::Mov, Width::W64, pointer.clone(), Sum::default())
}

fn signed(relation: Relation) -> Relation {
    match relation {
        Relation::Gt => Relation::SignedGt,
        Relation::Ge => Relation::SignedGe,
        Relation::Lt => Relation::SignedLt,
        Relation::Le => Relation::SignedLe,
        _ => relation,
    }
}
