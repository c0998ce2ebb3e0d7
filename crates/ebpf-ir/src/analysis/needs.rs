//! What the rest of a function needs from one point, and how each instruction changes that.

use super::bounds::smear;
use super::frame::ByteSet;
use super::summary::adds_offset;
use super::{Environment, FrameUse, Note, Span, VerifierNeeds};
use crate::helpers::Parameter;
use crate::quirks::Quirk;
use crate::{AluOp, Callee, Op, Operand, Reg, RegSet, Size, Terminator, Width};

/// What may be read later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The live registers.
    pub regs: RegSet,
    /// What the verifier needs.
    pub verifier: VerifierNeeds,
    /// The bits of each register that can affect anything.
    bits: [u64; Reg::COUNT],
    /// The live bytes of the frame.
    bytes: ByteSet,
}

/// How much of the verifier's knowledge of a value matters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reliance {
    None,
    Low,
    Wide,
}

impl Reliance {
    fn on(width: Width) -> Reliance {
        if width == Width::W64 { Reliance::Wide } else { Reliance::Low }
    }
}

impl Needs {
    /// The needs that stand for all others.
    pub(super) const EVERYTHING: Needs = Needs {
        regs: RegSet::WRITABLE,
        verifier: VerifierNeeds::EVERYTHING,
        bits: [u64::MAX; Reg::COUNT],
        bytes: ByteSet::ALL,
    };

    /// The bits of `reg` that can affect anything.
    pub fn bits(&self, reg: Reg) -> u64 {
        self.bits[reg.index()]
    }

    /// Whether any of these bytes of the frame is live.
    pub fn reads(&self, bytes: Span) -> bool {
        self.bytes.has_any(bytes)
    }

    /// A bit for each stack word that has a live byte.
    pub fn live_words(&self) -> u64 {
        self.bytes.words()
    }

    /// Adds the needs of another path.
    pub fn join(&mut self, other: &Needs) {
        self.regs |= other.regs;
        self.verifier.join(&other.verifier);
        self.bits.iter_mut().zip(other.bits).for_each(|(mine, theirs)| *mine |= theirs);
        self.bytes.add_all(&other.bytes);
    }

    /// Needs all of every live register. Rewrites within a loop can then not invalidate its header.
    pub(super) fn round_up(&mut self) {
        self.regs.iter().for_each(|reg| self.read(reg, u64::MAX, Reliance::Wide));
    }

    fn read(&mut self, reg: Reg, bits: u64, reliance: Reliance) {
        self.regs.insert(reg);
        self.bits[reg.index()] |= bits;
        if reliance >= Reliance::Low {
            self.verifier.bounds.insert(reg);
        }
        if reliance == Reliance::Wide {
            self.verifier.wide_bounds.insert(reg);
        }
    }

    fn read_operand(&mut self, operand: Operand, bits: u64, reliance: Reliance) {
        operand.reg().into_iter().for_each(|reg| self.read(reg, bits, reliance));
    }

    fn reliance(&self, reg: Reg) -> Reliance {
        match (self.verifier.wide_bounds.contains(reg), self.verifier.bounds.contains(reg)) {
            (true, _) => Reliance::Wide,
            (_, true) => Reliance::Low,
            _ => Reliance::None,
        }
    }

    fn write(&mut self, regs: RegSet) {
        self.regs = self.regs - regs;
        self.verifier.write(regs);
        regs.iter().for_each(|reg| self.bits[reg.index()] = 0);
    }

    /// Moves back past a terminator.
    pub fn step_terminator(&mut self, terminator: Terminator, note: &Note) {
        if terminator.taken().is_some() && (note.dst.is_linked_sum || note.src.is_linked_sum) {
            self.verifier.expose(RegSet::EMPTY, &self.verifier.clone());
        }
        let width = if let Terminator::Branch { condition, .. } = terminator {
            condition.width
        } else {
            Width::W64
        };
        terminator.uses().iter().for_each(|reg| self.read(reg, width.mask(), Reliance::on(width)));
    }

