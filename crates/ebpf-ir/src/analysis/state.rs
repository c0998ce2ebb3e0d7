//! What is known at one point of a function, and how the knowledge of two paths is joined.

use std::ops::Index;
use std::rc::Rc;

use super::frame::ByteSet;
use super::{Bounds, Environment, FRAME_BYTES, Kind, Span, Value};
use crate::quirks::Quirk;
use crate::{Condition, Offset, Operand, Reg, RegSet, Relation, SectionId, Size, Width};

/// Something that gives the same value each time it is asked, until the analysis says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A field of the context.
    Context(Offset, Size),
    /// Read-only data at this offset of this section.
    ReadOnly(SectionId, u32, Size),
    /// The helper with this number.
    Helper(i32),
}

/// A comparison with an immediate, spelled so that a test and its opposite are easy to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Test {
    relation: Relation,
    width: Width,
    imm: i32,
    outcome: bool,
}

impl Test {
    /// The test that a register passes if `condition` holds.
    fn of(condition: Condition) -> Option<Test> {
        use Relation::*;
        let imm = condition.right.imm()?;
        let following = imm.checked_add(1);
        let (relation, imm, outcome) = match condition.relation {
            relation @ (Eq | Lt | SignedLt | Overlaps) => (relation, imm, true),
            relation @ (Ne | Ge | SignedGe) => (relation.negated()?, imm, false),
            relation @ (Le | Gt) => (Lt, following.filter(|&imm| imm != 0)?, relation == Le),
            relation @ (SignedLe | SignedGt) => (SignedLt, following?, relation == SignedLe),
        };
        Some(Test { relation, width: condition.width, imm, outcome })
    }
}

/// What a register is known to equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Equalities {
    /// The other registers that 64-bit moves have linked it to.
    pub copies: RegSet,
    /// The one of those that had the value first.
    pub source: Option<Reg>,
    /// The bytes of the frame that its low bytes equal.
    pub home: Option<Span>,
    pub origin: Option<Origin>,
    /// The last test against an immediate that it passed.
    pub passed: Option<Test>,
}

/// What holds at one point on every path to it.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub(super) values: [Value; Reg::COUNT],
    pub(super) equalities: [Equalities; Reg::COUNT],
    /// The values of whole stack words, sorted by word. Most blocks share this with their predecessor.
    pub(super) spills: Rc<Vec<(u8, Value)>>,
    /// The stack words that may hold a pointer.
    pub(super) pointer_words: u64,
    /// The stack words that may hold an address within the frame.
    pub(super) frame_pointer_words: u64,
    /// The stack words that the verifier may regard as a spilled register.
    pub(super) spilled_words: u64,
    /// Whether an address within the frame may have been stored outside it.
    pub(super) frame_escaped: bool,
    /// The bytes of the frame that are not sure to be zero.
    pub(super) nonzero_bytes: ByteSet,
    /// The registers of which no verifier knows more than a tnum, so that they have no range to lose.
    pub(super) only_tnums: RegSet,
    /// The registers whose values no 64-bit test has reached, nor those that they were made from.
    pub(super) untested: RegSet,
}

impl Index<Reg> for State {
    type Output = Value;

    fn index(&self, reg: Reg) -> &Value {
        &self.values[reg.index()]
    }
}

impl State {
    fn filled_with(value: Value, words: u64) -> State {
        let mut values = [value; Reg::COUNT];
        values[Reg::R10.index()] =
            Value::pointer(Kind::Frame, Bounds::constant(FRAME_BYTES.into()));
        State {
            values,
            equalities: Default::default(),
            spills: Rc::default(),
            pointer_words: words,
            frame_pointer_words: words,
            spilled_words: words,
            frame_escaped: words != 0,
            nonzero_bytes: ByteSet::ALL,
            only_tnums: RegSet::EMPTY,
            untested: RegSet::EMPTY,
        }
    }

    /// The state in which a function starts.
    pub fn entry(env: &Environment) -> State {
        let mut state = State::filled_with(State::UNSET, 0);
        for reg in RegSet::ARGUMENTS.iter() {
            let kind = if reg == Reg::R1 && env.is_entry { Kind::Context } else { Kind::Unknown };
            state.values[reg.index()] = Value::of(kind);
            state.values[reg.index()].copies = 1;
        }
        state
    }

