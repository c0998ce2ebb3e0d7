//! Moves, and arithmetic on numbers and pointers.

use ebpf_ir::series::Ability;
use ebpf_ir::{AluOp, Operand, Reg, Size, Width};

use crate::failure::{Fault, require};
use crate::range::Range;
use crate::value::{Kind, Reach, Value, minds_sums};
use crate::walker::Walker;

/// No offset of a pointer, and no size, may reach this.
pub(super) const MAX_OFFSET: i64 = 1 << 29;

impl Walker<'_> {
    pub(super) fn operand(&mut self, operand: Operand) -> Result<Value, Fault> {
        match operand {
            Operand::Reg(reg) => self.read(reg),
            Operand::Imm(imm) => Ok(Value::constant(imm as u64)),
            Operand::Core(core) => Ok(Value::constant(core.local as u64)),
        }
    }

    /// Reads a register as a number, which a privileged loader may do with a pointer too.
    pub(super) fn read_number(&mut self, reg: Reg) -> Result<Value, Fault> {
        let value = self.read(reg)?;
        if value.is_scalar() { Ok(value) } else { self.need_privilege().map(|()| Value::UNKNOWN) }
    }

    /// Gives the number in `reg` an id, since it is about to be copied, and returns it.
    pub(super) fn link(&mut self, reg: Reg) -> Value {
        let mut value = self.state[reg];
        if value.is_scalar() {
            if value.is_sum {
                value.unlink();
            }
            if value.id == 0
                && !(self.series.has(Ability::AllSpills) && value.as_constant().is_some())
            {
                value.id = self.new_id();
            }
            self.state[reg] = value;
        }
        value
    }

    pub(super) fn copy(&mut self, width: Width, dst: Reg, src: Operand) -> Result<(), Fault> {
        let Operand::Reg(src) = src else {
            let imm = self.operand(src)?.range.bits.ones;
            self.set(dst, Value::constant(imm & width.mask()));
            return Ok(());
        };
        let value = if width == Width::W64 { self.read(src) } else { self.read_number(src) }?;
        if width == Width::W64 {
            let value = self.link(src);
            self.put(dst, value);
        } else if value.range.fits(Size::B4) && self.series.has(Ability::NarrowLinks) {
            let value = self.link(src);
            self.put(dst, Value { range: value.range.low_half(self.series), ..value });
        } else {
            let low = value.turned_into(value.range.low_half(self.series));
            self.set(dst, Value { had_large_offset: value.had_large_offset, ..low });
        }
        Ok(())
    }

    pub(super) fn sign_extend(
        &mut self,
        width: Width,
        from: Size,
        dst: Reg,
        src: Reg,
    ) -> Result<(), Fault> {
        let value = self.read_number(src)?;
        if value.range.wide.umax <= from.mask() >> 1 {
            let value = self.link(src);
            self.put(dst, value);
        } else {
            let range = value.range.sign_extended(from, width, self.series);
            self.set(dst, value.turned_into(range));
        }
        Ok(())
    }

    pub(super) fn negate(&mut self, width: Width, dst: Reg) -> Result<(), Fault> {
        let value = self.read_number(dst)?;
        let range = match self.series.has(Ability::Negation) {
            true => Range::ZERO.apply(AluOp::Sub, width, &value.range, self.series),
            false => Range::ANY,
        };
        self.set(dst, value.turned_into(range));
        Ok(())
    }

    /// `dst op= right`, where `right` came from the register `src` or from an immediate.
    pub(super) fn combine(
        &mut self,
        op: AluOp,
        width: Width,
        dst: Reg,
        right: Value,
        src: Option<Reg>,
    ) -> Result<(), Fault> {
        let left = self.read(dst)?;
        let result = match (left.is_scalar(), right.is_scalar()) {
            _ if left.kind == Kind::Arena => left,
            _ if right.kind == Kind::Arena => right,
            (true, true) => {
                src.into_iter().filter(|_| left.is_precise).for_each(|src| self.rely_on(src));
                self.compute(op, width, &left, &right)
            }
            // The difference of two pointers is a number.
            _ if op == AluOp::Sub
                && (width == Width::W32 || !left.is_scalar() && !right.is_scalar()) =>
            {
                self.need_privilege().map(|()| Value::UNKNOWN)?
            }
            // What we take for a number may be an arena's pointer.
            _ if left.is_guess && left.may_point && op != AluOp::Add => Value::GUESS,
            (false, true) if width == Width::W64 && matches!(op, AluOp::Add | AluOp::Sub) => {
                src.into_iter().for_each(|src| self.rely_on(src));
                self.displace(dst, left, op, &right, src.is_some())?
            }
            (true, false) if (op, width) == (AluOp::Add, Width::W64) => {
                self.rely_on(dst);
                self.displace(dst, right, op, &left, true)?
            }
            _ => return Err(Fault::PointerArithmetic),
        };
        self.set(dst, result);
        Ok(())
    }

    fn compute(&self, op: AluOp, width: Width, left: &Value, right: &Value) -> Value {
        let is_offset = width == Width::W64 && matches!(op, AluOp::Add | AluOp::Sub);
        let mut result = Value {
            may_point: (left.may_point || right.may_point) && (is_offset || left.is_guess),
            is_guess: left.is_guess || right.is_guess,
            is_setting: (left.is_setting || right.is_setting)
                && left.is_fixed_by_load()
                && right.is_fixed_by_load(),
            is_precise: left.is_precise,
            had_large_offset: left.had_large_offset && !op.is_division(),
            ..Value::scalar(left.range.apply(op, width, &right.range, self.series))
        };
        if (op, width) == (AluOp::Add, Width::W64)
            && left.id != 0
            && self.series.has(Ability::LinkedSums)
            && let Some(addend) = right.as_constant()
        {
            let offset = i32::try_from(addend).ok().filter(|_| !left.is_sum);
            result.had_large_offset = offset.is_some_and(|it| i64::from(it) >= MAX_OFFSET);
            if let Some(offset) = offset {
                (result.id, result.is_sum, result.offset) = (left.id, true, offset);
            }
        }
        result
    }

    /// A pointer plus or minus a number, which is to go into `dst`.
    fn displace(
        &mut self,
        dst: Reg,
        pointer: Value,
        op: AluOp,
        by: &Value,
        is_from_reg: bool,
    ) -> Result<Value, Fault> {
        let mut moved = Value { is_guess: pointer.is_guess || by.is_guess, ..pointer };
        if pointer.kind == Kind::Object {
            return Ok(moved);
        }
        require(!pointer.is_nullable, Fault::UncheckedNull)?;
        let is_fixed =
            matches!(pointer.kind, Kind::PacketEnd | Kind::Map(_)) && by.as_constant() != Some(0);
        require(!is_fixed, Fault::PointerArithmetic)?;
        if by.range.wide.is_empty() {
            return Ok(Value::GUESS);
        }
        let is_sane = |offset: i64| -MAX_OFFSET < offset && offset < MAX_OFFSET;
        require(moved.is_guess || is_sane(by.range.wide.smin), Fault::UnboundedIndex)?;
        require(!(minds_sums(self.series) && by.had_large_offset), Fault::LeftoverOffset)?;
        if let Some(constant) = by.as_constant() {
            moved.offset = op.apply(Width::W64, pointer.offset as u64, constant) as i32;
        } else {
            moved.range = pointer.range.apply(op, Width::W64, &by.range, self.series);
            if let Kind::Packet(reach) | Kind::PacketMeta(reach) = &mut moved.kind {
                moved.id = self.new_id();
                if op == AluOp::Add || by.range.wide.smin < 0 {
                    *reach = Reach::Bytes(0);
                }
            }
        }
        require(
            moved.is_guess || is_sane(moved.offset.into()) && is_sane(moved.range.wide.smin),
            Fault::UnboundedIndex,
        )?;
        if !self.conditions.privileged {
            self.guard_against_speculation(dst, &pointer, &moved, is_from_reg.then_some(by))?;
        }
        Ok(moved)
    }

    /// Without `CAP_PERFMON` a pointer stays within its memory, and the kernel masks an index from a
    /// register. It then also walks on with the index masked to zero.
    fn guard_against_speculation(
        &mut self,
        dst: Reg,
        pointer: &Value,
        moved: &Value,
        index: Option<&Value>,
    ) -> Result<(), Fault> {
        match moved.kind {
            Kind::Stack(_) => require(
                moved.range.as_constant().is_some() && moved.offset < 0,
                Fault::UnmaskedIndex,
            )?,
            Kind::MapValue(_) => {
                self.check_bounds(moved, 0, 1).map_err(|_| Fault::UnmaskedIndex)?
            }
            _ => require(index.is_none(), Fault::NeedsPrivilege)?,
        }
        let Some(index) = index.filter(|index| index.as_constant().is_none()) else {
            return Ok(());
        };
        if !self.state.is_speculative {
            let signs_agree = (index.range.wide.smin < 0) == (index.range.wide.smax < 0);
            require(signs_agree || index.is_guess, Fault::UnmaskedIndex)?;
            self.comparer.needs_equal_numbers = true;
        }
        self.put(dst, *pointer);
        let masked = crate::state::State { is_speculative: true, ..self.state.clone() };
        self.defer(masked, self.pc + 1)
    }
}
