//! From a filter's code to its diagram.
//!
//! A forward walk runs the code on terms, and makes a point of each instruction and state that a
//! jump reaches. A backward pass then builds the diagram of each point from those that follow it.

use rustc_hash::FxHashMap;

use super::term::{Expression, Term};
use super::{Id, Model, Precision};
use crate::call::{Word, Words};
use crate::filter::{Filter, Place, Places};
use crate::insn::{Insn, Operand, Operation, Register, Source, Test};
use crate::switch::{RangeTest, Switch};
use crate::verdict::{KILL_THREAD, Verdict};

/// What a point or a new term costs in steps, which reflects its memory.
const RECORD_STEPS: usize = 8;

type State = [Term; Place::COUNT];

/// How the code from a point on decides. The numbers are those of other points.
enum Decision {
    Return(Id),
    Branch {
        test: Test,
        left: Term,
        right: Term,
        yes: usize,
        no: usize,
    },
    /// A division, which returns if its divisor is 0.
    Divide {
        divisor: Term,
        next: usize,
    },
    /// A run of comparisons of one word with constants: where each range starts, and what follows.
    Switch(Word, Vec<(u32, usize)>),
}

/// The value that each word has on every path to a point, if it has one, in the order of their ranks.
type Known = [Option<u32>; Word::COUNT];

struct Walk<'a> {
    model: &'a mut Model,
    insns: &'a [Insn],
    live: Vec<Places>,
    points: Vec<(usize, State)>,
    numbers: FxHashMap<(usize, State), usize>,
}

impl Model {
    /// The diagram of each filter. None may take more than half of the steps that are left, so one
    /// that blows up does not take the others with it. One alone may take them all.
    pub fn lift_all(&mut self, filters: &[Filter]) -> Vec<Id> {
        let lift = |filter| {
            let reserve = if filters.len() == 1 { 0 } else { self.diagrams.steps_left / 2 };
            self.diagrams.steps_left -= reserve;
            let diagram = self.lift(filter).unwrap_or(Id::UNKNOWN);
            self.diagrams.steps_left += reserve;
            diagram
        };
        filters.iter().map(lift).collect()
    }

    /// The diagram of a stack, oldest filter first.
    pub fn lift_stack(&mut self, filters: &[Filter]) -> Id {
        let diagrams = self.lift_all(filters);
        self.stack(&diagrams)
    }

    fn lift(&mut self, filter: &Filter) -> Option<Id> {
        let mut walk = Walk {
            model: self,
            insns: &filter.insns,
            live: filter.liveness(),
            points: Vec::new(),
            numbers: FxHashMap::default(),
        };
        walk.point(0, [Term::ZERO; Place::COUNT])?;
        let mut decisions = Vec::new();
        while let Some(&(pc, state)) = walk.points.get(decisions.len()) {
            decisions.push((pc, decisions.len(), walk.decide(pc, state)?));
        }
        decisions.sort_unstable_by_key(|&(pc, number, _)| (pc, number));

        let known = known_at_points(&decisions);
        let mut diagrams = vec![Id::UNKNOWN; decisions.len()];
        for (_, number, decision) in decisions.into_iter().rev() {
            // A rule for one value of a word need not meet the later rules for all others.
            let after = |model: &Model, next: usize| {
                let words = (0..).zip(known[number].unwrap_or_default());
                words.fold(diagrams[next], |id, (rank, value)| {
                    value.map_or(id, |value| model.diagrams.given(id, Word::of_rank(rank), value))
                })
            };
            diagrams[number] = match decision {
                Decision::Return(leaf) => leaf,
                Decision::Branch { yes, no, .. } if diagrams[yes] == diagrams[no] => diagrams[yes],
                Decision::Branch { test, left, right, yes, no } => {
                    let holds = self.condition(test, left, right);
                    self.diagrams.select(holds, after(self, yes), after(self, no))
                }
                Decision::Divide { divisor, next } => {
                    let is_zero = self.condition(Test::Equal, divisor, Term::ZERO);
                    let killed = self.leaf(Verdict::new(KILL_THREAD));
                    self.diagrams.select(is_zero, killed, diagrams[next])
                }
                Decision::Switch(word, ranges) => {
                    let ranges = ranges.iter().map(|&(start, next)| (start, after(self, next)));
                    let mut ranges: Vec<_> = ranges.collect();
                    ranges.dedup_by_key(|&mut (_, diagram)| diagram);
                    self.diagrams.ranges(word, &ranges)
                }
            };
            self.diagrams.spend(1).then_some(())?;
        }
        Some(diagrams[0])
    }
}

