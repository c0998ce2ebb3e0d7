//! What holds at one point of a joined function.

use ebpf_ir::analysis::{Bounds, Kind};
use ebpf_ir::context::Field;
use ebpf_ir::helpers::Returns;
use ebpf_ir::{Address, Callee, Condition, Op, Operand, ProgramType, Reg, RegSet, Size, Wide};

use super::Surroundings;
use super::available::Available;
use super::facts::{Facts, Test};
use super::values::{Class, Value, Values};

#[derive(Clone)]
pub(super) struct State {
    registers: [Value; Reg::COUNT],
    /// The bytes that the verifier lets be read through each register that points to the packet's start.
    ranges: [u64; Reg::COUNT],
    /// The registers of which the verifier knows no more than how their value was computed.
    pub untested: RegSet,
    /// Eight-byte slots by their offset.
    slots: Vec<(i16, Value)>,
    /// These change whenever the packet may have moved, and whenever it or the context may differ.
    layout: Value,
    contents: Value,
    pub facts: Facts,
    pub available: Vec<Available>,
    /// Whether this program has put something on the stack that a test could teach the verifier about.
    has_spilled: bool,
    /// Whether it may hold a lock or a reference.
    pub may_hold_lock_or_reference: bool,
}

/// What a load from the context gives, if it gives the same until something changes it.
fn context_field(program_type: ProgramType, offset: u64) -> Option<Class> {
    let offset = i16::try_from(offset).unwrap_or(i16::MAX);
    match program_type.context_field(offset, Size::B4) {
        Field::Packet => Some(Class::Data),
        Field::PacketEnd => Some(Class::End),
        _ => program_type.has_steady_number(offset).then_some(Class::Number),
    }
}

impl std::ops::Index<Reg> for State {
    type Output = Value;

    fn index(&self, reg: Reg) -> &Value {
        &self.registers[reg.index()]
    }
}

impl State {
    /// The state of which nothing is known.
    pub fn unknown(values: &mut Values) -> State {
        let mut registers = Reg::ALL.map(|_| values.untraced(Class::Unknown));
        registers[Reg::R10.index()] = Value::FRAME;
        State {
            registers,
            ranges: [0; Reg::COUNT],
            untested: RegSet::EMPTY,
            slots: Vec::new(),
            layout: values.fresh(Class::Unknown),
            contents: values.fresh(Class::Unknown),
            facts: Facts::default(),
            available: Vec::new(),
            has_spilled: true,
            may_hold_lock_or_reference: true,
        }
    }

    /// Enters a program, which finds the context in `context` unless it has no use for it.
    pub fn start(&mut self, context: Reg, live: RegSet) {
        if live.contains(context) {
            self.registers[context.index()] = Value::CONTEXT;
        }
        self.slots.clear();
        self.facts.inherit();
        self.available.iter_mut().for_each(|available| available.is_inherited = true);
        (self.has_spilled, self.may_hold_lock_or_reference) = (false, false);
    }

    /// Notes that `regs` were written.
    pub fn clobber(&mut self, regs: RegSet) {
        self.available.iter_mut().for_each(|available| available.free = available.free - regs);
        self.available.retain(|available| !available.free.is_empty());
    }

    pub fn forget_numbers(&mut self, values: &Values) {
        self.available.retain(|available| values.class(available.value) != Class::Number);
    }

    fn operand(&self, operand: Operand, values: &mut Values) -> Value {
        match operand {
            Operand::Reg(reg) => self[reg],
            Operand::Imm(imm) => Value::constant(imm as u64),
            Operand::Core(_) => values.fresh(Class::Number),
        }
    }

    fn address(&self, at: Address) -> Option<Value> {
        Some(self[at.base].plus(at.const_offset()? as u64))
    }

    /// Whether the instruction loads from memory that another CPU may reach.
    pub fn loads_shared(&self, op: &Op, values: &Values) -> bool {
        let is_private =
            |class| matches!(class, Class::Frame | Class::Context | Class::Data | Class::Packet);
        matches!(op, Op::Load { from, .. } if !is_private(values.class(self[from.base])))
    }

