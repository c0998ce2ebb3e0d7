//! Writes code at one point of a function: with spare registers, and the pointers that others come from.

use ebpf_ir::context::Field;
use ebpf_ir::{Address, AluOp, BlockId, Builder, LineId, Op, Reg, RegSet, Size, Terminator, Wide};

use crate::edit::Edit;
use crate::truth::{Atom, Location, Meaning, Point, State, Sum};

/// The bytes of a context that are searched for a field.
const CONTEXT_BYTES: i16 = 256;

/// Code that must leave every value as it found it, apart from the result of an instruction that it replaces.
pub struct Writer<'e, 'a> {
    /// The function.
    pub edit: &'e mut Edit<'a>,
    /// What is true here.
    pub state: State,
    /// Where this is.
    pub point: Point,
    block: BlockId,
    line: Option<LineId>,
    live: RegSet,
    /// The registers that cannot be lent.
    reserved: RegSet,
    lent: RegSet,
    parked: Vec<(Reg, Address)>,
}

impl<'a> Edit<'a> {
    /// Puts code before the instruction of a point. Returns how many instructions a run executes there.
    pub fn insert(
        &mut self,
        point: Point,
        write: impl FnOnce(&mut Writer<'_, 'a>) -> Option<()>,
    ) -> Option<usize> {
        self.write(point, false, write)
    }

    /// Puts code in the place of an instruction. Returns how many more a run executes.
    pub fn replace(
        &mut self,
        point: Point,
        write: impl FnOnce(&mut Writer<'_, 'a>) -> Option<()>,
    ) -> Option<usize> {
        self.write(point, true, write).map(|count| count.saturating_sub(1))
    }

    fn write(
        &mut self,
        point: Point,
        replaces: bool,
        write: impl FnOnce(&mut Writer<'_, 'a>) -> Option<()>,
    ) -> Option<usize> {
        let (truth, mut reserved) = (self.truth, RegSet::EMPTY);
        let state = truth.at(point).unwrap_or_else(|| truth.unknown_state());
        let (head, rest) = self.open(point);
        if replaces {
            reserved = truth.op(point)?.regs();
            self.drop_first(point, rest);
        }
        let (line, live) = (truth.line(point), truth.live(point));
        let mut writer = Writer {
            edit: self,
            state,
            point,
            block: head,
            line,
            live,
            reserved,
            lent: RegSet::EMPTY,
            parked: Vec::new(),
        };
        write(&mut writer)?;
        writer.give_back();
        writer.code(|code| code.end(Terminator::Jump(rest)));
        // What no run takes, or only some, lies off the way that falls through.
        let (mut block, mut count) = (head, 0);
        while block != rest {
            let terminator = self.cfg[block].terminator;
            count += self.cfg[block].insns.len() + usize::from(terminator.taken().is_some());
            block = terminator.fall_through().unwrap_or(rest);
        }
        Some(count)
    }
}

impl Writer<'_, '_> {
    /// Writes with a builder.
    pub fn code<T>(&mut self, write: impl FnOnce(&mut Builder) -> T) -> T {
        let mut builder = Builder::at(&mut self.edit.cfg, self.block);
        builder.line = self.line;
        let result = write(&mut builder);
        self.block = builder.block;
        result
    }

    /// Appends instructions.
    pub fn ops(&mut self, ops: impl IntoIterator<Item = Op>) {
        self.code(|code| code.ops(ops));
    }

    /// Keeps registers from being lent.
    pub fn reserve(&mut self, regs: impl Into<RegSet>) {
        self.reserved |= regs;
    }

    /// A register to use until [`Writer::give_back`]. If none is free, one waits on the stack.
    pub fn scratch(&mut self) -> Reg {
        let candidates = RegSet::WRITABLE - self.reserved - self.lent;
        let is_free = |&reg: &Reg| !self.live.contains(reg) || self.state.reg(reg).is_none();
        let free = candidates.iter().find(is_free);
        // A pointer comes back from the stack with all that the verifier knew of it.
        let pointer = || {
            candidates.iter().find(|&reg| {
                self.state.reg(reg).is_some_and(|it| self.state.atoms.split(it).is_some())
            })
        };
        let reg = free
            .or_else(pointer)
            .or(candidates.iter().last())
            .expect("no code needs ten registers");
        if free.is_none() {
            let word = self.edit.parking(self.parked.len());
            self.ops([Op::store(Size::B8, word, reg)]);
            self.parked.push((reg, word));
        }
        self.lent.insert(reg);
        reg
    }

