//! What filters mean, for all calls at once.
//!
//! A filter is lifted to a diagram that tests the bits of a call and has a term at each leaf. A
//! condition that is too hard to express in bits, such as one on the product of two arguments,
//! becomes an *opaque* variable of its own, the same one wherever that condition occurs. Diagrams
//! that are equal then still mean equal functions, but unequal ones may mean equal functions too.

mod circuit;
mod diagram;
mod lift;
mod term;

use rustc_hash::{FxHashMap, FxHashSet};

use self::circuit::Bits;
pub use self::diagram::{Diagrams, Id, Node, Variable};
use self::term::{Expression, Term, Terms};
use crate::call::Words;
use crate::insn::{Operation, Test};
use crate::limits::{ARITHMETIC_STEPS, CONDITION_STEPS, OPAQUE_CONDITIONS, STAGE_STEPS};
use crate::verdict::{ACTION, ALLOW, SIGN, USER_NOTIF, Verdict};

/// Enough to compare a masked word with a constant, which must never become opaque: the kernel's
/// cache sees through that.
const PLAIN_CONDITION_STEPS: usize = 256;

/// How hard to look at conditions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// As hard as the steps allow.
    Bits,
    /// All that involve arguments are opaque. The diagram then has the shape of the code, which may
    /// be small where the other is not.
    Dispatch,
}

/// A function of two diagrams that works leaf by leaf.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pairing {
    Stack,
    Differ,
    /// Looks at the first alone.
    Notifies,
}

pub struct Model {
    pub diagrams: Diagrams,
    terms: Terms,
    precision: Precision,
    arithmetic_steps_left: usize,
    bits: FxHashMap<Term, Bits>,
    conditions: FxHashMap<(Test, Term, Term), Id>,
    /// The words that each opaque condition reads.
    opaque: Vec<Words>,
    pairs: FxHashMap<(Pairing, Id, Id), Id>,
}

const ALLOWED: Id = Id::leaf(Term::ALLOW);

impl Model {
    pub fn new(precision: Precision) -> Model {
        let mut model = Model {
            diagrams: Diagrams::default(),
            terms: Terms::new(),
            precision,
            arithmetic_steps_left: ARITHMETIC_STEPS,
            bits: FxHashMap::default(),
            conditions: FxHashMap::default(),
            opaque: Vec::new(),
            pairs: FxHashMap::default(),
        };
        model.begin_stage();
        model
    }

    pub fn begin_stage(&mut self) {
        self.diagrams.steps_left = STAGE_STEPS;
    }

    pub fn leaf(&mut self, verdict: Verdict) -> Id {
        Id::leaf(self.terms.constant(verdict.value()))
    }

    /// The verdict of a leaf, unless it is computed from the call.
    pub fn verdict(&self, leaf: Id) -> Option<Verdict> {
        self.terms.value(leaf.term()?).map(Verdict::new)
    }

    /// The words that one node or leaf reads.
    pub fn words(&self, id: Id) -> Words {
        if id.is_leaf() {
            return id.term().map(|term| self.terms.words(term)).unwrap_or_default();
        }
        let variable = self.diagrams.top(id);
        variable.word().map_or_else(|| self.opaque[opaque_index(variable.0)], Words::of)
    }

    /// The verdicts of a stack of these diagrams, oldest first.
    pub fn stack(&mut self, filters: &[Id]) -> Id {
        filters.iter().fold(ALLOWED, |older, &newer| self.pair(Pairing::Stack, older, newer))
    }

    /// Where two diagrams give different verdicts.
    pub fn differ(&mut self, first: Id, second: Id) -> Id {
        self.pair(Pairing::Differ, first, second)
    }

    /// Where a diagram gives `USER_NOTIF`.
    pub fn notifies(&mut self, verdicts: Id) -> Id {
        self.pair(Pairing::Notifies, verdicts, ALLOWED)
    }

    /// Leaves to the general path all that tests `limit` or later, or computes its verdict.
    pub fn cut(&mut self, verdicts: Id, limit: Variable) -> Id {
        self.cut_once(verdicts, limit, &mut FxHashMap::default())
    }

    fn cut_once(&mut self, id: Id, limit: Variable, done: &mut FxHashMap<Id, Id>) -> Id {
        let Node { variable, clear, set } = self.diagrams.node(id);
        if variable >= limit {
            return if self.verdict(id).is_some() { id } else { Id::GENERAL };
        }
        if let Some(&known) = done.get(&id) {
            return known;
        }
        let cut = [clear, set].map(|child| self.cut_once(child, limit, done));
        let result =
            if cut == [clear, set] { id } else { self.diagrams.branch(variable, cut[0], cut[1]) };
        done.insert(id, result);
        result
    }