    pub fn step(&mut self, op: &Op, values: &mut Values, around: &Surroundings) {
        let mut is_untested =
            (op.uses() - self.untested).iter().all(|reg| self[reg].as_constant().is_some());
        let result = match *op {
            Op::Alu { op, width, dst, src } => {
                let src = self.operand(src, values);
                values.alu(op, width, self[dst], src)
            }
            Op::Swap { size, dst: src, .. } => values.result(
                *op,
                (Value::constant(0), self[src]),
                Class::Number,
                Bounds::within(size.mask()),
            ),
            Op::Neg { dst: src, .. } | Op::SignExtend { src, .. } => {
                values.result(*op, (Value::constant(0), self[src]), Class::Number, Bounds::ANY)
            }
            Op::Wide { value: Wide::Int(value), .. } => Value::constant(value),
            // A loader may put any number in place of an undefined symbol, such as an offset.
            Op::Wide { value: value @ Wide::Symbol { .. }, .. }
                if matches!(
                    around.globals.value_of(value).kind,
                    Kind::Data(_) | Kind::Map { .. }
                ) =>
            {
                values.fresh(Class::Shared)
            }
            Op::Wide { .. } | Op::Cast { .. } => values.untraced(Class::Unknown),
            Op::Load { size, signed, from, .. } => {
                is_untested = values.class(self[from.base]) != Class::Frame;
                self.load(size, signed, from, values, around.program_type)
            }
            Op::Store { size, to, src } => {
                let value = self.operand(src, values);
                return self.store(size, to, value, values);
            }
            Op::Atomic { size, at, .. } => {
                let value = values.fresh(Class::Number);
                self.store(size, at, value, values);
                value
            }
            Op::PacketLoad { .. } => values.fresh(Class::Number),
            Op::Call { callee, .. } => self.call(callee, values, around.releases_sockets),
        };
        let range = op
            .uses()
            .iter()
            .find(|&reg| self[reg].term == result.term)
            .map_or(0, |reg| self.ranges[reg.index()]);
        let is_access = op.access().is_some();
        for (position, reg) in op.defs().iter().enumerate() {
            self.registers[reg.index()] =
                if position == 0 { result } else { values.fresh(Class::Number) };
            self.ranges[reg.index()] = if is_access { 0 } else { range };
            self.untested.set(reg, is_untested);
        }
    }

    fn load(
        &self,
        size: Size,
        signed: bool,
        from: Address,
        values: &mut Values,
        program_type: ProgramType,
    ) -> Value {
        let shape = Op::Load { size, signed, dst: Reg::R0, from: Address::new(Reg::R0, 0) };
        let bounds = if signed { Bounds::ANY } else { Bounds::within(size.mask()) };
        let known = match (values.class(self[from.base]), self.address(from)) {
            (Class::Data | Class::Packet, Some(at)) => {
                Some(values.result(shape, (at, self.contents), Class::Number, bounds))
            }
            (Class::Context, Some(at)) => {
                context_field(program_type, at.addend).map(|class| match class {
                    Class::Number => values.result(shape, (at, self.contents), class, bounds),
                    _ => values.result(shape, (at, self.layout), class, Bounds::ANY),
                })
            }
            (Class::Frame, _) if size == Size::B8 => self
                .slots
                .iter()
                .find(|slot| Some(slot.0) == from.frame_offset())
                .map(|slot| slot.1),
            (Class::Shared, _) if size != Size::B8 => Some(values.fresh(Class::Number)),
            _ => None,
        };
        known.unwrap_or_else(|| values.untraced(Class::Unknown))
    }

    fn store(&mut self, size: Size, to: Address, value: Value, values: &mut Values) {
        let class = values.class(self[to.base]);
        if matches!(class, Class::Frame | Class::Unknown) {
            self.has_spilled |= value.as_constant().is_none() && value != Value::CONTEXT;
            let slot = to.frame_offset().map(|offset| offset & !7);
            self.slots.retain(|known| slot.is_some_and(|slot| slot != known.0));
            self.slots.extend(slot.filter(|_| size == Size::B8).map(|slot| (slot, value)));
        }
        if !matches!(class, Class::Frame | Class::Shared) {
            self.contents = values.fresh(Class::Unknown);
            self.forget_numbers(values);
        }
    }

    /// A lookup can give a socket, which must be released.
    fn call(&mut self, callee: Callee, values: &mut Values, releases_sockets: bool) -> Value {
        let helper = callee.helper().filter(|helper| helper.preserves_context());
        if helper.is_none() {
            (self.layout, self.contents) =
                (values.fresh(Class::Unknown), values.fresh(Class::Unknown));
            self.available.clear();
            self.slots.clear();
            self.has_spilled = true;
        }
        let returns = helper.map(|helper| helper.returns);
        self.may_hold_lock_or_reference |= match returns {
            Some(Returns::Scalar | Returns::Invariant) => false,
            Some(Returns::Lookup) => releases_sockets,
            _ => true,
        };
        match returns {
            Some(Returns::Scalar | Returns::Invariant) => values.fresh(Class::Number),
            Some(Returns::Lookup | Returns::Memory) => values.fresh(Class::Shared),
            _ => values.untraced(Class::Unknown),
        }
    }

