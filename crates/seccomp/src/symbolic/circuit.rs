//! Arithmetic on words whose bits are diagrams.
//!
//! A bit that takes too many steps is unknown, and the others keep their meaning. So a mask can
//! still make something known of a product.

use std::array;

use super::diagram::{Diagrams, Id, Variable};
use crate::call::Word;
use crate::insn::{Operation, Test};

/// Lowest bit first.
pub type Bits = [Id; 32];

pub fn constant(value: u32) -> Bits {
    array::from_fn(|bit| Id::truth(value >> bit & 1 == 1))
}

impl Diagrams {
    pub fn word_bits(&mut self, word: Word) -> Bits {
        array::from_fn(|bit| self.variable(Variable::of(word, bit as u32)))
    }

    pub fn compute(&mut self, operation: Operation, left: &Bits, right: &Bits) -> Bits {
        match operation {
            Operation::And => array::from_fn(|bit| self.and(left[bit], right[bit])),
            Operation::Or => array::from_fn(|bit| self.or(left[bit], right[bit])),
            Operation::Xor => array::from_fn(|bit| self.xor(left[bit], right[bit])),
            Operation::Lsh => self.shift(left, right, |bit, by| bit.wrapping_sub(by)),
            Operation::Rsh => self.shift(left, right, |bit, by| bit + by),
            Operation::Add => self.add(left, right, Id::FALSE),
            Operation::Sub => self.subtract(left, right),
            // These are slow even where all their gates are trivial.
            Operation::Mul | Operation::Div if !self.spend(256) => [Id::UNKNOWN; 32],
            Operation::Mul => self.multiply(left, right),
            Operation::Div => self.divide(left, right),
        }
    }

    pub fn compare(&mut self, test: Test, left: &Bits, right: &Bits) -> Id {
        let start = Id::truth(matches!(test, Test::Equal | Test::AtLeast));
        left.iter().zip(right).fold(start, |lower, (&left, &right)| {
            // What the answer is so far, if the left bit is set and if it is clear.
            let [set, clear] = match test {
                Test::Equal => [[lower, Id::FALSE], [Id::FALSE, lower]],
                Test::Above | Test::AtLeast => [[lower, Id::TRUE], [Id::FALSE, lower]],
                Test::AnyBit => [[Id::TRUE, lower], [lower, lower]],
            }
            .map(|[yes, no]| self.select(right, yes, no));
            self.select(left, set, clear)
        })
    }

    fn choose(&mut self, condition: Id, yes: &Bits, no: &Bits) -> Bits {
        array::from_fn(|bit| self.select(condition, yes[bit], no[bit]))
    }

    /// Only the low five bits of the distance count.
    fn shift(&mut self, value: &Bits, distance: &Bits, origin: fn(usize, usize) -> usize) -> Bits {
        (0..5).fold(*value, |value, stage| {
            let moved = |bit| value.get(origin(bit, 1 << stage)).copied().unwrap_or(Id::FALSE);
            self.choose(distance[stage], &array::from_fn(moved), &value)
        })
    }

    fn add(&mut self, left: &Bits, right: &Bits, mut carry: Id) -> Bits {
        array::from_fn(|bit| {
            let differ = self.xor(left[bit], right[bit]);
            let sum = self.xor(differ, carry);
            carry = self.select(differ, carry, left[bit]);
            sum
        })
    }

    fn subtract(&mut self, left: &Bits, right: &Bits) -> Bits {
        let inverse = right.map(|bit| self.not(bit));
        self.add(left, &inverse, Id::TRUE)
    }

    fn multiply(&mut self, left: &Bits, right: &Bits) -> Bits {
        (0..32).filter(|&place| right[place] != Id::FALSE).fold(constant(0), |sum, place| {
            let row = array::from_fn(|bit| match bit.checked_sub(place) {
                Some(origin) => self.and(right[place], left[origin]),
                None => Id::FALSE,
            });
            self.add(&sum, &row, Id::FALSE)
        })
    }

    /// Long division. The remainder never exceeds the bits brought down, so it cannot overflow.
    fn divide(&mut self, dividend: &Bits, divisor: &Bits) -> Bits {
        let (mut quotient, mut remainder) = (constant(0), constant(0));
        for bit in (0..32).rev() {
            remainder.rotate_right(1);
            remainder[0] = dividend[bit];
            quotient[bit] = self.compare(Test::AtLeast, &remainder, divisor);
            let reduced = self.subtract(&remainder, divisor);
            remainder = self.choose(quotient[bit], &reduced, &remainder);
        }
        quotient
    }
}
