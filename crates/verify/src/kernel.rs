//! Which kernel is running, and whether it takes programs from this process.

use std::io;

use libbpf_sys as sys;

use crate::libbpf::{own, quietly, text};
use crate::{Error, ProgramType};

/// Succeeds if this process can load networking or tracing programs into the running kernel.
pub fn check_kernel() -> Result<(), Error> {
    const MOVE: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let code = [MOVE, EXIT].map(|code| sys::bpf_insn { code, ..Default::default() });
    let load = |kind: ProgramType| {
        // SAFETY: the name and options may be null, the count is the code's, the descriptor is new.
        unsafe {
            own(sys::bpf_prog_load(
                kind.0,
                std::ptr::null(),
                c"GPL".as_ptr(),
                code.as_ptr(),
                2,
                std::ptr::null_mut(),
            ))
        }
    };
    match quietly(|| {
        load(ProgramType::SCHED_CLS).or_else(|error| load(ProgramType::KPROBE).or(Err(error)))
    })
    .0
    {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Error::NoPrivilege),
        Err(error) => Err(Error::NoKernel(error)),
    }
}

/// The running kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    // SAFETY: zeros are a valid `utsname`, which the kernel fills with terminated strings.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        text(names.release.as_ptr()).unwrap_or_default()
    }
}
