//! How each instruction changes the state.

use std::rc::Rc;

use super::state::Equalities;
use super::summary::adds_offset;
use super::{Bounds, Environment, Extension, Kind, Origin, Region, Span, State, Value};
use crate::context::SOCK_OPS_SOCKET_FIELDS;
use crate::helpers::{Effect, Returns};
use crate::quirks::Quirk;
use crate::{Address, AluOp, Callee, Op, Operand, ProgramType, Reg, RegSet, Size, Width};

impl State {
    /// The value that a pure instruction computes.
    pub fn result(&self, op: &Op, env: &Environment) -> Option<Value> {
        Some(match *op {
            Op::Alu { op: AluOp::Mov, src: Operand::Core(core), .. }
                if env.globals.is_field_offset(core.reloc) =>
            {
                Value::of(Kind::FieldOffset(core))
            }
            Op::Alu { op: AluOp::Mov, width: Width::W64, src, .. } => self.operand(src),
            Op::Alu { op: AluOp::Mov, src: Operand::Imm(imm), .. } => {
                Value::constant(u64::from(imm as u32))
            }
            Op::Alu { op: AluOp::Mov, width, src, .. } => {
                State::UNSET.apply(AluOp::Mov, width, &self.operand(src))
            }
            Op::Alu { op, width, dst, src } => self[dst].apply(op, width, &self.operand(src)),
            Op::Neg { width, .. } => Value::unseen(width.mask()),
            Op::Swap { size, .. } => Value::unseen(size.mask()),
            Op::SignExtend { width, .. } => {
                let mut value = Value::unseen(width.mask());
                value.extension =
                    if width == Width::W64 { Extension::Sign } else { Extension::None };
                value
            }
            Op::Cast { .. } => Value::of(Kind::Unknown),
            Op::Wide { value, .. } => env.globals.value_of(value),
            Op::Load { signed: true, .. } => Value::of(Kind::Scalar),
            Op::Load { size, from, .. } => self.loaded(size, from, env),
            Op::Store { .. } | Op::Atomic { .. } | Op::PacketLoad { .. } | Op::Call { .. } => {
                return None;
            }
        })
    }

    fn loaded(&self, size: Size, from: Address, env: &Environment) -> Value {
        let offset = from.const_offset();
        // A loader may resize a relocated load.
        let number = Value::scalar(offset.map_or(Bounds::ANY, |_| Bounds::within(size.mask())));
        let may_be_wide = size == Size::B8 || offset.is_none();
        match self[from.base].region() {
            Region::Frame | Region::Anywhere if may_be_wide => self.filled(size, from),
            Region::Frame => Value::copied(number),
            Region::Packet => number,
            Region::Shared if size < Size::B8 || env.globals.values_are_scalar() => number,
            Region::Context if env.program_type.is_some_and(ProgramType::has_scalar_context) => {
                number
            }
            Region::Context
                if env.program_type.is_some_and(ProgramType::needs_perfmon) && size >= Size::B4 =>
            {
                Value::of(Kind::Unknown)
            }
            Region::Context if size == Size::B4 && offset.is_none() => {
                Value::pointer(Kind::Packet, Bounds::ANY)
            }
            _ if may_be_wide => Value::copied(Value::of(Kind::Unknown)),
            region => {
                let ty = env.program_type.filter(|_| region == Region::Context);
                // The only pointers that a four-byte load gives are those into a packet.
                let is_pointer_in = |ty: ProgramType| {
                    let pointer = offset.and_then(|at| ty.context_pointer(at));
                    size == Size::B4 && pointer.is_some_and(|it| it.0 == size)
                };
                let may_be_xdp = ty.is_none_or(|ty| ty == ProgramType::Xdp);
                if may_be_xdp && is_pointer_in(ProgramType::Xdp)
                    || is_pointer_in(ProgramType::SchedCls)
                {
                    Value::pointer(Kind::Packet, Bounds::constant(0))
                } else {
                    number
                }
            }
        }
    }

    fn filled(&self, size: Size, from: Address) -> Value {
        let (bytes, exact) = self.frame_bytes(from, size);
        let spill = self.spill((bytes.start / 8) as u8).filter(|_| exact && bytes.starts_word());
        let kind = match bytes.words() {
            words if words & self.frame_pointer_words != 0 => Kind::MaybeFrame,
            words if words & self.pointer_words != 0 || bytes == Span::ALL => Kind::Unknown,
            _ => Kind::Scalar,
        };
        spill.copied().unwrap_or(Value::copied(Value::of(kind)))
    }

