//! The registers that a look at the clock clobbers, and so must save.

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{Reg, RegSet};

use crate::bodies::Body;
use crate::loops::Cancellable;

/// The registers that must be saved round a call.
pub(super) fn clobbered(live: RegSet) -> RegSet {
    live & (RegSet::ARGUMENTS | Reg::R0)
}

/// The most that any of these loops saves.
pub(super) fn most_saved<'a>(
    body: &Body,
    loops: impl IntoIterator<Item = &'a Cancellable<'a>>,
) -> Option<usize> {
    let live = LiveRegisters::new(&body.cfg, &body.order);
    loops.into_iter().map(|it| clobbered(live[it.shape.header]).len()).max()
}
