//! Tests on symbolic values, and the answers that earlier ones give to later ones.

use std::cmp::Ordering;

use ebpf_ir::analysis::Bounds;
use ebpf_ir::{Relation, Width};

use super::values::{Class, Value, Values};

/// More would make a long chain quadratic.
const MAX_FACTS: usize = 32;
const MAX_FACTS_PER_VALUE: usize = 6;
/// The verifier grants no range beyond this.
const MAX_PACKET_OFFSET: u64 = 0xffff;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Test {
    /// Whether `pointer` is at most `end`.
    Fits {
        pointer: Value,
        end: Value,
    },
    Compares {
        relation: Relation,
        width: Width,
        left: Value,
        right: Value,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Fact {
    test: Test,
    holds: bool,
    /// Whether an earlier program found it. What a compiler left twice in one program is meant.
    is_inherited: bool,
}

/// The answers that hold on every path to one point.
#[derive(Clone, Default)]
pub(super) struct Facts(Vec<Fact>);

impl Test {
    /// The one form of all comparisons that ask the same, and whether this one holds if that does.
    pub fn new(
        left: Value,
        relation: Relation,
        width: Width,
        right: Value,
        values: &Values,
    ) -> (Test, bool) {
        let against_end = match (values.class(left), values.class(right)) {
            (class, Class::End) if class.is_in_packet() => Some((left, relation, right)),
            (Class::End, class) if class.is_in_packet() => Some((right, relation.swapped(), left)),
            _ => None,
        };
        let is_plain = |&(pointer, _, end): &(Value, Relation, Value)| {
            width == Width::W64
                && end.addend == 0
                && (1..MAX_PACKET_OFFSET).contains(&pointer.addend)
        };
        match against_end.filter(is_plain) {
            Some((pointer, Relation::Le, end)) => (Test::Fits { pointer, end }, true),
            Some((pointer, Relation::Gt, end)) => (Test::Fits { pointer, end }, false),
            Some((pointer, Relation::Lt, end)) => {
                (Test::Fits { pointer: pointer.plus(1), end }, true)
            }
            Some((pointer, Relation::Ge, end)) => {
                (Test::Fits { pointer: pointer.plus(1), end }, false)
            }
            _ => {
                let is_small = |value| values.bounds(value).max() <= i32::MAX as u64;
                let width = if is_small(left) && is_small(right) { Width::W64 } else { width };
                let is_inverted = matches!(
                    relation,
                    Relation::Ne
                        | Relation::Le
                        | Relation::Lt
                        | Relation::SignedLe
                        | Relation::SignedLt
                );
                let relation = relation.negated().filter(|_| is_inverted).unwrap_or(relation);
                (Test::Compares { relation, width, left, right }, !is_inverted)
            }
        }
    }

    fn subject(self) -> Value {
        match self {
            Test::Fits { pointer, .. } => pointer.base(),
            Test::Compares { left, .. } => left,
        }
    }
}

impl Facts {
    /// The answer, if constants or earlier programs give it.
    pub fn decide(&self, test: Test, values: &Values) -> Option<bool> {
        let mut facts =
            self.0.iter().filter(|fact| fact.is_inherited && fact.test.subject() == test.subject());
        match test {
            Test::Fits { pointer, end } => facts.find_map(|fact| match fact.test {
                Test::Fits { pointer: known, end: same } if same == end => {
                    match known.addend.cmp(&pointer.addend) {
                        Ordering::Equal => Some(fact.holds),
                        order => (fact.holds == order.is_gt()).then_some(fact.holds),
                    }
                }
                _ => None,
            }),
            Test::Compares { relation, width, left, right } => {
                if let (Some(a), Some(b)) = (left.as_constant(), right.as_constant()) {
                    return Some(relation.holds(width, a, b));
                }
                let mut bounds = None;
                for fact in facts {
                    if fact.test == test {
                        return Some(fact.holds);
                    }
                    if let Test::Compares { relation, width, right, .. } = fact.test
                        && let Some(relation) =
                            if fact.holds { Some(relation) } else { relation.negated() }
                        && let Some(constant) = right.as_constant()
                    {
                        bounds = Some(
                            bounds
                                .unwrap_or(values.bounds(left))
                                .assuming(relation, width, constant),
                        );
                    }
                }
                let bounds = bounds.filter(|_| values.class(left) == Class::Number)?;
                bounds.compare(relation, width, Bounds::constant(right.as_constant()?))
            }
        }
    }

    pub fn learn(&mut self, test: Test, holds: bool, values: &Values) {
        if !values.info(test.subject()).is_repeatable {
            return;
        }
        let same_subject =
            || self.0.iter().enumerate().filter(|(_, fact)| fact.test.subject() == test.subject());
        if let Some((latest, _)) = same_subject().nth(MAX_FACTS_PER_VALUE - 1) {
            self.0.remove(latest);
        }
        if self.0.len() == MAX_FACTS {
            self.0.pop();
        }
        self.0.push(Fact { test, holds, is_inherited: false });
    }

    /// To be called where a program starts.
    pub fn inherit(&mut self) {
        self.0.iter_mut().for_each(|fact| fact.is_inherited = true);
    }

    /// Keeps what `other` knows too.
    pub fn join(&mut self, other: &Facts) {
        self.0.retain(|fact| other.0.contains(fact));
    }
}
