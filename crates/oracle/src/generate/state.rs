//! What the generator knows of registers and stack, which is a little less than any verifier does.

use super::declarations::{ARRAY, DATA};

/// The bytes of a frame that idioms use. Few, so that they often collide.
pub const SCRATCH: i16 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Area {
    /// This function's scratch bytes.
    Frame,
    /// Stack bytes that are all set, in any frame, which only this pointer tracks.
    Stack,
    Packet,
    Map(u32),
}

/// A pointer through which the bytes at `start..end` may be accessed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pointer {
    pub area: Area,
    pub start: i16,
    pub end: i16,
    /// Whether the byte at `start` lies on an eight-byte boundary.
    pub aligned: bool,
}

impl Pointer {
    pub const FRAME: Self = Self { area: Area::Frame, start: -SCRATCH, end: 0, aligned: true };

    pub fn to(area: Area, size: i16) -> Self {
        Self { area, start: 0, end: size, aligned: area != Area::Packet }
    }

    pub fn advanced(self, by: i16) -> Self {
        Self { start: self.start - by, end: self.end - by, ..self }
    }

    pub fn on_stack(self) -> bool {
        matches!(self.area, Area::Frame | Area::Stack)
    }

    pub fn in_hash_map(self) -> bool {
        matches!(self.area, Area::Map(map) if map != DATA && map != ARRAY)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Unusable,
    Scalar,
    Context,
    Pointer(Pointer),
}

impl Kind {
    fn join(self, other: Self) -> Self {
        if self == other { self } else { Self::Unusable }
    }
}

#[derive(Clone, Debug)]
pub struct State {
    pub registers: [Kind; 10],
    /// Which scratch bytes hold plain data, as a bit for each.
    pub written: u64,
    /// The slots that may have been written at their start, which makes a spill.
    pub spilled: u8,
    /// What each eight-byte slot holds. Any slot that may hold a pointer is not `Scalar`.
    pub slots: [Kind; SCRATCH as usize / 8],
}

impl State {
    pub fn new() -> Self {
        Self { registers: [Kind::Unusable; 10], written: 0, spilled: 0, slots: [Kind::Scalar; _] }
    }

    pub fn join(mut self, other: &Self) -> Self {
        let mine = self.registers.iter_mut().chain(&mut self.slots);
        for (mine, theirs) in mine.zip(other.registers.iter().chain(&other.slots)) {
            *mine = mine.join(*theirs);
        }
        self.written &= other.written;
        self.spilled |= other.spilled;
        self
    }

    pub fn forget(&mut self, is_stale: impl Fn(Pointer) -> bool) {
        for kind in self.registers.iter_mut().chain(&mut self.slots) {
            if matches!(*kind, Kind::Pointer(pointer) if is_stale(pointer)) {
                *kind = Kind::Unusable;
            }
        }
    }
}