    fn pair(&mut self, pairing: Pairing, first: Id, second: Id) -> Id {
        match (pairing, first, second) {
            (_, Id::UNKNOWN, _) | (_, _, Id::UNKNOWN) => return Id::UNKNOWN,
            (Pairing::Stack, ALLOWED, other) | (Pairing::Stack, other, ALLOWED) => return other,
            (Pairing::Stack, ..) if first == second => return first,
            (Pairing::Differ, ..) if first == second => return Id::FALSE,
            _ => {}
        }
        if let Some(&known) = self.pairs.get(&(pairing, first, second)) {
            return known;
        }
        if !self.diagrams.spend(1) {
            return Id::UNKNOWN;
        }
        let result = if let (Some(first), Some(second)) = (first.term(), second.term()) {
            self.pair_leaves(pairing, first, second)
        } else {
            let variable = self.diagrams.top(first).min(self.diagrams.top(second));
            let [first, second] = [first, second].map(|id| self.diagrams.cases(id, variable));
            let clear = self.pair(pairing, first[0], second[0]);
            let set = self.pair(pairing, first[1], second[1]);
            self.diagrams.branch(variable, clear, set)
        };
        if result != Id::UNKNOWN {
            self.pairs.insert((pairing, first, second), result);
        }
        result
    }

    #[inline(never)] // Its frame would otherwise be on the stack once for each variable.
    fn pair_leaves(&mut self, pairing: Pairing, first: Term, second: Term) -> Id {
        match pairing {
            // The general path ranks by the same expression, so it meets the same opaque condition.
            Pairing::Stack => {
                let older = self.terms.with_constant(Operation::Xor, first, SIGN);
                let newer = self.terms.with_constant(Operation::Xor, second, SIGN);
                let newer = self.terms.with_constant(Operation::And, newer, ACTION);
                let is_weaker = self.condition(Test::Above, newer, older);
                self.diagrams.select(is_weaker, Id::leaf(first), Id::leaf(second))
            }
            Pairing::Differ => {
                let [one, other] = [first, second].map(|term| self.has_action(term, ALLOW));
                let both_allow = self.diagrams.and(one, other);
                let equal = self.condition(Test::Equal, first, second);
                let agree = self.diagrams.or(both_allow, equal);
                self.diagrams.not(agree)
            }
            Pairing::Notifies => self.has_action(first, USER_NOTIF),
        }
    }

    fn has_action(&mut self, verdict: Term, action: u32) -> Id {
        let actual = self.terms.with_constant(Operation::And, verdict, ACTION);
        let action = self.terms.constant(action);
        self.condition(Test::Equal, actual, action)
    }

    /// Where a test holds.
    fn condition(&mut self, test: Test, left: Term, right: Term) -> Id {
        match (test, self.terms.value(left), self.terms.value(right)) {
            (_, Some(left), Some(right)) => return Id::truth(test.holds(left, right)),
            (Test::Above, _, Some(right)) if self.terms.ceiling(left) <= right => return Id::FALSE,
            (Test::AtLeast, ..) => {
                let is_below = self.condition(Test::Above, right, left);
                return self.diagrams.not(is_below);
            }
            _ => {}
        }
        if let Some(&known) = self.conditions.get(&(test, left, right)) {
            return known;
        }
        let words = self.terms.words(left).union(self.terms.words(right));
        let mut result = Id::UNKNOWN;
        if self.precision == Precision::Bits || words.only_dispatch() {
            result = self.condition_in_bits(test, left, right);
        }
        if result == Id::UNKNOWN && self.opaque.len() < OPAQUE_CONDITIONS {
            result =
                self.diagrams.variable(Variable(opaque_index(self.opaque.len() as u32) as u32));
            self.opaque.push(words);
        }
        self.conditions.insert((test, left, right), result);
        result
    }

    /// Works on an allowance, so that one hard condition does not starve the rest of the filter.
    fn condition_in_bits(&mut self, test: Test, left: Term, right: Term) -> Id {
        let allowance = PLAIN_CONDITION_STEPS + self.arithmetic_steps_left.min(CONDITION_STEPS);
        let stage_steps = std::mem::replace(&mut self.diagrams.steps_left, allowance);
        let [left, right] = [left, right].map(|term| self.bits(term));
        let result = self.diagrams.compare(test, &left, &right);
        let used = allowance - self.diagrams.steps_left;
        self.arithmetic_steps_left -= used.saturating_sub(PLAIN_CONDITION_STEPS);
        self.diagrams.steps_left =
            stage_steps.saturating_sub(used.clamp(32, PLAIN_CONDITION_STEPS));
        result
    }

    fn bits(&mut self, root: Term) -> Bits {
        // Terms nest as deep as a filter is long, which is too deep to recurse.
        let (mut pending, mut missing) = (vec![root], FxHashSet::default());
        while let Some(term) = pending.pop() {
            if !self.bits.contains_key(&term)
                && missing.insert(term)
                && let Expression::Binary(_, left, right) = self.terms.expression(term)
            {
                pending.extend([left, right]);
            }
        }
        let mut missing = Vec::from_iter(missing);
        missing.sort_unstable();
        for term in missing {
            let bits = match self.terms.expression(term) {
                Expression::Constant(value) => circuit::constant(value),
                Expression::Word(word) => self.diagrams.word_bits(word),
                Expression::Binary(operation, left, right) => {
                    self.diagrams.compute(operation, &self.bits[&left], &self.bits[&right])
                }
            };
            self.bits.insert(term, bits);
        }
        self.bits[&root]
    }
}

/// Turns the position of an opaque condition into its variable, and back. Lifting works from the
/// end of a filter to its start, so later conditions go nearer the root.
fn opaque_index(position_or_variable: u32) -> usize {
    Variable::OPAQUE.0 as usize + OPAQUE_CONDITIONS - 1 - position_or_variable as usize
}
