//! How the analysis refers to instances, sites and instructions.

use ebpf_ir::{BlockId, FuncId};

/// A position in [`Analysis::instances`](super::Analysis::instances). A caller's is lower than its callees'.
pub(crate) type InstanceId = usize;
/// A position in [`Analysis::sites`](super::Analysis::sites).
pub(crate) type SiteId = usize;
/// A block, and the position of an instruction in it.
pub(crate) type Point = (BlockId, usize);
/// An instruction that copies `r10`, and so all the pointers into a frame that come from it.
pub(crate) type Local = (FuncId, Point);
