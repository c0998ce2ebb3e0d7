//! A function as a graph of basic blocks over the physical registers.
//!
//! Offsets exist only in [`Cfg::lift`] and [`Cfg::lower`]. In between, blocks have lasting ids, every
//! edge is explicit, and the order of the blocks in memory is a list of its own.

mod builder;
mod check;
mod dominators;
mod lift;
mod loops;
mod lower;
mod move_frame;
mod order;
mod relax;
mod seams;

use std::ops::{Index, IndexMut};

pub use builder::Builder;
pub use check::Violation;
pub use dominators::Dominators;
pub use lift::Opaque;
pub use loops::Loop;
pub use order::Order;
pub use seams::Seams;

use crate::{BlockId, Condition, Entity, Insn, LineId, Reg, RegSet, SymbolId};

/// How a block ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terminator {
    /// Goes on to a block. This costs no slot if that block comes next in the layout.
    Jump(BlockId),
    /// A conditional jump.
    Branch {
        /// The test.
        condition: Condition,
        /// Where to go if it holds.
        taken: BlockId,
        /// Where to go if not. The verifier walks this edge first.
        next: BlockId,
    },
    /// `may_goto`: a two-way branch that the kernel decides.
    MayGoto {
        /// Where to go once the kernel's budget is spent.
        taken: BlockId,
        /// Where to go until then.
        next: BlockId,
    },
    /// Returns `r0`.
    Exit,
}

impl Terminator {
    /// The blocks that may follow, the fall-through edge first.
    pub fn successors(self) -> impl DoubleEndedIterator<Item = BlockId> {
        [self.fall_through(), self.taken()].into_iter().flatten()
    }

    /// The edge that needs no instruction when its block comes next in the layout.
    pub fn fall_through(self) -> Option<BlockId> {
        match self {
            Terminator::Jump(next)
            | Terminator::Branch { next, .. }
            | Terminator::MayGoto { next, .. } => Some(next),
            Terminator::Exit => None,
        }
    }

    /// The other edge of a two-way branch.
    pub fn taken(self) -> Option<BlockId> {
        match self {
            Terminator::Branch { taken, .. } | Terminator::MayGoto { taken, .. } => Some(taken),
            Terminator::Jump(_) | Terminator::Exit => None,
        }
    }

    /// Replaces each successor.
    pub fn retarget(&mut self, mut replacement: impl FnMut(BlockId) -> BlockId) {
        match self {
            Terminator::Jump(next) => *next = replacement(*next),
            Terminator::Branch { taken, next, .. } | Terminator::MayGoto { taken, next } => {
                (*next, *taken) = (replacement(*next), replacement(*taken));
            }
            Terminator::Exit => {}
        }
    }

    /// The registers that are read.
    pub fn uses(self) -> RegSet {
        match self {
            Terminator::Branch { condition, .. } => condition.uses(),
            Terminator::Exit => Reg::R0.into(),
            Terminator::Jump(_) | Terminator::MayGoto { .. } => RegSet::EMPTY,
        }
    }
}

/// Instructions that run in sequence, unless a tail call or a packet load among them leaves the function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The body.
    pub insns: Vec<Insn>,
    /// How it ends.
    pub terminator: Terminator,
    /// The source position of the terminator.
    pub terminator_line: Option<LineId>,
    /// The compiler's label for the block.
    pub label: Option<SymbolId>,
}

impl Block {
    /// A block without a label, whose terminator has no source position of its own.
    pub fn new(insns: Vec<Insn>, terminator: Terminator) -> Block {
        Block { insns, terminator, terminator_line: None, label: None }
    }
}

/// The control-flow graph of one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cfg {
    blocks: Vec<Block>,
    /// The function's blocks in the order in which they are written, the entry first. A block that
    /// is not listed is not part of the function.
    pub layout: Vec<BlockId>,
    /// Whether `gotol` may be written: the target has it, or the function used it already.
    pub long_jumps: bool,
    /// The longest 16-bit jump to write.
    reach: usize,
}

