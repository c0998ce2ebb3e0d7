//! The one error type.

use ebpf_opt_fuse::Unsettled;

use crate::Remedy;

/// The result of everything here that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a job was not done. Its text gives the cause and the way out.
///
/// ```
/// let error = ebpf_opt::optimize(b"#!/bin/sh", &Default::default()).unwrap_err();
/// assert_eq!(error.kind(), ebpf_opt::ErrorKind::Input);
/// assert!(error.to_string().starts_with("not an ELF file"));
/// ```
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    kind: ErrorKind,
    input: Option<usize>,
    rejected_programs: Vec<String>,
    /// Whether one of them was too much work for a kernel that was asked.
    pub(crate) is_too_costly: bool,
    remedy: Option<Remedy>,
    cause: Box<dyn std::error::Error + Send + Sync>,
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input is damaged, too large, or not fit for the job.
    Input,
    /// An option is wrong, or does not suit the input.
    Usage,
    /// The result failed a check, such as a kernel's verifier.
    Rejected,
    /// There is no kernel to ask: privilege, QEMU or the `verify` feature is missing.
    NoKernel,
    /// A proof was asked for, and z3 is missing or failed.
    NoSolver,
}

impl Error {
    pub(crate) fn new(
        kind: ErrorKind,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Error {
        let cause = cause.into();
        let (remedy, rejected_programs) = (remedy_of(&*cause), Vec::new());
        Error { kind, input: None, rejected_programs, is_too_costly: false, remedy, cause }
    }

    pub(crate) fn with(self, remedy: Remedy) -> Error {
        Error { remedy: Some(remedy), ..self }
    }

    pub(crate) fn rejection(
        message: &str,
        rejected_programs: Vec<String>,
        is_too_costly: bool,
    ) -> Error {
        Error { rejected_programs, is_too_costly, ..Error::new(ErrorKind::Rejected, message) }
    }

    /// For `map_err`: blames the input at this position.
    pub(crate) fn in_input<E>(position: usize) -> impl Fn(E) -> Error
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        move |cause| Error::new(ErrorKind::Input, cause).at(position)
    }

    /// Says which input the error is about.
    pub(crate) fn at(self, position: usize) -> Error {
        Error { input: Some(position), ..self }
    }

    pub(crate) fn cause(&self) -> &(dyn std::error::Error + 'static) {
        &*self.cause
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The choice that fusing or inlining needs from the user, if that is the error.
    pub fn unsettled(&self) -> Option<&Unsettled> {
        self.cause.downcast_ref()
    }

    /// The option or the other job that is the way out, if one is.
    pub fn remedy(&self) -> Option<&Remedy> {
        self.remedy.as_ref()
    }

    /// The position, from 0, of the input that it is about, if it is about one.
    pub fn input(&self) -> Option<usize> {
        self.input
    }

    /// The program for which [`guard`](crate::guard) needs a verdict, or another, if that is the error.
    pub fn program_without_verdict(&self) -> Option<&str> {
        self.cause.downcast_ref::<ebpf_opt_guard::Error>()?.program_without_verdict()
    }

    /// The programs of the result that a kernel rejected, if that is the error.
    pub fn rejected_programs(&self) -> &[String] {
        &self.rejected_programs
    }
}

fn remedy_of(cause: &(dyn std::error::Error + 'static)) -> Option<Remedy> {
    use {ebpf_ir as ir, ebpf_opt_guard as guard, ebpf_opt_peephole as peephole};
    Some(match cause {
        _ if let Some(ir::Error::NotElf) = cause.downcast_ref() => Remedy::ReadAsBytecode,
        _ if let Some(ir::Error::NotBytecode) = cause.downcast_ref() => Remedy::ReadAsElf,
        _ if let Some(peephole::Error::UnknownFunction(_)) = cause.downcast_ref() => {
            Remedy::ListFunctions
        }
        _ if let Some(peephole::Error::Broken { .. }) = cause.downcast_ref() => Remedy::SkipPasses,
        _ if let Some(guard::Error::HeaderVersion(_)) = cause.downcast_ref() => Remedy::UseHeader,
        _ if let Some(ebpf_opt_seccomp::ReadError::Elf) = cause.downcast_ref() => {
            Remedy::TreatAsObject
        }
        _ => return None,
    })
}