    /// Moves back past an instruction. Its operands count as read even if its result is dead.
    pub fn step(&mut self, op: &Op, note: &Note, env: &Environment) {
        if note.is_repeatable {
            let value = if let Op::Store { src, .. } = op { src.reg().into() } else { op.defs() };
            self.verifier.offsets_repeatable |= !(self.verifier.offset & value).is_empty();
        }
        let Some(dst) = op.pure_result() else { return self.step_effect(op, note, env) };
        let (bits, reliance, after) = (self.bits(dst), self.reliance(dst), self.verifier);
        self.write(dst.into());
        let wide = if reliance == Reliance::None { reliance } else { Reliance::Wide };
        match *op {
            Op::Alu { op, width, src, .. } => {
                if op == AluOp::Mov {
                    self.verifier.offset |= src.reg().filter(|_| after.offset.contains(dst));
                    self.verifier.exposed |= src.reg().filter(|_| after.exposed.contains(dst));
                } else if (op, width) == (AluOp::Add, Width::W64)
                    && reliance != Reliance::None
                    && adds_offset(&note.dst, &note.src)
                {
                    self.verifier.expose(dst.into(), &after);
                }
                let reliance = match (op, width) {
                    (AluOp::Mov, Width::W64) => reliance,
                    (AluOp::Mov, _) if note.src.fits_32_bits() && reliance == Reliance::Wide => {
                        wide
                    }
                    // Arithmetic on a pointer is checked whether or not the result is used.
                    (AluOp::Add | AluOp::Sub, Width::W64)
                        if !(note.dst.is_scalar && note.src.is_scalar) =>
                    {
                        Reliance::Wide
                    }
                    // A 32-bit copy is linked to its source only if that is known to fit.
                    (AluOp::Mov, _)
                        if src.reg().is_some_and(|src| self.verifier.bounds.contains(src)) =>
                    {
                        wide
                    }
                    _ => wide.min(Reliance::on(width)),
                };
                let (dst_bits, mut src_bits) = operand_bits(op, width, src, bits);
                // A 32-bit move that clears only zeros may be dropped, and then the source's are read.
                if op == AluOp::Mov {
                    src_bits |= bits & !note.src.possible_ones;
                }
                self.read_operand(src, src_bits, reliance);
                if op != AluOp::Mov {
                    self.read(dst, dst_bits, reliance);
                }
            }
            Op::Neg { width, .. } => self.read(dst, smear(bits & width.mask()), wide),
            Op::Swap { size, .. } => self.read(dst, size.mask(), wide),
            Op::SignExtend { from, src, .. } => self.read(src, from.mask(), wide),
            Op::Cast { src, .. } => self.read(src, u64::MAX, Reliance::Wide),
            Op::Load { from, .. } => {
                self.read(from.base, u64::MAX, Reliance::Wide);
                self.read_frame(note.frame.reads, reliance != Reliance::None);
                if after.exposed.contains(dst) {
                    self.verifier.exposed_words |= note.frame.reads.words();
                }
                return;
            }
            _ => {}
        }
        if note.combines_copies && env.has(Quirk::CombinationsNeedIds) && reliance != Reliance::None
        {
            self.verifier.ids |= op.uses();
        }
        if after.unbounded.contains(dst) {
            self.verifier.unbounded |= op.uses();
        }
    }

