//! The kernels that the output must load on, and what their verifiers can see.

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

/// Where the output must load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The oldest kernel.
    pub kernel: KernelVersion,
    /// Whether the CPU, or the loader's flags, forbid unaligned access.
    pub strict_alignment: bool,
    /// Whether the loader has `CAP_PERFMON`.
    pub privileged: bool,
}

impl Default for Target {
    fn default() -> Target {
        Target { kernel: KernelVersion::new(6, 1), strict_alignment: false, privileged: false }
    }
}

impl Target {
    fn since(&self, major: u16, minor: u16) -> bool {
        self.kernel >= KernelVersion::new(major, minor)
    }

    /// Whether the verifier knows all that [`crate::analysis`] credits it with, which is what 6.1
    /// knows. Older ones track fewer bounds, copies and spills.
    pub fn sees_analysis(&self) -> bool {
        self.since(6, 1)
    }

    /// Whether `<` and `<=` exist beside `>` and `>=`.
    pub fn has_less_than(&self) -> bool {
        self.since(4, 14)
    }

    /// Whether ISA v4 exists: sign-extending moves and loads, `bswap` and `gotol`.
    pub fn has_isa_v4(&self) -> bool {
        self.since(6, 6)
    }

    /// Whether an immediate can be stored to the context.
    pub fn stores_immediates_to_context(&self) -> bool {
        self.since(6, 4)
    }

    /// Whether an immediate that is stored to the stack stays known. Only later releases of 6.1 have that.
    pub fn tracks_stored_immediates(&self) -> bool {
        self.since(6, 3)
    }

    /// Whether a spill alone links a register to its slot, so that a check of one bounds the other.
    pub fn links_spills(&self) -> bool {
        self.since(6, 12)
    }

    /// Whether a narrow store may hit a spilled number even without `CAP_PERFMON`.
    pub fn overwrites_spills(&self) -> bool {
        self.since(6, 12)
    }
}