    /// What `op` asks, if asking again would give the same value.
    pub fn origin_of(&self, op: &Op, env: &Environment) -> Option<Origin> {
        match *op {
            Op::Load { size, signed: false, from, .. } => match self[from.base].kind {
                Kind::Context => {
                    let is_stable = |ty: ProgramType| {
                        ty == ProgramType::Xdp || ty.has_skb_context() || ty.has_scalar_context()
                    };
                    env.program_type
                        .is_some_and(is_stable)
                        .then_some(Origin::Context(from.offset, size))
                }
                Kind::Data(section) if env.globals.is_read_only(section) => Some(Origin::ReadOnly(
                    section,
                    self.offset_of(from).as_constant()?.try_into().ok()?,
                    size,
                )),
                _ => None,
            },
            Op::Call { callee: callee @ Callee::Helper(number), .. } => {
                (callee.helper()?.returns == Returns::Invariant).then_some(Origin::Helper(number))
            }
            _ => None,
        }
    }

    /// Whether `op` may load a socket's field from a `sock_ops` context. For a request socket, some
    /// releases of 6.1 skip that load, and zero the result only if it has a register of its own.
    pub fn needs_base_kept(&self, op: &Op, env: &Environment) -> bool {
        let Op::Load { from, .. } = *op else { return false };
        env.runs_in.contains(ProgramType::SockOps)
            && self[from.base].region().may_overlap(Region::Context)
            && from.const_offset().is_none_or(|offset| SOCK_OPS_SOCKET_FIELDS.contains(&offset))
    }

    /// Moves past one instruction.
    pub fn step(&mut self, op: &Op, env: &Environment) {
        let only_tnum = self.gives_only_tnum(op);
        let is_untested = env.has(Quirk::WideTestsWipeLowBounds) && self.gives_untested(op, env);
        match *op {
            Op::Alu { op: AluOp::Mov, width: Width::W64, dst, src: Operand::Reg(src) } => {
                self.copy(dst, src)
            }
            Op::Store { size, to, src } => self.store(size, to, src),
            Op::Atomic { size, at, src, .. } => {
                self.store(size, at, Operand::Imm(1));
                self.overwrite(self.frame_bytes(at, size).0);
                self.frame_escaped |= self[src].may_be_frame();
                let kind =
                    if self.frame_pointer_words != 0 { Kind::MaybeFrame } else { Kind::Unknown };
                op.defs().iter().for_each(|reg| self.set(reg, Value::of(kind)));
            }
            Op::PacketLoad { .. } => {
                RegSet::CALLER_SAVED.iter().for_each(|reg| self.set(reg, State::UNSET))
            }
            Op::Call { callee, .. } => self.call(op, callee, env),
            Op::Load { size, signed, dst, from } => {
                let (bytes, exact) = self.frame_bytes(from, size);
                let origin = self.origin_of(op, env);
                self.compute(op, env);
                let equalities = &mut self.equalities[dst.index()];
                (equalities.home, equalities.origin) =
                    ((exact && !signed).then_some(bytes), origin);
            }
            _ => self.compute(op, env),
        }
        self.only_tnums |= only_tnum;
        if is_untested {
            self.untested |= op.defs();
        }
    }

    /// Whether no 64-bit test can have reached what `op` makes its results from.
    fn gives_untested(&self, op: &Op, env: &Environment) -> bool {
        match *op {
            // The kernels for which this matters have no narrow spills.
            Op::Load { size, from, .. } => match self[from.base].region() {
                _ if size < Size::B8 && from.const_offset().is_some() => true,
                Region::Frame | Region::Anywhere => false,
                Region::Outside => env.is_entry,
                Region::Packet | Region::Shared | Region::Context => true,
            },
            Op::Call { callee, .. } => !matches!(callee, Callee::Function(_)),
            _ => (op.uses() - self.untested).is_empty(),
        }
    }

    /// The register that `op` sets, if the verifier will know no range of it beyond its tnum.
    fn gives_only_tnum(&self, op: &Op) -> Option<Reg> {
        use AluOp::*;
        match *op {
            Op::Alu { op: Mov | And | Or | Xor | Lsh | Rsh, dst, .. } => {
                (op.uses() - self.only_tnums).is_empty().then_some(dst)
            }
            Op::Load { signed: false, dst, from, .. } => {
                let region = self[from.base].region();
                matches!(region, Region::Packet | Region::Shared | Region::Context).then_some(dst)
            }
            Op::Swap { dst, .. } => self.only_tnums.contains(dst).then_some(dst),
            Op::Call { callee, .. } => {
                let is_ranged = callee.helper()?.has(Effect::ReturnsLength);
                (!is_ranged).then_some(Reg::R0)
            }
            _ => None,
        }
    }

