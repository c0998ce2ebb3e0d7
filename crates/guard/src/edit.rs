//! Adding blocks and stack slots to a function.

use ebpf_ir::{
    Address, Block, BlockId, Cfg, Condition, Insn, LineId, Op, Operand, Reg, Relation, SymbolId,
    Terminator, Wide, Width,
};

/// Hands out slots below those that the function uses.
pub(crate) struct Stack {
    pub bytes: usize,
    /// The bytes taken above `r10`, if slots are taken there until [`Stack::settle`].
    above: Option<i16>,
    spills: Vec<Address>,
}

impl Stack {
    pub fn below(bytes: usize) -> Stack {
        Stack { bytes: bytes.next_multiple_of(8), above: None, spills: Vec::new() }
    }

    /// For a function that may reach below the lowest address that it forms.
    pub fn above(bytes: usize) -> Stack {
        Stack { above: Some(0), ..Stack::below(bytes) }
    }

    /// Moves the frame down, so that the slots above it come to lie within it.
    pub fn settle(&self, cfg: &mut Cfg) -> Option<()> {
        self.above.filter(|&bytes| bytes > 0).map_or(Some(()), |bytes| cfg.move_frame(bytes))
    }

    /// The offset of the first of `count` new slots.
    pub fn take(&mut self, count: usize) -> i16 {
        self.bytes += count * 8;
        match &mut self.above {
            Some(taken) => {
                std::mem::replace(taken, (*taken as usize + count * 8).min(0x7000) as i16)
            }
            None => -(self.bytes.min(0x7000) as i16),
        }
    }

    /// One of the slots that hold a register for a few instructions.
    pub fn spill(&mut self, index: usize) -> Address {
        while self.spills.len() <= index {
            let offset = self.take(1);
            self.spills.push(in_frame(offset));
        }
        self.spills[index]
    }
}

pub(crate) fn in_frame(offset: i16) -> Address {
    Address::new(Reg::R10, offset)
}

pub(crate) fn address_of(dst: Reg, symbol: SymbolId, addend: u64) -> Op {
    Op::Wide { dst, value: Wide::Symbol { symbol, addend } }
}

pub(crate) fn test(left: Reg, relation: Relation, right: impl Into<Operand>) -> Condition {
    Condition { relation, width: Width::W64, left, right: right.into() }
}

/// A new block, which stands right after `after`, or else last.
pub(crate) fn add_block(cfg: &mut Cfg, after: Option<BlockId>, block: Block) -> BlockId {
    let id = cfg.add_block(block);
    let position = cfg.layout.iter().position(|&other| Some(other) == after);
    cfg.layout.insert(position.map_or(cfg.layout.len(), |position| position + 1), id);
    id
}

/// Makes `ops` run whenever control goes from `from` to `to`.
pub(crate) fn add_on_edge(cfg: &mut Cfg, from: BlockId, to: BlockId, ops: Vec<Op>) {
    let Block { terminator, terminator_line, .. } = cfg[from];
    let insns = ops.into_iter().map(|op| Insn::new(op, terminator_line));
    if terminator == Terminator::Jump(to) {
        cfg[from].insns.extend(insns);
    } else if insns.len() > 0 {
        let after = (terminator.fall_through() == Some(to)).then_some(from);
        let between = add_block(cfg, after, Block::new(insns.collect(), Terminator::Jump(to)));
        cfg[from].terminator.retarget(|target| if target == to { between } else { target });
    }
}

/// Writes straight on from the end of one block.
pub(crate) struct Cursor<'a> {
    pub cfg: &'a mut Cfg,
    pub block: BlockId,
    pub line: Option<LineId>,
}

impl Cursor<'_> {
    pub fn ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.cfg[self.block].insns.extend(ops.into_iter().map(|op| Insn::new(op, self.line)));
    }

    /// An empty block at the end of the function.
    pub fn label(&mut self) -> BlockId {
        add_block(self.cfg, None, Block::new(Vec::new(), Terminator::Exit))
    }

    /// Goes on in a block that [`Cursor::label`] gave, and puts that right after this one.
    pub fn move_on_to(&mut self, label: BlockId) {
        let layout = &mut self.cfg.layout;
        layout.retain(|&block| block != label);
        let position = layout.iter().position(|&block| block == self.block);
        layout.insert(position.map_or(layout.len(), |position| position + 1), label);
        self.block = label;
    }

    pub fn end(&mut self, terminator: Terminator) {
        (self.cfg[self.block].terminator, self.cfg[self.block].terminator_line) =
            (terminator, self.line);
    }

    /// Ends the block with what `to` makes of the one that follows, and goes on there.
    pub fn go_on(&mut self, to: impl FnOnce(BlockId) -> Terminator) {
        let next = add_block(self.cfg, Some(self.block), Block::new(Vec::new(), Terminator::Exit));
        self.end(to(next));
        self.block = next;
    }

    pub fn branch(&mut self, condition: Condition, taken: BlockId) {
        self.go_on(|next| Terminator::Branch { condition, taken, next });
    }
}
