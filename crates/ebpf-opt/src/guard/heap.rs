//! A loaded object's heap, mapped into this process.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ebpf_ir::Place;
use ebpf_opt_guard::layout::{self, Control as Word, FRONT_PADDING, STAMP_FILLING, STAMP_FRESH};
use ebpf_opt_verify::{Map, Mapping};

use super::control::{Control, unusable};
use crate::{Error, ErrorKind, Result, input};

/// The name of the map that holds the heap.
pub const HEAP_MAP: &str = layout::HEAP_SECTION;

/// Copying the first contents takes microseconds, so whoever has not finished by now never will.
const FILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The heap of a loaded object. A pointer is the same `u64` here as in the programs, and null is zero.
///
/// Programs run meanwhile, so take their locks. Nothing in the heap is trusted: a pointer that does
/// not lead into it gives an error.
///
/// ```no_run
/// # fn walk(object: &[u8], control: std::os::fd::BorrowedFd, map: std::os::fd::BorrowedFd) -> ebpf_opt::Result<()> {
/// let heap = ebpf_opt::guard::Heap::map(control, map)?;
/// let _held = heap.lock(heap.variable(object, "lock")?)?;
/// let mut item = heap.read_u64(heap.variable(object, "head")?)?;
/// while item != 0 {
///     println!("{}", heap.read_u64(item + 16)?);
///     item = heap.read_u64(item)?;
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Heap {
    control: Control,
    memory: Mapping,
    /// Where in it the stamp lies, after the globals that are not in the heap.
    offset: u64,
    address: u64,
    bytes: u64,
}

/// A `heap_lock_t` that this process holds, until the value is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct HeapLock<'a>(&'a AtomicU64);

