//! A place to run programs where they can reach no real interface.

use std::{io, panic, thread};

use crate::Error;

/// Runs `work` on a thread that has a network namespace of its own and stays on one processor.
///
/// A packet that a program clones or redirects there goes nowhere, and per-CPU maps always use the
/// same slot. This takes `CAP_SYS_ADMIN`.
pub fn isolated<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || {
            isolate().and_then(|()| crate::check_kernel()).map(|()| work())
        });
        let worker = worker.map_err(Error::during("start a thread"))?;
        worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

fn isolate() -> Result<(), Error> {
    // SAFETY: both calls affect only this thread, and zeros are an empty set of processors.
    unsafe {
        if libc::unshare(libc::CLONE_NEWNET) != 0 {
            return Err(Error::NoNamespace(io::Error::last_os_error()));
        }
        let mut processors = std::mem::zeroed();
        if let Ok(current @ ..1024) = usize::try_from(libc::sched_getcpu()) {
            libc::CPU_SET(current, &mut processors);
        }
        match libc::sched_setaffinity(0, size_of_val(&processors), &processors) {
            0 => Ok(()),
            _ => Err(Error::during("stay on one processor")(io::Error::last_os_error())),
        }
    }
}
