//! The part of [`super::Needs`] that concerns the verifier alone.

use super::Summary;
use crate::{Reg, RegSet};

/// What the verifier may rely on later, beyond the values themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VerifierNeeds {
    /// The registers whose bounds may decide a branch or prove an access, a size or a result legal.
    pub bounds: RegSet,
    /// Those among them for which the bounds of the low 32 bits are not enough.
    pub wide_bounds: RegSet,
    /// The registers that go on to be spilled and filled as such a bound. On Linux 6.1 only a move
    /// gives a register the id that links it to its spill, so even a dead move of one has a purpose.
    /// So has one before [`super::Note::combines_copies`].
    pub ids: RegSet,
    /// The registers that go on to the start of a stack word in `narrow_words`. If the verifier learnt to
    /// bound one, it would track that store as a spill, and reject the narrow one.
    pub unbounded: RegSet,
    /// The registers that go on to have a constant added, and then to be tested.
    pub offset: RegSet,
    /// Whether that happens to the value of a repeatable instruction.
    pub offsets_repeatable: bool,
    /// The registers whose bounds are relied on after such an addition, to any register.
    pub exposed: RegSet,
    /// The same for stack words.
    pub exposed_words: u64,
    /// The stack words that are loaded as a bound.
    pub bound_words: u64,
    /// The stack words that are read as the key of a lookup.
    pub key_words: u64,
    /// The stack words whose next store may be of under eight bytes.
    pub narrow_words: u64,
}

impl VerifierNeeds {
    pub(super) const EVERYTHING: VerifierNeeds = {
        let (regs, words) = (RegSet::WRITABLE, u64::MAX);
        VerifierNeeds {
            bounds: regs,
            wide_bounds: regs,
            ids: regs,
            unbounded: regs,
            offset: regs,
            exposed: regs,
            offsets_repeatable: true,
            exposed_words: words,
            bound_words: words,
            key_words: words,
            narrow_words: words,
        }
    };

    pub(super) fn join(&mut self, other: &VerifierNeeds) {
        self.bounds |= other.bounds;
        self.wide_bounds |= other.wide_bounds;
        self.ids |= other.ids;
        self.unbounded |= other.unbounded;
        self.offset |= other.offset;
        self.exposed |= other.exposed;
        self.offsets_repeatable |= other.offsets_repeatable;
        self.exposed_words |= other.exposed_words;
        self.bound_words |= other.bound_words;
        self.key_words |= other.key_words;
        self.narrow_words |= other.narrow_words;
    }

    /// Moves back past a place where `regs` are set.
    pub(super) fn write(&mut self, regs: RegSet) {
        let VerifierNeeds { bounds, wide_bounds, ids, unbounded, offset, exposed, .. } = self;
        [bounds, wide_bounds, ids, unbounded, offset, exposed]
            .into_iter()
            .for_each(|set| *set = *set - regs);
    }

    /// Whether a bound could be lost if `reg`, which holds `value`, stayed linked to its copies.
    /// See [`super::Value::is_linked_sum`].
    pub fn link_may_wipe_bounds(&self, reg: Reg, value: &Summary) -> bool {
        self.needs_cut(reg, value) || value.copies > 0 && self.exposed.contains(reg)
    }

    /// Whether `reg` holds a linked sum that may be tested. Even a dead move or spill of it has a purpose.
    pub fn needs_cut(&self, reg: Reg, value: &Summary) -> bool {
        value.is_linked_sum && self.bounds.contains(reg)
    }

    /// Moves back past a place where `sums` are added to, or where a sum is tested.
    pub(super) fn expose(&mut self, sums: RegSet, after: &VerifierNeeds) {
        self.offset |= sums;
        self.exposed |= after.bounds | sums;
        self.exposed_words |= after.bound_words;
    }
}
