//! Whether a rewrite may make or cut a link, drop a move, lose or gain a bound, or merge a stack word.
//!
//! This is the one place that weighs the [quirks](crate::quirks) against what the analyses found. What
//! depends on later code is asked of a [`Verifier`], and the rest of the [`Environment`].

use super::{
    Environment, Needs, Note, Region, Span, State, Summary, Value, VerifierNeeds, speculates,
};
use crate::quirks::Quirk;
use crate::series::Ability;
use crate::{AluOp, Cfg, Insn, Op, Operand, Order, Reg, RegSet, Size, Width};

impl<'a> Environment<'a> {
    /// These surroundings, with the care that rewriting this function takes.
    pub fn for_rewriting(mut self, cfg: &Cfg, order: &Order) -> Environment<'a> {
        let adds = |insn: &Insn| matches!(insn.op, Op::Alu { op: AluOp::Add, .. });
        self.offsets_repeatable = cfg.insns().any(adds);
        self.speculates = speculates(cfg, order, &self);
        self
    }

    /// Whether rewriting would take less care from now on, because the last index has gone.
    pub fn is_too_careful(&self, cfg: &Cfg, order: &Order) -> bool {
        self.speculates && !speculates(cfg, order, self)
    }

    /// Learns from the needs at the function's entry. Says whether that allows more than before.
    pub fn learn_from(&mut self, entry: &Needs) -> bool {
        let offsets = entry.verifier.offsets_repeatable;
        std::mem::replace(&mut self.offsets_repeatable, offsets) && !offsets
    }

    /// The verifier at a place after which it has these needs.
    pub fn verifier<'b>(&'b self, needs: &'b VerifierNeeds) -> Verifier<'b> {
        Verifier { env: self, needs }
    }

    /// Whether knowing more can get any function rejected. [`speculates`] says that of one function.
    pub fn may_speculate(&self) -> bool {
        self.has(Quirk::Speculation)
    }

    /// Whether what a test shows on one edge may stand in for a constant there.
    pub fn may_learn_from_tests(&self) -> bool {
        !self.speculates
    }

    /// Whether a test of a register with so many copies is sure to reach them all.
    fn reaches(&self, copies: u8) -> bool {
        copies < Value::MANY_COPIES || !self.has(Quirk::SixLinks)
    }

    /// Whether a register that holds `value` may get one more copy.
    pub fn may_copy(&self, value: &Value) -> bool {
        !value.is_scalar()
            || self.reaches(value.copies) && (value.as_constant().is_some() || !self.speculates)
    }

    /// Whether a copy of `value` may replace an instruction that gives it again, and makes no link.
    pub fn may_link_repetition(&self, value: &Value) -> bool {
        !(self.offsets_repeatable && value.is_scalar())
    }

    /// Whether the source of a copy that holds `value` may be used in its place.
    pub fn may_use_source(&self, value: &Value) -> bool {
        self.reaches(value.copies) || value.is_pointer()
    }

    /// Whether it may be tested in its place too.
    pub fn may_test_source(&self, value: &Value) -> bool {
        !(self.speculates && value.may_be_number())
    }

    /// Whether arithmetic that leaves `value` as it is may go whatever follows. It may be there to cut a link.
    pub fn may_drop_identity(&self, value: &Value) -> bool {
        !value.is_linked()
    }

    /// Whether a test of `value` teaches the verifier about no other register.
    pub fn tests_alone(&self, value: &Summary) -> bool {
        value.copies == 0
    }

    /// Whether the verifier follows 32-bit instructions and tests as the analyses do.
    pub fn bounds_low_halves(&self) -> bool {
        self.may_emit(Ability::LinkedRegisters)
    }

    /// Whether a 64-bit instruction or test with this note keeps its ranges at 32 bits.
    pub fn may_narrow(&self, note: &Note) -> bool {
        note.is_untested || !self.has(Quirk::WideTestsWipeLowBounds)
    }

    /// The same for one that reads `reg` in this state.
    pub fn may_narrow_use(&self, reg: Reg, state: &State) -> bool {
        self.bounds_low_halves()
            && (state.untested.contains(reg) || !self.has(Quirk::WideTestsWipeLowBounds))
    }

    /// Whether a 32-bit operation is bounded as well as the 64-bit one with a zero extension after it.
    pub fn bounds_narrow_result(&self, op: AluOp, src: Operand) -> bool {
        match op {
            AluOp::Add | AluOp::Sub | AluOp::And => true,
            AluOp::Mul => false,
            _ => src.imm().is_some() || !self.has(Quirk::VariableOperandsWipeBounds),
        }
    }

    /// Whether the verifier may forget a number that passes through these bytes. Programs rely on that to
    /// keep loops and accumulators cheap to verify.
    pub fn forgets_number_in(&self, bytes: Span) -> bool {
        !bytes.starts_word() || bytes.len() < 8 && self.has(Quirk::UntrackedNarrowStores)
    }

    /// Whether a register may take the place of the stack word that this spill writes.
    pub fn may_keep_spill_in_register(&self, size: Size, note: &Note) -> bool {
        let is_number = note.src.may_be_number && note.src.as_constant().is_none();
        // A narrow spill keeps a link where a 32-bit move does not.
        let cuts_link = note.src.copies > 0 && self.has(Quirk::UnlinkedNarrowMoves);
        // A move makes a link where a spill may make none.
        !(self.speculates && is_number)
            && (size == Size::B8 || !cuts_link && !self.forgets_number_in(note.frame.writes))
    }

    /// Whether the register and the stack word of a whole spill or fill may become one register.
    pub fn may_drop_spill(&self, op: &Op, note: &Note) -> bool {
        !(self.speculates || matches!(op, Op::Store { .. }) && note.src.is_linked_sum)
    }

    /// Whether a store with this note may take an immediate. [`Verifier::may_store_immediate`] has a say too.
    pub fn accepts_immediate_store(&self, note: &Note) -> bool {
        let varies = matches!(note.region, Region::Frame | Region::Anywhere) && !note.frame.exact;
        (note.region.is_plain() || !self.has(Quirk::NoImmediatesToContext))
            && !(varies && self.has(Quirk::ImmediatesWipeZeros))
    }

    /// Whether several paths may share a 64-bit addition or subtraction of registers.
    pub fn may_share_addition(&self, note: &Note) -> bool {
        note.dst.is_scalar && note.src.is_scalar || !self.has(Quirk::MaskedPointerArithmetic)
    }

    /// Whether a store of under eight bytes may be rejected where it hits a spilled number.
    pub fn guards_number_spills(&self) -> bool {
        self.has(Quirk::GuardedNumberSpills)
    }

    /// The same for a spilled pointer.
    pub fn guards_pointer_spills(&self) -> bool {
        self.has(Quirk::GuardedPointerSpills)
    }
}

