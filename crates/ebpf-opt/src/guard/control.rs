//! The flag and the fuel of a loaded object.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};

use ebpf_opt_guard::MAX_FUEL;
use ebpf_opt_guard::layout::{
    self, Control as Word, FOREIGN_HEAP, MAGIC, NO_FREE_STACK, OUT_OF_TIME, RESETTING,
    STACK_OVERFLOW, VERSION,
};
use ebpf_opt_verify::{Map, Mapping};

use super::Cancellation;
use crate::{Error, ErrorKind, Result};

/// The name of the map that [`Control`] reads.
pub const CONTROL_MAP: &str = layout::CONTROL_SECTION;

/// What a guarded object shares with user space, heap or no heap.
#[derive(Debug)]
pub struct Control {
    memory: Mapping,
}

pub(super) fn unusable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::new(ErrorKind::Input, cause)
}

impl Control {
    /// Maps [`CONTROL_MAP`], which the loader must have made with `BPF_F_MMAPABLE`, as libbpf does.
    pub fn map(control: impl AsFd) -> Result<Control> {
        let map = Map::from_fd(control.as_fd(), CONTROL_MAP).map_err(unusable)?;
        let control = Control { memory: map.mmap().map_err(unusable)? };
        let first = control.memory.words().first().map_or(0, |word| word.load(Ordering::Relaxed));
        match first.wrapping_sub(MAGIC) {
            VERSION if control.memory.words().len() >= Word::WORDS => Ok(control),
            version @ 2..0x1_0000 => Err(unusable(format!(
                "the object was guarded with version {version} of the layout, and this library \
                 knows version {VERSION}; use the same ebpf-opt for both"
            ))),
            _ => Err(unusable(format!("that map is not the {CONTROL_MAP} of a guarded object"))),
        }
    }

    /// Why the flag is set, if it is.
    pub fn cancelled(&self) -> Option<Cancellation> {
        let line = || self.read(Word::CancelledLine) as u32;
        match self.read(Word::Cancelled) {
            0 => None,
            FOREIGN_HEAP => Some(Cancellation::ForeignHeap),
            OUT_OF_TIME => Some(Cancellation::OutOfTime { line: line() }),
            RESETTING => Some(Cancellation::Resetting),
            STACK_OVERFLOW => Some(Cancellation::StackOverflow { line: line() }),
            NO_FREE_STACK => Some(Cancellation::NoFreeStack { line: line() }),
            _ => Some(Cancellation::OutOfFuel { line: line() }),
        }
    }

    /// How many runs have been cancelled since the object was loaded.
    pub fn cancellations(&self) -> u64 {
        self.read(Word::Cancellations)
    }

    /// Clears the flag, which lets programs with a heap run again. Mend the heap first.
    pub fn clear(&self) {
        self.set_flag(0);
    }

    /// Returns what it was.
    pub(super) fn set_flag(&self, flag: u64) -> u64 {
        self.word(Word::Cancelled).swap(flag, Ordering::SeqCst)
    }

    /// How many rounds of its loops a run may take.
    pub fn fuel(&self) -> u32 {
        self.read(Word::Fuel) as u32
    }

    /// Changes that for the runs that start from now on.
    pub fn set_fuel(&self, fuel: u32) -> Result<()> {
        if !(1..=MAX_FUEL).contains(&fuel) {
            return Err(Error::new(ErrorKind::Usage, ebpf_opt_guard::Error::Fuel));
        }
        self.word(Word::Fuel).store(fuel.into(), Ordering::Relaxed);
        Ok(())
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        &self.memory.words()[word as usize]
    }

    pub(super) fn read(&self, word: Word) -> u64 {
        self.word(word).load(Ordering::SeqCst)
    }

    /// The heap's first contents.
    pub(super) fn image(&self) -> &[AtomicU64] {
        &self.memory.words()[Word::WORDS..]
    }
}
