//! What helpers and kfuncs take that a program must give back.

use crate::Reg;

/// What names a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handle {
    /// A pointer, which is the result of the acquiring call.
    Result,
    /// An object on the stack, to which this argument points.
    Stack(Reg),
    /// The pointer to a `bpf_spin_lock`. There can be only one.
    SpinLock,
    /// Nothing: the call with this name ends the section.
    Section(&'static str),
}

/// A call that ends the program's hold on a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// It frees what this argument points to.
    Frees(Reg),
    /// It hands that on, or publishes it, and so is no way to cancel.
    Consumes(Reg),
    /// It ends the hold on the resource with this handle.
    Ends(Handle),
}
