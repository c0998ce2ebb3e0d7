//! What each instruction does to the state.

use ebpf_ir::analysis::Kind;
use ebpf_ir::context::Field;
use ebpf_ir::{Address, AluOp, Endian, Op, Reg, RegSet, Size, Wide};

use super::effects::{Surroundings, Touch, Usage};
use super::range::Range;
use super::state::State;
use super::sum::{Location, MAX_ROOTS, Meaning, Point, Sum};

impl State {
    /// The memory that an instruction may touch.
    pub(super) fn touches(&self, op: &Op, around: &dyn Surroundings) -> Vec<Touch> {
        let usage = match *op {
            Op::Call { callee, args } => return self.plan_call(callee, args, around).touches,
            Op::Load { .. } => Usage::Read,
            Op::Store { .. } => Usage::Replaced,
            _ => Usage::Updated,
        };
        Vec::from_iter(op.access().and_then(|(at, size)| match at.const_offset().map(i64::from) {
            Some(offset) => self.touch(at.base, (offset, offset + size.bytes() as i64), usage),
            // The loader chooses a field, and its size.
            None => self.touch(
                at.base,
                (0, i64::MAX),
                if usage.writes() { Usage::Updated } else { usage },
            ),
        }))
    }

    /// Fails if nothing runs after the instruction.
    pub(super) fn step(&mut self, at: Point, op: &Op, around: &dyn Surroundings) -> Option<()> {
        let made = |reg, is_number| Meaning::Made {
            at: Some(at),
            location: Location::Reg(reg),
            is_number,
        };
        let (dst, value) = match *op {
            Op::Alu { op, width, dst, src } => {
                let left =
                    if op == AluOp::Mov { Some(Sum::default()) } else { self.reg(dst).cloned() };
                // What CO-RE supplies is a number, and no more is known.
                let right = self.operand(src).or_else(|| {
                    let location = Location::Reg(Reg::R10);
                    src.reg().is_none().then(|| {
                        self.atom(
                            Meaning::Made { at: Some(at), location, is_number: true },
                            Range::ANY,
                        )
                    })
                });
                (dst, left.zip(right).map(|(left, right)| self.compute(op, width, &left, &right)))
            }
            Op::Neg { width, dst } => {
                (dst, self.reg(dst).cloned().map(|it| self.low(&it.times(-1), width.bits(), false)))
            }
            Op::Swap { order, size, dst } => {
                (dst, self.reg(dst).cloned().map(|it| self.swap(order, size, &it)))
            }
            Op::SignExtend { width, from, dst, src } => {
                let extended = self.reg(src).cloned().map(|it| self.low(&it, from.bits(), true));
                (dst, extended.map(|it| self.low(&it, width.bits(), false)))
            }
            Op::Cast { dst, .. } => (dst, None),
            Op::Wide { dst, value: Wide::Core(_) } => {
                (dst, Some(self.atom(made(dst, true), Range::ANY)))
            }
            Op::Wide { dst, value } => (dst, self.address(value, around)),
            Op::Load { size, signed, dst, from } => {
                let value = self.load(from, size, made(dst, true), op, around);
                (dst, value.map(|it| if signed { self.low(&it, size.bits(), true) } else { it }))
            }
            Op::Store { size, to, src } => {
                let (value, offset) = (self.operand(src), self.frame_offset(to));
                self.touches(op, around).into_iter().for_each(|touch| self.overwrite(touch));
                match (value, offset) {
                    (Some(value), Some(offset)) => {
                        let value = self.low(&value, size.bits(), false);
                        self.put(Location::Stack(offset, size), Some(value));
                    }
                    (value, _) => {
                        self.has_escaped |= value.is_some_and(|it| self.atoms.is_local(&it))
                    }
                }
                return Some(());
            }
            Op::Atomic { src, .. } => {
                self.has_escaped |= self.reg(src).is_some_and(|it| self.atoms.is_local(it));
                self.touches(op, around).into_iter().for_each(|touch| self.overwrite(touch));
                let Some(dst) = op.defs().iter().next() else { return Some(()) };
                (dst, Some(self.atom(made(dst, true), Range::ANY)))
            }
            Op::PacketLoad { size, .. } => {
                RegSet::CALLER_SAVED.iter().for_each(|reg| self.put(Location::Reg(reg), None));
                (Reg::R0, Some(self.atom(made(Reg::R0, true), Range::of_bits(size.bits(), false))))
            }
            Op::Call { callee, args } => {
                return self.call(at, callee, &self.plan_call(callee, args, around), around);
            }
        };
        let value = match value {
            Some(value) if self.atoms.roots(&value).len() <= MAX_ROOTS => value,
            // A long sum keeps only its base and its bounds.
            Some(value) => {
                let (base, rest) = self
                    .atoms
                    .split_any(&value)
                    .map_or((Sum::default(), value), |(base, rest)| (base.into(), rest));
                self.has_escaped |= self.atoms.is_local(&rest);
                let meaning = Meaning::collapsed(at, self.atoms.is_number(&rest));
                self.atom(meaning, self.range(&rest)).plus(base)
            }
            None => self.atom(made(dst, false), Range::ANY),
        };
        self.put(Location::Reg(dst), Some(value));
        Some(())
    }

