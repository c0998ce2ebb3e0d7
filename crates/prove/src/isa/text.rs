//! Listings for failure reports, in the syntax of `llvm-objdump`.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::{Access, Alu, Atomic, Cond, Op, Operand, Order, Wide};

/// One instruction a line, with a label on every target.
pub fn listing(ops: &[Op]) -> String {
    let targets: BTreeSet<usize> = ops.iter().filter_map(|op| op.target()).collect();
    let mut text = String::new();
    for (index, op) in ops.iter().enumerate() {
        if targets.contains(&index) {
            let _ = writeln!(text, "L{index}:");
        }
        let _ = writeln!(text, "    {op}");
    }
    text
}

fn operand(operand: Operand, wide: bool) -> String {
    match operand {
        Operand::Reg(reg) => format!("{}{reg}", if wide { 'r' } else { 'w' }),
        Operand::Imm(imm @ -255..=255) => imm.to_string(),
        Operand::Imm(imm) if imm < 0 => format!("-{:#x}", imm.unsigned_abs()),
        Operand::Imm(imm) => format!("{imm:#x}"),
    }
}

fn address(Access { base, offset, size }: Access, signed: bool) -> String {
    let (kind, sign) = (if signed { 's' } else { 'u' }, if offset < 0 { '-' } else { '+' });
    format!("({kind}{} *)(r{base} {sign} {})", size * 8, offset.unsigned_abs())
}

fn operator(op: Alu) -> &'static str {
    match op {
        Alu::Add => "+=",
        Alu::Sub => "-=",
        Alu::Mul => "*=",
        Alu::Div => "/=",
        Alu::SignedDiv => "s/=",
        Alu::Or => "|=",
        Alu::And => "&=",
        Alu::Lsh => "<<=",
        Alu::Rsh => ">>=",
        Alu::Mod => "%=",
        Alu::SignedMod => "s%=",
        Alu::Xor => "^=",
        Alu::Arsh => "s>>=",
        Alu::Neg | Alu::Mov | Alu::MovSigned(_) => "=",
    }
}

fn relation(cond: Cond) -> &'static str {
    match cond {
        Cond::Eq => "==",
        Cond::Gt => ">",
        Cond::Ge => ">=",
        Cond::Set => "&",
        Cond::Ne => "!=",
        Cond::Sgt => "s>",
        Cond::Sge => "s>=",
        Cond::Lt => "<",
        Cond::Le => "<=",
        Cond::Slt => "s<",
        Cond::Sle => "s<=",
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reg = |reg, wide| operand(Operand::Reg(reg), wide);
        match *self {
            Self::Alu { op, wide, dst, src } => {
                let (dst, src) = (reg(dst, wide), operand(src, wide));
                match op {
                    Alu::Neg => write!(f, "{dst} = -{dst}"),
                    Alu::MovSigned(bits) => write!(f, "{dst} = (s{bits}){src}"),
                    _ => write!(f, "{dst} {} {src}", operator(op)),
                }
            }
            Self::Swap { to, bits, dst } => {
                let name = to.map_or("bswap", |to| if to == Order::Big { "be" } else { "le" });
                write!(f, "r{dst} = {name}{bits} r{dst}")
            }
            Self::LoadWide { dst, value } => match value {
                Wide::Number(number) => write!(f, "r{dst} = {number:#x} ll"),
                Wide::Map(map) => write!(f, "r{dst} = map[{map}] ll"),
                Wide::MapValue(map, offset) => write!(f, "r{dst} = value[{map}] + {offset} ll"),
                Wide::Function(target) => write!(f, "r{dst} = L{target} ll"),
            },
            Self::Load { dst, from, signed } => write!(f, "r{dst} = *{}", address(from, signed)),
            Self::Store { to, src } => {
                write!(f, "*{} = {}", address(to, false), operand(src, true))
            }
            Self::Atomic { op, at, src } => {
                let at = address(at, false);
                match op {
                    Atomic::Update(op, false) => write!(f, "lock *{at} {} r{src}", operator(op)),
                    Atomic::Update(op, true) => {
                        let name = format!("{op:?}").to_lowercase();
                        write!(f, "r{src} = atomic_fetch_{name}({at}, r{src})")
                    }
                    Atomic::Exchange => write!(f, "r{src} = xchg({at}, r{src})"),
                    Atomic::CompareExchange => write!(f, "r0 = cmpxchg({at}, r0, r{src})"),
                }
            }
            Self::LoadPacket { size, index, offset } => {
                let index = index.map_or(String::new(), |index| format!("r{index} + "));
                write!(f, "r0 = *(u{} *)skb[{index}{offset}]", size * 8)
            }
            Self::Goto(target) => write!(f, "goto L{target}"),
            Self::MayGoto(target) => write!(f, "may_goto L{target}"),
            Self::Branch { cond, wide, left, right, target } => {
                let (left, right) = (reg(left, wide), operand(right, wide));
                write!(f, "if {left} {} {right} goto L{target}", relation(cond))
            }
            Self::Helper(number) => write!(f, "call {number}"),
            Self::Kfunc(id) => write!(f, "call kfunc[{id}]"),
            Self::Call(target) => write!(f, "call L{target}"),
            Self::Exit => f.write_str("exit"),
        }
    }
}
