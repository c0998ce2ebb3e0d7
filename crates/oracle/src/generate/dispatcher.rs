//! The program that a chain stands for.

use super::declarations::PROGRAM;
use crate::image::{Context, Program};
use crate::isa::Operand::{Imm, Reg};
use crate::isa::{Alu, Cond, Op};

const XDP_PASS: i32 = 2;
/// The verdicts at which classic tc stops.
const TC_FINAL: [i32; 5] = [0, 2, 4, 7, 8];

/// Calls each member as a subprogram. XDP members go on after their own `continues`; tc has one rule.
pub fn dispatcher(members: &[Program], continues: &[Vec<i32>]) -> Program {
    let context = members[0].context;
    let mov = |dst, src| Op::Alu { op: Alu::Mov, wide: true, dst, src };
    let (mut code, mut calls) = (vec![mov(6, Reg(1))], Vec::new());
    for continues in continues {
        calls.push(code.len() + 1);
        code.extend([mov(1, Reg(6)), Op::Call(0)]);
        let listed = if context == Context::Xdp { &continues[..] } else { &TC_FINAL };
        let target = code.len() + listed.len() + 1;
        let test = |&verdict| Op::Branch {
            cond: Cond::Eq,
            wide: false,
            left: 0,
            right: Imm(verdict),
            target,
        };
        code.extend(listed.iter().map(test));
        code.extend((context != Context::Xdp).then_some(Op::Goto(target + 1)));
        code.push(Op::Exit);
    }
    // tc treats the last verdict as it treats the chain's.
    code.extend((context == Context::Xdp).then_some(mov(0, Imm(XDP_PASS))));
    code.push(Op::Exit);
    for (member, call) in members.iter().zip(calls) {
        let start = code.len();
        code[call] = Op::Call(start);
        code.extend(&member.code);
        code[start..].iter_mut().filter_map(Op::target_mut).for_each(|target| *target += start);
    }
    Program { name: PROGRAM.into(), context, code }
}
