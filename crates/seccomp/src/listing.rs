//! A filter as text to read.

use serde::Serialize;

use crate::abi::Abi;
use crate::call::{Call, Number, Word};
use crate::filter::Filter;
use crate::insn::{Insn, Operand, Operation, Register, Source, Test};
use crate::verdict::Verdict;

/// One instruction of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Line {
    /// The instruction. A jump gives the positions of its targets, counted from 0.
    pub text: String,
    /// The architecture or system call that its constant stands for, where that is certain.
    pub note: Option<&'static str>,
}

/// What holds on every path to an instruction.
#[derive(Clone, Copy, Default)]
struct Known {
    in_a: Option<Word>,
    arch: Option<u32>,
}

impl Known {
    fn meet(self, other: Known) -> Known {
        Known {
            in_a: self.in_a.filter(|_| self.in_a == other.in_a),
            arch: self.arch.filter(|_| self.arch == other.arch),
        }
    }
}

pub fn listing(filter: &Filter) -> Vec<Line> {
    let mut facts = vec![None; filter.size()];
    facts[0] = Some(Known::default());
    let line = |(pc, &insn): (usize, &Insn)| {
        if let Some(known) = facts[pc] {
            for (edge, next) in insn.successors(pc).enumerate() {
                let after = follow(known, insn, edge == 0);
                facts[next] = Some(facts[next].map_or(after, |other| after.meet(other)));
            }
        }
        Line { text: text(pc, insn), note: facts[pc].and_then(|known| note(known, insn)) }
    };
    filter.insns.iter().enumerate().map(line).collect()
}

fn follow(known: Known, insn: Insn, is_taken: bool) -> Known {
    match insn {
        Insn::Load(_, Source::Word(word)) => Known { in_a: Some(word), ..known },
        Insn::Load(Register::A, _) | Insn::Compute(..) | Insn::Negate => {
            Known { in_a: None, ..known }
        }
        Insn::Branch { test: Test::Equal, operand: Operand::Constant(arch), .. }
            if is_taken && known.in_a == Some(Word::ARCH) =>
        {
            Known { arch: Some(arch), ..known }
        }
        _ => known,
    }
}

fn note(known: Known, insn: Insn) -> Option<&'static str> {
    let Insn::Branch { test, operand: Operand::Constant(k), .. } = insn else { return None };
    match (known.in_a?, test) {
        (_, Test::AnyBit) => None,
        (Word::ARCH, _) => Abi::of(k, 0).map(Abi::name),
        (Word::NUMBER, _) => Call { arch: known.arch?, number: k, ..Call::default() }.name(),
        _ => None,
    }
}

/// The mnemonics are those of the kernel's `bpf_asm`.
fn text(pc: usize, insn: Insn) -> String {
    let suffix = |register| if register == Register::X { "x" } else { "" };
    let shown = |operand| match operand {
        Operand::Constant(k) => format!("#{}", Number(k.into())),
        Operand::X => "x".to_owned(),
    };
    let target = |skip: u32| pc + 1 + skip as usize;
    match insn {
        Insn::Load(Register::A, Source::Other) => "txa".to_owned(),
        Insn::Load(Register::X, Source::Other) => "tax".to_owned(),
        Insn::Load(to, Source::Constant(k)) => {
            format!("ld{} {}", suffix(to), shown(Operand::Constant(k)))
        }
        Insn::Load(to, Source::Word(word)) => format!("ld{} {word}", suffix(to)),
        Insn::Load(to, Source::Scratch(slot)) => format!("ld{} M[{slot}]", suffix(to)),
        Insn::Load(to, Source::Length) => format!("ld{} len", suffix(to)),
        Insn::Store(from, slot) => format!("st{} M[{slot}]", suffix(from)),
        Insn::Compute(operation, operand) => {
            format!("{} {}", operation_name(operation), shown(operand))
        }
        Insn::Negate => "neg".to_owned(),
        Insn::Jump(skip) => format!("ja {}", target(skip)),
        Insn::Branch { test, operand, yes, no } => {
            let name = match test {
                Test::Equal => "jeq",
                Test::Above => "jgt",
                Test::AtLeast => "jge",
                Test::AnyBit => "jset",
            };
            format!("{name} {}, {}, {}", shown(operand), target(yes.into()), target(no.into()))
        }
        // The data of ALLOW means nothing, but it keeps a call out of the cache.
        Insn::Return(value) if Verdict::new(value).value() != value => {
            format!("ret ALLOW({})", value as u16)
        }
        Insn::Return(value) => format!("ret {}", Verdict::new(value)),
        Insn::ReturnA => "ret a".to_owned(),
    }
}

fn operation_name(operation: Operation) -> &'static str {
    match operation {
        Operation::Add => "add",
        Operation::Sub => "sub",
        Operation::Mul => "mul",
        Operation::Div => "div",
        Operation::Or => "or",
        Operation::And => "and",
        Operation::Lsh => "lsh",
        Operation::Rsh => "rsh",
        Operation::Xor => "xor",
    }
}
