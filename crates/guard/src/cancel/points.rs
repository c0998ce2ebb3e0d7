//! Puts a cancellation point on the way back to a loop's header, so that the first round is free.
//!
//! ```text
//!     w0 = *(u32 *)(r10 - fuel)
//!     w0 += -1
//!     *(u32 *)(r10 - fuel) = w0
//!     w0 &= 0x3fc
//!     if w0 == 0 goto pause      ; cancels if the fuel or the time is up, or else comes back
//!     may_goto cancel
//!     goto header
//! ```
//!
//! `may_goto` is what lets the verifier accept the loop. The fuel and the clock are what end it.

use ebpf_ir::{
    Address, AluOp, Block, BlockId, Builder, Cfg, Condition, LineId, Op, Reg, RegSet, Relation,
    Size, Terminator, Width,
};

use super::canceller::{Canceller, FUEL_BIAS, LOOK_MASK};
use crate::edit::{Scratch, Stack, address_of, test};
use crate::layout::{Control, OUT_OF_FUEL, OUT_OF_TIME};
use crate::loops::{Cancellable, Clock, Counter, Home};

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
        let hiding = self.hide_counters(stack, target.hidden.iter(), live);
        entrances.iter().for_each(|&from| cfg.add_on_edge(from, header, hiding.clone()));

        let last = cfg.layout.iter().copied().rfind(|block| latches.contains(block));
        let point = cfg.insert_block(last, Block::new(Vec::new(), Terminator::Exit));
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
        let Scratch { regs: [left], save, restore } = Scratch::new(live, RegSet::EMPTY, stack);
        let mut cursor = Builder::at(cfg, point);
        cursor.line = line;
        let [out_of_fuel, out_of_time] =
            [OUT_OF_FUEL, OUT_OF_TIME].map(|cause| self.cancelling(&mut cursor, number, cause));
        cursor.ops(self.hide_counters(stack, target.hidden.iter().filter(|it| it.is_split), live));
        cursor.ops(save);
        let count_down = |cursor: &mut Builder, count: Address| {
            cursor.ops([
                Op::load(Size::B4, left, count),
                Op::alu32(AluOp::Add, left, -(target.rounds as i32)),
                Op::store(Size::B4, count, left),
            ])
        };
        let condition =
            |relation, imm| Condition { width: Width::W32, ..test(left, relation, imm) };
        let is_empty = condition(Relation::Le, FUEL_BIAS);
        let fuel = self.fuel.filter(|_| target.burns_fuel);
        fuel.into_iter().for_each(|fuel| count_down(&mut cursor, fuel));
        if target.burns_fuel && target.clock != Clock::ByFuel {
            cursor.branch_on(is_empty, out_of_fuel);
        }
        let passes = self.passes.filter(|_| target.clock == Clock::ByPasses);
        passes.into_iter().for_each(|passes| count_down(&mut cursor, passes));
        if target.clock.is_read() {
            let (go_on, pause) = (cursor.label(), cursor.label_at_end());
            cursor.ops([Op::alu32(AluOp::And, left, LOOK_MASK)]);
            cursor.branch_on(condition(Relation::Eq, 0), pause);
            cursor.ops(restore.clone());
            cursor.fall_into(go_on);

            cursor.block = pause;
            if let Some(fuel) = fuel.filter(|_| target.clock == Clock::ByFuel) {
                cursor.ops([Op::load(Size::B4, left, fuel)]);
                cursor.branch_on(is_empty, out_of_fuel);
            }
            cursor.ops(restore);
            self.look_at_clock(&mut cursor, live, out_of_time);
            cursor.end(Terminator::Jump(go_on));
            cursor.block = go_on;
        } else {
            cursor.ops(restore);
        }
        if target.burns_fuel {
            cursor.go_on(|next| Terminator::MayGoto { taken: out_of_time, next });
        }
        cursor.end(Terminator::Jump(header));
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
                Home::StackWord(word, size) => {
                    let scratch @ Scratch { regs: [zero, value], .. } =
                        Scratch::new(live, RegSet::EMPTY, stack);
                    let (load, store) = (Op::load(size, value, word), Op::store(size, word, value));
                    ops.extend(
                        scratch.around([load].into_iter().chain(hide(value, zero)).chain([store])),
                    );
                }
            }
        }
        ops
    }
}
