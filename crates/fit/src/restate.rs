//! Hides values from the verifier, and tells it again what is true of them. None of this changes a value.
//!
//! ```text
//! r6 = be64 r6            the verifier knows nothing of a swapped number,
//! r6 = be64 r6            so all paths are alike from here
//! r6 &= 1023              what it needs to know is proven,
//! if r6 > 1019 goto dead  so neither of these does anything
//! ```

use ebpf_ir::{
    AluOp, Block, BlockId, Builder, Insn, Op, Reg, Relation, Size, SwapOrder, Terminator, Width,
};

use crate::truth::{Atom, Location, Meaning, Range, State, Sum};
use crate::writer::Writer;

/// The verifier learns nothing from a test of a pointer that may lie further into the packet.
pub(crate) const MAX_PACKET_OFFSET: i64 = 0xffff;

/// How much the verifier is told, from the cheapest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// The bits that are zero.
    Mask,
    /// Those, and how much of the packet lies at a pointer.
    Length,
    /// Those, and the exact bounds.
    Bounds,
}

/// Makes an unknown number of whatever `reg` holds. For a pointer that takes `CAP_PERFMON`.
pub fn hide(reg: Reg) -> [Op; 2] {
    [Op::Swap { order: SwapOrder::Big, size: Size::B8, dst: reg }; 2]
}

/// Whether anything can be said of a range.
pub fn is_statable(range: Range) -> bool {
    range.stride == 0
        || range.is_within(-(i64::from(i32::MAX)), u32::MAX.into())
            && range.min.abs_diff(range.max) <= u32::MAX.into()
}

/// What is proven of a number.
#[derive(Clone, Copy, Debug)]
pub struct Proven {
    /// Its bounds.
    pub range: Range,
    /// At 32 bits, the number is only the low half of one within those bounds.
    pub width: Width,
}

impl From<Range> for Proven {
    fn from(range: Range) -> Proven {
        Proven { range, width: Width::W64 }
    }
}

impl Proven {
    /// What holds for each of some values, each in its own state.
    pub fn of(values: &[(&State, &Sum)]) -> Proven {
        let range = values
            .iter()
            .map(|(state, value)| state.range(value))
            .reduce(Range::hull)
            .unwrap_or(Range::ANY);
        let signed = values
            .iter()
            .map(|(state, value)| Some(state.range(&state.unwrapped(value)?)))
            .reduce(|a, b| Some(a?.hull(b?)));
        match signed
            .flatten()
            .filter(|it| it.min < 0 && it.stride > 0 && it.is_within(-1 << 30, 1 << 30))
        {
            Some(range) => Proven { range, width: Width::W32 },
            None => range.into(),
        }
    }
}

/// Tells the verifier what is proven of the number in `reg`.
pub fn restate(
    code: &mut Builder,
    reg: Reg,
    proven: impl Into<Proven>,
    detail: Detail,
    dead_end: Option<BlockId>,
) {
    let Proven { range, width } = proven.into();
    if let Some(value) = range.as_constant() {
        return code.ops([Op::constant(reg, value as u64)]);
    }
    if !is_statable(range) {
        return;
    }
    let shift =
        i32::try_from(range.min).ok().filter(|&min| min < 0 || min > 0 && detail == Detail::Bounds);
    let rest = range.plus(Range::constant(shift.map_or(0, |shift| (-shift).into())));
    let add = |addend: i32| Op::Alu { op: AluOp::Add, width, dst: reg, src: addend.into() };
    code.ops(shift.map(|shift| add(-shift)));
    let mask = rest.possible_ones();
    code.ops([i32::try_from(mask)
        .map_or(Op::alu32(AluOp::Mov, reg, reg), |mask| Op::alu64(AluOp::And, reg, mask))]);
    if let Some(max) =
        i32::try_from(rest.max).ok().filter(|&max| detail == Detail::Bounds && (max as u64) < mask)
    {
        let (taken, line) = (dead_end.unwrap_or_else(|| code.label_at_end()), code.line);
        code.branch(reg, Relation::Gt, max, taken);
        // The verifier comes here last, and finds that it has seen this value among the others.
        if dead_end.is_none() {
            code.cfg[taken] =
                Block::new(vec![Insn::new(Op::mov(reg, max), line)], Terminator::Jump(code.block));
        }
    }
    code.ops(shift.map(add));
}

