//! Keeps the terms for the task's name the same on both sides, where one calls the helper and one computes it.
//!
//! Each byte that the second side computes is claimed to be the helper's, which then takes its place.

use std::collections::{BTreeMap, VecDeque};

use super::terms::{Sum, Word};

#[derive(Default)]
pub struct Names {
    /// Whether the second side is the one that runs.
    pub is_second: bool,
    /// What each call wrote that the second side has yet to reach.
    ahead: VecDeque<BTreeMap<Sum, Word>>,
    /// What the second side is about to write.
    expected: BTreeMap<Sum, Word>,
    /// Pairs of bytes that must be claimed equal.
    pub exchanged: Vec<[Word; 2]>,
}

impl Names {
    /// A side calls the helper, which writes `bytes`.
    pub fn call(&mut self, bytes: impl Iterator<Item = (Sum, Word)>) {
        if self.is_second {
            self.ahead.pop_front();
        } else {
            self.ahead.push_back(bytes.collect());
        }
    }

    /// A side takes the address of the name.
    pub fn open(&mut self) {
        self.expected = self.ahead.pop_front().unwrap_or_default();
    }

    /// What to store in the place of `byte`.
    pub fn exchange(&mut self, place: &Sum, byte: Word) -> Word {
        let Some(expected) = self.expected.remove(place) else { return byte };
        self.exchanged.push([expected, byte]);
        expected
    }

    /// Both sides have come to the same place.
    pub fn forget(&mut self) {
        self.ahead.clear();
        self.expected.clear();
    }
}
