//! Fits a filter's own code to the general path: drops the rules for calls that never get there,
//! and finds the lists that are worth searching.

use super::search::Range;
use crate::call::Word;
use crate::filter::Filter;
use crate::insn::{Insn, Operand, Operation, Register, Source};
use crate::switch::{RangeTest, Switch};

/// A shorter run of comparisons is copied as it is.
const LONG_LIST: usize = 16;

/// Runs may overlap. Together they may cover a filter this many times.
const OVERLAP: usize = 2;

/// What A holds on every path to an instruction, from the most that can be known to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    Number,
    /// Some bits of a word. A diagram sees through any comparison of those with a constant, so
    /// other comparisons can take their place without losing the proof.
    Bits,
    Anything,
}

/// A filter for the general path to run.
pub struct Tailored {
    pub filter: Filter,
    /// The long runs of comparisons, each with its first instruction, in order.
    pub lists: Vec<(usize, Switch)>,
}

impl Tailored {
    pub fn as_it_is(filter: &Filter) -> Tailored {
        Tailored { filter: filter.clone(), lists: Vec::new() }
    }

    /// Agrees with `filter` on the calls whose numbers are in `numbers`, which ascend.
    pub fn new(filter: &Filter, numbers: &[Range<()>]) -> Tailored {
        let mut insns = filter.insns.clone();
        let mut held = vec![None; insns.len()];
        held[0] = Some(Held::Anything);
        // Whether an instruction is reached from outside a run of comparisons.
        let mut is_entry = vec![false; insns.len()];
        let mut starts = Vec::new();
        for (pc, insn) in insns.iter_mut().enumerate() {
            let Some(before) = held[pc] else { continue };
            if before == Held::Number
                && let Some(skip) = RangeTest::of(*insn).and_then(|test| foregone(test, numbers))
            {
                *insn = Insn::Jump(skip.into());
            }
            let compares = RangeTest::of(*insn).is_some();
            if compares && is_entry[pc] && before != Held::Anything {
                starts.push(pc);
            }
            let enters = if let Insn::Jump(_) = insn { is_entry[pc] } else { !compares };
            for next in insn.successors(pc) {
                held[next] = held[next].max(Some(held_after(*insn, before)));
                is_entry[next] |= enters;
            }
        }
        let mut allowance = OVERLAP * insns.len();
        let switches = starts.into_iter().map_while(|start| {
            let switch = Switch::at(&insns, start);
            allowance = allowance.checked_sub(switch.length)?;
            Some((start, switch))
        });
        let lists = switches.filter(|(_, switch)| switch.length >= LONG_LIST).collect();
        Tailored { filter: Filter { insns }, lists }
    }
}

fn held_after(insn: Insn, before: Held) -> Held {
    match insn {
        Insn::Load(Register::A, Source::Word(Word::NUMBER)) => Held::Number,
        Insn::Load(Register::A, Source::Word(_)) => Held::Bits,
        Insn::Compute(Operation::And | Operation::Rsh, Operand::Constant(_)) => {
            before.max(Held::Bits)
        }
        Insn::Load(Register::A, _) | Insn::Compute(..) | Insn::Negate => Held::Anything,
        _ => before,
    }
}

/// The skip of a test that goes the same way for all of `numbers`.
fn foregone(test: RangeTest, numbers: &[Range<()>]) -> Option<u8> {
    let next = numbers.get(numbers.partition_point(|range| range.last < test.low));
    if next.is_none_or(|range| range.first > test.high) {
        return Some(test.outside);
    }
    (test.low <= numbers.first()?.first && numbers.last()?.last <= test.high).then_some(test.inside)
}
