//! The allocator's bitmap of loose units of 16 bytes, where freed neighbours form runs.
//!
//! ```text
//! | the word where the last search ended | ceiling | a chunk of bits | ceiling | a chunk of bits | ...
//! ```
//!
//! A ceiling is a length that no run which touches its chunk has, or zero. A failed search sets it,
//! and whoever sets bits in the chunk clears it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use ebpf_opt_guard::layout::CHUNK_WORDS;

/// The lower half of a list's word or a ceiling. The upper one counts changes.
pub(super) const POSITION: u64 = 0xffff_ffff;
/// How many words are searched where the last search ended.
const NEARBY: u64 = 16;

/// Puts `low` in the lower half of a word that still is as it was seen, and counts the change.
pub(super) fn change(word: &AtomicU64, seen: u64, low: u64) -> bool {
    let changed = (seen | POSITION).wrapping_add(1) + (low & POSITION);
    word.compare_exchange(seen, changed, SeqCst, SeqCst).is_ok()
}

/// Each word that the units lie in, with its first unit among them and their bits.
fn pieces(units: Range<u64>) -> impl Iterator<Item = (u64, u64, u64)> {
    let firsts = std::iter::successors(Some(units.start), |unit| Some((unit | 63) + 1));
    firsts.take_while(move |&unit| unit < units.end).map(move |unit| {
        (unit / 64, unit, u64::MAX >> (64 - (units.end - unit).min(64)) << (unit % 64))
    })
}

pub(super) struct Bitmap<'a> {
    words: &'a [AtomicU64],
    /// The position at which fresh memory starts.
    next: &'a AtomicU64,
    units: u64,
}

impl<'a> Bitmap<'a> {
    /// How many words it takes, for blocks that reach to the position `end`.
    pub fn words_for(end: u64) -> usize {
        (3 + end / 1024 + end / 1024 / CHUNK_WORDS) as usize
    }

    pub fn new(words: &'a [AtomicU64], next: &'a AtomicU64, end: u64) -> Bitmap<'a> {
        Bitmap { words, next, units: end / 16 }
    }

    pub fn units(&self) -> u64 {
        self.units
    }

    fn ceiling(&self, word: u64) -> &AtomicU64 {
        &self.words[(1 + word / CHUNK_WORDS * (CHUNK_WORDS + 1)) as usize]
    }

    fn bits(&self, word: u64) -> &AtomicU64 {
        &self.words[(2 + word / CHUNK_WORDS + word) as usize]
    }

    /// Units past the end, which only a damaged list leads to, are ignored.
    pub fn loosen(&self, units: Range<u64>) {
        let pieces = pieces(units.start..units.end.min(self.units));
        pieces.for_each(|(word, _, bits)| self.loosen_bits(word, bits));
    }

    fn loosen_bits(&self, word: u64, bits: u64) {
        self.bits(word).fetch_or(bits, SeqCst);
        let ceiling = self.ceiling(word);
        while !change(ceiling, ceiling.load(SeqCst), 0) {}
    }

    /// Takes the units, loose or fresh, unless another has taken one of them.
    pub fn claim(&self, units: Range<u64>) -> bool {
        let next = self.next.load(SeqCst);
        let loose = units.start..units.end.min(next / 16);
        for (word, first, bits) in pieces(loose.clone()) {
            let taken = self.bits(word).fetch_and(!bits, SeqCst) & bits;
            if taken != bits {
                self.loosen_bits(word, taken);
                self.loosen(loose.start..first);
                return false;
            }
        }
        let carve = || self.next.compare_exchange(next, units.end * 16 + 8, SeqCst, SeqCst);
        if loose.end < units.end && carve().is_err() {
            self.loosen(loose);
            return false;
        }
        self.words[0].store(units.end / 64, SeqCst);
        true
    }

    /// The first unit of a run that is near the last one. A large block would waste much there.
    pub fn find_nearby(&self, units: u64) -> Option<u64> {
        let word = self.words[0].load(SeqCst) & POSITION;
        (units < self.units / 32).then(|| self.find(units, word..word + units / 64 + NEARBY))?
    }

    /// The first unit of the first run.
    pub fn search(&self, units: u64) -> Option<u64> {
        if units > CHUNK_WORDS * 64 {
            return self.find(units, 0..u64::MAX);
        }
        (0..=self.units / 64).step_by(CHUNK_WORDS as usize).find_map(|word| {
            let (seen, margin) = (self.ceiling(word).load(SeqCst), units / 64 + 1);
            if (1..=units).contains(&(seen & POSITION)) {
                return None;
            }
            let found = self.find(units, word.saturating_sub(margin)..word + CHUNK_WORDS + margin);
            if found.is_none() {
                change(self.ceiling(word), seen, units);
            }
            found
        })
    }

    fn find(&self, units: u64, words: Range<u64>) -> Option<u64> {
        let fresh = self.next.load(SeqCst) / 16;
        let mut start = words.start * 64;
        for word in words.start..words.end.min(self.units / 64 + 1) {
            let fresh_bits = u64::MAX.unbounded_shl(fresh.saturating_sub(word * 64) as u32);
            let mut used = !(self.bits(word).load(SeqCst) | fresh_bits);
            while used != 0 && word * 64 + u64::from(used.trailing_zeros()) < start + units {
                let gap = used.trailing_zeros();
                let after = gap + (used >> gap).trailing_ones();
                (start, used) =
                    (word * 64 + u64::from(after), used & u64::MAX.unbounded_shl(after));
            }
            if start + units <= (word + 1) * 64 {
                return (start + units <= self.units).then_some(start);
            }
        }
        None
    }
}
