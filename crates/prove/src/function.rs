//! What the validator is given: a version of a function, and what is known around it.

use std::collections::{BTreeMap, BTreeSet};

use crate::isa::{Op, Order};

/// A series of Linux, as its two numbers.
pub type Series = (u16, u16);

/// The key of `bpf_rdonly_cast`.
pub const CAST: i32 = -1;

/// What `r1` points to at entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// `struct xdp_md`.
    Xdp,
    /// `struct __sk_buff`.
    Skb,
    /// Plain memory.
    Memory,
}

/// A field of the current task, or of its credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaskField {
    Pid,
    Tgid,
    Credentials,
    Name,
    Uid,
    Gid,
}

/// A value that the loader fills in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Patch {
    /// Any, with a key that equal questions share.
    Unknown(u32),
    Offset(TaskField),
    /// The id of the type that addresses are cast to.
    View,
    /// Whether the kernel is of this series or a later one.
    Since(Series),
}

impl Patch {
    pub fn key(self) -> u64 {
        match self {
            Self::Unknown(key) => key.into(),
            Self::Offset(field) => 1 << 32 | field as u64,
            Self::View => 2 << 32,
            Self::Since((major, minor)) => 3 << 32 | u64::from(major) << 16 | u64::from(minor),
        }
    }
}

/// One version of a function. Maps, data and functions are named by keys that all versions share,
/// and every call but a helper's is an [`Op::Kfunc`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// Targets count from the function's start.
    pub code: Vec<Op>,
    /// The instructions whose constant or offset the loader fills in.
    pub patches: BTreeMap<usize, Patch>,
    /// The instructions at which the copy of a callee has returned, with the depth of its caller.
    pub returns: BTreeMap<usize, u8>,
}

/// What is known around a function.
#[derive(Clone, Debug)]
pub struct Environment {
    pub order: Order,
    /// Whether `r1` is known to be a context, and of which kind.
    pub context: Option<Context>,
    /// How many low bits of `r0` the caller sees.
    pub result_bits: u32,
    /// The sizes of key and value, by map.
    pub map_sizes: BTreeMap<u32, (u32, u32)>,
    /// The maps that are arrays.
    pub arrays: BTreeSet<u32>,
    /// The keys of the data that never changes.
    pub read_only: Vec<u32>,
    /// The bytes of that data which no loader changes either, by key and offset.
    pub frozen: BTreeMap<(u32, u64), u8>,
    /// For each callee, `.` for an argument that it takes and `-` for one that it ignores. One that
    /// is not listed takes five.
    pub arguments: BTreeMap<u32, String>,
}
