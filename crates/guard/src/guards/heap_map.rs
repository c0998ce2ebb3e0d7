//! How code refers to the heap's map.

use ebpf_ir::{Op, Reg, SymbolId};

use crate::edit::address_of;
use crate::layout::Window;

/// The heap as code refers to it.
#[derive(Clone, Copy)]
pub(crate) struct HeapMap {
    pub window: Window,
    /// The symbol of its section. To any other, cilium/ebpf adds no offset.
    pub symbol: SymbolId,
    /// Where in the section the stamp lies.
    pub offset: u64,
    /// Whether every access tests its own pointer, and notes its line if that fails.
    pub checks_all: bool,
}

impl HeapMap {
    /// Points `dst` this far past the stamp.
    pub fn point(self, dst: Reg, offset: u64) -> Op {
        address_of(dst, self.symbol, self.offset + offset)
    }
}
