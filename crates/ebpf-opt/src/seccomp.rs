//! Fusing a stack of seccomp filters into one.
//!
//! ```
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/seccomp"))?;
//! use ebpf_opt::seccomp::{self, Equivalence};
//!
//! let stack = [std::fs::read("podman-tree/00.bpf")?, std::fs::read("systemd-redis/33.bpf")?];
//! let fused = seccomp::fuse(&stack)?;
//! assert!(fused.report.proved && fused.report.longest_path <= 20);
//! assert_eq!(seccomp::equiv(&stack, &[fused.bytes])?, Equivalence::Equivalent);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A stack is given oldest filter first, and each filter in any [`Encoding`].

pub use ebpf_opt_seccomp::{
    Abi, AbiTable, Call, CallRule, Description, Difference, Encoding, Equivalence, Line, Method,
    Outcome, Report, Verdict, Warning,
};
#[cfg(target_os = "linux")]
pub use ebpf_opt_seccomp::{Capture, CapturedFilter};
use ebpf_opt_seccomp::{Filter, ReadError};

use crate::{Error, ErrorKind, Output, Result};

/// Makes one raw filter that gives every system call the verdict of `stack`.
///
/// A result that is too long for the kernel is [`ErrorKind::Rejected`].
pub fn fuse(stack: &[impl AsRef<[u8]>]) -> Result<Output<Report>> {
    let (fused, report) = ebpf_opt_seccomp::fuse(&read_all(stack, 0)?).map_err(convert_error)?;
    Ok(Output { bytes: fused.write(Encoding::Raw), report })
}

/// Decides whether two stacks agree on every system call. In an error, the positions of `second`
/// follow those of `first`.
pub fn equiv(first: &[impl AsRef<[u8]>], second: &[impl AsRef<[u8]>]) -> Result<Equivalence> {
    let (first, second) = (read_all(first, 0)?, read_all(second, first.len())?);
    ebpf_opt_seccomp::equiv(&first, &second).map_err(convert_error)
}

/// Lists each filter, and says what the stack does to each system call.
pub fn show(stack: &[impl AsRef<[u8]>]) -> Result<Description> {
    ebpf_opt_seccomp::describe(&read_all(stack, 0)?).map_err(convert_error)
}

/// Gives the same filter in another encoding.
pub fn encode(filter: &[u8], encoding: Encoding) -> Result<Vec<u8>> {
    Ok(read(filter, 0)?.write(encoding))
}

/// Reads the filters of a running thread, which stops for as long as that takes. Then watches it for
/// more, for up to two seconds. Without `CAP_SYS_ADMIN` the error is
/// [`ErrorKind::NoKernel`].
#[cfg(target_os = "linux")]
pub fn capture(pid: u32) -> Result<Capture> {
    ebpf_opt_seccomp::capture(pid).map_err(|error| match error {
        ebpf_opt_seccomp::ProcessError::Refused(..) => Error::new(ErrorKind::NoKernel, error),
        _ => Error::new(ErrorKind::Usage, error),
    })
}

/// Makes `command` install `filter` just before it runs its program. With `logs`, the kernel audits
/// what the filter denies.
///
/// `no_new_privs` is set only where the kernel demands it, which is without `CAP_SYS_ADMIN`.
#[cfg(target_os = "linux")]
pub fn confine(command: &mut std::process::Command, filter: &[u8], logs: bool) -> Result<()> {
    ebpf_opt_seccomp::confine(command, &read(filter, 0)?, logs).map_err(Error::in_input(0))
}

fn read(bytes: &[u8], position: usize) -> Result<Filter> {
    Filter::read(bytes).map_err(|error| match ebpf_ir::ForeignFormat::of(bytes) {
        Some(format) => Error::in_input(position)(format!("not a seccomp filter: {format}")),
        None => Error::in_input(position)(error),
    })
}

fn read_all(stack: &[impl AsRef<[u8]>], first_position: usize) -> Result<Vec<Filter>> {
    stack
        .iter()
        .zip(first_position..)
        .map(|(bytes, position)| read(bytes.as_ref(), position))
        .collect()
}

fn convert_error(error: ebpf_opt_seccomp::Error) -> Error {
    use ebpf_opt_seccomp::Error::*;
    match error {
        NoFilter => Error::new(ErrorKind::Usage, error),
        StackSize(_) => Error::new(ErrorKind::Input, error),
        SeveralNotifiers { newer: position, .. } | NoScratch { filter: position } => {
            Error::in_input(position)(error)
        }
        TooLong(_) | SelfCheck(_) => Error::new(ErrorKind::Rejected, error),
    }
}

impl Error {
    /// Whether the input is a seccomp policy in JSON, which its own launcher must compile and
    /// install, so that the filters can be captured.
    pub fn is_uncompiled_policy(&self) -> bool {
        matches!(self.cause().downcast_ref(), Some(ReadError::Profile | ReadError::Json))
    }
}
