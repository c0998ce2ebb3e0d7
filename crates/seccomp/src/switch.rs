//! Runs of instructions that only compare A with constants, taken as a whole.
//!
//! ```text
//! 0: jeq #5, 3, 1          0 -> 2
//! 1: jgt #8, 3, 2          5 -> 3
//! 2: ret ALLOW             6 -> 2
//! 3: ret TRAP              9 -> 3
//! ```

use std::collections::BTreeMap;

use crate::insn::{Insn, Operand, Test};

/// A jump on whether A is in a range.
#[derive(Clone, Copy)]
pub struct RangeTest {
    pub low: u32,
    pub high: u32,
    /// The skip for a value in the range.
    pub inside: u8,
    pub outside: u8,
}

impl RangeTest {
    pub fn of(insn: Insn) -> Option<RangeTest> {
        let Insn::Branch { test, operand: Operand::Constant(k), yes, no } = insn else {
            return None;
        };
        let (low, high, inside, outside) = match test {
            Test::Equal => (k, k, yes, no),
            Test::Above => (0, k, no, yes),
            Test::AtLeast => (k, u32::MAX, yes, no),
            Test::AnyBit => return None,
        };
        Some(RangeTest { low, high, inside, outside })
    }
}

/// Where a run sends each value of A.
pub struct Switch {
    /// The first value of each range, ascending from 0, and the instruction at which it leaves.
    pub exits: Vec<(u32, usize)>,
    /// How many instructions of the run some value reaches.
    pub length: usize,
}

impl Switch {
    /// Follows the run from `start`. All values that reach an instruction pass it together, so a
    /// list takes time in proportion to its length, and not to the square of that.
    pub fn at(insns: &[Insn], start: usize) -> Switch {
        let mut waiting = BTreeMap::from([(start, Values([(0, u32::MAX)].into()))]);
        let mut switch = Switch { exits: Vec::new(), length: 0 };
        while let Some((pc, mut values)) = waiting.pop_first() {
            let mut send = |skip: usize, values: Values| {
                if !values.0.is_empty() {
                    waiting.entry(pc + 1 + skip).or_default().add(values);
                }
            };
            if let Insn::Jump(skip) = insns[pc] {
                send(skip as usize, values);
            } else if let Some(RangeTest { low, high, inside, outside }) = RangeTest::of(insns[pc])
            {
                send(inside.into(), values.take(low, high));
                send(outside.into(), values);
            } else {
                switch.exits.extend(values.0.into_keys().map(|first| (first, pc)));
                continue;
            }
            switch.length += 1;
        }
        switch.exits.sort_unstable();
        switch.exits.dedup_by_key(|&mut (_, pc)| pc);
        switch
    }
}

/// Disjoint ranges, as the last value of each by its first.
#[derive(Default)]
struct Values(BTreeMap<u32, u32>);

impl Values {
    fn add(&mut self, mut other: Values) {
        if other.0.len() > self.0.len() {
            std::mem::swap(self, &mut other);
        }
        self.0.extend(other.0);
    }

    fn take(&mut self, low: u32, high: u32) -> Values {
        self.cut_before(low);
        high.checked_add(1).into_iter().for_each(|next| self.cut_before(next));
        let mut taken = Values(self.0.split_off(&low));
        if let Some(next) = high.checked_add(1) {
            self.add(Values(taken.0.split_off(&next)));
        }
        taken
    }

    fn cut_before(&mut self, value: u32) {
        if let Some((_, last)) = self.0.range_mut(..value).next_back()
            && *last >= value
        {
            let rest = std::mem::replace(last, value - 1);
            self.0.insert(value, rest);
        }
    }
}
