//! Parses the text form.

use std::collections::HashMap;
use std::str::FromStr;

use thiserror::Error;

use super::{ALU_OPS, ATOMIC_OPS, RELATIONS, SWAPS};
use crate::encoding::{Control, meaning};
use crate::{
    Address, Callee, Cfg, Code, Condition, CoreId, CoreValue, FuncId, Offset, Op, Opaque, Operand,
    Reg, Size, Slot, SymbolId, Wide, Width,
};

/// Why text is not code.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ParseError {
    #[error("line {0} is not an instruction: {1:?}")]
    Syntax(usize, String),
    #[error("line {0}: the label {1:?} is missing, defined twice, or too far away")]
    Label(usize, String),
    #[error("not a function: {0}")]
    Function(#[from] Opaque),
}

impl FromStr for Cfg {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Cfg, ParseError> {
        Ok(Cfg::lift(&assemble(text)?)?)
    }
}

/// Assembles one instruction or label from each line. A semicolon starts a comment.
pub fn assemble(text: &str) -> Result<Code, ParseError> {
    let (mut slots, mut labels, mut jumps) = (Vec::new(), HashMap::new(), Vec::new());
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let line = line.split(';').next().unwrap_or_default().trim();
        if let Some(label) = line.strip_suffix(':') {
            if labels.insert(label, slots.len()).is_some() {
                return Err(ParseError::Label(number, label.to_owned()));
            }
        } else if let Some((control, label)) = Cursor(line).whole(Cursor::control) {
            jumps.extend(label.map(|label| (slots.len(), control, label, number)));
            slots.push(Slot::from(control.encode(0)));
        } else if !line.is_empty() {
            let op = Cursor(line).whole(Cursor::op).filter(Op::is_legal);
            let (first, second) =
                op.ok_or_else(|| ParseError::Syntax(number, line.to_owned()))?.encode();
            slots.extend([first].into_iter().chain(second));
        }
    }
    for (index, control, label, number) in jumps {
        let distance = labels.get(label).map(|&target| target as i64 - index as i64 - 1);
        let distance =
            distance.filter(|&d| control == Control::LongGoto || i16::try_from(d).is_ok());
        slots[index].raw =
            control.encode(distance.ok_or_else(|| ParseError::Label(number, label.to_owned()))?);
    }
    Ok(Code { slots, labels: Vec::new() })
}

