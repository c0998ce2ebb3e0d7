//! Where code is loaded: the series of Linux, and the kind of hook.

use std::fmt;
use std::str::FromStr;

use ebpf_ir::Target;

use crate::{Error, ErrorKind};

/// A series of Linux.
///
/// ```
/// use ebpf_opt::KernelVersion;
///
/// assert_eq!("6.12.48+deb13-amd64".parse::<KernelVersion>()?, KernelVersion::new(6, 12));
/// # Ok::<(), ebpf_opt::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KernelVersion(pub(crate) ebpf_ir::KernelVersion);

impl KernelVersion {
    /// The series `major.minor`.
    pub const fn new(major: u16, minor: u16) -> KernelVersion {
        KernelVersion(ebpf_ir::KernelVersion::new(major, minor))
    }
}

impl Default for KernelVersion {
    /// The series that output is made for unless another is named.
    fn default() -> KernelVersion {
        KernelVersion(Target::default().kernel)
    }
}

impl FromStr for KernelVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<KernelVersion, Error> {
        text.parse().map(KernelVersion).map_err(|cause| Error::new(ErrorKind::Usage, cause))
    }
}

impl fmt::Display for KernelVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> serde::Deserialize<'de> for KernelVersion {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl serde::Serialize for KernelVersion {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The kind of hook that bare bytecode is written for. It is parsed from bpftool's spelling.
///
/// ```
/// assert_eq!("tc".parse::<ebpf_opt::ProgramType>()?.to_string(), "sched_cls");
/// # Ok::<(), ebpf_opt::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramType(pub(crate) ebpf_ir::ProgramType);

impl FromStr for ProgramType {
    type Err = Error;

    fn from_str(name: &str) -> Result<ProgramType, Error> {
        ebpf_ir::ProgramType::from_name(name).map(ProgramType).ok_or_else(|| {
            let names =
                Vec::from_iter(ebpf_ir::ProgramType::all().map(|known| known.name())).join(", ");
            Error::new(
                ErrorKind::Usage,
                format!("no program type is called {name:?}; there are {names}"),
            )
        })
    }
}

impl fmt::Display for ProgramType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
