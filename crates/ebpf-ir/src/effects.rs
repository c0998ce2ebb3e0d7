//! Which registers each instruction reads and writes. [`crate::helpers`] says what calls do to memory.

use crate::{AluOp, AtomicOp, Op, Operand, Reg, RegSet};

/// How an instruction treats a register that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It reads the register.
    Use,
    /// It writes the register without reading it.
    Def,
    /// It reads the register and writes the result back.
    Update,
}

impl Op {
    /// Visits each register that the encoding names, reads first. These are the ones that can be renamed.
    #[inline(always)]
    pub fn visit_named_regs(&mut self, mut visit: impl FnMut(&mut Reg, Role)) {
        let mut operand = |src: &mut Operand| {
            if let Operand::Reg(reg) = src {
                visit(reg, Role::Use);
            }
        };
        match self {
            Op::Alu { op, dst, src, .. } => {
                operand(src);
                visit(dst, if *op == AluOp::Mov { Role::Def } else { Role::Update });
            }
            Op::Store { to, src, .. } => {
                operand(src);
                visit(&mut to.base, Role::Use);
            }
            Op::Neg { dst, .. } | Op::Swap { dst, .. } => visit(dst, Role::Update),
            Op::SignExtend { dst, src, .. } | Op::Cast { dst, src, .. } => {
                visit(src, Role::Use);
                visit(dst, Role::Def);
            }
            Op::Wide { dst, .. } => visit(dst, Role::Def),
            Op::Load { dst, from, .. } => {
                visit(&mut from.base, Role::Use);
                visit(dst, Role::Def);
            }
            Op::Atomic { op, at, src, .. } => {
                use AtomicOp::*;
                visit(&mut at.base, Role::Use);
                let fetches = matches!(op, FetchAdd | FetchOr | FetchAnd | FetchXor | Exchange);
                visit(src, if fetches { Role::Update } else { Role::Use });
            }
            Op::PacketLoad { index: Some(index), .. } => visit(index, Role::Use),
            Op::PacketLoad { index: None, .. } | Op::Call { .. } => {}
        }
    }

    /// The registers that are read, and those that are written or clobbered, by convention alone.
    #[inline]
    pub fn implicit_regs(&self) -> (RegSet, RegSet) {
        match *self {
            Op::Call { args, .. } => (args, RegSet::CALLER_SAVED),
            Op::PacketLoad { .. } => (Reg::R6.into(), RegSet::CALLER_SAVED),
            Op::Atomic { op: AtomicOp::CompareExchange, .. } => (Reg::R0.into(), Reg::R0.into()),
            _ => (RegSet::EMPTY, RegSet::EMPTY),
        }
    }

    /// The registers that are read.
    #[inline]
    pub fn uses(&self) -> RegSet {
        self.with_named_regs(self.implicit_regs().0, Role::Def)
    }

    /// The registers that are written or clobbered.
    #[inline]
    pub fn defs(&self) -> RegSet {
        self.with_named_regs(self.implicit_regs().1, Role::Use)
    }

    /// The registers that are read, written or clobbered.
    #[inline]
    pub fn regs(&self) -> RegSet {
        self.uses() | self.defs()
    }

    #[inline(always)]
    fn with_named_regs(mut self, mut regs: RegSet, except: Role) -> RegSet {
        self.visit_named_regs(|reg, role| {
            if role != except {
                regs.insert(*reg);
            }
        });
        regs
    }

    /// The one register that a pure instruction writes. Writing it is all that such an instruction does.
    pub fn pure_result(&self) -> Option<Reg> {
        match *self {
            Op::Alu { dst, .. }
            | Op::Neg { dst, .. }
            | Op::Swap { dst, .. }
            | Op::SignExtend { dst, .. }
            | Op::Cast { dst, .. }
            | Op::Wide { dst, .. }
            | Op::Load { dst, .. } => Some(dst),
            Op::Store { .. } | Op::Atomic { .. } | Op::PacketLoad { .. } | Op::Call { .. } => None,
        }
    }
}