/// The rest of a line. A method that fails may have consumed some of it, unless it is tried with `attempt`.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn attempt<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut copy = *self;
        parse(&mut copy).inspect(|_| *self = copy)
    }

    fn whole<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.attempt(|cursor| parse(cursor).filter(|_| cursor.0.trim().is_empty()))
    }

    fn eat(&mut self, token: &str) -> Option<()> {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest)
    }

    fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !accept(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    fn operator(&mut self) -> &'a str {
        self.take_while(|c| !c.is_whitespace())
    }

    fn number<T: TryFrom<i128>>(&mut self) -> Option<T> {
        let sign = if self.eat("-").is_some() { -1 } else { 1 };
        let word = self.word();
        let magnitude =
            word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16));
        T::try_from(sign * i128::from(magnitude.ok()?)).ok()
    }

    /// A number that may be written signed or unsigned, as 64 bits.
    fn bits(&mut self) -> Option<u64> {
        self.attempt(Cursor::number).or_else(|| self.number().map(i64::cast_unsigned))
    }

    fn id(&mut self, prefix: &str) -> Option<u32> {
        self.attempt(|cursor| cursor.eat(prefix).and_then(|()| cursor.number()))
    }

    fn parenthesised<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.eat("(")?;
        parse(self).filter(|_| self.eat(")").is_some())
    }

    fn register(&mut self) -> Option<(Width, Reg)> {
        let wide = self.id("r").map(|number| (Width::W64, number));
        let (width, number) = wide.or_else(|| Some((Width::W32, self.id("w")?)))?;
        Some((width, Reg::new(number.try_into().ok()?)?))
    }

    fn reg(&mut self) -> Option<Reg> {
        self.register().map(|(_, reg)| reg)
    }

    fn core<T: TryFrom<i128>>(&mut self) -> Option<CoreValue<T>> {
        Some(CoreValue {
            reloc: CoreId(self.id("core")?),
            local: self.parenthesised(Cursor::number)?,
        })
    }

    fn operand(&mut self, width: Width) -> Option<Operand> {
        if let Some((written, reg)) = self.attempt(Cursor::register) {
            return (written == width).then_some(reg.into());
        }
        let imm = self.attempt(|cursor| width.immediate(cursor.bits()?));
        imm.map(Operand::Imm).or_else(|| self.core().map(Operand::Core))
    }

    fn size(&mut self) -> Option<Size> {
        let bits: u32 = self.number()?;
        Size::ALL.into_iter().find(|size| size.bits() == bits)
    }

    /// `(u32 *)`: the size, and whether it is signed.
    fn pointer_type(&mut self) -> Option<(Size, bool)> {
        self.parenthesised(|cursor| {
            let signed = cursor.eat("u").is_none() && cursor.eat("s").is_some();
            Some((cursor.size()?, signed)).filter(|_| cursor.eat("*").is_some())
        })
    }

    /// `(u32 *)(r1 + 4)`.
    fn pointer(&mut self) -> Option<(Size, bool, Address)> {
        let (size, signed) = self.pointer_type()?;
        self.parenthesised(|cursor| {
            let base = cursor.reg()?;
            cursor.eat("+");
            let offset = cursor.attempt(Cursor::core).map(Offset::Core);
            Some((
                size,
                signed,
                Address { base, offset: offset.or_else(|| cursor.number().map(Offset::Const))? },
            ))
        })
    }

    fn pair<A: TryFrom<i128>, B: TryFrom<i128>>(&mut self) -> Option<(A, B)> {
        self.parenthesised(|cursor| {
            Some((cursor.number()?, cursor.eat(",").and_then(|()| cursor.number())?))
        })
    }

    fn control(&mut self) -> Option<(Control, Option<&'a str>)> {
        let control = match self.word() {
            "exit" => return Some((Control::Exit, None)),
            "goto" => Control::Goto,
            "gotol" => Control::LongGoto,
            "may_goto" => Control::MayGoto,
            "if" => {
                let (width, left) = self.register()?;
                let relation = meaning(&RELATIONS, self.operator())?;
                let right =
                    self.operand(width).filter(|right| !matches!(right, Operand::Core(_)))?;
                self.eat("goto")?;
                Control::If(Condition { relation, width, left, right })
            }
            _ => return None,
        };
        Some((control, Some(self.word())))
    }

    fn op(&mut self) -> Option<Op> {
        if self.eat("call").is_some() {
            return self.callee().map(Op::call);
        }
        let locked = self.eat("lock").is_some();
        if self.eat("*").is_some() {
            let (size, _, at) = self.pointer()?;
            let operator = self.operator();
            if locked {
                return Some(Op::Atomic {
                    op: meaning(&ATOMIC_OPS[..4], operator)?,
                    size,
                    at,
                    src: self.reg()?,
                });
            }
            let width = if size == Size::B8 { Width::W64 } else { Width::W32 };
            let src =
                self.attempt(Cursor::reg).map(Operand::Reg).or_else(|| self.operand(width))?;
            return (operator == "=").then_some(Op::store(size, at, src));
        }
        let (width, dst) = self.register().filter(|_| !locked)?;
        let op = meaning(&ALU_OPS, self.operator())?;
        match self.whole(|cursor| cursor.operand(width)) {
            Some(src) => Some(Op::Alu { op, width, dst, src }),
            None if op == crate::AluOp::Mov => self.assignment(width, dst),
            None => None,
        }
    }

    fn callee(&mut self) -> Option<Callee> {
        if self.eat("kfunc").is_some() {
            return self.pair().map(|(btf_id, module)| Callee::Kfunc { btf_id, module });
        }
        (self.id("fn").map(|id| Callee::Function(FuncId(id))))
            .or_else(|| self.id("sym").map(|id| Callee::Extern(SymbolId(id))))
            .or_else(|| self.number().map(Callee::Helper))
    }

    /// What follows `dst =`, other than a plain operand.
    fn assignment(&mut self, width: Width, dst: Reg) -> Option<Op> {
        if let Some(value) =
            self.attempt(|cursor| cursor.wide().filter(|_| cursor.eat("ll").is_some()))
        {
            return Some(Op::Wide { dst, value });
        }
        if self.eat("*").is_some() {
            let load = self.attempt(Cursor::pointer).map(|(size, signed, from)| Op::Load {
                size,
                signed,
                dst,
                from,
            });
            return load.or_else(|| self.packet_load().filter(|_| dst == Reg::R0));
        }
        if self.eat("-").is_some() {
            return (self.reg()? == dst).then_some(Op::Neg { width, dst });
        }
        if self.eat("(s").is_some() {
            let from = self.size().filter(|_| self.eat(")").is_some())?;
            return Some(Op::SignExtend { width, from, dst, src: self.reg()? });
        }
        if let Some((order, _)) = SWAPS.into_iter().find(|(_, name)| self.eat(name).is_some()) {
            let size = self.size()?;
            return (self.reg()? == dst).then_some(Op::Swap { order, size, dst });
        }
        let name = self.word();
        self.parenthesised(|cursor| {
            if name == "addr_space_cast" {
                let src = cursor.reg().filter(|_| cursor.eat(",").is_some())?;
                return Some(Op::Cast { dst, src, spaces: cursor.number()? });
            }
            let (size, _, at) = cursor.pointer().filter(|_| cursor.eat(",").is_some())?;
            let atomic =
                Op::Atomic { op: meaning(&ATOMIC_OPS, name)?, size, at, src: cursor.reg()? };
            atomic.defs().contains(dst).then_some(atomic)
        })
    }

    fn wide(&mut self) -> Option<Wide> {
        if let Some(symbol) = self.id("sym") {
            let addend = self.eat("+").map_or(Some(0), |()| self.bits())?;
            return Some(Wide::Symbol { symbol: SymbolId(symbol), addend });
        }
        if self.eat("pseudo").is_some() {
            let (source, value) = self.pair().filter(|&(source, _)| source < 16)?;
            return Some(Wide::Pseudo { source, value });
        }
        (self.id("fn").map(|id| Wide::Function(FuncId(id))))
            .or_else(|| self.attempt(Cursor::core).map(Wide::Core))
            .or_else(|| self.bits().map(Wide::Int))
    }

    fn packet_load(&mut self) -> Option<Op> {
        let (size, _) = self.pointer_type()?;
        self.eat("skb[")?;
        let index = self.attempt(|cursor| cursor.reg().filter(|_| cursor.eat("+").is_some()));
        let offset = self.number().filter(|_| self.eat("]").is_some())?;
        Some(Op::PacketLoad { size, index, offset })
    }
}
