//! Programs and maps as a loader hands them to the kernel: linked, with nothing left to relocate.

use ebpf_opt::KernelVersion;
pub use ebpf_opt_prove::Context;

use crate::isa::{Op, Order};

/// Programs and the maps that they share. Code names a map by its index.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Image {
    pub order: Order,
    /// The series whose helpers it calls.
    pub kernel: KernelVersion,
    pub maps: Vec<MapSpec>,
    pub programs: Vec<Program>,
}

/// An entry point followed by the functions that it calls. A context of plain memory is the input, whose length is in `r2`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Program {
    pub name: String,
    pub context: Context,
    pub code: Vec<Op>,
}

impl Program {
    /// Whether some jump goes backwards.
    pub fn has_loop(&self) -> bool {
        let goes_back = |(at, op): (usize, &Op)| matches!(*op, Op::Goto(to) | Op::Branch { target: to, .. } if to <= at);
        self.code.iter().enumerate().any(goes_back)
    }
}

/// How a map behaves. Per-CPU and LRU maps count as their plain kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MapKind {
    Array,
    Hash,
    Programs,
    /// A ring buffer or perf event array, whose records become events.
    Stream,
}

/// The definition of a map.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct MapSpec {
    pub name: String,
    pub kind: MapKind,
    pub key_size: usize,
    pub value_size: usize,
    pub max_entries: usize,
    /// Keys and values at load. A program array's value is an index into [`Image::programs`].
    pub initial: Vec<(Vec<u8>, Vec<u8>)>,
}

impl MapSpec {
    /// An empty map with four-byte keys.
    pub fn new(name: &str, kind: MapKind, value_size: usize, max_entries: usize) -> Self {
        Self { name: name.into(), kind, key_size: 4, value_size, max_entries, initial: Vec::new() }
    }
}