    /// What a condition asks, and whether the branch is taken when the answer is yes.
    pub fn test(&self, condition: Condition, values: &mut Values) -> (Test, bool) {
        let Condition { relation, width, .. } = condition;
        let (left, right) = (self[condition.left], self.operand(condition.right, values));
        Test::new(left, relation, width, right, values)
    }

    /// Whether the verifier would miss nothing if a test with this answer were not made.
    pub fn is_lost_on_verifier(
        &self,
        test: Test,
        holds: bool,
        live: RegSet,
        values: &Values,
    ) -> bool {
        let mut live = (live - Reg::R10).iter();
        match test {
            Test::Compares { left, right, .. }
                if left.as_constant().and(right.as_constant()).is_some() =>
            {
                true
            }
            _ if self.has_spilled => false,
            Test::Fits { pointer, .. } => live.all(|reg| match values.class(self[reg]) {
                Class::Data => {
                    holds
                        && self[reg].term == pointer.term
                        && self.ranges[reg.index()] >= pointer.addend
                }
                Class::Packet | Class::Unknown => false,
                _ => true,
            }),
            Test::Compares { left, right, .. } => {
                let are_numbers =
                    values.class(left) == Class::Number && values.class(right) == Class::Number;
                are_numbers
                    && live.all(|reg| {
                        !values.are_linked(self[reg], left) && !values.are_linked(self[reg], right)
                    })
            }
        }
    }

    /// Notes what the verifier learns from a test that stays.
    pub fn show(&mut self, test: Test, holds: bool, values: &Values) {
        for reg in RegSet::WRITABLE.iter() {
            match test {
                Test::Fits { pointer, .. } if holds && self[reg].term == pointer.term => {
                    self.ranges[reg.index()] = self.ranges[reg.index()].max(pointer.addend);
                }
                Test::Compares { left, right, .. }
                    if values.are_linked(self[reg], left)
                        || values.are_linked(self[reg], right) =>
                {
                    self.untested.remove(reg);
                }
                _ => {}
            }
        }
    }

    /// Notes an answer that was not known. `edge` is a number that no other edge has.
    pub fn learn(&mut self, test: Test, holds: bool, edge: u64, values: &Values) {
        for available in &mut self.available {
            match test {
                Test::Fits { pointer, .. } if holds && pointer.term == available.value.term => {
                    available.history = available.history.max(pointer.addend);
                }
                Test::Compares { left, right, .. }
                    if [left, right].iter().any(|side| side.term == available.value.term) =>
                {
                    available.history = edge;
                }
                _ => {}
            }
        }
        self.facts.learn(test, holds, values);
    }

    /// Makes this state stand for `other` too. Where a program starts, no two registers are linked.
    pub fn join(&mut self, other: &State, is_start: bool, values: &mut Values) {
        for reg in RegSet::WRITABLE.iter() {
            let (mine, theirs) = (self[reg], other[reg]);
            if mine != theirs {
                let class = match (values.class(mine), values.class(theirs)) {
                    (a, b) if a.is_in_packet() && b.is_in_packet() => Class::Packet,
                    (a @ (Class::Number | Class::Shared | Class::Frame), b) if a == b => a,
                    _ => Class::Unknown,
                };
                self.registers[reg.index()] =
                    if is_start { values.fresh(class) } else { values.untraced(class) };
            }
            self.ranges[reg.index()] = self.ranges[reg.index()].min(other.ranges[reg.index()]);
        }
        for (mine, theirs) in
            [(&mut self.layout, other.layout), (&mut self.contents, other.contents)]
        {
            if *mine != theirs {
                *mine = values.fresh(Class::Unknown);
            }
        }
        self.untested = self.untested & other.untested;
        self.slots.retain(|slot| other.slots.contains(slot));
        self.facts.join(&other.facts);
        self.available.retain_mut(|mine| other.available.iter().any(|theirs| mine.join(theirs)));
        self.has_spilled |= other.has_spilled;
        self.may_hold_lock_or_reference |= other.may_hold_lock_or_reference;
    }
}
