//! Finds a register that holds a scalar, or loads one.

use super::builder::Builder;
use super::place::{global, place_at, read};
use super::state::Kind;
use crate::isa::Reg;

/// Loads a value that nobody can know into a spare register.
pub fn unknown(b: &mut Builder) -> Reg {
    let (dst, locked, size) = (b.spare(), b.function.locked, b.pick(&[1, 2, 4, 8, 8, 8]));
    let fits = |kind| matches!(kind, Kind::Pointer(p) if !p.on_stack() && p.end - p.start >= 8);
    let base = b.find(fits).unwrap_or_else(|| {
        global(b, dst);
        dst
    });
    let from = place_at(b, base, size, size).at(0, size);
    read(b, dst, from);
    b.function.locked = locked;
    dst
}

impl Builder {
    /// A scalar to read.
    pub fn scalar(&mut self) -> Reg {
        self.find(|kind| kind == Kind::Scalar).unwrap_or_else(|| unknown(self))
    }

    /// A scalar to change.
    pub fn variable(&mut self) -> Reg {
        let fresh = self.chance(15);
        let known = self.choose(|b, reg| !fresh && b.is_free(reg) && b.kind(reg) == Kind::Scalar);
        known.unwrap_or_else(|| unknown(self))
    }
}