    fn step_effect(&mut self, op: &Op, note: &Note, env: &Environment) {
        let after = self.verifier;
        self.write(op.defs());
        self.write_frame(note.frame, op.access().is_some());
        self.read_frame(note.frame.reads, note.frame.runs_code);
        self.verifier.key_words |= note.frame.key_word.map_or(0, |word| 1 << word);
        match *op {
            Op::Store { size, to, src } => {
                self.read(to.base, u64::MAX, Reliance::Wide);
                let words = note.frame.writes.words();
                // A caller's frame is out of sight.
                let is_filled_as_bound =
                    words & after.bound_words != 0 || !env.is_entry && !note.region.is_plain();
                let is_bound = is_filled_as_bound || words & after.key_words != 0;
                // A loader may widen a relocated store, and a kernel pointer's field takes only a known zero.
                let is_exact = to.const_offset().is_some() && !note.may_set_queue(size, to);
                let bits = if is_exact { size.mask() } else { u64::MAX };
                let is_checked =
                    is_bound || size == Size::B8 && words == 0 && !env.globals.values_are_scalar();
                self.read_operand(
                    src,
                    bits,
                    if is_checked { Reliance::Wide } else { Reliance::None },
                );
                let spilled = RegSet::from(
                    src.reg().filter(|_| !note.frame.exact || note.frame.writes.starts_word()),
                );
                // The verifiers that read keys by value all link spills.
                if is_filled_as_bound
                    && !note.src.is_pointer
                    && note.src.as_constant().is_none()
                    && env.has(Quirk::UnlinkedSpills)
                {
                    self.verifier.ids |= spilled;
                }
                if words & after.exposed_words != 0 {
                    self.verifier.offset |= spilled;
                    self.verifier.exposed |= spilled;
                }
                if words & after.narrow_words != 0 && env.has(Quirk::GuardedNumberSpills) {
                    self.verifier.unbounded |= spilled;
                }
            }
            Op::Call { callee, .. } if let Some(helper) = callee.helper() => {
                for (reg, parameter) in helper.signature() {
                    let is_free = matches!(parameter, Parameter::Anything | Parameter::Optional);
                    self.read(reg, u64::MAX, if is_free { Reliance::None } else { Reliance::Wide });
                }
            }
            _ => op.uses().iter().for_each(|reg| self.read(reg, u64::MAX, Reliance::Wide)),
        }
        if let Op::Call { callee: Callee::Function(_), args } = *op {
            self.verifier.expose(args, &self.verifier.clone());
        }
    }

    fn read_frame(&mut self, bytes: Span, as_bound: bool) {
        self.bytes.insert(bytes);
        self.verifier.bound_words |= if as_bound { bytes.words() } else { 0 };
    }

    fn write_frame(&mut self, usage: FrameUse, is_store: bool) {
        let FrameUse { writes, exact, .. } = usage;
        let whole = if exact { writes.whole_words() } else { 0 };
        if exact {
            self.bytes.remove(writes);
        }
        let first = Span { start: writes.start & !7, end: (writes.start & !7) + 8 };
        let dead = if exact && !self.reads(first) { whole | first.words() } else { whole };
        self.verifier.bound_words &= !dead;
        self.verifier.key_words &= !dead;
        self.verifier.exposed_words &= !dead;
        // The verifier checks what a helper writes as stores of single bytes.
        let replaced = if is_store { whole } else { 0 };
        self.verifier.narrow_words = (self.verifier.narrow_words | writes.words()) & !replaced;
    }
}

/// The bits of the destination and of the source that can affect `bits` of the result.
fn operand_bits(op: AluOp, width: Width, src: Operand, bits: u64) -> (u64, u64) {
    let (all, bits) = (width.mask(), bits & width.mask());
    match (op, src.imm().map(|imm| imm as u64)) {
        (AluOp::And, Some(mask)) => (bits & mask, 0),
        (AluOp::Or, Some(ones)) => (bits & !ones, 0),
        (AluOp::Mov | AluOp::And | AluOp::Or | AluOp::Xor, _) => (bits, bits),
        (AluOp::Add | AluOp::Sub | AluOp::Mul, _) => (smear(bits), smear(bits)),
        (AluOp::Lsh, Some(count)) => (bits >> count, 0),
        (AluOp::Rsh, Some(count)) => (bits << count & all, 0),
        (AluOp::Arsh, Some(count)) => (bits << count & all | (all ^ all >> 1), 0),
        _ => (all, all),
    }
}
