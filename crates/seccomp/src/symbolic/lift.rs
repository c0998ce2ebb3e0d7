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

struct Walk<'a> {
    model: &'a mut Model,
    insns: &'a [Insn],
    live: Vec<Places>,
    points: Vec<(usize, State)>,
    numbers: FxHashMap<(usize, State), usize>,
}

impl Model {
    /// The diagram of each filter. None may take more than half of the steps that are left, so one
    /// that blows up does not take the others with it.
    pub fn lift_all(&mut self, filters: &[Filter]) -> Vec<Id> {
        let lift = |filter| {
            let reserve = self.diagrams.steps_left / 2;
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

        let mut diagrams = vec![Id::UNKNOWN; decisions.len()];
        for (_, number, decision) in decisions.into_iter().rev() {
            diagrams[number] = match decision {
                Decision::Return(leaf) => leaf,
                Decision::Branch { yes, no, .. } if diagrams[yes] == diagrams[no] => diagrams[yes],
                Decision::Branch { test, left, right, yes, no } => {
                    let holds = self.condition(test, left, right);
                    self.diagrams.select(holds, diagrams[yes], diagrams[no])
                }
                Decision::Divide { divisor, next } => {
                    let is_zero = self.condition(Test::Equal, divisor, Term::ZERO);
                    let killed = self.leaf(Verdict::new(KILL_THREAD));
                    self.diagrams.select(is_zero, killed, diagrams[next])
                }
                Decision::Switch(word, ranges) => {
                    let ranges = ranges.iter().map(|&(start, next)| (start, diagrams[next]));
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
        is_seen && range_test(insn).is_some()
    }

    /// Follows all comparisons of A with constants from `start` on. Most of a real filter is such
    /// runs, and taking each as a whole saves building a diagram for every instruction.
    fn switch(&mut self, word: Word, start: usize, state: State) -> Option<Decision> {
        let (mut ranges, mut pending) = (Vec::new(), vec![(0, u32::MAX, start)]);
        while let Some((first, mut last, mut pc)) = pending.pop() {
            let mut followed = 0;
            loop {
                let insn = self.insns[pc];
                if let Insn::Jump(skip) = insn {
                    pc += 1 + skip as usize;
                } else if let Some((low, high, [inside, outside])) = range_test(insn) {
                    let is_inside = (low..=high).contains(&first);
                    let last_alike = match is_inside {
                        true => high,
                        false if first < low => low - 1,
                        false => u32::MAX,
                    };
                    if last_alike < last {
                        pending.push((last_alike + 1, last, pc));
                        last = last_alike;
                    }
                    pc += 1 + usize::from(if is_inside { inside } else { outside });
                } else {
                    break;
                }
                followed += 1;
            }
            self.spend(1 + followed / 32)?;
            ranges.push((first, self.point(pc, state)?));
        }
        Some(Decision::Switch(word, ranges))
    }
}

/// A jump on whether A is in a range: its ends, and the skips for inside and outside.
fn range_test(insn: Insn) -> Option<(u32, u32, [u8; 2])> {
    let Insn::Branch { test, operand: Operand::Constant(k), yes, no } = insn else { return None };
    match test {
        Test::Equal => Some((k, k, [yes, no])),
        Test::Above => Some((0, k, [no, yes])),
        Test::AtLeast => Some((k, u32::MAX, [yes, no])),
        Test::AnyBit => None,
    }
}