    /// The state that stands for every other.
    pub(super) fn worst() -> State {
        let mut value = Value::of(Kind::MaybeFrame);
        value.copies = Value::MANY_COPIES;
        State::filled_with(value, u64::MAX)
    }

    /// What an unreadable register counts as. A path that reads it is rejected, so only the other paths matter.
    pub(super) const UNSET: Value = Value::of(Kind::Scalar);

    /// The value of an operand.
    pub fn operand(&self, operand: Operand) -> Value {
        match operand {
            Operand::Reg(reg) => self[reg],
            Operand::Imm(imm) => Value::constant(imm as u64),
            Operand::Core(_) => Value::of(Kind::Scalar),
        }
    }

    /// The other registers that hold the same value as `reg`, and that the verifier links to it.
    pub fn copies(&self, reg: Reg) -> RegSet {
        self.equalities[reg.index()].copies
    }

    /// The register that `reg` was copied from, if it still holds the value.
    pub fn source(&self, reg: Reg) -> Option<Reg> {
        self.equalities[reg.index()].source
    }

    /// The registers whose low bytes equal these bytes of the frame.
    pub fn holders_of(&self, bytes: Span) -> RegSet {
        RegSet::WRITABLE
            .iter()
            .filter(|reg| self.equalities[reg.index()].home == Some(bytes))
            .collect()
    }

    /// The registers that hold what `origin` would give.
    pub fn holders_from(&self, origin: Origin) -> RegSet {
        RegSet::WRITABLE
            .iter()
            .filter(|reg| self.equalities[reg.index()].origin == Some(origin))
            .collect()
    }

    /// The outcome of a test, if it is known and the verifier would learn nothing from it.
    pub fn decide(&self, condition: Condition) -> Option<bool> {
        let (left, right) = (self[condition.left], self.operand(condition.right));
        let outcome = left.bounds().compare(condition.relation, condition.width, right.bounds());
        let repeated = || {
            let (passed, asked) =
                self.equalities[condition.left.index()].passed.zip(Test::of(condition))?;
            (Test { outcome: passed.outcome, ..asked } == passed)
                .then_some(passed.outcome == asked.outcome)
        };
        outcome.filter(|_| left.is_scalar() && right.is_scalar()).or_else(repeated)
    }

    /// Learns from the outcome of a test. Only numbers and the results of lookups learn: to the verifier, other
    /// pointers that compare equal to zero are still pointers.
    pub fn assume(&mut self, condition: Condition, outcome: bool) {
        let Some(Condition { relation, width, left, right }) =
            (if outcome { Some(condition) } else { condition.negated() })
        else {
            return;
        };
        let linked =
            if self[left].copies < Value::MANY_COPIES { self.copies(left) } else { RegSet::EMPTY };
        let is_null = (relation, width, right) == (Relation::Eq, Width::W64, Operand::Imm(0))
            && self[left].is_looked_up();
        for reg in (linked | left).iter() {
            if is_null {
                self.values[reg.index()].become_null();
            }
        }
        let passed =
            Test::of(condition).map(|test| Test { outcome: test.outcome == outcome, ..test });
        self.equalities[left.index()].passed = passed.or(self.equalities[left.index()].passed);
        let mut learn = |reg: Reg, relation: Relation, other: Operand| {
            let Some(other) =
                self.operand(other).as_constant().filter(|_| self[reg].kind == Kind::Scalar)
            else {
                return;
            };
            let bounds = self[reg].bounds().assuming(relation, width, other);
            let linked = if self[reg].copies < Value::MANY_COPIES {
                self.copies(reg)
            } else {
                RegSet::EMPTY
            };
            for reg in (linked | reg).iter() {
                if self[reg].kind == Kind::Scalar {
                    self.values[reg.index()].narrow_to(bounds);
                }
            }
        };
        learn(left, relation, right);
        if let Operand::Reg(right) = right {
            learn(right, relation.swapped(), left.into());
        }
    }

