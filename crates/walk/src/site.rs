//! Places in an object's code.

use ebpf_ir::FuncId;

/// An instruction of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    /// Its function.
    pub function: FuncId,
    /// The index of its first slot there.
    pub slot: usize,
}
