//! The values that a filter computes, as expressions over the words of a call.

use rustc_hash::FxHashMap;

use crate::call::{Word, Words};
use crate::insn::Operation;
use crate::verdict::ALLOW;

/// An expression. Its operands have lower numbers than it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub u32);

impl Term {
    pub const ZERO: Term = Term(0);
    pub const ALLOW: Term = Term(1);
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Expression {
    Constant(u32),
    Word(Word),
    Binary(Operation, Term, Term),
}

/// Gives the same expression the same term.
pub struct Terms {
    expressions: Vec<(Expression, Words)>,
    terms: FxHashMap<Expression, Term>,
}

impl Terms {
    pub fn new() -> Terms {
        let mut terms = Terms { expressions: Vec::new(), terms: FxHashMap::default() };
        assert_eq!([0, ALLOW].map(|value| terms.constant(value)), [Term::ZERO, Term::ALLOW]);
        terms
    }

    pub fn expression(&self, term: Term) -> Expression {
        self.expressions[term.0 as usize].0
    }

    /// The words that it is computed from.
    pub fn words(&self, term: Term) -> Words {
        self.expressions[term.0 as usize].1
    }

    pub fn value(&self, term: Term) -> Option<u32> {
        match self.expression(term) {
            Expression::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// It is never above this.
    pub fn ceiling(&self, term: Term) -> u32 {
        match self.expression(term) {
            Expression::Binary(Operation::And, _, mask) => self.value(mask),
            _ => self.value(term),
        }
        .unwrap_or(u32::MAX)
    }

    pub fn constant(&mut self, value: u32) -> Term {
        self.intern(Expression::Constant(value), Words::default())
    }

    pub fn word(&mut self, word: Word) -> Term {
        self.intern(Expression::Word(word), Words::of(word))
    }

    pub fn with_constant(&mut self, operation: Operation, left: Term, right: u32) -> Term {
        let right = self.constant(right);
        self.binary(operation, left, right)
    }

    /// A quotient means nothing where the divisor is 0: the filter has returned by then.
    pub fn binary(&mut self, operation: Operation, left: Term, right: Term) -> Term {
        use Operation::*;
        match (operation, self.expression(left), self.value(right)) {
            (_, Expression::Constant(left), Some(right)) => {
                self.constant(operation.apply(left, right).unwrap_or(0))
            }
            (And | Mul, _, Some(0)) => Term::ZERO,
            (Add | Sub | Or | Xor | Lsh | Rsh, _, Some(0))
            | (Mul | Div, _, Some(1))
            | (And, _, Some(u32::MAX)) => left,
            (Xor, Expression::Binary(Xor, inner, same), _) if same == right => inner,
            _ => {
                let words = self.words(left).union(self.words(right));
                self.intern(Expression::Binary(operation, left, right), words)
            }
        }
    }

    fn intern(&mut self, expression: Expression, words: Words) -> Term {
        *self.terms.entry(expression).or_insert_with(|| {
            self.expressions.push((expression, words));
            Term(self.expressions.len() as u32 - 1)
        })
    }
}
