//! How a command ends.

use std::fmt::Display;
use std::path::Path;

use ebpf_opt::ErrorKind;

use crate::paths::shown;

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    /// Rejected, over budget or not equivalent.
    CheckFailed = 1,
    /// Bad usage or unusable input.
    Unusable = 2,
    /// No kernel to ask, or no z3.
    NoKernel = 3,
}

impl Status {
    pub fn of_check(passed: bool) -> Status {
        if passed { Status::Done } else { Status::CheckFailed }
    }
}

/// `Ok` once a report is printed, even one of a failed check.
pub type Outcome = Result<Status, Failure>;

/// Why a command stopped: one message with the file, the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub status: Status,
    message: String,
}

impl Failure {
    pub fn usage(message: impl Display) -> Failure {
        Failure { status: Status::Unusable, message: message.to_string() }
    }

    pub fn in_file(path: &Path, cause: impl Display) -> Failure {
        Failure::usage(format_args!("{}: {cause}", shown(path)))
    }

    /// For `map_err`: names the file that a library error is about. `inputs` are in the order in
    /// which the library got them.
    pub fn among(inputs: &[impl AsRef<Path>]) -> impl Fn(ebpf_opt::Error) -> Failure {
        move |error| {
            let input = error.input().and_then(|position| inputs.get(position));
            let Failure { status, message } = error.into();
            let file = input.map(|input| shown(input.as_ref()) + ": ").unwrap_or_default();
            Failure { status, message: file + &message }
        }
    }
}

impl From<ebpf_opt::Error> for Failure {
    fn from(error: ebpf_opt::Error) -> Failure {
        let status = match error.kind() {
            ErrorKind::Rejected => Status::CheckFailed,
            ErrorKind::NoKernel | ErrorKind::NoSolver => Status::NoKernel,
            _ => Status::Unusable,
        };
        Failure { status, message: crate::hints::added(&error, error.remedy()) }
    }
}
