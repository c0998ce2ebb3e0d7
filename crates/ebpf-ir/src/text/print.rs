//! Prints instructions and graphs.

use std::fmt::{self, Display, Formatter};

use super::{ALU_OPS, ATOMIC_OPS, RELATIONS, SWAPS};
use crate::encoding::spelling;
use crate::{
    Address, AtomicOp, BlockId, Callee, Cfg, Condition, CoreValue, Entity, Offset, Op, Operand,
    Reg, Terminator, Wide, Width,
};

/// Decimal when small, as offsets and counts are, and hexadecimal when large, as masks are.
fn number(value: i128) -> impl Display {
    fmt::from_fn(move |f| match value {
        -1023..=254 => write!(f, "{value}"),
        ..-1023 => write!(f, "-{:#x}", -value),
        _ => write!(f, "{value:#x}"),
    })
}

fn register(width: Width, reg: Reg) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, "{}{}", if width == Width::W64 { 'r' } else { 'w' }, reg.index())
    })
}

fn operand(width: Width, operand: Operand) -> impl Display {
    fmt::from_fn(move |f| match operand {
        Operand::Reg(reg) => register(width, reg).fmt(f),
        Operand::Imm(imm) => number(imm.into()).fmt(f),
        Operand::Core(core) => core.fmt(f),
    })
}

impl<T: Copy + Into<i128>> Display for CoreValue<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.reloc, number(self.local.into()))
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.offset {
            Offset::Const(offset @ ..0) => write!(f, "{} - {}", self.base, offset.unsigned_abs()),
            Offset::Const(offset) => write!(f, "{} + {offset}", self.base),
            Offset::Core(core) => write!(f, "{} + {core}", self.base),
        }
    }
}

impl Display for Wide {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Wide::Int(value) => number(value.into()).fmt(f),
            Wide::Symbol { symbol, addend: 0 } => symbol.fmt(f),
            Wide::Symbol { symbol, addend } => write!(f, "{symbol} + {}", number(addend.into())),
            Wide::Function(function) => function.fmt(f),
            Wide::Core(core) => core.fmt(f),
            Wide::Pseudo { source, value } => {
                write!(f, "pseudo({source}, {})", number(value.into()))
            }
        }
    }
}

impl Display for Callee {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Callee::Helper(number) => number.fmt(f),
            Callee::Function(function) => function.fmt(f),
            Callee::Extern(symbol) => symbol.fmt(f),
            Callee::Kfunc { btf_id, module } => write!(f, "kfunc({btf_id}, {module})"),
        }
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Op::Alu { op, width, dst, src } => {
                write!(
                    f,
                    "{} {} {}",
                    register(width, dst),
                    spelling(&ALU_OPS, op),
                    operand(width, src)
                )
            }
            Op::Neg { width, dst } => write!(f, "{0} = -{0}", register(width, dst)),
            Op::Swap { order, size, dst } => {
                write!(f, "{dst} = {}{} {dst}", spelling(&SWAPS, order), size.bits())
            }
            Op::SignExtend { width, from, dst, src } => {
                write!(f, "{} = (s{}){}", register(width, dst), from.bits(), register(width, src))
            }
            Op::Cast { dst, src, spaces } => {
                write!(f, "{dst} = addr_space_cast({src}, {})", number(spaces.into()))
            }
            Op::Wide { dst, value } => write!(f, "{dst} = {value} ll"),
            Op::Load { size, signed, dst, from } => {
                write!(f, "{dst} = *({}{} *)({from})", if signed { 's' } else { 'u' }, size.bits())
            }
            Op::Store { size, to, src } => {
                write!(f, "*(u{} *)({to}) = {}", size.bits(), operand(Width::W64, src))
            }
            Op::Atomic { op, size, at, src } => {
                let (name, bits) = (spelling(&ATOMIC_OPS, op), size.bits());
                let result = if op == AtomicOp::CompareExchange { Reg::R0 } else { src };
                if self.defs().is_empty() {
                    write!(f, "lock *(u{bits} *)({at}) {name} {src}")
                } else {
                    write!(f, "{result} = {name}((u{bits} *)({at}), {src})")
                }
            }
            Op::PacketLoad { size, index, offset } => {
                write!(f, "r0 = *(u{} *)skb[", size.bits())?;
                index.iter().try_for_each(|index| write!(f, "{index} + "))?;
                write!(f, "{offset}]")
            }
            Op::Call { callee, .. } => write!(f, "call {callee}"),
        }
    }
}

impl Display for Condition {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Condition { relation, width, left, right } = *self;
        write!(
            f,
            "{} {} {}",
            register(width, left),
            spelling(&RELATIONS, relation),
            operand(width, right)
        )
    }
}

impl Terminator {
    /// The instructions that end a block which `following` comes after.
    pub(super) fn lines(self, following: Option<BlockId>) -> impl Iterator<Item = String> {
        let own = match self {
            Terminator::Branch { condition, taken, .. } => {
                Some(format!("if {condition} goto {taken}"))
            }
            Terminator::MayGoto { taken, .. } => Some(format!("may_goto {taken}")),
            Terminator::Exit => Some("exit".to_owned()),
            Terminator::Jump(_) => None,
        };
        let distant = self.fall_through().filter(|&next| Some(next) != following);
        own.into_iter().chain(distant.map(|next| format!("goto {next}")))
    }
}

impl Display for Cfg {
    /// Only blocks that a jump names get a label.
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let following = |position: usize| self.layout.get(position + 1).copied();
        let mut named = vec![false; self.block_bound()];
        for (position, (_, block)) in self.blocks().enumerate() {
            let distant =
                block.terminator.fall_through().filter(|&next| Some(next) != following(position));
            distant
                .into_iter()
                .chain(block.terminator.taken())
                .for_each(|id| named[id.index()] = true);
        }
        for (position, (id, block)) in self.blocks().enumerate() {
            if named[id.index()] {
                writeln!(f, "{id}:")?;
            }
            block.insns.iter().try_for_each(|insn| writeln!(f, "    {}", insn.op))?;
            block
                .terminator
                .lines(following(position))
                .try_for_each(|line| writeln!(f, "    {line}"))?;
        }
        Ok(())
    }
}
