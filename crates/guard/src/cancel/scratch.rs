//! The registers that added code borrows or clobbers, and so must save.

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{Op, Reg, RegSet, Size};

use crate::bodies::Body;
use crate::edit::Stack;
use crate::loops::Cancellable;

/// Registers to work with, and the code that saves and restores them if none is free.
pub(super) struct Scratch<const N: usize> {
    pub regs: [Reg; N],
    pub save: Vec<Op>,
    pub restore: Vec<Op>,
}

impl<const N: usize> Scratch<N> {
    pub fn new(live: RegSet, avoid: RegSet, stack: &mut Stack) -> Scratch<N> {
        let in_use = Vec::from_iter(((live & RegSet::WRITABLE) - avoid).iter());
        let mut candidates =
            (RegSet::WRITABLE - live - avoid).iter().chain(in_use.into_iter().rev());
        let regs = [(); N].map(|()| candidates.next().expect("few are avoided"));
        let borrowed = regs.iter().filter(|&&reg| live.contains(reg)).enumerate();
        let pair = |(index, &reg): (usize, &Reg)| {
            let word = stack.spill(index);
            (Op::store(Size::B8, word, reg), Op::load(Size::B8, reg, word))
        };
        let (save, restore) = borrowed.map(pair).unzip();
        Scratch { regs, save, restore }
    }

    pub fn around(self, ops: impl IntoIterator<Item = Op>) -> impl Iterator<Item = Op> {
        self.save.into_iter().chain(ops).chain(self.restore)
    }
}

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
