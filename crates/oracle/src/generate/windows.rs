//! Every short run of arithmetic over a small alphabet, between loads and stores that decide which
//! bits are known going in and which matter coming out.

use super::declarations::{DATA, RESULTS};
use crate::isa::Alu::{self, *};
use crate::isa::Operand::{self, Imm, Reg};
use crate::isa::{Access, Cond, Op, Order, Wide, width};

const OPERATORS: [Alu; 13] =
    [Add, Sub, Mul, Div, Mod, SignedDiv, SignedMod, Or, And, Xor, Lsh, Rsh, Arsh];
const CONDITIONS: [Cond; 11] = {
    use Cond::*;
    [Eq, Ne, Gt, Ge, Lt, Le, Sgt, Sge, Slt, Sle, Set]
};
const IMMEDIATES: [i32; 12] =
    [0, 1, 2, 3, 8, 0xff, 0x100, 0xffff, -1, -0x1_0000, i32::MAX, i32::MIN];
const CONSTANTS: [u64; 12] = [
    0,
    1,
    8,
    32,
    64,
    0x8000_0000,
    0xffff_0000,
    0xffff_ff00,
    0xffff_ffff,
    1 << 32,
    !0xffff_ffff,
    !0,
];
/// The bytes loaded into each input register, and stored from the result.
const SIZES: [(u8, u8); 5] = [(8, 8), (4, 8), (1, 8), (8, 4), (8, 1)];

fn alu(op: Alu, wide: bool, dst: u8, src: Operand) -> Op {
    Op::Alu { op, wide, dst, src }
}

fn both_widths<T: IntoIterator<Item = Op>>(ops: impl Fn(bool) -> T) -> Vec<Op> {
    [true, false].into_iter().flat_map(ops).collect()
}

fn shifts(counts: impl Iterator<Item = i32> + Clone) -> Vec<Op> {
    both_widths(|wide| {
        let counts = counts.clone().filter(move |&count| count < width(wide) as i32);
        counts.flat_map(move |count| [Lsh, Rsh, Arsh].map(|op| alu(op, wide, 1, Imm(count))))
    })
}

/// Operations on `r1`, with `r2` or `r1` itself as any second register.
fn operations(immediates: &[i32], counts: impl Iterator<Item = i32> + Clone) -> Vec<Op> {
    let mut ops = shifts(counts);
    for op in OPERATORS.into_iter().chain([Mov]) {
        let divides = matches!(op, Div | Mod | SignedDiv | SignedMod);
        let is_legal = |imm: &i32| !(matches!(op, Lsh | Rsh | Arsh) || divides && *imm == 0);
        let operands = immediates.iter().copied().filter(is_legal).map(Imm).chain([Reg(1), Reg(2)]);
        ops.extend(both_widths(|wide| operands.clone().map(move |src| alu(op, wide, 1, src))));
    }
    ops.extend(both_widths(|wide| [alu(Neg, wide, 1, Imm(0)), alu(MovSigned(8), wide, 1, Reg(1))]));
    let swaps = |bits| {
        [Some(Order::Big), Some(Order::Little), None].map(|to| Op::Swap { to, bits, dst: 1 })
    };
    ops.extend([16, 32, 64].into_iter().flat_map(swaps));
    ops
}

/// Stands for the target of a branch whose window holds the instruction to skip.
const OVER_NEXT: usize = 1;

/// Branches over a store. It is added, and the target set, when the window is framed.
fn branches(operands: &[Operand]) -> Vec<Op> {
    both_widths(|wide| {
        let on = move |&right| {
            CONDITIONS.map(|cond| Op::Branch { cond, wide, left: 1, right, target: 0 })
        };
        operands.iter().flat_map(on)
    })
}

/// Sets `r3` to one of two constants, by a test of `r2`.
fn choices() -> Vec<Vec<Op>> {
    let test =
        Op::Branch { cond: Cond::Gt, wide: true, left: 2, right: Imm(0x7f), target: OVER_NEXT };
    let pairs = [[0, 8], [8, 0], [1, 32], [-1, 0xff], [0, i32::MIN]];
    let choice = |(wide, values): (bool, [i32; 2])| {
        let [first, second] = values.map(|imm| alu(Mov, wide, 3, Imm(imm)));
        vec![first, test, second]
    };
    [true, false].into_iter().flat_map(|wide| pairs.map(|pair| (wide, pair))).map(choice).collect()
}

