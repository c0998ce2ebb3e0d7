//! The values that a later program could take from a register.

use ebpf_ir::{BlockId, RegSet};

use super::values::Value;

/// An instruction. Places sort in the order of the walk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub position: usize,
    pub block: BlockId,
    pub index: usize,
}

/// A value that was computed on every path here.
#[derive(Clone, Copy)]
pub(super) struct Available {
    pub value: Value,
    pub origin: Place,
    /// The registers that could have held it since.
    pub free: RegSet,
    /// Stands for what tests have taught the verifier about it. If that differed between paths, a
    /// copy would keep the verifier from seeing that they have met.
    pub history: u64,
    pub is_inherited: bool,
}

impl Available {
    /// Merges with the entry of another path, if it is the same one.
    pub fn join(&mut self, other: &Available) -> bool {
        let is_same = (self.origin, self.history) == (other.origin, other.history);
        if is_same {
            self.free = self.free & other.free;
            self.is_inherited &= other.is_inherited;
        }
        is_same
    }
}
