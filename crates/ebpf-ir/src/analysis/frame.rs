//! The bytes of a function's frame, and its *stack words*: the aligned eight bytes that can hold a spill.
//!
//! Bytes are numbered from the lowest, so `r10` is byte 512, and stack word `n` is bytes `8n` to `8n + 7`.
//! Newer kernels allow deeper frames; an access down there counts as one to any byte.

use super::Bounds;

/// The size of the largest frame that every kernel takes.
pub const FRAME_BYTES: u16 = 512;

/// A run of bytes of the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub start: u16,
    /// The byte after the last.
    pub end: u16,
}

impl Span {
    /// The whole frame.
    pub const ALL: Span = Span { start: 0, end: FRAME_BYTES };

    /// The bytes that `length` bytes at `offset` may cover.
    pub(super) fn at(offset: Bounds, length: u64) -> Span {
        let limit = u64::from(FRAME_BYTES);
        let end = offset.max().saturating_add(length).min(limit) as u16;
        if offset.max() > limit << 32 || offset.min() > limit {
            Span::ALL
        } else {
            Span { start: offset.min() as u16, end }
        }
    }

    /// The number of bytes.
    pub fn len(self) -> usize {
        usize::from(self.end - self.start)
    }

    /// Whether there is no byte.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether both have a byte in common.
    pub fn overlaps(self, other: Span) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }

    /// Whether the first byte is the first of a stack word, which is the only place where the verifier tracks a value.
    pub fn starts_word(self) -> bool {
        self.start.is_multiple_of(8)
    }

    /// The offset of the first byte from `r10`.
    pub fn frame_offset(self) -> i16 {
        self.start as i16 - FRAME_BYTES as i16
    }

    /// A bit for each stack word that has a byte in the span.
    pub fn words(self) -> u64 {
        if self.is_empty() { 0 } else { bits(self.start / 8, self.end.div_ceil(8)) }
    }

    /// A bit for each stack word that lies wholly in the span.
    pub fn whole_words(self) -> u64 {
        bits(self.start.div_ceil(8), self.end / 8)
    }

    /// For each group of 64 bytes that the span touches, its index and a bit for each byte.
    fn chunks(self) -> impl Iterator<Item = (usize, u64)> {
        let chunk = move |index: u16| {
            (
                index.into(),
                bits(self.start.saturating_sub(index * 64), (self.end - index * 64).min(64)),
            )
        };
        (self.start / 64..self.end.div_ceil(64)).map(chunk)
    }

    pub(super) fn include(&mut self, other: Span) {
        if self.is_empty() {
            *self = other;
        } else if !other.is_empty() {
            *self = Span { start: self.start.min(other.start), end: self.end.max(other.end) };
        }
    }
}

fn bits(start: u16, end: u16) -> u64 {
    if start >= end { 0 } else { u64::MAX >> (64 - (end - start)) << start }
}

/// What one instruction does to the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameUse {
    /// The bytes that it may read, or that the verifier wants initialised.
    pub reads: Span,
    /// The bytes that it may write.
    pub writes: Span,
    /// Whether it is sure to touch all of those bytes: an access at a known place, or a helper that fills a buffer.
    pub exact: bool,
    /// Whether it runs code that may load and store pointers and bounded numbers there.
    pub runs_code: bool,
    /// The stack word in which the key of a lookup starts. New verifiers read a constant key by value.
    pub key_word: Option<u8>,
}

/// A set of bytes of the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ByteSet([u64; 8]);

impl ByteSet {
    pub const ALL: ByteSet = ByteSet([u64::MAX; 8]);

    pub fn insert(&mut self, bytes: Span) {
        bytes.chunks().for_each(|(chunk, bits)| self.0[chunk] |= bits);
    }

    pub fn remove(&mut self, bytes: Span) {
        bytes.chunks().for_each(|(chunk, bits)| self.0[chunk] &= !bits);
    }

    pub fn has_any(&self, bytes: Span) -> bool {
        bytes.chunks().any(|(chunk, bits)| self.0[chunk] & bits != 0)
    }

    pub fn add_all(&mut self, other: &ByteSet) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }

    /// A bit for each stack word that has a byte in the set.
    pub fn words(&self) -> u64 {
        const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        // Sets the top bit of each byte that is not zero, and gathers those bits in the top byte.
        let gather = |chunk: u64| {
            ((chunk | ((chunk & LOW) + LOW)) & !LOW).wrapping_mul(0x2_0408_1020_4081) >> 56
        };
        self.0.iter().rev().fold(0, |words, &chunk| words << 8 | gather(chunk))
    }
}
