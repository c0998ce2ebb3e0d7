//! The filters of processes: reading those of a running one, and giving one to a new one.
//!
//! System calls otherwise belong in `ebpf-opt-verify`, but that crate needs a C compiler, and these
//! must work without one. No safe crate reads filters through `ptrace`, and `seccompiler`
//! always sets `no_new_privs`, which a service that relies on setuid helpers cannot have.
#![allow(unsafe_code, reason = "the system calls that the module's comment explains")]

use std::ffi::c_long;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, ptr};

use crate::abi::Abi;
use crate::call::Call;
use crate::filter::Filter;
use crate::insn::Raw;
use crate::limits::FILTER_INSTRUCTIONS;
use crate::procfs::{self, status_field};
use crate::verdict::Verdict;

const PTRACE_SECCOMP_GET_FILTER: c_long = 0x420c;
const PTRACE_SECCOMP_GET_METADATA: c_long = 0x420d;

/// The filters of a running thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capture {
    /// Oldest first.
    pub filters: Vec<CapturedFilter>,
    /// The other threads of its process that have another number of filters.
    pub differing_threads: Vec<u32>,
    /// Whether the stack is unfinished: the thread installed another filter just after these were
    /// read, or is still a launcher that has yet to run its program.
    pub still_installing: bool,
}

/// One filter of a running thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CapturedFilter {
    /// The raw `sock_filter` array, as it was installed.
    pub bytes: Vec<u8>,
    /// Whether it was installed with `SECCOMP_FILTER_FLAG_LOG`, which its bytes do not say.
    pub logs: bool,
}

/// Why filters were not read from a process, or not given to one.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ProcessError {
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("process {0} has no seccomp filter")]
    NoFilter(u32),
    #[error(
        "process {0} had no seccomp filter yet, and is still starting; try again once it is ready"
    )]
    NoFilterYet(u32),
    #[error("process {pid} is being traced by process {tracer}; detach that first")]
    Traced { pid: u32, tracer: u32 },
    #[error(
        "cannot read the filters of process {0}: {1}. It takes CAP_SYS_ADMIN and CAP_SYS_PTRACE, no \
         seccomp filter on ebpf-opt itself, and a kernel with CONFIG_CHECKPOINT_RESTORE"
    )]
    Refused(u32, io::Error),
    #[error("it gives execve {0}, so no command can start under it")]
    DeniesExec(Verdict),
    #[error(
        "{0} instructions; the kernel takes at most {FILTER_INSTRUCTIONS} in a filter, so fuse it first"
    )]
    TooLong(usize),
}

/// Reads the filters of the thread `pid`, which stops for as long as that takes. Then watches it
/// for more, for up to two seconds.
pub fn capture(pid: u32) -> Result<Capture, ProcessError> {
    match status_field(pid, "Seccomp") {
        None if status_field(pid, "Pid").is_none() => return Err(ProcessError::NoProcess(pid)),
        Some(libc::SECCOMP_MODE_FILTER) => {}
        _ if procfs::is_launcher(pid) || procfs::gains_filters(pid, 0) => {
            return Err(ProcessError::NoFilterYet(pid));
        }
        _ => return Err(ProcessError::NoFilter(pid)),
    }
    if let Some(tracer @ 1..) = status_field(pid, "TracerPid") {
        return Err(ProcessError::Traced { pid, tracer });
    }
    let is_launcher = procfs::is_launcher(pid);
    let filters = Stopped::seize(pid).and_then(|thread| thread.filters()).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::ESRCH) => ProcessError::NoProcess(pid),
            _ => ProcessError::Refused(pid, error),
        }
    })?;
    let differs = |&thread: &u32| {
        thread != pid && procfs::filter_count(thread).is_some_and(|count| count != filters.len())
    };
    let differing_threads = procfs::threads(pid).into_iter().filter(differs).collect();
    let still_installing = is_launcher || procfs::gains_filters(pid, filters.len());
    Ok(Capture { filters, differing_threads, still_installing })
}

/// A thread that is traced and stopped, until this is dropped.
struct Stopped {
    pid: libc::pid_t,
    /// A signal that it was about to get, and must still get.
    signal: usize,
}

