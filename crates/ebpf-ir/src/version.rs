//! The numbers of Linux's series.

use std::fmt;
use std::str::FromStr;

use thiserror::Error;

/// A series of Linux, such as 6.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KernelVersion {
    major: u16,
    minor: u16,
}

impl KernelVersion {
    /// The series `major.minor`.
    pub const fn new(major: u16, minor: u16) -> KernelVersion {
        KernelVersion { major, minor }
    }

    /// Its two numbers.
    pub const fn numbers(self) -> (u16, u16) {
        (self.major, self.minor)
    }
}

impl fmt::Display for KernelVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Text that does not name a kernel.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum ParseKernelVersionError {
    /// It does not begin with two numbers.
    #[error("{0:?} is not a kernel version; write it as in 6.1")]
    Spelling(String),
    /// No series with eBPF has these numbers.
    #[error(
        "there is no Linux {0} with eBPF; the series are 3.0 to 3.19, 4.0 to 4.20, 5.0 to 5.19, \
         6.0 to 6.19, and 7.x"
    )]
    NoSuchSeries(KernelVersion),
}

impl FromStr for KernelVersion {
    type Err = ParseKernelVersionError;

    /// Takes `6.1`, a tag such as `v6.8-rc1` or `linux-6.1.y`, and what `uname -r` prints.
    fn from_str(text: &str) -> Result<KernelVersion, Self::Err> {
        let lower = text.trim().to_ascii_lowercase();
        let bare = ["linux-", "linux ", "v"]
            .iter()
            .fold(&*lower, |text, prefix| text.strip_prefix(prefix).unwrap_or(text));
        let mut numbers = bare.split(['.', '-', '+', '_', '~']).map(str::parse);
        let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else {
            return Err(ParseKernelVersionError::Spelling(text.to_owned()));
        };
        let version = KernelVersion { major, minor };
        // Distributions have carried eBPF back to 3.10. The end of 7 is not known, and none has passed 20.
        match (major, minor) {
            (3 | 5 | 6, ..=19) | (4 | 7, ..=20) => Ok(version),
            _ => Err(ParseKernelVersionError::NoSuchSeries(version)),
        }
    }
}
