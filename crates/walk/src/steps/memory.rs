//! Loads and stores, and the bounds that they must keep.

use ebpf_ir::context::Field;
use ebpf_ir::{Address, Offset, Operand, ProgramType, Reg, Size, Width};

use super::arithmetic::MAX_OFFSET;
use crate::failure::{Fault, require};
use crate::range::Range;
use crate::value::{Kind, Reach, Value};
use crate::walker::Walker;

fn offset_of(at: Address) -> i64 {
    match at.offset {
        Offset::Const(offset) => offset.into(),
        Offset::Core(offset) => offset.local.into(),
    }
}

impl Walker<'_> {
    /// Checks an access of `length` bytes at `offset` from a pointer to anywhere but the stack.
    pub(super) fn check_bounds(
        &self,
        pointer: &Value,
        offset: i64,
        length: u64,
    ) -> Result<(), Fault> {
        let (start, index) = (i64::from(pointer.offset) + offset, pointer.range.wide);
        let end = start.saturating_add_unsigned(length);
        let within = |size: u32| {
            let is_inside = start.saturating_add(index.smin) >= 0
                && index.umax < MAX_OFFSET as u64
                && end.saturating_add_unsigned(index.umax) <= size.into();
            require(is_inside || size == 0, Fault::OutOfBounds)
        };
        match pointer.kind {
            _ if pointer.is_guess => Ok(()),
            Kind::Object => Ok(()),
            _ if pointer.is_nullable => Err(Fault::UncheckedNull),
            Kind::Scalar => require(pointer.may_point, Fault::NotAPointer),
            Kind::MapValue(map) => within(self.program.surroundings.maps[map].value_size),
            Kind::Memory(size) => within(size),
            Kind::Packet(reach) | Kind::PacketMeta(reach) => {
                let is_checked = matches!(reach, Reach::Bytes(bytes) if end <= bytes.into());
                require(is_checked && start >= 0 && index.smin >= 0, Fault::UncheckedPacket)
            }
            Kind::PacketEnd => Err(Fault::UncheckedPacket),
            Kind::Context if self.program.program_type != Some(ProgramType::Syscall) => require(
                pointer.offset == 0 && pointer.range.as_constant() == Some(0),
                Fault::MovedContext,
            ),
            _ => Ok(()),
        }
    }

    pub(super) fn load(
        &mut self,
        size: Size,
        signed: bool,
        dst: Reg,
        from: Address,
    ) -> Result<(), Fault> {
        let (pointer, offset) = (self.read(from.base)?, offset_of(from));
        let mut value = match pointer.kind {
            Kind::Stack(depth) => self.fill(depth, &pointer, offset, size)?,
            _ => {
                self.check_bounds(&pointer, offset, size.bytes() as u64)?;
                Value { set_at: self.pc, ..self.loaded(&pointer, offset, size) }
            }
        };
        if value.is_scalar() && signed {
            value.range = value.range.sign_extended(size, Width::W64, self.series);
            value.unlink();
        }
        self.put(dst, value);
        Ok(())
    }

    fn loaded(&mut self, pointer: &Value, offset: i64, size: Size) -> Value {
        let (number, surroundings) =
            (Value::scalar(Range::of_size(size)), self.program.surroundings);
        let foreign = Value { may_point: size == Size::B8, ..number };
        match pointer.kind {
            Kind::Context => self.context_field(offset, size).unwrap_or(number),
            Kind::MapValue(map) => {
                let start = pointer
                    .range
                    .as_constant()
                    .map(|index| (i64::from(pointer.offset) + offset).wrapping_add(index as i64));
                match start.and_then(|start| surroundings.read_only(map, start, size)) {
                    Some(value) => self.setting(Value::constant(value), number),
                    // A map that we do not know may be read-only, or hold maps or sockets.
                    None if surroundings.maps[map].value_size == 0 => {
                        Value { is_guess: true, ..foreign }
                    }
                    None if surroundings.values_may_hold_pointers => foreign,
                    None => number,
                }
            }
            Kind::Memory(_) | Kind::Packet(_) | Kind::PacketMeta(_) | Kind::Arena => number,
            _ => Value { is_guess: pointer.is_guess, is_setting: pointer.is_setting, ..foreign },
        }
    }

    /// What the field holds, unless it is a number.
    fn context_field(&mut self, offset: i64, size: Size) -> Option<Value> {
        let Some(program_type) = self.program.program_type else {
            return (size >= Size::B4).then_some(Value::GUESS);
        };
        Some(match program_type.context_field(offset as i16, size) {
            Field::Number => return None,
            Field::Packet => Value::pointer(Kind::Packet(Reach::Bytes(0))),
            Field::PacketMeta => Value::pointer(Kind::PacketMeta(Reach::Bytes(0))),
            Field::PacketEnd => Value::pointer(Kind::PacketEnd),
            Field::Pointer => Value::pointer(Kind::Object),
            Field::PointerOrNull => self.or_null(Value::pointer(Kind::Object)),
            Field::Typed if program_type == ProgramType::Ext => Value::GUESS,
            Field::Typed => Value { may_point: true, ..Value::scalar(Range::of_size(size)) },
        })
    }

    pub(super) fn store(&mut self, size: Size, to: Address, src: Operand) -> Result<(), Fault> {
        let (value, pointer) = (self.operand(src)?, self.read(to.base)?);
        if let Kind::Stack(depth) = pointer.kind {
            return self.spill(depth, (&pointer, to.base), offset_of(to), size, (value, src.reg()));
        }
        if !value.is_scalar() {
            self.need_privilege()?;
        }
        self.check_bounds(&pointer, offset_of(to), size.bytes() as u64)
    }

    /// An atomic operation, which is a load and a store of an unknown number.
    pub(super) fn update(&mut self, size: Size, at: Address) -> Result<(), Fault> {
        let pointer = self.state[at.base];
        match pointer.kind {
            Kind::Stack(depth) => {
                self.lend_stack(depth, &pointer, offset_of(at), size.bytes() as u64, true)
            }
            _ => self.check_bounds(&pointer, offset_of(at), size.bytes() as u64),
        }
    }
}