impl Stopped {
    fn seize(pid: u32) -> io::Result<Stopped> {
        let mut thread = Stopped { pid: pid.cast_signed(), signal: 0 };
        thread.request(libc::PTRACE_SEIZE as c_long, 0)?;
        thread.request(libc::PTRACE_INTERRUPT as c_long, 0)?;
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        let mut wait = || unsafe { libc::waitpid(thread.pid, &raw mut status, libc::__WALL) };
        while let Err(error) = check(wait().into()) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let is_ptrace_event = status >> 16 != 0;
        if libc::WIFSTOPPED(status) && !is_ptrace_event {
            thread.signal = libc::WSTOPSIG(status) as usize;
        }
        Ok(thread)
    }

    fn filters(&self) -> io::Result<Vec<CapturedFilter>> {
        let (pid, mut filters) = (c_long::from(self.pid), Vec::new());
        let mut buffer = vec![0u8; FILTER_INSTRUCTIONS * Raw::BYTES];
        loop {
            let index = filters.len();
            // SAFETY: the kernel writes one filter, and the buffer holds the longest that it takes.
            let count = match check(unsafe {
                libc::syscall(
                    libc::SYS_ptrace,
                    PTRACE_SECCOMP_GET_FILTER,
                    pid,
                    index,
                    buffer.as_mut_ptr(),
                )
            }) {
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(filters),
                count => count? as usize,
            };
            // The kernel's `struct seccomp_metadata`: the filter's position, and its flags.
            let mut metadata = [index as u64, 0];
            let size = size_of_val(&metadata);
            // SAFETY: the kernel reads and writes no more than `size` bytes.
            check(unsafe {
                libc::syscall(
                    libc::SYS_ptrace,
                    PTRACE_SECCOMP_GET_METADATA,
                    pid,
                    size,
                    metadata.as_mut_ptr(),
                )
            })?;
            // The flag is the only one that the kernel reports.
            let logs = metadata[1] != 0;
            filters.push(CapturedFilter { bytes: buffer[..count * Raw::BYTES].to_vec(), logs });
        }
    }

    /// For requests that take no pointer.
    fn request(&self, request: c_long, value: usize) -> io::Result<c_long> {
        // SAFETY: seizing, interrupting and detaching touch no memory of ours.
        check(unsafe {
            libc::syscall(libc::SYS_ptrace, request, c_long::from(self.pid), 0usize, value)
        })
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // This fails only if the thread has gone, or was never seized.
        let _ = self.request(libc::PTRACE_DETACH as c_long, self.signal);
    }
}

/// Makes `command` install `filter` as the last thing before its `execve`. With `logs`, the kernel
/// audits what the filter denies.
///
/// Like systemd, this sets `no_new_privs` only where the kernel demands it, which is without
/// `CAP_SYS_ADMIN`.
pub fn confine(command: &mut Command, filter: &Filter, logs: bool) -> Result<(), ProcessError> {
    if filter.size() > FILTER_INSTRUCTIONS {
        return Err(ProcessError::TooLong(filter.size()));
    }
    let execve = Abi::native().and_then(|abi| Call::named(abi, "execve"));
    let verdict = execve.map(|call| filter.run(&Call { args: [Call::SOME_ADDRESS; 6], ..call }).0);
    if let Some(verdict) = verdict.filter(|verdict| !verdict.may_proceed()) {
        return Err(ProcessError::DeniesExec(verdict));
    }
    let code = filter.raw();
    let install_somehow = move || match install(&code, logs) {
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            forgo_privileges()?;
            install(&code, logs)
        }
        other => other,
    };
    // SAFETY: the closure makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(install_somehow) };
    Ok(())
}

fn forgo_privileges() -> io::Result<()> {
    // SAFETY: it takes only numbers.
    let result = unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) };
    check(result.into()).map(drop)
}

/// Prefers `prctl`, because systemd's allow-lists have that and lack `seccomp`.
fn install(code: &[Raw], logs: bool) -> io::Result<()> {
    let program =
        libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut().cast() };
    let program = ptr::from_ref(&program);
    // SAFETY: `Raw` is laid out as `sock_filter`, and the kernel only copies the program.
    let result = unsafe {
        if logs {
            let mode = libc::SECCOMP_SET_MODE_FILTER as usize;
            libc::syscall(libc::SYS_seccomp, mode, libc::SECCOMP_FILTER_FLAG_LOG, program)
        } else {
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, program).into()
        }
    };
    check(result).map(drop)
}

fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
