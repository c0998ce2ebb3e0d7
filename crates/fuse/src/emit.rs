//! Writes the code that joins programs, one block after another.

use ebpf_ir::series::Ability;
use ebpf_ir::{
    AluOp, Block, BlockId, Cfg, Condition, Insn, KernelVersion, Op, Operand, Reg, Relation, Target,
    Terminator, Width,
};

/// A function under construction. Blocks stand in the order in which they are begun.
pub(crate) struct Emitter {
    pub cfg: Cfg,
    current: BlockId,
    target: Target,
}

impl Emitter {
    pub fn new(target: Target) -> Emitter {
        let mut cfg = Cfg::default();
        cfg.long_jumps = target.has(Ability::IsaV4);
        let current = cfg.add_block(Block::new(Vec::new(), Terminator::Exit));
        cfg.layout.push(current);
        Emitter { cfg, current, target }
    }

    /// A block that can be jumped to now and begun later.
    pub fn label(&mut self) -> BlockId {
        self.cfg.add_block(Block::new(Vec::new(), Terminator::Exit))
    }

    /// Goes on in `block`. The one before it is an exit unless it was ended otherwise.
    pub fn begin(&mut self, block: BlockId) {
        self.cfg.layout.push(block);
        self.current = block;
    }

    pub fn fall_into(&mut self, block: BlockId) {
        self.end(Terminator::Jump(block));
        self.begin(block);
    }

    pub fn ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.insns(ops.into_iter().map(Insn::from));
    }

    pub fn insns(&mut self, insns: impl IntoIterator<Item = Insn>) {
        self.cfg[self.current].insns.extend(insns);
    }

    pub fn end(&mut self, terminator: Terminator) {
        self.cfg[self.current].terminator = terminator;
    }

    pub fn current(&mut self) -> &mut Block {
        &mut self.cfg[self.current]
    }

    /// Goes to `taken` if the test holds, and on in a new block if not.
    pub fn branch(
        &mut self,
        left: Reg,
        relation: Relation,
        right: impl Into<Operand>,
        taken: BlockId,
    ) {
        self.branch_on(Condition { relation, width: Width::W64, left, right: right.into() }, taken);
    }

    /// Like [`Emitter::branch`], for an unsigned test of the low 32 bits. May use `r5`, and may clear
    /// the other bits of `left`.
    pub fn branch32(&mut self, left: Reg, relation: Relation, right: i32, taken: BlockId) {
        if self.target.kernel >= KernelVersion::new(5, 1) {
            self.branch_on(
                Condition { relation, width: Width::W32, left, right: right.into() },
                taken,
            );
        } else {
            self.ops([Op::alu32(AluOp::Mov, left, left), Op::alu32(AluOp::Mov, Reg::R5, right)]);
            self.branch(left, relation, Reg::R5, taken);
        }
    }

    pub fn branch_on(&mut self, condition: Condition, taken: BlockId) {
        let next = self.label();
        self.end(Terminator::Branch { condition, taken, next });
        self.begin(next);
    }
}
