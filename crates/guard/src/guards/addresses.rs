//! Gives a helper the kernel's address of what a heap pointer leads to.
//!
//! The number may as well be an address of the kernel's own, so it is tested when the program runs.

use ebpf_ir::{Address, AluOp, Builder, Op, Reg, Relation, Size};

use super::heap_map::HeapMap;
use crate::edit::Stack;
use crate::kinds::Passed;
use crate::layout::FRONT_PADDING;

impl HeapMap {
    /// Writes what goes before the call, and returns what goes after it.
    pub fn lend(self, cursor: &mut Builder, stack: &mut Stack, addresses: &[Passed]) -> Vec<Op> {
        let mut afterwards = Vec::new();
        for (index, &passed) in addresses.iter().enumerate() {
            match passed {
                Passed::Register(reg) => self.translate_if_inside(cursor, reg),
                Passed::StackWord(word) => {
                    let (borrowed, original) = (stack.spill(0), stack.spill(1 + index));
                    let load = |from: Address| Op::load(Size::B8, Reg::R1, from);
                    let store = |to: Address| Op::store(Size::B8, to, Reg::R1);
                    cursor.ops([store(borrowed), load(word), store(original)]);
                    self.translate_if_inside(cursor, Reg::R1);
                    cursor.ops([store(word), load(borrowed)]);
                    afterwards.extend([load(original), store(word)]);
                }
            }
        }
        afterwards
    }

    /// Changes `r0`.
    fn translate_if_inside(self, cursor: &mut Builder, reg: Reg) {
        cursor.ops([Op::mov(Reg::R0, reg), Op::alu64(AluOp::Rsh, Reg::R0, self.window.bits())]);
        let outside = cursor.label();
        cursor.branch(Reg::R0, Relation::Ne, self.window.prefix(), outside);
        cursor.ops([
            Op::alu32(AluOp::And, reg, self.window.mask() as i32),
            self.point(Reg::R0, FRONT_PADDING),
            Op::alu64(AluOp::Add, reg, Reg::R0),
        ]);
        cursor.fall_into(outside);
    }
}
