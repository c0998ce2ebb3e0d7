//! The allocator of `heap.h`, for user space. Both work on the same lists and bitmap at once, with no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ebpf_opt_guard::layout::{CLASSES, Control as Word, MAX_BYTES};

use super::Heap;
use super::bitmap::{Bitmap, POSITION, change};
use super::control::unusable;
use crate::Result;

/// The first word of a block that is handed out, plus its class.
const IN_USE: u64 = 0x7573_6564 << 32;
/// The words that follow the lists.
const NEXT: u64 = CLASSES;
const END: u64 = CLASSES + 1;

fn class_of(size: u64) -> u64 {
    let units = (size + 7) / 16;
    let doublings = (units | 1).ilog2().saturating_sub(2);
    u64::from(doublings) * 4 + (units >> doublings)
}

fn units_of(class: u64) -> u64 {
    if class < 8 { class + 1 } else { (class % 4 + 5) << (class / 4 - 1) }
}

/// A list that is longer takes no more blocks, if there is a bitmap for them.
fn longest_list(class: u64) -> u64 {
    65536 >> (class / 4)
}

impl Heap {
    /// As `heap_malloc`: `size` bytes, aligned to 16, or `None` if the heap is full.
    pub fn malloc(&self, size: usize) -> Result<Option<u64>> {
        let Some((position, class)) = self.obtain(class_of((size as u64).min(MAX_BYTES)))? else {
            return Ok(None);
        };
        self.write_u64(self.at(position), IN_USE + class)?;
        Ok(Some(self.at(position) + 8))
    }

    /// The position of a block, and its class.
    fn obtain(&self, class: u64) -> Result<Option<(u64, u64)>> {
        if let Some(position) = self.reuse(class)? {
            return Ok(Some((position, class)));
        }
        let (units, end) = (units_of(class), self.state(END)?.load(Relaxed));
        let carve = |next: u64| next.checked_add(units * 16).filter(|&next| next <= end);
        if let Ok(position) = self.state(NEXT)?.try_update(SeqCst, SeqCst, carve) {
            return Ok(Some((position, class)));
        }
        if let Some(bitmap) = self.bitmap()? {
            return Ok(self.recover(&bitmap, units)?.map(|unit| (unit * 16 + 8, class)));
        }
        for larger in class + 1..CLASSES {
            if let Some(position) = self.reuse(larger)? {
                return Ok(Some((position, larger)));
            }
        }
        Ok(None)
    }

    fn recover(&self, bitmap: &Bitmap, units: u64) -> Result<Option<u64>> {
        if units > bitmap.units() {
            return Ok(None);
        }
        let mut found = bitmap.find_nearby(units);
        while !found.is_some_and(|unit| bitmap.claim(unit..unit + units)) {
            for class in 0..CLASSES {
                for _ in 0..=longest_list(class) {
                    let Some(position) = self.reuse(class)? else { break };
                    bitmap.loosen(position / 16..position / 16 + units_of(class));
                }
            }
            found = bitmap.search(units);
            if found.is_none() {
                break;
            }
        }
        Ok(found)
    }

    /// A heap that was laid out for an earlier header has none.
    fn bitmap(&self) -> Result<Option<Bitmap<'_>>> {
        let end = self.state(END)?.load(Relaxed) & POSITION;
        if end & 8 == 0 {
            return Ok(None);
        }
        let words = self.words(self.at(end), Bitmap::words_for(end) * 8)?;
        Ok(Some(Bitmap::new(words, self.state(NEXT)?, end)))
    }

    /// As `heap_calloc`: `count` zeroed elements, or `None` if the heap is full.
    pub fn calloc(&self, count: usize, size: usize) -> Result<Option<u64>> {
        let bytes = count.saturating_mul(size);
        let Some(pointer) = self.malloc(bytes)? else { return Ok(None) };
        self.words(pointer, bytes)?.iter().for_each(|word| word.store(0, Relaxed));
        Ok(Some(pointer))
    }

    /// As `heap_free`, for a block that either side allocated. Null is ignored; anything else that
    /// is not a block in use gives an error.
    pub fn free(&self, pointer: u64) -> Result<()> {
        if pointer == 0 {
            return Ok(());
        }
        let block = self.atomic(pointer.wrapping_sub(8))?;
        let class = block.load(SeqCst).wrapping_sub(IN_USE);
        if class >= CLASSES {
            return Err(unusable(format!("{pointer:#x} was not allocated, or is free already")));
        }
        let (list, position) = (self.state(class)?, (pointer - 8).wrapping_sub(self.at(0)));
        let bitmap = self.bitmap()?;
        loop {
            let seen = list.load(SeqCst);
            let first = seen & POSITION;
            let length = if first == 0 { 0 } else { self.read_u64(self.at(first))? >> 32 };
            if let Some(bitmap) = bitmap.as_ref().filter(|_| length > longest_list(class)) {
                block.store(0, SeqCst);
                bitmap.loosen(position / 16..position / 16 + units_of(class));
                return Ok(());
            }
            block.store((length + 1) << 32 | first, SeqCst);
            if change(list, seen, position) {
                return Ok(());
            }
        }
    }

    fn reuse(&self, class: u64) -> Result<Option<u64>> {
        let list = self.state(class)?;
        loop {
            let seen = list.load(SeqCst);
            if seen & POSITION == 0 {
                return Ok(None);
            }
            let second = self.read_u64(self.at(seen & POSITION))?;
            if change(list, seen, second) {
                return Ok(Some(seen & POSITION));
            }
        }
    }

    fn at(&self, position: u64) -> u64 {
        self.control().read(Word::Allocator).wrapping_add(position)
    }

    fn state(&self, word: u64) -> Result<&AtomicU64> {
        self.atomic(self.at(word * 8))
    }
}
