//! A map's memory, seen from this process.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::{io, ptr, slice};

/// Memory that this process shares with programs, which may change it at any time.
#[derive(Debug)]
pub struct Mapping {
    start: *mut libc::c_void,
    size: usize,
}

impl Mapping {
    pub(crate) fn new(map: BorrowedFd<'_>, size: usize, address: usize) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | if address == 0 { 0 } else { libc::MAP_FIXED_NOREPLACE };
        let address = ptr::without_provenance_mut(address);
        // SAFETY: with these flags, nothing that exists is replaced.
        let start = unsafe { libc::mmap(address, size, access, flags, map.as_raw_fd(), 0) };
        if start == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self { start, size })
        }
    }

    /// The memory itself.
    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the range is mapped while `self` lives, and atomics allow for other writers.
        unsafe { slice::from_raw_parts(self.start.cast(), self.size) }
    }

    /// The memory as words. Threads that may meet must all use this, or all use [`Mapping::bytes`].
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: as for `bytes`, and a mapping starts at a page.
        unsafe { slice::from_raw_parts(self.start.cast(), self.size / 8) }
    }

    /// The first offset within both at which they differ. No program should be running meanwhile.
    pub fn first_difference(&self, other: &Self) -> Option<usize> {
        const STRETCH: usize = 1 << 16;
        let size = self.size.min(other.size);
        // SAFETY: the stretch lies within both mappings.
        let start = (0..size).step_by(STRETCH).find(|&start| unsafe {
            let (ours, theirs) = (self.start.byte_add(start), other.start.byte_add(start));
            libc::memcmp(ours, theirs, STRETCH.min(size - start)) != 0
        })?;
        let byte = |of: &Self, offset: usize| of.bytes()[offset].load(Ordering::Relaxed);
        (start..size).find(|&offset| byte(self, offset) != byte(other, offset))
    }

    /// Copies `size` bytes from `offset`, unless they reach past the end.
    pub fn read(&self, offset: usize, size: usize) -> Option<Vec<u8>> {
        let source = self.bytes().get(offset..)?.get(..size)?;
        Some(source.iter().map(|byte| byte.load(Ordering::Relaxed)).collect())
    }

    /// Copies `bytes` to `offset`, unless they reach past the end.
    #[must_use = "nothing is written if the bytes do not fit"]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        let target = self.bytes().get(offset..)?.get(..bytes.len())?;
        target.iter().zip(bytes).for_each(|(place, &byte)| place.store(byte, Ordering::Relaxed));
        Some(())
    }
}

// SAFETY: the mapping belongs to no thread, and is only reached through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no borrow of it outlives `self`.
        unsafe { libc::munmap(self.start, self.size) };
    }
}
