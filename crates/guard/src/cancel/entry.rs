//! What a function that uses the heap does when the kernel calls it: it gives a fresh heap its first
//! contents, and finds out whether the run is disabled. A gate acts on that later.

use ebpf_ir::{
    Address, AluOp, AtomicOp, BlockId, Builder, Op, Reg, RegSet, Relation, Size, SymbolId,
    Terminator,
};

use crate::edit::{address_of, test};
use crate::guards::HeapMap;
use crate::heap::Heap;
use crate::layout::{Control, FOREIGN_HEAP, STAMP_FILLING, STAMP_FRESH};

pub(crate) struct HeapEntry<'a> {
    pub heap: &'a Heap,
    pub map: HeapMap,
    pub control: SymbolId,
}

impl HeapEntry<'_> {
    /// Leaves zero in `r0` if the heap is fit for use. Keeps `arguments`.
    pub fn write(&self, cursor: &mut Builder, arguments: RegSet) {
        let mut free = (RegSet::WRITABLE - arguments - Reg::R0).iter();
        let [a, b, c, d] =
            [(); 4].map(|()| free.next().expect("the callee-saved registers are free"));
        let (give_up, prepare) = (cursor.label_at_end(), cursor.label_at_end());
        cursor.ops([self.map.point(b, 0), Op::load(Size::B8, Reg::R0, Address::new(b, 0))]);
        cursor.branch(Reg::R0, Relation::Ne, self.heap.stamp as i32, prepare);
        let ready = cursor.block;
        cursor.ops([
            address_of(a, self.control, 0),
            Op::load(Size::B8, Reg::R0, Address::new(a, Control::Cancelled.offset())),
        ]);
        cursor.go_on(Terminator::Jump);
        let decided = cursor.block;

        cursor.block = give_up;
        cursor.ops([Op::mov(Reg::R0, 1)]);
        cursor.end(Terminator::Jump(decided));
        cursor.block = prepare;
        cursor.ops([address_of(a, self.control, 0)]);
        self.prepare(cursor, [a, b, c, d], ready, give_up);
        cursor.block = decided;
    }

    /// `control` and `stamp` point to the two maps.
    fn prepare(
        &self,
        cursor: &mut Builder,
        [control, stamp, work, value]: [Reg; 4],
        ready: BlockId,
        refuse: BlockId,
    ) {
        let word = |word: Control| Address::new(control, word.offset());
        let (fill, foreign) = (cursor.label_at_end(), cursor.label_at_end());
        let atomic = |op, src| Op::Atomic { op, size: Size::B8, at: Address::new(stamp, 0), src };
        cursor.ops([
            Op::mov(Reg::R0, STAMP_FRESH as i32),
            Op::mov(work, STAMP_FILLING as i32),
            atomic(AtomicOp::CompareExchange, work),
        ]);
        cursor.branch(Reg::R0, Relation::Eq, STAMP_FRESH as i32, fill);
        // Wait for whoever came first, for as long as a loop may run.
        cursor.ops([Op::load(Size::B8, work, word(Control::Fuel))]);
        cursor.go_on(Terminator::Jump);
        let wait = cursor.block;
        cursor.ops([Op::load(Size::B8, Reg::R0, Address::new(stamp, 0))]);
        cursor.branch(Reg::R0, Relation::Eq, self.heap.stamp as i32, ready);
        cursor.branch(Reg::R0, Relation::Ne, STAMP_FILLING as i32, foreign);
        cursor.go_on(|next| Terminator::MayGoto { taken: refuse, next });
        cursor.ops([Op::alu64(AluOp::Add, work, -1)]);
        cursor.end(Terminator::Branch {
            condition: test(work, Relation::Ne, 0),
            taken: wait,
            next: refuse,
        });

        cursor.block = foreign;
        cursor.ops([Op::store(Size::B8, word(Control::Cancelled), FOREIGN_HEAP as i32)]);
        cursor.end(Terminator::Jump(refuse));

        cursor.block = fill;
        let target = self.heap.window.map_offset(self.heap.image_address);
        cursor.ops([self.map.point(stamp, target), Op::mov(work, self.heap.image.len() as i32)]);
        cursor.go_on(Terminator::Jump);
        let copy = cursor.block;
        cursor.ops([
            Op::load(Size::B8, value, Address::new(control, Control::WORDS as i16 * 8)),
            // A word that the loader has written keeps its value.
            Op::mov(Reg::R0, 0),
            atomic(AtomicOp::CompareExchange, value),
            Op::alu64(AluOp::Add, control, 8),
            Op::alu64(AluOp::Add, stamp, 8),
            Op::alu64(AluOp::Add, work, -8),
        ]);
        cursor.branch(work, Relation::Ne, 0, copy);
        cursor.ops([
            self.map.point(stamp, 0),
            Op::mov(work, self.heap.stamp as i32),
            atomic(AtomicOp::Exchange, work),
        ]);
        cursor.end(Terminator::Jump(ready));
    }
}