impl Writer<'_, '_> {
    /// See [`restate`].
    pub fn restate(&mut self, reg: Reg, proven: impl Into<Proven>, detail: Detail) {
        // A subprogram's dead end would lead on into its callers.
        let (object, id) = (self.edit.truth.surroundings().0, self.edit.truth.id);
        let is_last = object.is_program(id) || object.is_verified_alone(id);
        let dead_end = if detail == Detail::Bounds && is_last { self.dead_end() } else { None };
        self.code(|code| restate(code, reg, proven, detail, dead_end));
    }

    /// Makes the verifier forget all but the bounds of a number, or of the offset of a pointer.
    pub fn generalise(&mut self, location: Location, detail: Detail) -> Option<()> {
        let value = self.state.get(location)?.clone();
        self.in_register(location, |writer, reg| {
            if writer.state.atoms.is_number(&value) {
                let proven = Proven::of(&[(&writer.state, &value)]);
                writer.ops(hide(reg).into_iter().filter(|_| proven.range.stride > 0));
                writer.restate(reg, proven, detail);
                return Some(());
            }
            writer.form_again(reg, &value, detail, false)
        })
    }

    /// Makes the pointer in `reg` anew, from the start of its memory. `is_hidden` says that the verifier
    /// takes it for a number.
    pub fn form_again(
        &mut self,
        reg: Reg,
        value: &Sum,
        detail: Detail,
        is_hidden: bool,
    ) -> Option<()> {
        let (base, offset) = self.state.any_pointer(value).filter(|it| is_statable(it.1))?;
        let least = i32::try_from(offset.min).ok()?;
        if offset.stride == 0 {
            self.base(reg, base)?;
        } else {
            let start = self.scratch();
            self.base(start, base)?;
            self.ops(hide(start).into_iter().filter(|_| is_hidden));
            self.ops([Op::alu64(AluOp::Sub, reg, start)]);
            // The verifier knows nothing of a difference of pointers, but this start may be a number.
            let may_be_number = self.state.atoms.split(value).is_none();
            self.ops(hide(reg).into_iter().filter(|_| may_be_number));
            self.ops((least != 0).then(|| Op::alu64(AluOp::Add, reg, -least)));
            self.restate(reg, offset.plus(Range::constant((-least).into())), detail);
            if is_hidden {
                self.base(start, base)?;
            }
            self.ops([Op::alu64(AluOp::Add, reg, start)]);
        }
        self.ops((least != 0).then(|| Op::alu64(AluOp::Add, reg, least)));
        if detail >= Detail::Length
            && self.is_packet(base)
            && let Some(dead_end) = self.dead_end()
        {
            let left = self.state.bytes_left(value).min(MAX_PACKET_OFFSET - offset.max);
            if left.saturating_add(offset.min) > 0 {
                self.check_length(reg, left, dead_end)?;
            }
        }
        Some(())
    }

    /// Whether this is the start of the packet.
    pub fn is_packet(&self, base: Atom) -> bool {
        *self.state.atoms.meaning(base) == Meaning::Packet
    }

    /// Tells the verifier that `bytes` of the packet lie at the pointer in `reg`, which they must.
    pub fn check_length(&mut self, reg: Reg, bytes: i64, otherwise: BlockId) -> Option<()> {
        let after = self.scratch();
        self.ops([Op::mov(after, reg), Op::alu64(AluOp::Add, after, i32::try_from(bytes).ok()?)]);
        let end = self.packet_end()?;
        self.code(|code| code.branch(after, Relation::Gt, end, otherwise));
        Some(())
    }
}
