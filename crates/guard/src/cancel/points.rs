//! Puts a cancellation point on the way back to a loop's header, so that the first round is free.
//!
//! ```text
//! may_goto cancel
//! w0 = *(u32 *)(r10 - fuel)
//! w0 += -1
//! *(u32 *)(r10 - fuel) = w0
//! if w0 s> 0 goto header
//! ```
//!
//! `may_goto` is what lets the verifier accept the loop. The fuel is what ends it: newer kernels end
//! the whole program when their own budget is spent, without running the pad.

use ebpf_ir::{
    Address, AluOp, Block, BlockId, Cfg, Condition, Insn, LineId, Op, Reg, RegSet, Relation, Size,
    Terminator, Width,
};

use super::Canceller;
use crate::edit::{Cursor, Stack, add_block, add_on_edge, address_of, test};
use crate::layout::Control;
use crate::loops::{Cancellable, Counter, Home};

/// Registers to work with at a loop's header, and the code that saves and restores them if none is free.
struct Scratch<const N: usize> {
    regs: [Reg; N],
    save: Vec<Op>,
    restore: Vec<Op>,
}

impl<const N: usize> Scratch<N> {
    fn new(live: RegSet, avoid: RegSet, stack: &mut Stack) -> Scratch<N> {
        let in_use = Vec::from_iter(((live & RegSet::WRITABLE) - avoid).iter());
        let mut candidates =
            (RegSet::WRITABLE - live - avoid).iter().chain(in_use.into_iter().rev());
        let regs = [(); N].map(|()| candidates.next().expect("few are avoided"));
        let borrowed = regs.iter().filter(|&&reg| live.contains(reg)).enumerate();
        let pair = |(index, &reg): (usize, &Reg)| {
            let slot = stack.spill(index);
            (Op::store(Size::B8, slot, reg), Op::load(Size::B8, reg, slot))
        };
        let (save, restore) = borrowed.map(pair).unzip();
        Scratch { regs, save, restore }
    }

    fn around(self, ops: impl IntoIterator<Item = Op>) -> impl Iterator<Item = Op> {
        self.save.into_iter().chain(ops).chain(self.restore)
    }
}

impl Canceller {
    /// `live` is at the loop's header. `entrances` lead to it from outside.
    pub fn add_point(
        &self,
        cfg: &mut Cfg,
        stack: &mut Stack,
        target: &Cancellable,
        entrances: &[BlockId],
        live: RegSet,
        (line, number): (Option<LineId>, u32),
    ) {
        let (header, latches) = (target.shape.header, &target.shape.latches);
        let Some(fuel) = self.fuel else { return };
        let hiding = self.hide_counters(stack, target.hidden.iter(), live);
        entrances.iter().for_each(|&from| add_on_edge(cfg, from, header, hiding.clone()));

        let last = cfg.layout.iter().copied().rfind(|block| latches.contains(block));
        let point = add_block(cfg, last, Block::new(Vec::new(), Terminator::Exit));
        for &latch in latches {
            let terminator = &mut cfg[latch].terminator;
            terminator.retarget(|to| if to == header { point } else { to });
            if let Terminator::Branch { condition, taken, next } = *terminator
                && let Some(condition) =
                    condition.negated().filter(|_| taken == point && Some(latch) == last)
            {
                *terminator = Terminator::Branch { condition, taken: next, next: taken };
            }
        }
        let name_line = vec![Insn::new(Op::mov(Reg::R1, number as i32), line)];
        let cancel =
            add_block(cfg, None, Block::new(name_line, Terminator::Jump(self.out_of_fuel)));
        let Scratch { regs: [left], save, restore } = Scratch::new(live, RegSet::EMPTY, stack);
        let mut cursor = Cursor { cfg, block: point, line };
        cursor.ops(self.hide_counters(stack, target.hidden.iter().filter(|it| it.is_split), live));
        cursor.go_on(|next| Terminator::MayGoto { taken: cancel, next });
        cursor.ops(save);
        cursor.ops([
            Op::load(Size::B4, left, fuel),
            Op::alu32(AluOp::Add, left, -(target.rounds as i32)),
            Op::store(Size::B4, fuel, left),
        ]);
        let condition = |relation| Condition { width: Width::W32, ..test(left, relation, 0) };
        if restore.is_empty() {
            cursor.end(Terminator::Branch {
                condition: condition(Relation::SignedGt),
                taken: header,
                next: cancel,
            });
        } else {
            cursor.branch(condition(Relation::SignedLe), cancel);
            cursor.ops(restore);
            cursor.end(Terminator::Jump(header));
        }
    }

    /// Mixes into each counter a zero that the verifier takes for any number.
    fn hide_counters<'a>(
        &self,
        stack: &mut Stack,
        counters: impl Iterator<Item = &'a Counter>,
        live: RegSet,
    ) -> Vec<Op> {
        let mut ops = Vec::new();
        for &Counter { home, size, .. } in counters {
            let hide = |counter: Reg, zero: Reg| {
                let load = Op::load(size, zero, Address::new(zero, Control::Zero.offset()));
                [address_of(zero, self.control, 0), load, Op::alu64(AluOp::Xor, counter, zero)]
            };
            match home {
                Home::Register(reg) => {
                    let scratch @ Scratch { regs: [zero], .. } =
                        Scratch::new(live, reg.into(), stack);
                    ops.extend(scratch.around(hide(reg, zero)));
                }
                Home::Slot(slot, size) => {
                    let scratch @ Scratch { regs: [zero, value], .. } =
                        Scratch::new(live, RegSet::EMPTY, stack);
                    let (load, store) = (Op::load(size, value, slot), Op::store(size, slot, value));
                    ops.extend(
                        scratch.around([load].into_iter().chain(hide(value, zero)).chain([store])),
                    );
                }
            }
        }
        ops
    }
}
