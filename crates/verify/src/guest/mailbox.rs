//! Memory that a running guest shares with its host, through which it gets more work.
//!
//! The serial line is too slow for objects. The guest sees this as QEMU's `ivshmem` device, which
//! needs no driver. The first word says whether there is a message, and the second gives its length.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, thread};

use crate::Mapping;

/// Only what is written takes room.
const BYTES: usize = 256 << 20;
const HEADER_BYTES: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// QEMU's name for the device.
pub(super) const DEVICE: &str = "ivshmem-plain";
const PCI_ALIAS: &str = "pci:v00001AF4d00001110";

/// The host's side.
#[derive(Debug)]
pub(super) struct Mailbox(File);

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len(BYTES as u64).map(|()| Self(file))
    }

    /// What QEMU must inherit.
    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn qemu_arguments(&self) -> [String; 4] {
        let file = format!("mem-path=/dev/fd/{}", self.descriptor());
        let memory = format!("memory-backend-file,id=mailbox,share=on,size={BYTES},{file}");
        ["-object".into(), memory, "-device".into(), format!("{DEVICE},memdev=mailbox")]
    }

    /// The guest must be waiting.
    pub fn post(&self, message: &[u8]) -> io::Result<()> {
        if message.len() > BYTES - HEADER_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write_all_at(message, HEADER_BYTES as u64)?;
        self.0.write_all_at(&(message.len() as u64).to_ne_bytes(), 8)?;
        self.0.write_all_at(&[1], 0)
    }
}

/// The guest's side.
pub(super) struct Inbox(Mapping);

impl Inbox {
    pub fn find() -> Option<Self> {
        let devices = fs::read_dir("/sys/bus/pci/devices").ok()?.flatten();
        let device = devices.map(|entry| entry.path()).find(|device| {
            fs::read_to_string(device.join("modalias")).is_ok_and(|id| id.starts_with(PCI_ALIAS))
        })?;
        let memory = File::options().read(true).write(true).open(device.join("resource2")).ok()?;
        Mapping::new(memory.as_fd(), BYTES, 0).ok().map(Self)
    }

    /// Waits for the next message.
    pub fn receive(&self) -> Vec<u8> {
        let words = self.0.words();
        while words[0].load(Ordering::Acquire) == 0 {
            thread::sleep(POLL_INTERVAL);
        }
        words[0].store(0, Ordering::Release);
        let length = words[1].load(Ordering::Relaxed) as usize;
        let mut message = Vec::with_capacity(length + 8);
        for word in &words[HEADER_BYTES / 8..][..length.div_ceil(8)] {
            message.extend_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
        }
        message.truncate(length);
        message
    }
}
