//! The validator must prove what is plainly right, and never what the interpreter shows wrong.

use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, Recipe, inputs, object};
use ebpf_opt_oracle::image::Image;
use ebpf_opt_oracle::isa::{Alu, Cond, Op, Operand, Order, listing};
use ebpf_opt_oracle::smt::Verdict;
use ebpf_opt_oracle::validate::unproved_change;
use fastrand::Rng;

/// The verdict on the entry functions of two images.
pub fn verdict(before: &Image, after: &Image) -> Verdict {
    let unproved = unproved_change(&object(before), &object(after), false).unwrap();
    unproved.map_or(Verdict::Proved, |it| {
        if it.is_refuted { Verdict::Refuted } else { Verdict::Undecided }
    })
}

/// A slip of the kind that a wrong rewrite makes.
fn mutate(op: &mut Op, rng: &mut Rng) {
    match (op, rng.u8(..3)) {
        (Op::Alu { wide, .. } | Op::Branch { wide, .. }, 0) => *wide = !*wide,
        (Op::Alu { op, .. }, 1) => {
            *op = rng.choice([Alu::Add, Alu::Or, Alu::Xor, Alu::And, Alu::Mov, Alu::Mul]).unwrap();
        }
        (Op::Branch { cond, .. }, 1) => {
            *cond = rng
                .choice([Cond::Gt, Cond::Ge, Cond::Sgt, Cond::Slt, Cond::Ne, Cond::Set])
                .unwrap();
        }
        (Op::Alu { op: Alu::Neg, .. }, _) => {}
        (Op::Alu { src, .. } | Op::Branch { right: src, .. }, _) | (Op::Store { src, .. }, 0) => {
            *src = match *src {
                Operand::Imm(imm) => Operand::Imm(imm ^ 1 << rng.u8(..5)),
                Operand::Reg(_) => Operand::Reg(rng.u8(..10)),
            }
        }
        (Op::Load { from: at, .. } | Op::Store { to: at, .. }, 1) => at.size = at.size.div_ceil(2),
        (Op::Load { from: at, .. } | Op::Store { to: at, .. }, _) => {
            at.offset ^= i16::from(at.size)
        }
        (Op::Swap { bits, .. }, _) => *bits = 16 << rng.u8(..3),
        _ => {}
    }
}

#[test]
fn a_mutant_that_behaves_differently_is_never_proved() {
    let Some(_) = crate::solver() else { return };
    let mut caught = 0;
    for number in 0..120 {
        let mut recipe = Recipe::numbered(number);
        recipe.steps.truncate(4);
        let image = recipe.image(if number % 4 == 0 { Order::Big } else { Order::Little });
        let mut padded = image.clone();
        padded.programs[0]
            .code
            .iter_mut()
            .filter_map(Op::target_mut)
            .for_each(|target| *target += 1);
        padded.programs[0].code.insert(0, Op::Goto(1));
        assert_eq!(verdict(&image, &padded), Verdict::Proved, "{number}");
        let (mut mutant, mut rng) = (image.clone(), Rng::with_seed(number));
        let code = &mut mutant.programs[0].code;
        let callees =
            code.iter().filter_map(|op| if let Op::Call(at) = op { Some(*at) } else { None });
        let at = rng.usize(..callees.min().unwrap_or(code.len()));
        mutate(&mut code[at], &mut rng);
        let differs = inputs(&image, number).take(8).any(|input| {
            let [a, b] =
                [&image, &mutant].map(|image| Behaviour::interpreted(image, PROGRAM, &input));
            b.is_ok() && a != b
        });
        if differs {
            let (code, slip) = (&image.programs[0].code, mutant.programs[0].code[at]);
            let verdict = verdict(&image, &mutant);
            assert_ne!(
                verdict,
                Verdict::Proved,
                "{number}: {} became {slip}\n{}",
                code[at],
                listing(code)
            );
            caught += 1;
        }
    }
    assert!(caught > 8, "only {caught} mutants behaved differently");
}
