use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Failure, ProgramReport};

/// Why a question could not be put to a kernel.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process may not load programs.
    #[error(
        "this process may not load eBPF programs: run it as root, or with CAP_BPF and \
         CAP_NET_ADMIN (CAP_PERFMON for tracing programs), or verify in a kernel image"
    )]
    NoPrivilege,
    /// The kernel cannot load programs for anyone.
    #[error("this kernel cannot load eBPF programs ({0}): it needs CONFIG_BPF_SYSCALL")]
    NoKernel(#[source] io::Error),
    /// The process may not make a network namespace.
    #[error(
        "cannot make a network namespace to run programs in ({0}): run as root, or with CAP_SYS_ADMIN"
    )]
    NoNamespace(#[source] io::Error),
    /// QEMU is not installed.
    #[error("qemu-system-x86_64 is not on PATH: install QEMU (qemu-system-x86 on Debian)")]
    NoQemu,
    /// The file given as a kernel image cannot be booted.
    #[error("{}: {reason}", path.display())]
    Image {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The guest ended before its work did.
    #[error("the guest stopped before it finished{}", quoted(.0))]
    GuestStopped(String),
    /// The guest went silent.
    #[error("the guest was silent for {} s and was stopped{}", limit.as_secs(), quoted(console))]
    GuestTimeout {
        /// How long it was given.
        limit: Duration,
        /// The end of its console.
        console: String,
    },
    /// The guest hung or ended before it could be asked anything.
    #[error("{}: did not boot (it may be cut short, or lack a serial console): {cause}", path.display())]
    NoBoot {
        /// The kernel image.
        path: PathBuf,
        /// What became of the guest.
        cause: Box<Error>,
    },
    /// The guest hung or ended while it was verifying an object.
    #[error("Linux {kernel} did not finish verifying it: {cause}")]
    Unfinished {
        /// The kernel's release.
        kernel: String,
        /// The programs that it had judged by then.
        judged: Vec<ProgramReport>,
        /// What became of the guest.
        cause: Box<Error>,
    },
    /// The bytes are not something that a loader could read.
    #[error("{0}")]
    Object(String),
    /// [`load`](crate::load) could not load every program.
    #[error("{program} does not load: {failure}")]
    NotLoaded {
        /// The first program that failed.
        program: String,
        /// Why, with the end of the verifier's log.
        failure: Box<Failure>,
    },
    /// The object has nothing of that name.
    #[error("the object has no {kind} named {name:?}")]
    NotFound {
        /// "program", "map" or "variable".
        kind: &'static str,
        /// The name asked for.
        name: String,
    },
    /// A key or value does not fit its place.
    #[error("{what} takes {size} bytes, which the value given does not fit")]
    Size {
        /// The place.
        what: String,
        /// Its size.
        size: usize,
    },
    /// A system call failed.
    #[error("could not {action}: {source}")]
    System {
        /// What was being done.
        action: String,
        /// What the system answered.
        source: io::Error,
    },
}

fn quoted(console: &str) -> String {
    match console.trim() {
        "" => String::new(),
        words => format!("; its last words:\n{words}"),
    }
}

impl Error {
    /// Whether there was no kernel to ask, as opposed to something wrong with the input.
    pub fn is_no_kernel(&self) -> bool {
        matches!(
            self,
            Self::NoPrivilege
                | Self::NoKernel(_)
                | Self::NoNamespace(_)
                | Self::NoQemu
                | Self::GuestStopped(_)
                | Self::GuestTimeout { .. }
                | Self::NoBoot { .. }
                | Self::Unfinished { .. }
        )
    }

    /// For `map_err`: names what was being done when the system refused.
    pub(crate) fn during(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::System { action: action.into(), source }
    }
}
