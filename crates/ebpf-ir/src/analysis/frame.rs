//! The bytes of a function's frame, and which of them an instruction may touch.
//!
//! Bytes are numbered from the lowest, so `r10` is byte 512, and slot `n` is bytes `8n` to `8n + 7`.
//! Newer kernels allow deeper frames; an access down there counts as one to any byte.

use super::environment::Reach;
use super::{Bounds, Environment, Flow, Kind, State, Value};
use crate::helpers::{Argument, MAP_LOOKUP_ELEM};
use crate::{Address, Callee, Cfg, Op, Order, Reg, RegSet, Size};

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
    fn at(offset: Bounds, length: u64) -> Span {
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

    /// Whether the first byte is the first of a slot, which is the only place where the verifier tracks a value.
    pub fn starts_slot(self) -> bool {
        self.start.is_multiple_of(8)
    }

    /// The offset of the first byte from `r10`.
    pub fn frame_offset(self) -> i16 {
        self.start as i16 - FRAME_BYTES as i16
    }

    /// A bit for each slot that has a byte in the span.
    pub fn slots(self) -> u64 {
        if self.is_empty() { 0 } else { bits(self.start / 8, self.end.div_ceil(8)) }
    }

    /// A bit for each slot that lies wholly in the span.
    pub fn whole_slots(self) -> u64 {
        bits(self.start.div_ceil(8), self.end / 8)
    }

    /// For each group of 64 bytes that the span touches, its index and a bit for each byte.
    fn words(self) -> impl Iterator<Item = (usize, u64)> {
        let word = move |index: u16| {
            (
                index.into(),
                bits(self.start.saturating_sub(index * 64), (self.end - index * 64).min(64)),
            )
        };
        (self.start / 64..self.end.div_ceil(64)).map(word)
    }

    fn include(&mut self, other: Span) {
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
    /// The slot in which the key of a lookup starts. New verifiers read a constant key by value.
    pub key_slot: Option<u8>,
}

/// A set of bytes of the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ByteSet([u64; 8]);

impl ByteSet {
    pub const ALL: ByteSet = ByteSet([u64::MAX; 8]);

    pub fn insert(&mut self, bytes: Span) {
        bytes.words().for_each(|(word, bits)| self.0[word] |= bits);
    }

    pub fn remove(&mut self, bytes: Span) {
        bytes.words().for_each(|(word, bits)| self.0[word] &= !bits);
    }

    pub fn has_any(&self, bytes: Span) -> bool {
        bytes.words().any(|(word, bits)| self.0[word] & bits != 0)
    }

    pub fn add_all(&mut self, other: &ByteSet) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }

    /// A bit for each slot that has a byte in the set.
    pub fn slots(&self) -> u64 {
        const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        // Sets the top bit of each byte that is not zero, and gathers those bits in the top byte.
        let gather = |word: u64| {
            ((word | ((word & LOW) + LOW)) & !LOW).wrapping_mul(0x2_0408_1020_4081) >> 56
        };
        self.0.iter().rev().fold(0, |slots, &word| slots << 8 | gather(word))
    }
}

impl State {
    /// The offset that an access has from whatever its base points into.
    pub fn offset_of(&self, at: Address) -> Bounds {
        at.const_offset().map_or(Bounds::ANY, |offset| self[at.base].offset().plus(offset as u64))
    }

    /// The bytes of the frame that an access may touch, and whether it is sure to touch just those.
    pub fn frame_bytes(&self, at: Address, size: Size) -> (Span, bool) {
        let base = &self[at.base];
        match (base.kind, at.const_offset()) {
            (Kind::Frame, Some(_)) => {
                let offset = self.offset_of(at);
                let span = Span::at(offset, size.bytes() as u64);
                (span, offset.as_constant().is_some() && span.len() == size.bytes())
            }
            // A field lies somewhere after the start of its struct.
            (Kind::Frame, None) => (Span::at(base.offset(), u64::MAX), false),
            (Kind::MaybeFrame, _) => (Span::ALL, false),
            _ => (Span::default(), false),
        }
    }

    /// What `op` does to the frame when it runs in this state.
    pub fn frame_use(&self, op: &Op, env: &Environment) -> FrameUse {
        let mut usage = FrameUse::default();
        if let Some((at, size)) = op.access() {
            let (span, exact) = self.frame_bytes(at, size);
            usage.exact = exact;
            usage.reads = if matches!(op, Op::Store { .. }) { Span::default() } else { span };
            usage.writes = if matches!(op, Op::Load { .. }) { Span::default() } else { span };
        } else if let Op::Call { callee, args } = *op {
            if args.iter().any(|reg| self[reg].may_be_frame()) {
                usage = self.frame_use_of_call(callee, args, env);
            }
            // A helper can follow an address that it finds in a buffer, as `%s` does.
            if self.frame_escaped || usage.reads.slots() & self.frame_pointer_slots != 0 {
                usage.reads = Span::ALL;
            }
        }
        usage
    }

