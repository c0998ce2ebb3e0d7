//! The general path: filters run one after another, and the verdict so far waits in scratch memory.
//!
//! It is kept with its sign bit flipped, so that an unsigned test ranks it.

use std::cmp::min_by_key;

use super::graph::{Graph, Label};
use super::search::{Chain, Range, search};
use super::tailor::Tailored;
use crate::filter::{Filter, Place, Places};
use crate::insn::Register::{A, X};
use crate::insn::{Insn, Operand, Operation, Source, Test};
use crate::limits::SCRATCH_WORDS;
use crate::switch::Switch;
use crate::verdict::{ACTION, KILL_THREAD, SIGN, Verdict};

const VERDICT_SLOT: u8 = SCRATCH_WORDS as u8 - 1;
/// Free once a filter has returned.
const SPARE_SLOT: u8 = 0;
/// Stands, among a filter's own scratch words, for the one that keeps A while a divisor is checked.
const DIVIDEND: usize = SCRATCH_WORDS;

const FLIP_SIGN: Insn = Insn::Compute(Operation::Xor, Operand::Constant(SIGN));
const LOAD_VERDICT: Insn = Insn::Load(A, Source::Scratch(VERDICT_SLOT));
const STORE_VERDICT: Insn = Insn::Store(A, VERDICT_SLOT);

/// The code for `filters`, oldest first, or the position of one that leaves no scratch word free.
pub fn concatenate(graph: &mut Graph, filters: &[Tailored], chain: Chain) -> Result<Label, usize> {
    let end = graph.exit(Insn::ReturnA);
    let end = graph.sequence(&[LOAD_VERDICT, FLIP_SIGN], end);
    filters.iter().enumerate().try_rfold(end, |next, (position, filter)| {
        Member { graph, is_first: position == 0, next, chain }.copy(filter).ok_or(position)
    })
}

struct Member<'a> {
    graph: &'a mut Graph,
    /// There is no verdict yet.
    is_first: bool,
    next: Label,
    chain: Chain,
}

