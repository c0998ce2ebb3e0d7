//! What the solvers ask of a state.

use crate::RegSet;

/// Loops are swept this often at most, if the domain has a [worst state](Domain::worst).
pub(super) const MAX_ROUNDS: usize = 12;

/// What an analysis knows at one point.
pub trait Domain: Clone + PartialEq {
    /// Makes this state stand for `other` too.
    fn join(&mut self, other: &Self);

    /// Joins at the header of a loop, in steps that come to an end. Says whether anything changed.
    fn widen(&mut self, other: &Self) -> bool {
        let before = self.clone();
        self.join(other);
        *self != before
    }

    /// What headers assume if they are slow to settle. Without it, the solver goes on until they do.
    fn worst() -> Option<Self> {
        None
    }
}

/// Holds on some path.
impl Domain for bool {
    fn join(&mut self, other: &bool) {
        *self |= other;
    }
}

/// The most on any path.
impl Domain for usize {
    fn join(&mut self, other: &usize) {
        *self = (*self).max(*other);
    }
}

/// The members on some path.
impl Domain for RegSet {
    fn join(&mut self, other: &RegSet) {
        *self |= *other;
    }
}

impl<S: Domain, const N: usize> Domain for [S; N] {
    fn join(&mut self, other: &Self) {
        self.iter_mut().zip(other).for_each(|(mine, theirs)| mine.join(theirs));
    }
}

/// For a state that is too large to move about.
impl<S: Domain> Domain for Box<S> {
    fn join(&mut self, other: &Self) {
        S::join(self, other);
    }

    fn widen(&mut self, other: &Self) -> bool {
        S::widen(self, other)
    }

    fn worst() -> Option<Self> {
        S::worst().map(Box::new)
    }
}