    fn compute(&mut self, op: &Op, env: &Environment) {
        if let (Some(dst), Some(mut value)) = (op.pure_result(), self.result(op, env)) {
            if self[dst].copies > 0
                && let Op::Alu { op: AluOp::Add, width: Width::W64, src, .. } = *op
                && adds_offset(&(&self[dst]).into(), &(&self.operand(src)).into())
            {
                value.is_linked_sum = true;
            }
            // New verifiers link a 32-bit copy too.
            if let Op::Alu { op: AluOp::Mov, src: Operand::Reg(src), .. } = *op
                && self[src].fits(Size::B4)
                && src != dst
            {
                self.count_copy(src);
                return self.set(dst, Value::copied(value));
            }
            self.set(dst, value);
        }
    }

    fn set(&mut self, reg: Reg, value: Value) {
        for other in self.copies(reg).iter() {
            let theirs = &mut self.equalities[other.index()];
            theirs.copies.remove(reg);
            theirs.source = theirs.source.filter(|&source| source != reg);
            // The id stays when the last copy goes, and a count that has overflowed stays too.
            let count = &mut self.values[other.index()].copies;
            *count -= u8::from((2..Value::MANY_COPIES).contains(count));
        }
        self.values[reg.index()] = value;
        self.only_tnums.remove(reg);
        self.untested.remove(reg);
        self.equalities[reg.index()] = Equalities::default();
    }

    /// Keeps only what is true of a register, and not what the verifier knew of it.
    pub(super) fn distrust(&mut self, reg: Reg) {
        let mut value = self[reg];
        if value.is_scalar() {
            (value.kind, value.extension) = (Kind::Scalar, Extension::None);
            value.narrow_to(Bounds::ANY);
        }
        if value.may_be_number() {
            self.set(reg, value);
        }
    }

    fn count_copy(&mut self, reg: Reg) {
        for reg in (self.copies(reg) | reg).iter().filter(|&reg| reg != Reg::R10) {
            self.values[reg.index()] = Value::copied(self[reg]);
            self.values[reg.index()].is_linked_sum = false;
        }
    }

    fn copy(&mut self, dst: Reg, src: Reg) {
        if dst == src {
            return;
        }
        self.set(dst, State::UNSET);
        self.count_copy(src);
        let theirs = self.equalities[src.index()];
        let copies = theirs.copies | src;
        copies.iter().for_each(|reg| self.equalities[reg.index()].copies.insert(dst));
        self.equalities[dst.index()] =
            Equalities { copies, source: theirs.source.or(Some(src)), ..theirs };
        self.values[dst.index()] = self[src];
    }

    /// Forgets what these bytes of the frame held.
    fn overwrite(&mut self, bytes: Span) {
        if bytes.is_empty() {
            return;
        }
        self.nonzero_bytes.insert(bytes);
        for equalities in &mut self.equalities {
            equalities.home = equalities.home.filter(|home| !home.overlaps(bytes));
        }
        let is_hit = |spill: &(u8, Value)| bytes.words() >> spill.0 & 1 == 1;
        if self.spills.iter().any(is_hit) {
            Rc::make_mut(&mut self.spills).retain(|spill| !is_hit(spill));
        }
    }

    /// The verifier forgets a spill in a helper's buffer, even if the helper only reads it. Numbers go from
    /// all `bytes` that may be in it, and pointers from the words that are `shown`.
    fn lend(&mut self, bytes: Span, shown: u64) {
        // What is filled from there is a number, which takes arithmetic that the pointer does not.
        for (equalities, value) in self.equalities.iter_mut().zip(&self.values) {
            equalities.home =
                equalities.home.filter(|home| value.is_scalar() || !home.overlaps(bytes));
        }
        let is_lent = |(word, value): &(u8, Value)| {
            (if value.is_scalar() { bytes.words() } else { shown }) >> word & 1 == 1
        };
        if self.spills.iter().any(is_lent) {
            Rc::make_mut(&mut self.spills).retain(|spill| !is_lent(spill));
        }
    }

    fn forget_context(&mut self) {
        for equalities in &mut self.equalities {
            equalities.origin =
                equalities.origin.filter(|origin| !matches!(origin, Origin::Context(..)));
        }
    }

