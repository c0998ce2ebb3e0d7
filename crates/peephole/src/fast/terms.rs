//! Which registers and stack words differ only by a constant, and which stack bytes are written.
//!
//! This is what is true. What the verifier sees of it is in [`ebpf_ir::analysis::State`].

use std::collections::BTreeMap;

use ebpf_ir::analysis::{FrameUse, Notes, Span};
use ebpf_ir::dataflow::{Domain, Forward};
use ebpf_ir::helpers::{GET_CURRENT_TASK, PROBE_READ_KERNEL};
use ebpf_ir::{AluOp, BlockId, Callee, Cfg, CoreValue, Op, Operand, Order, Reg, Size, Wide, Width};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    /// The address of a map or a variable.
    Symbol(Wide),
    /// What one instruction gave when it last ran, or what paths brought to one block.
    Numbered(u32),
    /// The address that the helper which is called there gave when it last ran: as its result, or in a stack word.
    Fetched(BlockId, usize),
}

/// A value, as a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub base: Base,
    pub offset: i64,
    /// A CO-RE offset that is added too.
    pub field: Option<CoreValue<i32>>,
}

impl Term {
    fn of(base: Base) -> Term {
        Term { base, offset: 0, field: None }
    }

    /// What must be added to `other` to get this.
    pub fn beyond(self, other: Term) -> Option<i32> {
        ((self.base, self.field) == (other.base, other.field))
            .then(|| self.offset.checked_sub(other.offset)?.try_into().ok())?
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Terms {
    /// `None` only where paths meet, until the block is entered.
    regs: [Option<Term>; Reg::COUNT],
    /// By offset from `r10`.
    words: BTreeMap<i16, Term>,
    /// For each stack word, a bit for each byte that all paths have written.
    written: [u8; 64],
}

impl Domain for Terms {
    fn join(&mut self, other: &Terms) {
        self.regs.iter_mut().zip(other.regs).for_each(|(own, other)| {
            *own = own.filter(|_| *own == other);
        });
        self.words.retain(|offset, own| other.words.get(offset) == Some(own));
        self.written.iter_mut().zip(other.written).for_each(|(own, other)| *own &= other);
    }
}

impl Terms {
    /// Shows `visit` what holds before each instruction.
    pub fn walk(
        cfg: &Cfg,
        order: &Order,
        notes: &Notes,
        mut visit: impl FnMut(BlockId, usize, &Terms),
    ) {
        let mut count = 0;
        let mut fresh = || {
            count += 1;
            Term::of(Base::Numbered(count))
        };
        let entry = Terms { regs: [None; Reg::COUNT], words: BTreeMap::new(), written: [0; 64] };
        Forward::once(cfg, order, cfg.entry(), entry).sweep(cfg, order.blocks(), |block, terms| {
            // Nothing from an earlier round of a loop may pass for a value of this one.
            if order.is_loop_header(block) {
                (terms.regs, terms.words) = Default::default();
            }
            terms.regs.iter_mut().for_each(|term| _ = term.get_or_insert_with(&mut fresh));
            for (index, (insn, note)) in cfg[block].insns.iter().zip(notes.of(block)).enumerate() {
                visit(block, index, terms);
                terms.step(insn.op, note.frame, Term::of(Base::Fetched(block, index)), &mut fresh);
            }
        });
    }

    pub fn of(&self, reg: Reg) -> Term {
        self.regs[reg.index()].expect("each register has a term within a block")
    }

    /// The spills, each with its offset from `r10`.
    pub fn spills(&self) -> impl Iterator<Item = (i16, Term)> {
        self.words.iter().map(|(&offset, &term)| (offset, term))
    }

    pub fn is_written(&self, bytes: Span) -> bool {
        (bytes.start..bytes.end).all(|at| self.written[usize::from(at / 8)] >> (at % 8) & 1 == 1)
    }

    fn step(&mut self, op: Op, frame: FrameUse, fetched: Term, fresh: &mut impl FnMut() -> Term) {
        let word = |bytes: Span| {
            (frame.exact && bytes.len() == 8 && bytes.starts_word()).then(|| bytes.frame_offset())
        };
        let mut result = match op {
            _ if let Some((_, src)) = op.as_copy() => Some(self.of(src)),
            Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Imm(addend) } => {
                Some(Term { offset: self.of(dst).offset + i64::from(addend), ..self.of(dst) })
            }
            Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Core(field) } => {
                self.of(dst).field.is_none().then(|| Term { field: Some(field), ..self.of(dst) })
            }
            Op::Call { callee: Callee::Helper(GET_CURRENT_TASK), .. } => Some(fetched),
            Op::Wide { value: value @ Wide::Symbol { .. }, .. } => {
                Some(Term::of(Base::Symbol(value)))
            }
            Op::Load { size: Size::B8, .. } => {
                word(frame.reads).map(|at| *self.words.entry(at).or_insert_with(&mut *fresh))
            }
            _ => None,
        };
        if !frame.writes.is_empty() {
            let written = frame.writes.words();
            self.words.retain(|at, _| written >> ((at + 512) / 8) & 1 == 0);
        }
        if frame.exact {
            let bytes = frame.writes.start..frame.writes.end;
            bytes.for_each(|at| self.written[usize::from(at / 8)] |= 1 << (at % 8));
        }
        let stored = match op {
            Op::Store { src: Operand::Reg(src), .. } => Some(self.of(src)),
            Op::Call { callee: Callee::Helper(PROBE_READ_KERNEL), .. } => Some(fetched),
            _ => None,
        };
        self.words.extend(word(frame.writes).zip(stored));
        for reg in op.defs().iter() {
            self.regs[reg.index()] = Some(result.take().unwrap_or_else(&mut *fresh));
        }
    }
}
