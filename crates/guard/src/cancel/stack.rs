//! Takes, moves and gives back a run's stack in the heap. The record has the low half of its top.

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Address, AluOp, AtomicOp, Builder, Cfg, Object, Op, Operand, Order, Reg, RegSet, Relation,
    Size, Terminator, Width,
};
use ebpf_opt_fit::restate::hide;

use super::canceller::{Canceller, NO_STACK, TOP};
use crate::edit::{FRAME_END, Scratch, Stack, address_of, test};
use crate::frames::may_leave;
use crate::guards::HeapMap;
use crate::layout::{Control, FRONT_PADDING, NO_FREE_STACK, STACK_OVERFLOW};
use crate::stacks::{STACK_HEADER, Stacks};

/// Kernel stacks lie at least this many bits apart.
const KERNEL_STACK_BITS: i32 = 14;
/// The golden ratio, which spreads them over ours.
const SPREAD: i32 = 0x61c8_8647;

/// Writes what one function does with the run's stack.
#[derive(Clone, Copy)]
pub(crate) struct StackKeeper {
    pub map: HeapMap,
    pub stacks: Stacks,
}

impl StackKeeper {
    /// Sets [`FRAME_END`] to the top of the run's stack, which is taken now if the run has none.
    pub fn begin(
        self,
        cursor: &mut Builder,
        stack: &mut Stack,
        canceller: &Canceller,
        (arguments, line): (RegSet, u32),
    ) {
        let mut free = (RegSet::WRITABLE - arguments - Reg::R0).iter();
        let [a, b, c, d] =
            [(); 4].map(|()| free.next().expect("the callee-saved registers are free"));
        let (take, top) = (cursor.label_at_end(), canceller.field(cursor, Reg::R0, TOP));
        cursor.ops([Op::load(Size::B4, Reg::R0, top)]);
        cursor.branch(Reg::R0, Relation::Eq, NO_STACK, take);
        let taken = cursor.block;
        cursor.ops([
            Op::alu32(AluOp::And, Reg::R0, self.map.window.mask() as i32),
            Op::constant(a, self.map.window.address),
            Op::alu64(AluOp::Add, Reg::R0, a),
        ]);
        // The verifier would follow its bounds from one call of a recursion to the next.
        cursor.ops(hide(Reg::R0).into_iter().chain([Op::store(Size::B8, FRAME_END, Reg::R0)]));

        cursor.block = take;
        canceller.gate(cursor, stack, arguments);
        self.take(cursor, canceller, [a, b, c, d], line);
        let top = canceller.field(cursor, a, TOP);
        cursor.ops([Op::store(Size::B4, top, Reg::R0), Op::load(Size::B4, Reg::R0, top)]);
        cursor.end(Terminator::Jump(taken));
        cursor.block = taken;
    }

    /// Leaves the start of a stack that was free in `r0`. It tries each in turn, for as long as a loop may run.
    fn take(
        self,
        cursor: &mut Builder,
        canceller: &Canceller,
        [index, tries, flag, one]: [Reg; 4],
        line: u32,
    ) {
        let Stacks { bytes, start, .. } = self.stacks;
        let within = (self.stacks.total_bytes() - bytes) as i32;
        let (got, give_up) = (cursor.label(), canceller.cancelling(cursor, line, NO_FREE_STACK));
        cursor.ops([
            address_of(tries, canceller.control, 0),
            Op::load(Size::B8, tries, Address::new(tries, Control::Fuel.offset())),
            Op::mov(index, Reg::R10),
            Op::Neg { width: Width::W64, dst: index },
            Op::alu64(AluOp::Rsh, index, KERNEL_STACK_BITS),
            Op::alu64(AluOp::Mul, index, SPREAD),
        ]);
        cursor.ops(hide(index));
        cursor.go_on(Terminator::Jump);
        let again = cursor.block;
        cursor.ops([
            Op::mov(Reg::R0, index),
            Op::alu32(AluOp::And, Reg::R0, within),
            self.map.point(flag, FRONT_PADDING + start),
            Op::alu64(AluOp::Add, flag, Reg::R0),
            Op::mov(one, 1),
            Op::Atomic {
                op: AtomicOp::Exchange,
                size: Size::B8,
                at: Address::new(flag, 0),
                src: one,
            },
        ]);
        cursor.branch(one, Relation::Eq, 0, got);
        cursor.go_on(|next| Terminator::MayGoto { taken: give_up, next });
        cursor.ops([Op::alu64(AluOp::Add, index, bytes as i32), Op::alu64(AluOp::Add, tries, -1)]);
        cursor.end(Terminator::Branch {
            condition: test(tries, Relation::Ne, 0),
            taken: again,
            next: give_up,
        });
        cursor.begin(got);
        cursor.ops([Op::alu32(AluOp::Add, Reg::R0, (start + STACK_HEADER) as i32)]);
    }

