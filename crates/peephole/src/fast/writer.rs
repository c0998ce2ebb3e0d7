//! Writes the code that stands in for one call.
//!
//! ```text
//!         ...                  what goes before the first test
//!         if ... goto direct
//! helper: call ...             the verifier walks this first, and most states of the other path are then covered
//!         goto done
//! direct: ...
//! done:
//! ```

use ebpf_ir::{
    AluOp, BlockId, Builder, Callee, Condition, Insn, Op, Operand, Reg, RegSet, Relation,
    Terminator, Width,
};

use super::buffers::Buffer;
use super::imports::Imports;
use super::scene::Passage;

pub(super) struct Writer<'a> {
    pub code: Builder<'a>,
    pub imports: &'a Imports,
    /// A block with only the call, which has no place yet.
    helper: BlockId,
    has_forked: bool,
}

impl<'a> Writer<'a> {
    pub fn new(code: Builder<'a>, imports: &'a Imports, helper: BlockId) -> Writer<'a> {
        Writer { code, imports, helper, has_forked: false }
    }

    pub fn ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.code.ops(ops);
    }

    /// Goes on where the test holds, and leaves the rest to the helper.
    pub fn only_if(&mut self, left: Reg, relation: Relation, right: impl Into<Operand>) {
        let condition = Condition { relation, width: Width::W64, left, right: right.into() };
        if std::mem::replace(&mut self.has_forked, true) {
            let otherwise = condition.negated().expect("no test of bits is asked");
            return self.code.branch_on(otherwise, self.helper);
        }
        let taken = self.code.label();
        self.code.end(Terminator::Branch { condition, taken, next: self.helper });
        self.code.begin(self.helper);
        self.code.begin(taken);
    }

    /// Sets the helper's arguments again, on the way to it.
    pub fn before_helper(&mut self, ops: impl IntoIterator<Item = Op>) {
        let line = self.code.line;
        self.code.cfg[self.helper].insns.splice(..0, ops.into_iter().map(|op| Insn::new(op, line)));
    }

    /// Leaves the stack after the helper as the direct stores to `buffer` do. A narrow store to the
    /// start of a word is a spill, and the verifier prunes no path with one against a path without.
    pub fn match_stores(&mut self, buffer: Buffer, length: usize) {
        let Some(&(index, size)) = buffer.pieces(0, length).last() else { return };
        if buffer.is_narrow_spill(index, size) {
            let (load, line) = (Op::load(size, Reg::R1, buffer.at(index)), self.code.line);
            let ops = [load].into_iter().chain(buffer.store(index, size.bytes(), Reg::R1));
            self.code.cfg[self.helper].insns.extend(ops.map(|op| Insn { op, line, frozen: true }));
        }
    }

    /// Makes the call after all.
    pub fn call_helper(&mut self) {
        self.code.fall_into(self.helper);
    }

    /// Repeats the code between two calls.
    pub fn pass(&mut self, way: &[Passage]) {
        let own_line = self.code.line;
        for &passage in way {
            match passage {
                Passage::Insn(insn) => self.code.insns([insn]),
                Passage::Exit { condition, when, to, line } => {
                    self.code.line = line;
                    self.code.go_on(|on| {
                        let (taken, next) = if when { (to, on) } else { (on, to) };
                        Terminator::Branch { condition, taken, next }
                    });
                }
            }
        }
        self.code.line = own_line;
    }

    /// Makes the address in `r1` one in `r0` through which anything may be loaded. A load that faults gives 0.
    pub fn cast(&mut self) {
        let (symbol, view) = self.imports.cast.expect("the plan imports the cast");
        self.ops([
            Op::alu32(AluOp::Mov, Reg::R2, Operand::Core(view)),
            Op::Call { callee: Callee::Extern(symbol), args: RegSet::arguments(2) },
        ]);
    }

    /// Folds a sum of up to 47 bits into 16, with each carry added back.
    pub fn fold(&mut self, sum: Reg, spare: Reg) {
        for _ in 0..3 {
            self.ops([
                Op::mov(spare, sum),
                Op::alu64(AluOp::Rsh, spare, 16),
                Op::alu64(AluOp::And, sum, 0xffff),
                Op::alu64(AluOp::Add, sum, spare),
            ]);
        }
    }
}