/// Every verifier that a function must pass, as it stands just after one instruction.
#[derive(Clone, Copy)]
pub struct Verifier<'a> {
    env: &'a Environment<'a>,
    needs: &'a VerifierNeeds,
}

/// Bounds.
impl Verifier<'_> {
    /// Whether it may know less of `reg`.
    pub fn may_lose_bounds(self, reg: Reg) -> bool {
        !self.needs.bounds.contains(reg)
    }

    /// Whether it may know less of `regs`, so long as it knows as much of their low halves.
    pub fn may_lose_wide_bounds(self, regs: impl Into<RegSet>) -> bool {
        (self.needs.wide_bounds & regs.into()).is_empty()
    }

    /// Whether it may know less of the bits of `reg` outside `kept`.
    pub fn may_lose_bounds_outside(self, reg: Reg, kept: u64) -> bool {
        self.may_lose_wide_bounds(reg) && (kept as u32 == u32::MAX || self.may_lose_bounds(reg))
    }

    /// Whether it may know more of `regs`.
    pub fn may_gain_bounds(self, regs: impl Into<RegSet>) -> bool {
        (self.needs.unbounded & regs.into()).is_empty() || !self.env.guards_number_spills()
    }

    /// Whether it may know less or more of `reg`.
    pub fn may_change_bounds(self, reg: Reg) -> bool {
        self.may_lose_bounds(reg) && self.may_gain_bounds(reg)
    }

    /// Whether it may learn that a quotient or a remainder in `reg` fits in 32 bits.
    pub fn may_bound_quotient(self, reg: Reg) -> bool {
        !self.env.speculates || self.may_change_bounds(reg)
    }

    /// Whether the 64-bit instruction with this note may set `dst` to the same value at 32 bits.
    pub fn may_narrow(self, dst: Reg, note: &Note) -> bool {
        self.env.may_narrow(note) || self.may_lose_bounds(dst)
    }

    /// Whether `reg` needs no mask after a byte swap.
    pub fn may_swap(self, reg: Reg) -> bool {
        self.may_lose_bounds(reg) || !self.env.has(Quirk::SwapsWipeBounds)
    }

    /// Whether one instruction may sign-extend `reg` in the place of two shifts.
    pub fn may_sign_extend(self, reg: Reg) -> bool {
        self.may_change_bounds(reg) || !self.env.has(Quirk::SignExtensionsWipeTnums)
    }

    /// Whether a test of `regs` whose edges meet may go. It can split a range into cases that are needed.
    pub fn may_drop_test(self, regs: RegSet, note: &Note) -> bool {
        (self.needs.bounds & regs).is_empty() && note.dst.copies + note.src.copies == 0
    }
}

