//! Program and map types, by the kernel's numbers and bpftool's names.

use std::fmt;

use libbpf_sys as sys;
use serde::{Deserialize, Serialize};

use crate::libbpf::text;

/// A `BPF_PROG_TYPE_*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProgramType(pub u32);

impl ProgramType {
    /// A socket filter.
    pub const SOCKET_FILTER: Self = Self(sys::BPF_PROG_TYPE_SOCKET_FILTER);
    /// A tc, tcx or netkit program.
    pub const SCHED_CLS: Self = Self(sys::BPF_PROG_TYPE_SCHED_CLS);
    /// An XDP program.
    pub const XDP: Self = Self(sys::BPF_PROG_TYPE_XDP);
    /// A cgroup's packet filter.
    pub const CGROUP_SKB: Self = Self(sys::BPF_PROG_TYPE_CGROUP_SKB);
    /// A kprobe or uprobe.
    pub const KPROBE: Self = Self(sys::BPF_PROG_TYPE_KPROBE);

    /// The type that bpftool calls `name`, such as `xdp` or `sched_cls`.
    pub fn from_name(name: &str) -> Option<Self> {
        (1..)
            .map(Self)
            .map_while(|kind| Some((kind, kind.name()?)))
            .find_map(|(kind, known)| (known == name).then_some(kind))
    }

    /// Whether [`Program::run`](crate::Program::run) can give this type a packet.
    pub fn takes_packets(self) -> bool {
        matches!(
            self.0,
            sys::BPF_PROG_TYPE_SOCKET_FILTER
                | sys::BPF_PROG_TYPE_SCHED_CLS
                | sys::BPF_PROG_TYPE_SCHED_ACT
                | sys::BPF_PROG_TYPE_XDP
                | sys::BPF_PROG_TYPE_CGROUP_SKB
                | sys::BPF_PROG_TYPE_LWT_IN
                | sys::BPF_PROG_TYPE_LWT_OUT
                | sys::BPF_PROG_TYPE_LWT_XMIT
        )
    }

    fn name(self) -> Option<String> {
        // SAFETY: libbpf answers any number with a static string or null.
        unsafe { text(sys::libbpf_bpf_prog_type_str(self.0)) }
    }
}

impl fmt::Display for ProgramType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().unwrap_or_else(|| self.0.to_string()))
    }
}

/// A `BPF_MAP_TYPE_*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MapType(pub u32);

impl MapType {
    /// A hash table.
    pub const HASH: Self = Self(sys::BPF_MAP_TYPE_HASH);
    /// An array, which is also what holds a section of global data.
    pub const ARRAY: Self = Self(sys::BPF_MAP_TYPE_ARRAY);
    /// An array of programs, for tail calls.
    pub const PROG_ARRAY: Self = Self(sys::BPF_MAP_TYPE_PROG_ARRAY);
    /// An array with one value per processor.
    pub const PERCPU_ARRAY: Self = Self(sys::BPF_MAP_TYPE_PERCPU_ARRAY);
    /// A longest-prefix table.
    pub const LPM_TRIE: Self = Self(sys::BPF_MAP_TYPE_LPM_TRIE);

    /// Whether each key has one value per processor.
    pub fn is_per_cpu(self) -> bool {
        matches!(
            self.0,
            sys::BPF_MAP_TYPE_PERCPU_ARRAY
                | sys::BPF_MAP_TYPE_PERCPU_HASH
                | sys::BPF_MAP_TYPE_LRU_PERCPU_HASH
                | sys::BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE
        )
    }

    /// Whether the map holds plain bytes under keys, rather than programs, sockets or events.
    pub fn holds_data(self) -> bool {
        self.is_hash() || self.is_array() || self == Self::LPM_TRIE
    }

    /// Whether it is a perf or ring buffer.
    pub fn holds_events(self) -> bool {
        matches!(self.0, sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY | sys::BPF_MAP_TYPE_RINGBUF)
    }

    pub(crate) fn is_hash(self) -> bool {
        matches!(
            self.0,
            sys::BPF_MAP_TYPE_HASH
                | sys::BPF_MAP_TYPE_PERCPU_HASH
                | sys::BPF_MAP_TYPE_LRU_HASH
                | sys::BPF_MAP_TYPE_LRU_PERCPU_HASH
        )
    }

    /// Whether the keys are the numbers below the capacity, each with plain bytes.
    pub fn is_array(self) -> bool {
        [Self::ARRAY, Self::PERCPU_ARRAY].contains(&self)
    }

    /// Whether the first program that uses the map reserves it for programs of its own type.
    pub(crate) fn holds_programs(self) -> bool {
        matches!(
            self.0,
            sys::BPF_MAP_TYPE_PROG_ARRAY
                | sys::BPF_MAP_TYPE_DEVMAP
                | sys::BPF_MAP_TYPE_DEVMAP_HASH
                | sys::BPF_MAP_TYPE_CPUMAP
        )
    }

    pub(crate) fn holds_maps(self) -> bool {
        matches!(self.0, sys::BPF_MAP_TYPE_ARRAY_OF_MAPS | sys::BPF_MAP_TYPE_HASH_OF_MAPS)
    }
}
