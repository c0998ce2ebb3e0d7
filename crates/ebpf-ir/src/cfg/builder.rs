//! Writes code into a graph, one block after another.

use super::{Block, Cfg, Terminator};
use crate::series::Ability;
use crate::{
    AluOp, BlockId, Condition, Insn, KernelVersion, LineId, Op, Operand, Reg, Relation, Target,
    Width,
};

/// Writes straight on from the end of one block. A new block is an exit until it is ended otherwise.
pub struct Builder<'a> {
    /// The function.
    pub cfg: &'a mut Cfg,
    /// The block that is being written.
    pub block: BlockId,
    /// The source position of what is written.
    pub line: Option<LineId>,
    kernel: KernelVersion,
}

impl<'a> Builder<'a> {
    /// Begins the entry of an empty graph.
    pub fn new(cfg: &'a mut Cfg, target: Target) -> Builder<'a> {
        cfg.long_jumps = target.has(Ability::IsaV4);
        let entry = cfg.insert_block(None, Block::new(Vec::new(), Terminator::Exit));
        Builder { kernel: target.kernel, ..Builder::at(cfg, entry) }
    }

    /// Goes on at the end of `block`, for the default target.
    pub fn at(cfg: &'a mut Cfg, block: BlockId) -> Builder<'a> {
        Builder { cfg, block, line: None, kernel: Target::default().kernel }
    }

    /// The block that is being written.
    pub fn current(&mut self) -> &mut Block {
        &mut self.cfg[self.block]
    }

    /// Appends instructions at the present line.
    pub fn ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        let line = self.line;
        self.insns(ops.into_iter().map(|op| Insn::new(op, line)));
    }

    /// Appends instructions as they are.
    pub fn insns(&mut self, insns: impl IntoIterator<Item = Insn>) {
        self.current().insns.extend(insns);
    }

    /// Ends the block. Without a present line, its end keeps the one that it had.
    pub fn end(&mut self, terminator: Terminator) {
        let block = &mut self.cfg[self.block];
        block.terminator = terminator;
        block.terminator_line = self.line.or(block.terminator_line);
    }

    /// A block that can be jumped to now, and gets its place when it is begun.
    pub fn label(&mut self) -> BlockId {
        self.cfg.add_block(Block::new(Vec::new(), Terminator::Exit))
    }

    /// A block at the end of the function, out of the way of what is written here.
    pub fn label_at_end(&mut self) -> BlockId {
        self.cfg.insert_block(None, Block::new(Vec::new(), Terminator::Exit))
    }

    /// Goes on in a block that has no place yet, right after this one.
    pub fn begin(&mut self, block: BlockId) {
        self.cfg.place(block, Some(self.block));
        self.block = block;
    }

    /// Ends this block with a jump to `block`, and begins that.
    pub fn fall_into(&mut self, block: BlockId) {
        self.end(Terminator::Jump(block));
        self.begin(block);
    }

    /// Ends the block with what `to` makes of a new one, and begins that.
    pub fn go_on(&mut self, to: impl FnOnce(BlockId) -> Terminator) {
        let next = self.label();
        self.end(to(next));
        self.begin(next);
    }

    /// Goes to `taken` if the test of all 64 bits holds, and on in a new block if not.
    pub fn branch(
        &mut self,
        left: Reg,
        relation: Relation,
        right: impl Into<Operand>,
        taken: BlockId,
    ) {
        self.branch_on(Condition { relation, width: Width::W64, left, right: right.into() }, taken);
    }

    /// Like [`Builder::branch`], for an unsigned test of the low 32 bits. Before Linux 5.1 it uses `r5`,
    /// and clears the other bits of `left`.
    pub fn branch32(&mut self, left: Reg, relation: Relation, right: i32, taken: BlockId) {
        if self.kernel >= KernelVersion::new(5, 1) {
            let right = right.into();
            self.branch_on(Condition { relation, width: Width::W32, left, right }, taken);
        } else {
            self.ops([Op::alu32(AluOp::Mov, left, left), Op::alu32(AluOp::Mov, Reg::R5, right)]);
            self.branch(left, relation, Reg::R5, taken);
        }
    }

    /// Like [`Builder::branch`], for any test.
    pub fn branch_on(&mut self, condition: Condition, taken: BlockId) {
        self.go_on(|next| Terminator::Branch { condition, taken, next });
    }
}

impl Cfg {
    /// Creates a block that stands right after `after`, or else last.
    pub fn insert_block(&mut self, after: Option<BlockId>, block: Block) -> BlockId {
        let id = self.add_block(block);
        self.place(id, after);
        id
    }

    fn place(&mut self, block: BlockId, after: Option<BlockId>) {
        // From the end, so that writing a whole function takes linear time.
        let position = after.and_then(|after| self.layout.iter().rposition(|&id| id == after));
        self.layout.insert(position.map_or(self.layout.len(), |position| position + 1), block);
    }

    /// Makes `ops` run whenever control goes from `from` to `to`.
    pub fn add_on_edge(&mut self, from: BlockId, to: BlockId, ops: Vec<Op>) {
        let Block { terminator, terminator_line, .. } = self[from];
        let insns = ops.into_iter().map(|op| Insn::new(op, terminator_line));
        if terminator == Terminator::Jump(to) {
            self[from].insns.extend(insns);
        } else if insns.len() > 0 {
            let after = (terminator.fall_through() == Some(to)).then_some(from);
            let between =
                self.insert_block(after, Block::new(insns.collect(), Terminator::Jump(to)));
            self[from].terminator.retarget(|target| if target == to { between } else { target });
        }
    }
}
