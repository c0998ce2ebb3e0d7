//! The allocator of `heap.h`, for user space. Both work on the same lists at once, with no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ebpf_opt_guard::layout::{CLASSES, Control as Word, MAX_BYTES};

use super::Heap;
use super::control::unusable;
use crate::Result;

/// The first word of a block that is handed out, plus its class.
const IN_USE: u64 = 0x7573_6564 << 32;
/// The part of a list's word that leads to its first block. The rest counts changes.
const POSITION: u64 = 0xffff_ffff;
/// The words that follow the lists.
const NEXT: u64 = CLASSES;
const END: u64 = CLASSES + 1;

fn class_of(size: u64) -> u64 {
    let units = (size + 7) / 16;
    let doublings = (units | 1).ilog2().saturating_sub(2);
    u64::from(doublings) * 4 + (units >> doublings)
}

fn bytes_of(class: u64) -> u64 {
    if class < 8 { (class + 1) * 16 } else { ((class % 4 + 5) * 16) << (class / 4 - 1) }
}

fn with_first(list: u64, position: u64) -> u64 {
    (list | POSITION).wrapping_add(1) + (position & POSITION)
}

impl Heap {
    /// As `heap_malloc`: `size` bytes, aligned to 16, or `None` if the heap is full.
    pub fn malloc(&self, size: usize) -> Result<Option<u64>> {
        let wanted = class_of((size as u64).min(MAX_BYTES));
        for class in wanted..CLASSES {
            let mut position = self.reuse(class)?;
            if class == wanted && position.is_none() {
                let end = self.state(END)?.load(Relaxed);
                let carve =
                    |next: u64| next.checked_add(bytes_of(class)).filter(|&next| next <= end);
                position = self.state(NEXT)?.try_update(SeqCst, SeqCst, carve).ok();
            }
            if let Some(position) = position {
                self.write_u64(self.at(position), IN_USE + class)?;
                return Ok(Some(self.at(position) + 8));
            }
        }
        Ok(None)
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
        self.state(class)?.update(SeqCst, SeqCst, |list| {
            block.store(list & POSITION, SeqCst);
            with_first(list, (pointer - 8).wrapping_sub(self.at(0)))
        });
        Ok(())
    }

    fn reuse(&self, class: u64) -> Result<Option<u64>> {
        let list = self.state(class)?;
        loop {
            let seen = list.load(SeqCst);
            if seen & POSITION == 0 {
                return Ok(None);
            }
            let second = self.read_u64(self.at(seen & POSITION))?;
            if list.compare_exchange(seen, with_first(seen, second), SeqCst, SeqCst).is_ok() {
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
