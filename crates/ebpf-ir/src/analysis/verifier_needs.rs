//! The part of [`super::Needs`] that concerns the verifier alone.

use crate::RegSet;

/// What the verifier may rely on later, beyond the values themselves. Only [`super::Verifier`] reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VerifierNeeds {
    /// The registers whose bounds may decide a branch or prove an access, a size or a result legal.
    pub(super) bounds: RegSet,
    /// Those among them for which the bounds of the low 32 bits are not enough.
    pub(super) wide_bounds: RegSet,
    /// The registers that go on to be spilled and filled as such a bound. Even a dead move of one has a
    /// purpose: see `Quirk::UnlinkedSpills` and `Quirk::CombinationsNeedIds`.
    pub(super) ids: RegSet,
    /// The registers that go on to the start of a stack word in `narrow_words`. If the verifier learnt to
    /// bound one, it would track that store as a spill, and reject the narrow one: see `Quirk::GuardedNumberSpills`.
    pub(super) unbounded: RegSet,
    /// The registers that go on to have a constant added, and then to be tested: see `Quirk::SumsWipeBounds`.
    pub(super) offset: RegSet,
    /// Whether that happens to the value of a repeatable instruction.
    pub(super) offsets_repeatable: bool,
    /// The registers whose bounds are relied on after such an addition, to any register.
    pub(super) exposed: RegSet,
    /// The same for stack words.
    pub(super) exposed_words: u64,
    /// The stack words that are loaded as a bound.
    pub(super) bound_words: u64,
    /// The stack words that are read as the key of a lookup.
    pub(super) key_words: u64,
    /// The stack words whose next store may be of under eight bytes.
    pub(super) narrow_words: u64,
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

    /// Moves back past a place where `sums` are added to, or where a sum is tested.
    pub(super) fn expose(&mut self, sums: RegSet, after: &VerifierNeeds) {
        self.offset |= sums;
        self.exposed |= after.bounds | sums;
        self.exposed_words |= after.bound_words;
    }
}