/// Links and moves.
impl Verifier<'_> {
    /// Whether `reg` holds a linked sum that may be tested. Even a dead move or spill of it cuts the link.
    fn needs_cut(self, reg: Reg, value: &Summary) -> bool {
        value.is_linked_sum && !self.may_lose_bounds(reg) && self.env.has(Quirk::SumsWipeBounds)
    }

    /// Whether a later test of a sum could wipe a bound if `reg` stayed linked to its copies.
    fn link_may_wipe_bounds(self, reg: Reg, value: &Summary) -> bool {
        self.needs_cut(reg, value) || value.copies > 0 && self.needs.exposed.contains(reg)
    }

    /// Whether `reg`, which holds `value`, may keep a link to its copies that it was to lose.
    pub fn may_stay_linked(self, reg: Reg, value: &Summary) -> bool {
        self.env.reaches(value.copies)
            && !(self.env.speculates && value.copies > 0)
            && !self.link_may_wipe_bounds(reg, value)
    }

    /// Whether `reg` may become a copy of a register that holds `value`.
    pub fn may_link(self, reg: Reg, value: &Summary) -> bool {
        let mut copy = *value;
        copy.copies += 1;
        self.may_stay_linked(reg, &copy)
    }

    /// Whether `reg` may become `value` plus a constant in one 64-bit addition, which keeps the link.
    pub fn may_link_sum(self, reg: Reg, value: &Summary) -> bool {
        !value.may_be_number || value.copies == 0 || self.may_change_bounds(reg)
    }

    /// Whether a test of bits may replace the mask with this note, which cut a dying register off from its copies.
    pub fn may_test_bits(self, mask: &Note) -> bool {
        let needs_bounds = !self.needs.bounds.is_empty() || self.needs.bound_words != 0;
        let wipes_range =
            needs_bounds && !mask.has_only_tnums && self.env.has(Quirk::BitTestsWipeRanges);
        !mask.dst.is_linked_sum && (mask.dst.copies == 0 || !self.env.speculates && !wipes_range)
    }

    /// Whether `reg` can do without the id that a 64-bit move of it gives it.
    pub fn may_lose_id(self, reg: Reg) -> bool {
        !self.needs.ids.contains(reg)
    }

    /// Whether a dead move from `src`, which holds `value`, may go.
    pub fn may_drop_move(self, src: Reg, value: &Summary) -> bool {
        (value.is_pointer || self.may_lose_id(src)) && !self.needs_cut(src, value)
    }

    /// Whether the two registers of a move of `value` may become one.
    pub fn may_coalesce(self, width: Width, dst: Reg, src: Reg, value: &Summary) -> bool {
        let (needs_src, needs_dst) = (!self.may_lose_bounds(src), !self.may_lose_bounds(dst));
        // A test of one may cost the verifier its bounds, which the other keeps.
        let shields = self.env.speculates && value.may_be_number && needs_src && needs_dst;
        if shields || self.needs_cut(src, value) || self.needs_cut(dst, value) {
            return false;
        }
        if width == Width::W64 {
            return value.is_pointer || self.may_lose_id(src) && self.may_lose_id(dst);
        }
        // This move may make no link.
        if self.env.speculates && value.copies > 0 && needs_dst {
            return false;
        }
        // The copies of both become linked, and a test of the copy comes to bound the source. That would
        // split the paths up to the source's next test.
        value.fits_32_bits()
            || self.may_lose_wide_bounds(dst)
                && (!needs_dst || self.env.reaches(value.copies) && !needs_src)
                && !self.link_may_wipe_bounds(dst, value)
                && self.may_gain_bounds(RegSet::from(dst) | src)
    }
}

/// Stack words.
impl Verifier<'_> {
    /// Whether it may forget the numbers in the stack words of these bytes.
    pub fn may_forget(self, bytes: Span) -> bool {
        (self.needs.bound_words | self.needs.key_words) & bytes.words() == 0
    }

    /// Whether a store of an immediate may write these bytes in the place of a store of a register.
    pub fn may_store_immediate(self, bytes: Span) -> bool {
        self.needs.bound_words & bytes.words() == 0 || !self.env.has(Quirk::UntrackedImmediates)
    }

    fn is_hit_by_narrow_store(self, bytes: Span) -> bool {
        self.needs.narrow_words & bytes.words() != 0
    }

    /// Whether a store of `src` may go if nothing reads it. `word_is_read` says whether other bytes of its stack word are.
    pub fn may_drop_store(self, src: Operand, note: &Note, word_is_read: bool) -> bool {
        let bytes = note.frame.writes;
        // Overwriting a spill is what lets narrow accesses into its stack word.
        let frees_word = match bytes.len() {
            8 => self.env.guards_pointer_spills() && self.is_hit_by_narrow_store(bytes),
            _ => word_is_read,
        };
        !(note.hits_spill && frees_word
            || src.reg().is_some_and(|src| self.needs_cut(src, &note.src)))
    }

    /// Whether these bytes, which separate stores write, may be written by one. Ask at and between those stores.
    pub fn may_merge_across(self, bytes: Span) -> bool {
        self.needs.bound_words & bytes.words() == 0 || !self.env.has(Quirk::WholeSpills)
    }

    /// The same, to ask after the last of them as well.
    pub fn may_merge(self, bytes: Span, is_zero: bool) -> bool {
        let is_key = self.needs.key_words & bytes.words() != 0 && self.env.has(Quirk::KeysByValue);
        let is_overwritten = self.is_hit_by_narrow_store(bytes);
        // Only a key of four bytes is read by value, and zeros stay known until a part is overwritten.
        let loses_key = is_key && bytes.len() == 8 && (!is_zero || is_overwritten);
        let creates_hit_spill =
            !is_zero && bytes.starts_word() && is_overwritten && self.env.guards_number_spills();
        !(loses_key || creates_hit_spill)
    }
}