    /// Like [`State::assume`], and learns only what every verifier of the target does.
    pub(super) fn follow_edge(&mut self, condition: Condition, outcome: bool, env: &Environment) {
        self.assume(condition, outcome);
        if condition.width == Width::W64 && env.has(Quirk::WideTestsWipeLowBounds) {
            for reg in self.reached_by(condition.uses()).iter() {
                let value = &mut self.values[reg.index()];
                if value.is_scalar() {
                    value.narrow_to(value.bounds().tnum());
                }
            }
        }
    }

    /// Forgets what the verifier may forget at a `may_goto` or an iterator, where it widens numbers that vary.
    pub fn forget_ranges(&mut self) {
        for (value, equalities) in self.values.iter_mut().zip(&mut self.equalities) {
            value.forget_range();
            *equalities = Equalities { origin: equalities.origin, ..Equalities::default() };
        }
        Rc::make_mut(&mut self.spills).iter_mut().for_each(|(_, value)| value.forget_range());
    }

    /// The registers that a test of `tested` may teach the verifier about.
    fn reached_by(&self, tested: RegSet) -> RegSet {
        if !tested.iter().any(|reg| self[reg].is_linked()) {
            return tested;
        }
        tested | RegSet::WRITABLE.iter().filter(|&reg| self[reg].is_linked()).collect::<RegSet>()
    }

    /// Moves past what a test does on both of its edges.
    pub(super) fn test(&mut self, condition: Condition) {
        let tested = condition.uses();
        let reached = self.reached_by(tested);
        self.only_tnums = self.only_tnums - reached;
        if condition.width == Width::W64 {
            self.untested = self.untested - reached;
        }
        let sums: RegSet = tested.iter().filter(|&reg| self[reg].is_linked_sum).collect();
        if !sums.is_empty() {
            self.forget_linked_ranges(sums);
        }
    }

    /// Forgets the ranges that a test of a sum may wipe. See [`Value::is_linked_sum`].
    pub(super) fn forget_linked_ranges(&mut self, tested: RegSet) {
        for reg in (RegSet::WRITABLE - tested).iter() {
            if self[reg].is_linked() {
                self.values[reg.index()].forget_range();
                self.equalities[reg.index()].passed = None;
            }
        }
        Rc::make_mut(&mut self.spills).iter_mut().for_each(|(_, value)| value.forget_range());
    }

    pub(super) fn spill(&self, word: u8) -> Option<&Value> {
        self.spills
            .binary_search_by_key(&word, |spill| spill.0)
            .ok()
            .map(|index| &self.spills[index].1)
    }

    /// Makes this state stand for `other` too.
    pub fn join(&mut self, other: &State) {
        self.merge(other, Value::join);
    }

    /// Like [`State::join`], for the header of a loop.
    pub(super) fn widen(&mut self, other: &State) {
        self.merge(other, Value::widen);
    }

    fn merge(&mut self, other: &State, merge: impl Fn(&Value, &Value) -> Value) {
        for (mine, theirs) in self.values.iter_mut().zip(&other.values) {
            if mine != theirs {
                *mine = merge(mine, theirs);
            }
        }
        for (mine, theirs) in self.equalities.iter_mut().zip(&other.equalities) {
            mine.copies = mine.copies & theirs.copies;
            mine.source = mine.source.filter(|_| mine.source == theirs.source);
            mine.home = mine.home.filter(|_| mine.home == theirs.home);
            mine.origin = mine.origin.filter(|_| mine.origin == theirs.origin);
            mine.passed = mine.passed.filter(|_| mine.passed == theirs.passed);
        }
        if !Rc::ptr_eq(&self.spills, &other.spills) {
            let merged =
                |(word, mine): &(u8, Value)| Some((*word, merge(mine, other.spill(*word)?)));
            if !self.spills.iter().all(|spill| other.spill(spill.0) == Some(&spill.1)) {
                self.spills = Rc::new(self.spills.iter().filter_map(merged).collect());
            }
        }
        self.pointer_words |= other.pointer_words;
        self.frame_pointer_words |= other.frame_pointer_words;
        self.spilled_words |= other.spilled_words;
        self.only_tnums = self.only_tnums & other.only_tnums;
        self.untested = self.untested & other.untested;
        self.frame_escaped |= other.frame_escaped;
        self.nonzero_bytes.add_all(&other.nonzero_bytes);
    }
}