    fn address(&mut self, value: Wide, around: &dyn Surroundings) -> Option<Sum> {
        let globals = around.globals();
        Some(match (value, globals.value_of(value).kind) {
            (Wide::Int(number), _) => (number as i64).into(),
            (Wide::Function(function), _) => self.atom(Meaning::Function(function), Range::ANY),
            (Wide::Symbol { symbol, addend }, Kind::Data(section)) => {
                let is_read_only = globals.is_read_only(section);
                self.atom(Meaning::Variable { symbol, is_read_only }, Range::ANY)
                    .plus(addend as i64)
            }
            (Wide::Symbol { symbol, addend }, _) => {
                let (map, _) = globals.maps.addressed(symbol, addend)?;
                globals.maps.definition(map)?;
                self.atom(Meaning::Map(map), Range::ANY)
            }
            _ => return None,
        })
    }

    /// The offset from `r10`, if it is the same on all paths.
    pub fn frame_offset(&self, at: Address) -> Option<i16> {
        let address = self.reg(at.base)?.plus(i64::from(at.const_offset()?));
        address.minus(self.reg(Reg::R10)?).as_constant()?.try_into().ok()
    }

    /// `number` is the meaning of a number of which nothing is known.
    fn load(
        &mut self,
        from: Address,
        size: Size,
        number: Meaning,
        op: &Op,
        around: &dyn Surroundings,
    ) -> Option<Sum> {
        let (any, place) = (Range::of_bits(size.bits(), false), self.frame_offset(from));
        if let Some(offset) = place
            && let Some((&start, (own, value))) = self.stack.range(..=offset).next_back()
            && i32::from(offset) + size.bytes() as i32 <= i32::from(start) + own.bytes() as i32
            && (*own == size
                || value.as_constant() == Some(0)
                || start == offset && around.object().endian == Endian::Little)
        {
            return Some(self.low(&value.clone(), size.bits(), false));
        }
        self.has_escaped |= self.touches(op, around).iter().any(|&touch| self.holds_local(touch));
        let address = self.reg(from.base)?.plus(i64::from(from.const_offset()?));
        let Some((base, offset)) = self.atoms.split(&address) else {
            // This may be the context, in which four bytes can stand for a pointer.
            let may_be_context =
                from.const_offset().zip(around.program_type()).is_some_and(|(offset, ty)| {
                    ty.context_field(offset, size) != Field::Number
                        && ty.context_field(offset, size) != Field::Typed
                });
            return (size < Size::B8 && !may_be_context).then(|| self.atom(number, any));
        };
        match *self.atoms.meaning(base) {
            Meaning::Context => {
                let ty = around.program_type()?;
                let field = |offset: i64| Some(ty.context_field(offset.try_into().ok()?, size));
                let offsets = Some(self.range(&offset)).filter(|it| it.is_within(0, 512))?;
                match field(offsets.min)
                    .filter(|&first| offsets.values().all(|it| field(it) == Some(first)))?
                {
                    Field::Packet => Some(self.atom(Meaning::Packet, Range::ANY)),
                    Field::PacketEnd => Some(self.packet_end()),
                    Field::Number => Some(self.atom(number, any)),
                    Field::Typed if size < Size::B8 => Some(self.atom(number, any)),
                    _ => None,
                }
            }
            Meaning::Variable { is_read_only: true, .. } => {
                Some(self.atom(Meaning::Setting(address, size), any))
            }
            Meaning::Frame | Meaning::Argument(_) if size == Size::B8 => {
                self.remember(place, size, None)
            }
            _ => {
                let value = self.atom(number, any);
                self.remember(place, size, Some(value))
            }
        }
    }

    /// A second load from the frame will give the same.
    fn remember(&mut self, place: Option<i16>, size: Size, value: Option<Sum>) -> Option<Sum> {
        if let Some(offset) = place {
            let before = self.stack.range(..offset.saturating_add(size.bytes() as i16)).next_back();
            if before.is_none_or(|(&start, (own, _))| start + own.bytes() as i16 <= offset) {
                self.put(Location::Stack(offset, size), value.clone());
            }
        }
        value
    }
}