    fn frame_use_of_call(&self, callee: Callee, args: RegSet, env: &Environment) -> FrameUse {
        let anything = FrameUse {
            reads: Span::ALL,
            writes: Span::ALL,
            runs_code: true,
            ..FrameUse::default()
        };
        let Some(helper) = callee.helper() else {
            let (args, length) = match env.globals.reach(callee) {
                Reach::Frame => return anything,
                Reach::Onward => (args, u64::MAX),
                Reach::Counted => (RegSet::arguments(2), self[Reg::R3].bounds().max()),
            };
            let mut bytes = Span::default();
            args.iter()
                .filter(|&reg| self[reg].may_be_frame())
                .for_each(|reg| bytes.include(Span::at(self[reg].offset(), length)));
            return FrameUse { reads: bytes, writes: bytes, ..anything };
        };
        let mut usage = FrameUse::default();
        for (reg, argument) in helper.parameters().filter(|(reg, _)| self[*reg].may_be_frame()) {
            let (offset, size) = (self[reg].offset(), self[Reg::ALL[reg.index() + 1]].bounds());
            // Even an empty buffer must lie in the part of the stack that has been written.
            let (rest, buffer) = (Span::at(offset, u64::MAX), Span::at(offset, size.max().max(1)));
            let is_known = offset.as_constant().is_some()
                && size.as_constant() == Some(buffer.len() as u64)
                && env.globals.lacks_dynptrs();
            let (reads, writes) = match argument {
                Argument::CallbackArgument => return anything,
                Argument::Anything | Argument::Element => (rest, Span::default()),
                Argument::Reads => (buffer, Span::default()),
                Argument::Fills if is_known => (Span::default(), buffer),
                Argument::Fills | Argument::Writes => (buffer, buffer),
                Argument::Bounded | Argument::Context | Argument::Map | Argument::Other => {
                    (rest, rest)
                }
            };
            usage.reads.include(reads);
            usage.writes.include(writes);
            usage.exact |= argument == Argument::Fills && is_known;
            if callee == Callee::Helper(MAP_LOOKUP_ELEM) {
                usage.key_slot = Some((rest.start / 8).min(63) as u8);
            }
        }
        usage
    }
}

/// The bytes of stack that a function uses: the distance from `r10` to the lowest address that it forms.
pub fn stack_depth(cfg: &Cfg, env: &Environment) -> usize {
    let top = Bounds::constant(FRAME_BYTES.into());
    let depth_of = |offset: Bounds| match offset.as_constant() {
        Some(offset) => i64::from(FRAME_BYTES).saturating_sub(offset as i64),
        None if offset.max() <= top.max() => (top.max() - offset.min()) as i64,
        // An index counts upwards from an address that was formed before.
        None => 0,
    };
    let in_frame = |value: &Value| value.kind == Kind::Frame;
    let mut depth = 0;
    Flow::walk(cfg, &Order::new(cfg), env, |_, op, state| {
        let Some(op) = op else { return };
        let accessed = op
            .access()
            .filter(|(at, _)| in_frame(&state[at.base]))
            .map(|(at, _)| state.offset_of(at));
        let used =
            op.uses().iter().filter(|&reg| in_frame(&state[reg])).map(|reg| state[reg].offset());
        // Once it is merged with another kind of pointer, it is no longer seen.
        let formed = state.result(op, env).filter(in_frame).map(|value| value.offset());
        let indexes_top = formed.is_some_and(|offset| depth_of(offset) == 0 && offset.min() == 0)
            && op.uses().iter().any(|reg| in_frame(&state[reg]) && state[reg].offset() == top);
        let anywhere = indexes_top.then_some(Bounds::constant(0));
        depth =
            used.chain(accessed).chain(formed).chain(anywhere).map(depth_of).fold(depth, i64::max);
    });
    depth as usize
}

/// Like [`stack_depth`], but no access goes deeper. A compiler may form only the address of a buffer's
/// end, from which a loop or a callee counts down; that gives the whole frame.
pub fn stack_reach(cfg: &Cfg, env: &Environment) -> usize {
    let mut lowest = FRAME_BYTES;
    Flow::walk(cfg, &Order::new(cfg), env, |_, op, state| {
        let usage = op.map(|op| state.frame_use(op, env)).unwrap_or_default();
        let touched = [usage.reads, usage.writes].into_iter().filter(|span| !span.is_empty());
        lowest = touched.map(|span| span.start).fold(lowest, u16::min);
    });
    stack_depth(cfg, env).max((FRAME_BYTES - lowest).into())
}
