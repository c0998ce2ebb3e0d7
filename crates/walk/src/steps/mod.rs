//! What each instruction does to the state.

mod arithmetic;
mod branches;
mod calls;
mod helpers;
mod memory;
mod stack;

use ebpf_ir::{AluOp, Op, RegSet};

use crate::failure::Fault;
use crate::program::Action;
use crate::range::Range;
use crate::value::{Kind, Pc, Value};
use crate::walker::{Next, Walker};

/// The immediate of a cast from an arena's address space to the kernel's.
const TO_KERNEL_SPACE: i32 = 1;

pub(crate) fn step(walker: &mut Walker, action: &Action) -> Next {
    let pc = walker.pc;
    walker.jumps +=
        u64::from(!matches!(action, Action::Op(_) | Action::Set { .. } | Action::Relocated { .. }));
    match *action {
        Action::Op(op) => walker.operate(op)?,
        Action::Set { dst, value, is_setting } => {
            let value = walker.program.values[value as usize];
            let value = if is_setting { walker.setting(value, Value::UNKNOWN) } else { value };
            walker.set(dst, value);
            return Ok(Some(pc + 2));
        }
        Action::Relocated { op, width, dst, local, since } => {
            let value = match since {
                Some(since) => Value::constant((walker.conditions.kernel >= since).into()),
                None => {
                    walker.setting(Value::constant(local as u64 & width.mask()), Value::UNKNOWN)
                }
            };
            if op == AluOp::Mov {
                walker.set(dst, value)
            } else {
                walker.combine(op, width, dst, value, None)?
            }
        }
        Action::Helper(number) => return walker.call_helper(number),
        Action::Kfunc(kfunc) => return walker.call_kfunc(walker.program.kfuncs[kfunc as usize]),
        Action::Call(function) => return walker.call(function),
        Action::Global(function) => walker.call_global(function)?,
        Action::Goto(target) => return Ok(Some(target)),
        Action::If(condition, target) => return walker.branch(condition, target).map(Some),
        Action::MayGoto(target) => return walker.may_goto(target).map(Some),
        Action::Exit => return walker.exit(),
        Action::Unknown => {
            walker.outcome.unknown.get_or_insert(walker.program.site(pc));
            return Ok(None);
        }
    }
    Ok(Some(pc + 1))
}

/// Carries out the instruction that has just failed, as far as that makes sense, and says which comes next.
pub(crate) fn excuse(walker: &mut Walker) -> Option<Pc> {
    let action = &walker.program.nodes[walker.pc as usize].action;
    let is_call = matches!(action, Action::Helper(_) | Action::Kfunc(_) | Action::Global(_));
    if is_call {
        RegSet::ARGUMENTS.iter().for_each(|reg| walker.state[reg].is_guess = true);
    }
    let was_privileged = std::mem::replace(&mut walker.conditions.privileged, true);
    let next = step(walker, action);
    walker.conditions.privileged = was_privileged;
    match (next, action) {
        (Ok(next), _) => return next,
        (_, Action::Op(op)) => op.defs().iter().for_each(|reg| walker.set(reg, Value::GUESS)),
        _ if is_call => walker.return_with(Value::GUESS),
        _ => return None,
    }
    Some(walker.pc + 1)
}

impl Walker<'_> {
    fn operate(&mut self, op: Op) -> Result<(), Fault> {
        match op {
            Op::Alu { op: AluOp::Mov, width, dst, src } => self.copy(width, dst, src),
            Op::Alu { op, width, dst, src } => {
                let value = self.operand(src)?;
                self.combine(op, width, dst, value, src.reg())
            }
            Op::Neg { width, dst } => self.negate(width, dst),
            Op::Swap { dst, .. } => {
                let Value { is_guess, .. } = self.read_number(dst)?;
                self.set(dst, Value { is_guess, ..Value::UNKNOWN });
                Ok(())
            }
            Op::SignExtend { width, from, dst, src } => self.sign_extend(width, from, dst, src),
            Op::Cast { dst, src, spaces } => {
                self.read(src)?;
                let is_inward = spaces == TO_KERNEL_SPACE;
                self.set(dst, if is_inward { Value::pointer(Kind::Arena) } else { Value::UNKNOWN });
                Ok(())
            }
            Op::Load { size, signed, dst, from } => self.load(size, signed, dst, from),
            Op::Store { size, to, src } => self.store(size, to, src),
            Op::Atomic { size, at, .. } => {
                op.uses().iter().try_for_each(|reg| self.read(reg).map(drop))?;
                self.update(size, at)?;
                let fetched = Value { may_point: true, ..Value::scalar(Range::of_size(size)) };
                op.defs().iter().for_each(|reg| self.set(reg, fetched));
                Ok(())
            }
            Op::PacketLoad { .. } => {
                op.uses().iter().try_for_each(|reg| self.read(reg).map(drop))?;
                self.return_with(Value::UNKNOWN);
                Ok(())
            }
            // Linking has resolved these.
            Op::Wide { .. } | Op::Call { .. } => Ok(()),
        }
    }
}