impl Member<'_> {
    fn copy(&mut self, Tailored { filter, lists }: &Tailored) -> Option<Label> {
        let live = filter.liveness();
        let slots = assign_slots(filter, &live, SCRATCH_WORDS - usize::from(!self.is_first))?;
        let mut labels = vec![self.next; filter.size()];
        for (pc, &insn) in filter.insns.iter().enumerate().rev() {
            let after = |skip: usize| labels[pc + 1 + skip];
            labels[pc] = match insn {
                Insn::Return(value) => self.give(Verdict::new(value)),
                Insn::ReturnA => self.give_a(),
                Insn::Jump(skip) => after(skip as usize),
                Insn::Branch { test, operand, yes, no } => {
                    self.graph.branch(test, operand, after(yes.into()), after(no.into()))
                }
                Insn::Store(_, slot) if !live[pc + 1].contains(Place::scratch(slot)) => after(0),
                Insn::Store(from, slot) => {
                    self.graph.sequence(&[Insn::Store(from, slots[usize::from(slot)])], after(0))
                }
                Insn::Load(to, _) if !live[pc + 1].contains(Place::register(to)) => after(0),
                Insn::Load(to, Source::Scratch(slot)) => {
                    let load = Insn::Load(to, Source::Scratch(slots[usize::from(slot)]));
                    self.graph.sequence(&[load], after(0))
                }
                Insn::Compute(Operation::Div, Operand::X) => self.divide(slots[DIVIDEND], after(0)),
                _ => self.graph.sequence(&[insn], after(0)),
            };
            if let Ok(list) = lists.binary_search_by_key(&pc, |&(start, _)| start) {
                let searched = self.search(&lists[list].1, &labels);
                labels[pc] = min_by_key(labels[pc], searched, |&label| self.graph.height(label));
            }
        }
        // Each filter expects to start with zeros.
        let stale = [A, X].into_iter().filter(|&to| live[0].contains(Place::register(to)));
        let resets: Vec<_> = stale.map(|to| Insn::Load(to, Source::Constant(0))).collect();
        Some(self.graph.sequence(&resets, labels[0]))
    }

    /// A search that does what a run of comparisons does.
    fn search(&mut self, switch: &Switch, labels: &[Label]) -> Label {
        let mut exits = Vec::from_iter(switch.exits.iter().map(|&(first, pc)| (first, labels[pc])));
        exits.dedup_by_key(|&mut (_, target)| target);
        let lasts = exits.iter().skip(1).map(|&(next, _)| next - 1).chain([u32::MAX]);
        let range = |(&(first, target), last)| Range { first, last, target };
        search(self.graph, &Vec::from_iter(exits.iter().zip(lasts).map(range)), self.chain).0
    }

    /// Dividing by 0 would end the whole program, and a later filter may have a stronger verdict.
    fn divide(&mut self, slot: u8, then: Label) -> Label {
        let division =
            [Insn::Load(A, Source::Scratch(slot)), Insn::Compute(Operation::Div, Operand::X)];
        let (killed, divided) =
            (self.give(Verdict::new(KILL_THREAD)), self.graph.sequence(&division, then));
        let check = self.graph.branch(Test::Equal, Operand::Constant(0), killed, divided);
        self.graph.sequence(&[Insn::Store(A, slot), Insn::Load(A, Source::Other)], check)
    }

    fn give(&mut self, verdict: Verdict) -> Label {
        if verdict == Verdict::ALLOW && !self.is_first {
            return self.next;
        }
        let value = Insn::Load(A, Source::Constant(verdict.value() ^ SIGN));
        let wins = self.graph.sequence(&[value, STORE_VERDICT], self.next);
        if self.is_first || verdict.rank() == 0 {
            return wins;
        }
        let ranks =
            self.graph.branch(Test::AtLeast, Operand::Constant(verdict.rank()), wins, self.next);
        self.graph.sequence(&[LOAD_VERDICT], ranks)
    }

    fn give_a(&mut self) -> Label {
        if self.is_first {
            return self.graph.sequence(&[FLIP_SIGN, STORE_VERDICT], self.next);
        }
        let reload = Insn::Load(A, Source::Scratch(SPARE_SLOT));
        let wins = self.graph.sequence(&[reload, STORE_VERDICT], self.next);
        let ranks = self.graph.branch(Test::Above, Operand::X, self.next, wins);
        let prepare = [
            FLIP_SIGN,
            Insn::Store(A, SPARE_SLOT),
            Insn::Compute(Operation::And, Operand::Constant(ACTION)),
            Insn::Load(X, Source::Scratch(VERDICT_SLOT)),
        ];
        self.graph.sequence(&prepare, ranks)
    }
}

/// Moves a filter's scratch words into the first `available`. Those that never matter at the same
/// time may share one.
fn assign_slots(filter: &Filter, live: &[Places], available: usize) -> Option<[u8; DIVIDEND + 1]> {
    let mut conflicts = [0u32; DIVIDEND + 1];
    for (pc, &insn) in filter.insns.iter().enumerate() {
        let written = match insn {
            Insn::Store(_, slot) if live[pc + 1].contains(Place::scratch(slot)) => slot.into(),
            Insn::Compute(Operation::Div, Operand::X) => DIVIDEND,
            _ => continue,
        };
        conflicts[written] |= u32::from(live[pc + 1].scratch());
    }
    let mut slots = [0; DIVIDEND + 1];
    for own in 0..slots.len() {
        let clashes = |other: usize| (conflicts[own] >> other | conflicts[other] >> own) & 1 == 1;
        let is_free = |&slot: &u8| (0..own).all(|other| slots[other] != slot || !clashes(other));
        slots[own] = (0..available as u8).find(is_free)?;
    }
    Some(slots)
}
