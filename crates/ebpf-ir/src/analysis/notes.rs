//! The forward facts that matter to each instruction, kept for passes that do not walk forwards.

use super::{Environment, Flow, FrameUse, Kind, Region, State, Summary};
use crate::context::skb;
use crate::{Address, AluOp, BlockId, Cfg, Entity, Op, Operand, Order, RegSet, Size, Terminator};

/// What holds just before one instruction or terminator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// The destination of an arithmetic instruction, or the left side of a test.
    pub dst: Summary,
    /// The source of an arithmetic instruction or a store, or the right side of a test.
    pub src: Summary,
    /// What it does to the frame.
    pub frame: FrameUse,
    /// Where its access goes.
    pub region: Region,
    /// The largest size that the verifier knows the address to be a multiple of, counted as it counts.
    pub alignment: Option<Size>,
    /// Whether another CPU may write that memory, or see it written.
    pub is_shared: bool,
    /// Whether the address may be less aligned than the verifier counts it.
    pub may_be_misaligned: bool,
    /// Whether it is a load that must not go into its base register: see [`State::needs_base_kept`].
    pub needs_base_kept: bool,
    /// Whether a stack word that it writes may already hold a spilled register.
    pub hits_spill: bool,
    /// Whether the bytes of the frame that it writes are sure to be zero already.
    pub overwrites_zeros: bool,
    /// Whether a second run of it could be replaced by a copy, which would make a new link.
    pub is_repeatable: bool,
    /// Whether it adds or subtracts two copies of one unknown number. Linux 7.3 knows more of the
    /// result if a move has given them an id.
    pub combines_copies: bool,
    /// Whether no verifier knows more of its operands than their tnums.
    pub has_only_tnums: bool,
    /// Whether no 64-bit test has reached its operands.
    pub is_untested: bool,
}

impl Note {
    fn reading(operands: RegSet, state: &State) -> Note {
        let (has_only_tnums, is_untested) =
            ((operands - state.only_tnums).is_empty(), (operands - state.untested).is_empty());
        Note { has_only_tnums, is_untested, ..Note::default() }
    }

    /// The note for an instruction that runs in `state`.
    pub fn new(op: &Op, state: &State, env: &Environment) -> Note {
        let mut note = Note::reading(op.uses(), state);
        let summary = |operand: Operand| Summary::from(&state.operand(operand));
        match *op {
            Op::Alu { dst, src, .. } => (note.dst, note.src) = (summary(dst.into()), summary(src)),
            Op::Neg { dst, .. } | Op::Swap { dst, .. } => note.dst = summary(dst.into()),
            Op::SignExtend { src, .. } => note.src = summary(src.into()),
            Op::Store { src, .. } => note.src = summary(src),
            _ => {}
        }
        if let Op::Alu { op: AluOp::Add | AluOp::Sub, dst, src: Operand::Reg(src), .. } = *op {
            note.combines_copies = (state.copies(dst) | dst).contains(src)
                && note.dst.copies > 0
                && note.dst.may_be_number
                && note.dst.as_constant().is_none();
        }
        if let Some((at, _)) = op.access() {
            note.region = state[at.base].region();
            note.is_shared = match state[at.base].kind {
                Kind::Frame | Kind::Packet => false,
                Kind::Data(section) => !env.globals.is_read_only(section),
                // Other contexts show the fields of a socket or the like.
                Kind::Context => state.origin_of(op, env).is_none(),
                _ => true,
            };
            note.may_be_misaligned =
                state[at.base].kind == Kind::Memory && !env.globals.aligns_values();
            note.needs_base_kept = state.needs_base_kept(op, env);
            // The verifier takes a packet to start two bytes into an aligned buffer.
            let offset =
                state.offset_of(at).plus(if note.region == Region::Packet { 2 } else { 0 });
            note.alignment = Size::ALL.into_iter().rfind(|&size| offset.is_aligned(size));
        }
        note.frame = state.frame_use(op, env);
        note.overwrites_zeros = note.frame.exact && !state.nonzero_bytes.has_any(note.frame.writes);
        note.is_repeatable = match note.region {
            Region::Frame => !(note.frame.reads.starts_word() && note.frame.writes.starts_word()),
            _ => state.origin_of(op, env).is_some(),
        };
        note.hits_spill = note.frame.writes.words() & state.spilled_words != 0;
        note
    }

    /// Whether this is the note of what may be a store to `skb->queue_mapping`. The kernel skips that
    /// store if the whole register is too large, and judges an immediate differently.
    pub fn may_set_queue(&self, size: Size, to: Address) -> bool {
        !self.region.is_plain()
            && size == Size::B4
            && to.const_offset().is_none_or(|at| at == skb::QUEUE_MAPPING)
    }

    /// The note for a terminator that runs in `state`.
    pub fn of_terminator(terminator: Terminator, state: &State) -> Note {
        let Terminator::Branch { condition, .. } = terminator else { return Note::default() };
        Note {
            dst: (&state[condition.left]).into(),
            src: (&state.operand(condition.right)).into(),
            ..Note::reading(condition.uses(), state)
        }
    }
}

/// A note for each instruction and terminator of a function.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    notes: Vec<Note>,
    /// Where each block's notes start and end, by index.
    ranges: Vec<(u32, u32)>,
}

impl Notes {
    /// Walks through the function.
    pub fn new(cfg: &Cfg, order: &Order, env: &Environment) -> Notes {
        Notes::default().renewed(cfg, order, env)
    }

    /// Like [`Notes::new`], in this memory.
    pub fn renewed(self, cfg: &Cfg, order: &Order, env: &Environment) -> Notes {
        let mut notes = self.emptied_for(cfg);
        Flow::walk(cfg, order, env, |block, op, state| match op {
            Some(op) => notes.push(Note::new(op, state, env)),
            None => notes.end_block(
                block,
                cfg[block].insns.len(),
                Note::of_terminator(cfg[block].terminator, state),
            ),
        });
        notes
    }

    /// No notes yet, for a walker that takes them itself.
    pub fn emptied_for(mut self, cfg: &Cfg) -> Notes {
        self.notes.clear();
        self.notes.reserve_exact(cfg.blocks().map(|(_, block)| block.insns.len() + 1).sum());
        Notes { notes: self.notes, ranges: vec![(0, 0); cfg.block_bound()] }
    }

    /// Adds the note of a block's next instruction.
    pub fn push(&mut self, note: Note) {
        self.notes.push(note);
    }

    /// Adds the note of the terminator of a block that has `insns` instructions.
    pub fn end_block(&mut self, block: BlockId, insns: usize, note: Note) {
        self.notes.push(note);
        self.ranges[block.index()] =
            ((self.notes.len() - insns - 1) as u32, self.notes.len() as u32);
    }

    /// The note of a block's terminator.
    pub fn at_end(&self, block: BlockId) -> &Note {
        &self.notes[self.ranges[block.index()].1 as usize - 1]
    }

    /// The notes of a block's instructions, and then that of its terminator.
    pub fn of(&self, block: BlockId) -> &[Note] {
        let (start, end) = self.ranges[block.index()];
        &self.notes[start as usize..end as usize]
    }
}