    /// Adds what is due after each move of the top, and where a run ends. `frame` is as for [`StackKeeper::moved`].
    pub fn follow(
        self,
        object: &Object,
        cfg: &mut Cfg,
        stack: &mut Stack,
        canceller: &Canceller,
        (frame, is_root): (Option<Address>, bool),
    ) {
        let original = cfg.clone();
        let live = LiveRegisters::new(&original, &Order::new(&original));
        for (id, block) in original.blocks() {
            let mut cursor = Builder::at(cfg, id);
            cursor.current().insns.clear();
            for (index, insn) in block.insns.iter().enumerate() {
                let live = |index| live.before(&original, id, index);
                cursor.line = insn.line;
                if is_root && may_leave(&insn.op) {
                    self.end(&mut cursor, stack, canceller, live(index));
                }
                cursor.insns([*insn]);
                if let Some(frame) = frame
                    && let Op::Store { to: FRAME_END, src: Operand::Reg(top), .. } = insn.op
                {
                    let step = block.insns[..index].last().map(|insn| insn.op);
                    let falls = matches!(step, Some(Op::Alu { src: Operand::Imm(..0), .. }));
                    let number = insn.line.map_or(0, |line| object.lines[line].number());
                    let checked = (!falls).then_some(number);
                    self.moved(
                        &mut cursor,
                        stack,
                        canceller,
                        (top, live(index + 1)),
                        (checked, frame),
                    );
                }
            }
            cursor.line = block.terminator_line;
            if is_root && block.terminator == Terminator::Exit {
                self.end(&mut cursor, stack, canceller, Reg::R0.into());
            }
            cursor.end(block.terminator);
        }
    }

    /// Follows a store of `top` to [`FRAME_END`]. `line` is that of a store that may overflow. `translated` is
    /// where the function keeps the address in the map that the end stands for.
    fn moved(
        self,
        cursor: &mut Builder,
        stack: &mut Stack,
        canceller: &Canceller,
        (top, live): (Reg, RegSet),
        (line, translated): (Option<u32>, Address),
    ) {
        let Scratch { regs: [work], save, restore } = Scratch::new(live, top.into(), stack);
        cursor.ops(save);
        if let Some(line) = line {
            let overflow = canceller.cancelling(cursor, line, STACK_OVERFLOW);
            cursor.ops([
                Op::mov(work, top),
                Op::alu32(AluOp::And, work, self.stacks.bytes as i32 - 1),
            ]);
            cursor.branch(work, Relation::Gt, self.stacks.limit as i32, overflow);
        }
        let field = canceller.field(cursor, work, TOP);
        cursor.ops([
            Op::store(Size::B4, field, top),
            Op::alu32(AluOp::And, top, self.map.window.mask() as i32 & -(STACK_HEADER as i32)),
            self.map.point(work, FRONT_PADDING),
            Op::alu64(AluOp::Add, work, top),
            Op::store(Size::B8, translated, work),
        ]);
        cursor.ops(live.contains(top).then(|| Op::load(Size::B8, top, FRAME_END)));
        cursor.ops(restore);
    }

    /// Gives the run's stack back, if it has one.
    fn end(self, cursor: &mut Builder, stack: &mut Stack, canceller: &Canceller, live: RegSet) {
        let Scratch { regs: [offset, flag], save, restore } =
            Scratch::new(live, RegSet::EMPTY, stack);
        cursor.ops(save);
        let (done, top) = (cursor.label(), canceller.field(cursor, offset, TOP));
        cursor.ops([Op::load(Size::B4, offset, top)]);
        cursor.branch(offset, Relation::Eq, NO_STACK, done);
        cursor.ops([
            Op::store(Size::B4, top, NO_STACK),
            Op::alu32(AluOp::And, offset, (self.map.window.bytes - self.stacks.bytes) as i32),
            self.map.point(flag, FRONT_PADDING),
            Op::alu64(AluOp::Add, flag, offset),
            Op::mov(offset, 0),
            Op::Atomic {
                op: AtomicOp::Exchange,
                size: Size::B8,
                at: Address::new(flag, 0),
                src: offset,
            },
        ]);
        cursor.fall_into(done);
        cursor.ops(restore);
    }
}
