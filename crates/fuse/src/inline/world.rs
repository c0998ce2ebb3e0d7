//! What the inliner is told beyond the object itself.

use ebpf_ir::FuncId;

use super::arrays::Arrays;
use crate::Settings;

/// What is known around an object's tail calls.
#[derive(Clone, Copy)]
pub(crate) struct World<'a> {
    pub arrays: &'a Arrays,
    /// The programs that are about to become part of a chain, and so are in no slot.
    pub members: &'a [FuncId],
    pub settings: &'a Settings,
}
