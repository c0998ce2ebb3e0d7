//! What becomes of the pointers into each frame, and what its stack words hold. That decides whether a
//! frame must move into the heap, and which parts of it can.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::{FuncId, Size};

use super::ids::{Local, Point};
use super::value::{Kinds, Value};
use crate::variables::VariableId;

/// What is done with the pointers of one [`Local`]. Its masks have a bit for each stack word, from `r10` down.
#[derive(Clone, Debug, Default)]
pub(crate) struct LocalUse {
    /// Where they point, as far as that is known.
    pub formed: u64,
    /// What is read and written through them, as far as that is known.
    pub touched: u64,
    /// Whether one is followed at an offset that varies.
    pub is_indexed: bool,
    /// Whether the kernel follows one for a length that is not known.
    pub is_open: bool,
    /// Whether one is used as only a heap pointer can be.
    pub must_move: bool,
    /// Whether one is used as only a pointer into the stack can be.
    pub must_stay: bool,
    /// Those that one of them is on another path.
    pub peers: BTreeSet<Local>,
}

/// What is stored in one function's stack words.
#[derive(Clone, Debug, Default)]
pub(crate) struct FrameWords {
    /// The kernel's pointers, its objects, and its formats with their arguments.
    pub kernels: u64,
    /// Numbers other than zero.
    pub numbers: u64,
    pub locals: BTreeMap<Local, u64>,
    pub variables: BTreeMap<VariableId, u64>,
}

#[derive(Default)]
pub(crate) struct Locals {
    pub uses: BTreeMap<Local, LocalUse>,
    pub words: BTreeMap<FuncId, FrameWords>,
    /// The instructions that may reach a frame in the heap through a pointer.
    pub may_use: BTreeSet<(FuncId, Point)>,
}

/// The stack words in which `bytes` at a pointer lie. Where its offset varies, the last that was known stands for it.
fn words_at(pointer: &Value, bytes: i64) -> u64 {
    let Some((_, start)) = pointer.stack else { return 0 };
    let (first, last) = (start.div_euclid(8), start.saturating_add(bytes.max(1) - 1).div_euclid(8));
    (first.max(-64)..=last.min(-1)).fold(0, |words, word| words | 1 << !word)
}

impl Locals {
    fn note(&mut self, pointer: &Value, note: impl Fn(&mut LocalUse)) {
        for &local in &pointer.locals {
            let usage = self.uses.entry(local).or_default();
            usage.peers.extend(&pointer.locals);
            note(usage);
        }
    }

    pub(super) fn form(&mut self, pointer: &Value) {
        self.note(pointer, |usage| usage.formed |= words_at(pointer, 1));
    }

    pub(super) fn touch(&mut self, pointer: &Value, bytes: Option<i64>) {
        self.note(pointer, |usage| {
            // A word that only stands for the place is not taken for a pointer by an access too small for one.
            let may_be_beside = pointer.exact.is_none() && bytes.is_some_and(|bytes| bytes < 8);
            let words = if may_be_beside { &mut usage.formed } else { &mut usage.touched };
            *words |= words_at(pointer, bytes.unwrap_or(1));
            usage.is_indexed |= pointer.exact.is_none();
            usage.is_open |= bytes.is_none();
        });
    }

    pub(super) fn must_move(&mut self, pointer: &Value) {
        self.note(pointer, |usage| usage.must_move = true);
    }

    pub(super) fn must_stay(&mut self, pointer: &Value) {
        self.note(pointer, |usage| usage.must_stay = true);
    }

    /// Notes that the kernel takes these bytes for something of its own.
    pub(super) fn seal(&mut self, pointer: &Value, bytes: Option<i64>) {
        self.touch(pointer, bytes);
        self.must_stay(pointer);
        for local in &pointer.locals {
            self.words.entry(local.0).or_default().kernels |= words_at(pointer, bytes.unwrap_or(1));
        }
    }

    /// Notes a store by `function`, which names its own stack words without a [`Local`].
    pub(super) fn store(&mut self, function: FuncId, pointer: &Value, size: Size, value: &Value) {
        let own = (pointer.locals.is_empty() && pointer.may_be(Kinds::STACK)).then_some(function);
        let word = words_at(pointer, size.bytes() as i64);
        for owner in pointer.locals.iter().map(|local| local.0).chain(own) {
            let words = self.words.entry(owner).or_default();
            if size == Size::B8 && value.may_be(Kinds::FIXED | Kinds::UNKNOWN) {
                words.kernels |= word;
            } else if value.is_scalar() && value.literal() != Some(0) {
                words.numbers |= word;
            }
            value.locals.iter().for_each(|&it| *words.locals.entry(it).or_default() |= word);
            value.variables.iter().for_each(|&it| *words.variables.entry(it).or_default() |= word);
        }
    }
}