impl Drop for HeapLock<'_> {
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl Heap {
    /// Maps an object's [`CONTROL_MAP`](super::CONTROL_MAP) and [`HEAP_MAP`], wherever there is room.
    pub fn map(control: impl AsFd, heap: impl AsFd) -> Result<Heap> {
        Heap::open(Control::map(control)?, heap, false)
    }

    /// As [`Heap::map`], at the heap's own address, so that its pointers are valid in this process as
    /// they stand. Fails if something else is there.
    pub fn map_in_place(control: impl AsFd, heap: impl AsFd) -> Result<Heap> {
        Heap::open(Control::map(control)?, heap, true)
    }

    fn open(control: Control, heap: impl AsFd, in_place: bool) -> Result<Heap> {
        let (address, bytes) = (control.read(Word::HeapAddress), control.read(Word::HeapBytes));
        if !(1..=layout::MAX_BYTES).contains(&bytes) {
            return Err(unusable("the object has no heap; Control::map reaches its flag"));
        }
        let map = Map::from_fd(heap.as_fd(), HEAP_MAP).map_err(unusable)?;
        let offset = control.read(Word::HeapOffset);
        if u64::from(map.shape().value_size).checked_sub(offset) != Some(layout::map_bytes(bytes)) {
            return Err(unusable(format!("that map is not the {HEAP_MAP} of the same object")));
        }
        let start =
            if in_place { address.saturating_sub(FRONT_PADDING + offset) as usize } else { 0 };
        let memory = map.mmap_at(start).map_err(unusable)?;
        let heap = Heap { control, memory, offset, address, bytes };
        if heap.stamp().compare_exchange(STAMP_FRESH, STAMP_FILLING, SeqCst, SeqCst).is_ok() {
            heap.fill()?;
        }
        let deadline = Instant::now() + FILL_TIMEOUT;
        while heap.stamp().load(Acquire) == STAMP_FILLING && Instant::now() < deadline {
            thread::yield_now();
        }
        if heap.stamp().load(Acquire) != heap.control.read(Word::HeapStamp) {
            return Err(unusable(
                "the heap was laid out for another object, or another version of it; load with a fresh map",
            ));
        }
        Ok(heap)
    }

    fn own_words(&self) -> &[AtomicU64] {
        &self.memory.words()[self.offset as usize / 8..]
    }

    fn stamp(&self) -> &AtomicU64 {
        &self.own_words()[0]
    }

    fn fill(&self) -> Result<()> {
        let image = self.control.image();
        let target = self.words(self.control.read(Word::ImageAddress), image.len() * 8)?;
        for (word, value) in target.iter().zip(image) {
            // A word that the loader has written keeps its value.
            _ = word.compare_exchange(0, value.load(Relaxed), Relaxed, Relaxed);
        }
        self.stamp().store(self.control.read(Word::HeapStamp), Release);
        Ok(())
    }

    /// The flag and the fuel.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Puts the heap back as it was when loaded, locks included, and clears the flag. This is the
    /// simplest repair after a cancellation. No run may be under way, and no thread may use the heap.
    pub fn reset(&self) -> Result<()> {
        self.own_words()[1..].iter().for_each(|word| word.store(0, Relaxed));
        self.fill()?;
        self.control.clear();
        Ok(())
    }

    /// The pointer to a global variable that moved into the heap. `object` is the guarded object.
    pub fn variable(&self, object: &[u8], name: &str) -> Result<u64> {
        let object = input::read(object, 0)?;
        let heap = object.section_named(HEAP_MAP);
        let variables = object.symbols.values().filter_map(|symbol| match symbol.place {
            Place::Section { section, offset } if Some(section) == heap => Some((
                &symbol.name,
                self.address.wrapping_add(offset.checked_sub(self.offset + FRONT_PADDING)?),
            )),
            _ => None,
        });
        let variables = Vec::from_iter(variables);
        variables.iter().find(|variable| variable.0 == name).map(|variable| variable.1).ok_or_else(
            || {
                let names = input::list(variables.iter().map(|variable| variable.0));
                Error::new(
                    ErrorKind::Usage,
                    format!("no variable {name:?} lies in the heap; it has {names}"),
                )
            },
        )
    }

    /// The words that hold `length` bytes at `pointer`.
    pub(super) fn words(&self, pointer: u64, length: usize) -> Result<&[AtomicU64]> {
        let offset = pointer.wrapping_sub(self.address);
        let end = offset.checked_add(length as u64).filter(|&end| end <= self.bytes);
        let end = end.ok_or_else(|| {
            unusable(format!("{length} bytes at {pointer:#x} are not in the heap"))
        })?;
        let words = &self.own_words()[FRONT_PADDING as usize / 8..];
        Ok(&words[offset as usize / 8..end.div_ceil(8) as usize])
    }

    /// The aligned word at `pointer`.
    pub fn atomic(&self, pointer: u64) -> Result<&AtomicU64> {
        match self.words(pointer, 8)? {
            [word] => Ok(word),
            _ => Err(unusable(format!("{pointer:#x} is not aligned to 8 bytes"))),
        }
    }

    /// Reads an aligned number or pointer.
    pub fn read_u64(&self, pointer: u64) -> Result<u64> {
        Ok(self.atomic(pointer)?.load(Acquire))
    }

    /// Writes an aligned number or pointer.
    pub fn write_u64(&self, pointer: u64, value: u64) -> Result<()> {
        self.atomic(pointer).map(|word| word.store(value, Release))
    }

    /// Copies `length` bytes out of the heap.
    pub fn read(&self, pointer: u64, length: usize) -> Result<Vec<u8>> {
        let bytes =
            self.words(pointer, length)?.iter().flat_map(|word| word.load(Acquire).to_ne_bytes());
        Ok(bytes.skip(pointer as usize % 8).take(length).collect())
    }

    /// Copies `bytes` into the heap.
    pub fn write(&self, pointer: u64, mut bytes: &[u8]) -> Result<()> {
        let mut skipped = pointer as usize % 8;
        for word in self.words(pointer, bytes.len())? {
            let (part, rest) = bytes.split_at(bytes.len().min(8 - skipped));
            word.update(Release, Relaxed, |old| {
                let mut merged = old.to_ne_bytes();
                merged[skipped..][..part.len()].copy_from_slice(part);
                u64::from_ne_bytes(merged)
            });
            (bytes, skipped) = (rest, 0);
        }
        Ok(())
    }

    /// Takes the `heap_lock_t` at `pointer`, unless another holds it.
    pub fn try_lock(&self, pointer: u64) -> Result<Option<HeapLock<'_>>> {
        let word = self.atomic(pointer)?;
        Ok(word.compare_exchange(0, 1, Acquire, Relaxed).is_ok().then(|| HeapLock(word)))
    }

    /// Waits for the `heap_lock_t` at `pointer`. Fails if it is held while the flag is set, as a
    /// cancelled run keeps its locks. A program that waits for this process burns fuel meanwhile.
    pub fn lock(&self, pointer: u64) -> Result<HeapLock<'_>> {
        loop {
            if let Some(held) = self.try_lock(pointer)? {
                return Ok(held);
            }
            if self.control.cancelled().is_some() {
                return Err(unusable(format!(
                    "the lock at {pointer:#x} is held, and a run was cancelled; mend or reset the heap"
                )));
            }
            thread::yield_now();
        }
    }
}