/// What is known at each point. `decisions` are in the order of the code, with their points.
fn known_at_points(decisions: &[(usize, usize, Decision)]) -> Vec<Option<Known>> {
    let mut known = vec![None::<Known>; decisions.len()];
    for (_, number, decision) in decisions {
        let here = known[*number].unwrap_or_default();
        let mut reach = |next: usize, new: Known| {
            let old = known[next].unwrap_or(new);
            known[next] =
                Some(std::array::from_fn(|word| new[word].filter(|_| old[word] == new[word])));
        };
        match *decision {
            Decision::Return(_) => {}
            Decision::Branch { yes, no, .. } => {
                [yes, no].into_iter().for_each(|to| reach(to, here))
            }
            Decision::Divide { next, .. } => reach(next, here),
            Decision::Switch(word, ref ranges) => {
                let lasts = ranges.iter().skip(1).map(|&(next, _)| next - 1).chain([u32::MAX]);
                for (&(first, next), last) in ranges.iter().zip(lasts) {
                    let mut there = here;
                    if first == last {
                        there[word.rank() as usize].get_or_insert(first);
                    }
                    reach(next, there);
                }
            }
        }
    }
    known
}

impl Walk<'_> {
    fn spend(&mut self, steps: usize) -> Option<()> {
        self.model.diagrams.spend(steps).then_some(())
    }

    /// Values that no longer matter are forgotten, so that paths which differ only in them meet.
    fn point(&mut self, pc: usize, state: State) -> Option<usize> {
        let kept =
            |place| if self.live[pc].contains(Place(place)) { state[place] } else { Term::ZERO };
        let (point, count) = ((pc, std::array::from_fn(kept)), self.points.len());
        let number = *self.numbers.entry(point).or_insert(count);
        if number == count {
            self.points.push(point);
            self.spend(RECORD_STEPS)?;
        }
        Some(number)
    }

    fn decide(&mut self, mut pc: usize, mut state: State) -> Option<Decision> {
        let [a, x] = [Register::A, Register::X].map(|register| Place::register(register).0);
        loop {
            let insn = self.insns[pc];
            self.spend(if matches!(insn, Insn::Compute(..) | Insn::Negate) {
                RECORD_STEPS
            } else {
                1
            })?;
            let terms = &mut self.model.terms;
            let mut term_of = |operand| match operand {
                Operand::Constant(k) => terms.constant(k),
                Operand::X => state[x],
            };
            match insn {
                Insn::Load(to, source) => {
                    state[Place::register(to).0] = match source {
                        Source::Constant(k) => terms.constant(k),
                        Source::Word(word) => terms.word(word),
                        Source::Scratch(slot) => state[Place::scratch(slot).0],
                        Source::Length => terms.constant(Word::BYTES),
                        Source::Other => state[if to == Register::A { x } else { a }],
                    }
                }
                Insn::Store(from, slot) => {
                    state[Place::scratch(slot).0] = state[Place::register(from).0];
                }
                Insn::Compute(operation, operand) => {
                    let right = term_of(operand);
                    state[a] = terms.binary(operation, state[a], right);
                    if (operation, operand) == (Operation::Div, Operand::X) {
                        let next = self.point(pc + 1, state)?;
                        return Some(Decision::Divide { divisor: right, next });
                    }
                }
                Insn::Negate => state[a] = terms.binary(Operation::Sub, Term::ZERO, state[a]),
                Insn::Jump(skip) => pc += skip as usize,
                Insn::Branch { test, operand, yes, no } => {
                    let (left, right) = (state[a], term_of(operand));
                    match (terms.expression(left), terms.value(right)) {
                        (Expression::Constant(left), Some(right)) => {
                            pc += usize::from(if test.holds(left, right) { yes } else { no });
                        }
                        (Expression::Word(word), _) if self.starts_switch(word, insn) => {
                            return self.switch(word, pc, state);
                        }
                        _ => {
                            let yes = self.point(pc + 1 + usize::from(yes), state)?;
                            let no = self.point(pc + 1 + usize::from(no), state)?;
                            return Some(Decision::Branch { test, left, right, yes, no });
                        }
                    }
                }
                Insn::Return(value) => {
                    return Some(Decision::Return(self.model.leaf(Verdict::new(value))));
                }
                Insn::ReturnA => {
                    return Some(Decision::Return(match terms.value(state[a]) {
                        Some(value) => self.model.leaf(Verdict::new(value)),
                        None => Id::leaf(state[a]),
                    }));
                }
            }
            pc += 1;
        }
    }

    fn starts_switch(&self, word: Word, insn: Insn) -> bool {
        let is_seen = self.model.precision == Precision::Bits || Words::of(word).only_dispatch();
        is_seen && RangeTest::of(insn).is_some()
    }

    /// Follows all comparisons of A with constants from `start` on. Most of a real filter is such
    /// runs, and taking each as a whole saves building a diagram for every instruction.
    fn switch(&mut self, word: Word, start: usize, state: State) -> Option<Decision> {
        let Switch { exits, length } = Switch::at(self.insns, start);
        self.spend(length + exits.len())?;
        let ranges = exits.into_iter().map(|(first, pc)| Some((first, self.point(pc, state)?)));
        Some(Decision::Switch(word, ranges.collect::<Option<_>>()?))
    }
}
