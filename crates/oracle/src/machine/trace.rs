//! The accesses that another processor could watch, and the ways in which they may change.
//!
//! A load that nothing uses may go, or shrink. Accesses of one kind that follow each other may
//! merge, unless that takes an aligned piece of two or more bytes into an unaligned access. Nothing
//! else may change: no access passes another, none is split or added, and no store is dropped.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ebpf_opt_prove::helpers::MAP_UPDATE;

/// One step of a run, as other processors see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Load(Span),
    Store(Span),
    /// A helper that publishes something, or takes a lock.
    Helper(i32),
}

/// Bytes of a map's value, which starts at a multiple of eight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub value: Arc<str>,
    pub bytes: Range<usize>,
}

/// What a run did to memory that others share.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// For the values of writable maps, in order.
    pub(super) steps: Vec<Step>,
    /// The values that a helper read or wrote as a buffer, in pieces that nobody can rely on.
    pub(super) buffers: Vec<Arc<str>>,
    /// Whether an instruction stored into the packet. The kernel copies each clone for a program that can.
    pub writes_packet: bool,
    /// Whether a helper was asked to write to a socket buffer, for which it copies a clone.
    pub has_tried_to_write: bool,
}

impl Span {
    fn is_aligned(&self) -> bool {
        self.bytes.start.is_multiple_of(self.bytes.len())
    }

    fn contains(&self, other: &Self) -> bool {
        self.value == other.value
            && self.bytes.start <= other.bytes.start
            && other.bytes.end <= self.bytes.end
    }

    /// A bit for each of its bytes for which it can stand in for `piece`.
    fn takes_from(&self, piece: &Self) -> u8 {
        let would_tear = piece.bytes.len() > 1 && piece.is_aligned() && !self.is_aligned();
        if self.value != piece.value || would_tear && !piece.contains(self) {
            return 0;
        }
        let shared = self.bytes.clone().enumerate().filter(|(_, at)| piece.bytes.contains(at));
        shared.map(|(index, _)| 1 << index).sum()
    }
}

impl Step {
    /// How many of `originals` this step stands for, with the unused loads among them.
    fn replaces(&self, originals: &[Self]) -> Option<usize> {
        let mut covered = 0u8;
        for (count, original) in (1..).zip(originals) {
            let (whole, piece) = match (self, original) {
                _ if self == original && covered == 0 => return Some(count),
                (Self::Load(whole), Self::Load(piece)) => (whole, piece),
                (_, Self::Load(_)) => continue,
                (Self::Store(whole), Self::Store(piece))
                    if whole.contains(piece) && whole.takes_from(piece) & !covered != 0 =>
                {
                    (whole, piece)
                }
                _ => return None,
            };
            covered |= whole.takes_from(piece);
            if covered.count_ones() as usize == whole.bytes.len() {
                return Some(count);
            }
        }
        None
    }
}

impl Trace {
    /// What stays comparable when the helpers of `original` may have been replaced.
    pub fn apart_from_buffers_of(&self, original: &Self) -> Self {
        let stays = |step: &&Step| match step {
            Step::Load(span) | Step::Store(span) => !original.buffers.contains(&span.value),
            Step::Helper(number) => *number != MAP_UPDATE,
        };
        Self { steps: self.steps.iter().filter(stays).cloned().collect(), ..self.clone() }
    }

    /// The first step of a rewritten program that another processor could tell from this trace.
    pub fn difference(&self, rewritten: &Self) -> Option<String> {
        let start = |steps: &[Step]| {
            let words: Vec<_> = steps.iter().take(6).map(Step::to_string).collect();
            if words.is_empty() { "nothing".into() } else { words.join(", ") }
        };
        let (mut old, mut new) = (&self.steps[..], &rewritten.steps[..]);
        while let Some(count) = new.first().and_then(|step| step.replaces(old)) {
            (old, new) = (&old[count..], &new[1..]);
        }
        let is_same = new.is_empty() && old.iter().all(|step| matches!(step, Step::Load(_)));
        (!is_same).then(|| format!("{}\nbecame {}", start(old), start(new)))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(Span { value, bytes }) => write!(f, "load {value}[{bytes:?}]"),
            Self::Store(Span { value, bytes }) => write!(f, "store {value}[{bytes:?}]"),
            Self::Helper(number) => write!(f, "call {number}"),
        }
    }
}