    fn store(&mut self, size: Size, to: Address, src: Operand) {
        let (region, (bytes, exact)) = (self[to.base].region(), self.frame_bytes(to, size));
        // Some fields of the context are read from the packet's own metadata, but none from its bytes.
        if region.may_overlap(Region::Context) {
            self.forget_context();
        }
        if let Some(reg) = src.reg().filter(|_| exact && bytes.starts_word()) {
            self.count_copy(reg);
        }
        let (value, words) = (self.operand(src), bytes.words());
        self.frame_escaped |= value.may_be_frame() && region != Region::Frame;
        self.overwrite(bytes);
        if exact {
            self.clear_words(bytes.whole_words());
            if value.possible_ones() & size.mask() == 0 {
                self.nonzero_bytes.remove(bytes);
            }
            if let Some(reg) = src.reg().filter(|&reg| reg != Reg::R10) {
                (self.copies(reg) | reg)
                    .iter()
                    .for_each(|reg| self.equalities[reg.index()].home = Some(bytes));
            }
            let is_informative =
                value.kind != Kind::Scalar || value.possible_ones() != u64::MAX || value.copies > 1;
            if size == Size::B8 && bytes.starts_word() && is_informative {
                let (word, spills) = ((bytes.start / 8) as u8, Rc::make_mut(&mut self.spills));
                spills.insert(spills.partition_point(|spill| spill.0 < word), (word, value));
            }
        }
        self.pointer_words |= if value.is_scalar() { 0 } else { words };
        self.frame_pointer_words |= if value.may_be_frame() { words } else { 0 };
        self.spilled_words |=
            if exact && !bytes.starts_word() || value.as_constant() == Some(0) { 0 } else { words };
    }

    fn clear_words(&mut self, words: u64) {
        self.pointer_words &= !words;
        self.frame_pointer_words &= !words;
        self.spilled_words &= !words;
    }

    fn call(&mut self, op: &Op, callee: Callee, env: &Environment) {
        let (usage, helper) = (self.frame_use(op, env), callee.helper());
        self.overwrite(usage.writes);
        if !usage.reads.is_empty() {
            self.lend(usage.reads, helper.map_or(0, |helper| self.words_shown_to(helper, env)));
        }
        if usage.runs_code {
            let words = usage.writes.words();
            let copies_address =
                usage.writes == Span::ALL || usage.reads.words() & self.frame_pointer_words != 0;
            self.pointer_words |= words;
            self.spilled_words |= words;
            self.frame_pointer_words |= if copies_address { words } else { 0 };
        } else if usage.exact && usage.reads != Span::ALL {
            self.clear_words(usage.writes.whole_words());
        }
        // A helper can copy an address out of the frame, as into a map, from where another can follow it.
        self.frame_escaped |= usage.reads.words() & self.frame_pointer_words != 0;
        if !helper.is_some_and(|helper| helper.preserves_context()) {
            self.forget_context();
        }
        if env.globals.widens(callee) {
            self.forget_ranges();
        }
        // The callee may add to an argument and test the sum.
        let passes_link = matches!(callee, Callee::Function(_))
            && op.uses().iter().any(|reg| self[reg].is_linked());
        if passes_link {
            (self.only_tnums, self.untested) = (RegSet::EMPTY, RegSet::EMPTY);
            self.forget_linked_ranges(RegSet::EMPTY);
        }
        let is_plain_map = match self[Reg::R1].kind {
            Kind::Map { plain, .. } => plain,
            _ => env.globals.lookups_are_plain(),
        };
        let result = match helper.map(|helper| helper.returns) {
            Some(Returns::Scalar | Returns::Invariant) => Value::of(Kind::Scalar),
            Some(Returns::Lookup) if !is_plain_map => Value::of(Kind::Unknown),
            Some(Returns::Lookup) => Value::looked_up(),
            Some(Returns::Memory) => Value::pointer(Kind::Memory, Bounds::constant(0)),
            Some(Returns::Pointer) => Value::of(Kind::Unknown),
            // A kfunc may hand back a buffer that it was given, and a function a copy of its argument.
            None => Value::copied(Value::of(if usage.runs_code {
                Kind::MaybeFrame
            } else {
                Kind::Unknown
            })),
        };
        RegSet::ARGUMENTS.iter().for_each(|reg| self.set(reg, State::UNSET));
        self.set(Reg::R0, result);
        self.values[Reg::R0.index()].is_linked_sum = passes_link;
        self.equalities[Reg::R0.index()].origin = self.origin_of(op, env);
    }
}

impl Value {
    fn copied(mut value: Value) -> Value {
        value.copies = (value.copies + 1).min(Value::MANY_COPIES);
        value
    }
}
