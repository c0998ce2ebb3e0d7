use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::ProgramType;

/// What a loader would decide about an object before loading it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub(crate) low_capabilities: bool,
    pub(crate) values: Vec<(String, Value)>,
    pub(crate) stub_undefined_functions: bool,
    #[serde(default)]
    pub(crate) counts_visits: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) hash_capacity: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) mappable: Vec<String>,
    pub(crate) only: Vec<String>,
    pub(crate) program_type: Option<ProgramType>,
    pub(crate) attach_targets: Vec<(String, String)>,
    pub(crate) target_btf: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Value {
    Integer(i128),
    Bits { offset: usize, bytes: Vec<u8>, mask: Vec<u8> },
}

impl Options {
    /// Every program, with the object's own values and all the capabilities of the process.
    pub fn new() -> Self {
        Self::default()
    }

    /// Faces the verifier with only `CAP_BPF` and `CAP_NET_ADMIN`, which makes it stricter.
    #[must_use]
    pub fn low_capabilities(mut self, low: bool) -> Self {
        self.low_capabilities = low;
        self
    }

    /// Gives a global variable, usually a read-only one, its load-time value.
    #[must_use]
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<i128>) -> Self {
        self.values.push((variable.into(), Value::Integer(value.into())));
        self
    }

    /// As [`set`](Self::set), for the bits that `mask` selects of the bytes from `offset` on.
    #[must_use]
    pub fn set_bits(
        mut self,
        variable: &str,
        offset: usize,
        bytes: Vec<u8>,
        mask: Vec<u8>,
    ) -> Self {
        self.values.push((variable.to_owned(), Value::Bits { offset, bytes, mask }));
        self
    }

    /// Loads each program once more with a full log, to give its [`Work`](crate::Work).
    #[must_use]
    pub fn count_visits(mut self, count: bool) -> Self {
        self.counts_visits = count;
        self
    }

    /// Leaves out every program that no call of this method names.
    #[must_use]
    pub fn only(mut self, program: impl Into<String>) -> Self {
        self.only.push(program.into());
        self
    }

    /// The type of the programs whose section name libbpf does not know. It is guessed otherwise.
    #[must_use]
    pub fn program_type(mut self, program_type: ProgramType) -> Self {
        self.program_type = Some(program_type);
        self
    }

    /// The kernel function that an fentry, fexit or similar program is meant for.
    #[must_use]
    pub fn attach_target(mut self, program: impl Into<String>, target: impl Into<String>) -> Self {
        self.attach_targets.push((program.into(), target.into()));
        self
    }

    /// Relocates CO-RE accesses against this BTF or ELF file, and not the kernel's own types.
    #[must_use]
    pub fn target_btf(mut self, path: impl Into<PathBuf>) -> Self {
        self.target_btf = Some(path.into());
        self
    }

    /// Lets a call of a function that the object leaves for a linker, such as `memcpy`, do nothing
    /// and return an unknown number. The code around it can then be verified, though not relied on.
    #[must_use]
    pub fn stub_undefined_functions(mut self, stub: bool) -> Self {
        self.stub_undefined_functions = stub;
        self
    }

    /// Shrinks larger hash maps to this many entries, which makes them quicker to create and list.
    #[must_use]
    pub fn hash_capacity(mut self, entries: u32) -> Self {
        self.hash_capacity = Some(entries);
        self
    }

    /// Creates this array with `BPF_F_MMAPABLE`, so that [`Map::mmap`](crate::Map::mmap) works.
    #[must_use]
    pub fn mappable(mut self, array: impl Into<String>) -> Self {
        self.mappable.push(array.into());
        self
    }

    pub(crate) fn selects(&self, program: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == program)
    }
}

impl Value {
    /// Writes the value into a variable's bytes, in this machine's order, if it fits.
    pub(crate) fn write(&self, variable: &mut [u8]) -> Option<()> {
        match self {
            Self::Bits { offset, bytes, mask } => {
                let place = variable.get_mut(*offset..)?.get_mut(..bytes.len())?;
                for ((place, byte), mask) in place.iter_mut().zip(bytes).zip(mask) {
                    *place = *place & !mask | byte;
                }
            }
            Self::Integer(value) => {
                let size = variable.len();
                let fits = match size {
                    1..=8 => (-(1 << (size * 8 - 1))..1 << (size * 8)).contains(value),
                    _ => size == 16,
                };
                variable.copy_from_slice(fits.then_some(value.to_le_bytes())?.get(..size)?);
                if cfg!(target_endian = "big") {
                    variable.reverse();
                }
            }
        }
        Some(())
    }
}