/// Each way to follow one of `firsts` with one of `seconds`.
fn sequences(firsts: &[Vec<Op>], seconds: &[Op]) -> Vec<Vec<Op>> {
    let extend =
        |first: &Vec<Op>| seconds.iter().map(|&op| [first, &[op][..]].concat()).collect::<Vec<_>>();
    firsts.iter().flat_map(extend).collect()
}

fn framed(window: &[Op], (loaded, stored): (u8, u8)) -> Vec<Op> {
    let mut code = vec![Op::LoadWide { dst: 6, value: Wide::MapValue(DATA, 0) }];
    for dst in [1, 2] {
        let from = Access { base: 6, offset: i16::from(dst) * 8, size: loaded };
        code.push(Op::Load { dst, from, signed: false });
    }
    code.push(Op::LoadWide { dst: 7, value: Wide::MapValue(RESULTS, 0) });
    let result = |offset| Op::Store { to: Access { base: 7, offset, size: stored }, src: Reg(1) };
    for &(mut op) in window {
        let after = code.len() + 2;
        let target = op.target_mut().map(|target| std::mem::replace(target, after));
        code.push(op);
        code.extend(target.filter(|&target| target != OVER_NEXT).map(|_| result(16)));
    }
    code.extend([result(0), alu(Mov, true, 0, Imm(0)), Op::Exit]);
    code
}

/// Whole programs, always in the same order.
pub fn windows() -> impl Iterator<Item = Vec<Op>> {
    let start = [Vec::new()];
    let few = operations(&[1, 0xff, -1], [8, 16, 32, 56].into_iter());
    let every_shift = shifts(0..64);
    let constants = |dst| {
        let wide = CONSTANTS.map(|value| Op::LoadWide { dst, value: Wide::Number(value) });
        let short =
            both_widths(|wide| [0, 8, -1, i32::MIN].map(|imm| alu(Mov, wide, dst, Imm(imm))));
        sequences(&start, &[&wide[..], &short].concat())
    };
    let with_register = both_widths(|wide| OPERATORS.map(|op| alu(op, wide, 1, Reg(2))));
    let masked = sequences(&constants(2), &both_widths(|wide| [alu(And, wide, 1, Reg(2))]));
    let shifted_left = [8, 16, 32, 48].map(|count| vec![alu(Lsh, true, 1, Imm(count))]);
    let extended =
        [Rsh, Arsh].map(|op| vec![alu(Lsh, true, 1, Imm(32)), alu(op, true, 1, Imm(32))]);
    let tests = branches(&[Imm(0), Imm(0xff), Imm(-1), Reg(2)]);
    let on_choice = |dst, src| both_widths(|wide| OPERATORS.map(|op| alu(op, wide, dst, src)));
    let into_choice = sequences(&choices(), &[on_choice(3, Reg(1)), on_choice(3, Imm(3))].concat());
    let families = [
        sequences(&start, &operations(&IMMEDIATES, 0..64)),
        sequences(&sequences(&start, &few), &few),
        sequences(&shifted_left, &every_shift),
        sequences(&[constants(1), constants(2)].concat(), &with_register),
        sequences(&masked, &shifts([1, 8, 16, 31, 32].into_iter())),
        sequences(&extended, &[&few[..], &tests].concat()),
        sequences(&[constants(1), constants(2)].concat(), &branches(&[Reg(2)])),
        sequences(
            &sequences(&start, &both_widths(|wide| [8, 0xff].map(|m| alu(And, wide, 1, Imm(m))))),
            &tests,
        ),
        sequences(&sequences(&start, &branches(&[Imm(0xff)])), &[&few[..], &tests].concat()),
        sequences(&choices(), &on_choice(1, Reg(3))),
        sequences(&into_choice, &[alu(Mov, true, 1, Reg(3))]),
    ];
    families.into_iter().flatten().flat_map(|window| SIZES.map(|sizes| framed(&window, sizes)))
}