    /// Ends the use of all scratch registers.
    pub fn give_back(&mut self) {
        let parked = std::mem::take(&mut self.parked);
        self.ops(parked.into_iter().map(|(reg, word)| Op::load(Size::B8, reg, word)));
        self.lent = RegSet::EMPTY;
    }

    /// Lets `change` work on the value of a location in a register.
    pub fn in_register(
        &mut self,
        location: Location,
        change: impl FnOnce(&mut Self, Reg) -> Option<()>,
    ) -> Option<()> {
        let reserved = self.reserved;
        match location {
            Location::Reg(reg) => {
                self.reserve(reg);
                change(self, reg)?;
            }
            Location::Stack(offset, size) => {
                let (reg, at) = (self.scratch(), Address::new(Reg::R10, offset));
                self.ops([Op::load(size, reg, at)]);
                change(self, reg)?;
                self.ops([Op::store(size, at, reg)]);
            }
        }
        self.give_back();
        self.reserved = reserved;
        Some(())
    }

    /// A register that still holds a value, if one does.
    pub fn holder(&self, value: &Sum) -> Option<Reg> {
        (self.live - self.lent - self.reserved)
            .iter()
            .find(|&reg| self.state.reg(reg) == Some(value))
    }

    /// Copies a value that some location holds.
    fn copy(&mut self, dst: Reg, value: &Sum) -> Option<()> {
        let spilled = |(location, own): (Location, &Sum)| match location {
            Location::Stack(offset, Size::B8) if own == value => {
                Some(Op::load(Size::B8, dst, Address::new(Reg::R10, offset)))
            }
            _ => None,
        };
        let op = self
            .holder(value)
            .map(|src| Op::mov(dst, src))
            .or_else(|| self.state.values().find_map(spilled))?;
        self.ops([op]);
        Some(())
    }

    fn unstash(&mut self, dst: Reg, atom: Atom) -> Option<()> {
        let word = self.edit.stash(atom)?;
        self.ops([Op::load(Size::B8, dst, word)]);
        Some(())
    }

    /// Loads the start or the end of the packet from the context.
    fn packet_field(&mut self, dst: Reg, field: Field) -> Option<()> {
        let program_type = self.edit.truth.surroundings().1?;
        let mut places = (0..CONTEXT_BYTES)
            .step_by(4)
            .flat_map(|offset| [(offset, Size::B8), (offset, Size::B4)]);
        let (offset, size) =
            places.find(|&(offset, size)| program_type.context_field(offset, size) == field)?;
        self.base(dst, self.state.atoms.get(Meaning::Context))?;
        self.ops([Op::load(size, dst, Address::new(dst, offset))]);
        Some(())
    }

    /// Puts the start of some memory into `dst`.
    pub fn base(&mut self, dst: Reg, base: Atom) -> Option<()> {
        match *self.state.atoms.meaning(base) {
            Meaning::Frame => self.ops([Op::mov(dst, Reg::R10)]),
            Meaning::Variable { symbol, .. } => {
                self.ops([Op::Wide { dst, value: Wide::Symbol { symbol, addend: 0 } }])
            }
            // A pointer from the context is the same on all paths, where one that was tested is not.
            Meaning::Packet => {
                self.packet_field(dst, Field::Packet).or_else(|| self.nearby(dst, base))?
            }
            _ => self.copy(dst, &base.into()).or_else(|| self.unstash(dst, base))?,
        }
        Some(())
    }

    /// Works `base` out from a pointer at a known distance.
    fn nearby(&mut self, dst: Reg, base: Atom) -> Option<()> {
        let distance =
            |(_, value): (Location, &Sum)| i32::try_from(value.minus(base).as_constant()?).ok();
        let distances = Vec::from_iter(self.state.values().filter_map(distance));
        let distance = distances
            .into_iter()
            .find(|&it| self.copy(dst, &Sum::from(base).plus(i64::from(it))).is_some())?;
        self.ops((distance != 0).then(|| Op::alu64(AluOp::Add, dst, -distance)));
        Some(())
    }

    /// A register that holds the end of the packet.
    pub fn packet_end(&mut self) -> Option<Reg> {
        let end = self.state.packet_end();
        self.holder(&end).or_else(|| {
            let dst = self.scratch();
            let length = self.state.atoms.get(Meaning::Length);
            let loaded = self.copy(dst, &end).or_else(|| self.packet_field(dst, Field::PacketEnd));
            loaded.or_else(|| self.unstash(dst, length)).map(|()| dst)
        })
    }

    /// See [`Edit::dead_end`].
    pub fn dead_end(&mut self) -> Option<BlockId> {
        self.edit.dead_end(self.point)
    }
}