impl Default for Cfg {
    fn default() -> Cfg {
        // The kernel's own rewriting stretches jumps and then rejects them, so leave it half the range.
        Cfg { blocks: Vec::new(), layout: Vec::new(), long_jumps: false, reach: 16_000 }
    }
}

impl Cfg {
    /// The block that the function starts in.
    pub fn entry(&self) -> BlockId {
        self.layout[0]
    }

    /// Creates a block. It is not yet in the layout.
    pub fn add_block(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        BlockId::new(self.blocks.len() - 1)
    }

    /// Copies the blocks of `other` into this graph, and returns their new ids in `other`'s layout
    /// order. They are not yet in the layout, and lose their labels, which can stand in one place only.
    pub fn import(&mut self, other: &Cfg) -> Vec<BlockId> {
        let mut renumbered = vec![BlockId(0); other.block_bound()];
        for (position, block) in other.layout.iter().enumerate() {
            renumbered[block.index()] = BlockId::new(self.blocks.len() + position);
        }
        self.long_jumps |= other.long_jumps;
        self.reach = self.reach.max(other.reach);
        let copy = |(_, block): (BlockId, &Block)| {
            let mut block = Block { label: None, ..block.clone() };
            block.terminator.retarget(|target| renumbered[target.index()]);
            self.add_block(block)
        };
        other.blocks().map(copy).collect()
    }

    /// Moves the instructions from `index` on, and the terminator, into a new block that `block`
    /// jumps to. The new block is not yet in the layout.
    pub fn split_block(&mut self, block: BlockId, index: usize) -> BlockId {
        let insns = self[block].insns.split_off(index);
        let Block { terminator, terminator_line, .. } = self[block];
        let rest = self.add_block(Block { insns, terminator, terminator_line, label: None });
        self[block].terminator = Terminator::Jump(rest);
        rest
    }

    /// One more than the highest block index: the length for a side table.
    pub fn block_bound(&self) -> usize {
        self.blocks.len()
    }

    /// The blocks in layout order.
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = (BlockId, &Block)> {
        self.layout.iter().map(|&id| (id, &self[id]))
    }

    /// Visits the blocks in layout order, for editing.
    pub fn for_each_block(&mut self, mut visit: impl FnMut(BlockId, &mut Block)) {
        for &id in &self.layout {
            visit(id, &mut self.blocks[id.index()]);
        }
    }

    /// Every instruction, in layout order.
    pub fn insns(&self) -> impl Iterator<Item = &Insn> {
        self.blocks().flat_map(|(_, block)| &block.insns)
    }

    /// How many edges lead to each block, by index. The entry has one from the caller.
    pub fn predecessor_counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.block_bound()];
        let edges = self.blocks().flat_map(|(_, block)| block.terminator.successors());
        for target in edges.chain([self.entry()]) {
            counts[target.index()] += 1;
        }
        counts
    }

    /// Takes the blocks that the entry does not lead to out of the layout, and says whether there
    /// were any. The verifier rejects unreachable code.
    pub fn remove_unreachable(&mut self) -> bool {
        let mut reached = vec![false; self.block_bound()];
        let mut pending = vec![self.entry()];
        while let Some(block) = pending.pop() {
            if !std::mem::replace(&mut reached[block.index()], true) {
                pending.extend(self[block].terminator.successors());
            }
        }
        let before = self.layout.len();
        self.layout.retain(|block| reached[block.index()]);
        self.layout.len() < before
    }

    /// The slots that the function takes, apart from the few that lowering adds for old verifiers and far jumps.
    pub fn slots(&self) -> usize {
        let block_slots = |(position, (_, block)): (usize, (BlockId, &Block))| {
            let body: usize = block.insns.iter().map(|insn| insn.op.slots()).sum();
            let following = self.layout.get(position + 1).copied();
            let goto = block.terminator.fall_through().is_some_and(|next| Some(next) != following);
            body + usize::from(goto) + usize::from(!matches!(block.terminator, Terminator::Jump(_)))
        };
        self.blocks().enumerate().map(block_slots).sum()
    }
}

impl Index<BlockId> for Cfg {
    type Output = Block;

    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.index()]
    }
}

impl IndexMut<BlockId> for Cfg {
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.index()]
    }
}
