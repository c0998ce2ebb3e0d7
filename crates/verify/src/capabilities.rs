//! Lowering the calling thread's capabilities for a while.

use std::io;

use crate::Error;

const VERSION_3: u32 = 0x2008_0522;
const CAP_NET_ADMIN: u32 = 12;
const CAP_BPF: u32 = 39;

/// The kernel splits each set of 64 capabilities over two of these.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Half {
    effective: u32,
    permitted: u32,
    inheritable: u32,
}

fn exchange(call: libc::c_long, sets: &mut [Half; 2]) -> io::Result<()> {
    let mut header = [VERSION_3, 0];
    // SAFETY: the header and the two halves are what version 3 of capget and capset takes.
    match unsafe { libc::syscall(call, header.as_mut_ptr(), sets.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// While this lives, its thread acts with at most `CAP_BPF` and `CAP_NET_ADMIN`.
///
/// Only the effective set changes, and only on this thread, so the rest of the process is unaware.
pub(crate) struct Lowered([Half; 2]);

impl Lowered {
    pub(crate) fn when(wanted: bool) -> Result<Option<Self>, Error> {
        wanted.then(Self::new).transpose().map_err(Error::during("lower capabilities"))
    }

    fn new() -> io::Result<Self> {
        let mut before = [Half::default(); 2];
        exchange(libc::SYS_capget, &mut before)?;
        let mut low = before;
        low[0].effective &= 1 << CAP_NET_ADMIN;
        low[1].effective &= 1 << (CAP_BPF - 32);
        exchange(libc::SYS_capset, &mut low)?;
        Ok(Self(before))
    }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        // Raising effective capabilities within the permitted set is always allowed.
        let _ = exchange(libc::SYS_capset, &mut self.0);
    }
}
