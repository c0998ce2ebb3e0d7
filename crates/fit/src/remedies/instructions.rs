//! Spells instructions that the target lacks with ones that it has.
//!
//! ```text
//! r1 = *(s8 *)(r2 + 0)                       r1 = *(u8 *)(r2 + 0); r1 <<= 56; r1 s>>= 56
//! r1 = bswap32 r1                       ->   r1 = be32 r1
//! r1 = atomic_fetch_add(r2 + 0, r1)          lock *(u64 *)(r2 + 0) += r1, if nothing reads r1
//! ```

use ebpf_ir::series::Ability;
use ebpf_ir::{
    AluOp, AtomicOp, Control, Endian, FuncId, KernelVersion, Op, Operand, ProgramType, Reg,
    SwapOrder, Target, Terminator, Width,
};

use super::loops::{SAFE_MAY_GOTO_ROUNDS, may_goto_rounds};
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Settings;
use crate::edit::Edit;
use crate::truth::{Analysis, Location, Meaning, Point, Truth};
use crate::writer::Writer;

const FETCHING_ATOMICS: KernelVersion = KernelVersion::new(5, 12);

pub(super) fn run(
    attempt: &Attempt,
    analysis: &Analysis,
    settings: &Settings,
    program: FuncId,
) -> Option<Attempt> {
    let (target, mut mended) = (settings.target, None::<Attempt>);
    for id in attempt.object.reachable_functions(program) {
        let slots = &attempt.object.functions[id].code.slots;
        let long_jump = slots
            .iter()
            .find(|slot| Control::decode(slot) == Some(Control::LongGoto))
            .filter(|_| !target.has(Ability::IsaV4));
        let has_may_goto =
            !target.has(Ability::MayGoto) && slots.iter().any(|slot| slot.raw.is_may_goto());
        let has_new_op =
            slots.iter().filter_map(|slot| Op::decode(&[*slot])).any(|op| may_be_new(&op, target));
        let Some(truth) = (long_jump.is_some() || has_may_goto || has_new_op)
            .then(|| analysis.truth(id))
            .flatten()
        else {
            continue;
        };
        let (mut edit, mut steps) = (Edit::new(&truth), Vec::new());
        if let Some(slot) = long_jump {
            edit.cfg.long_jumps = false;
            steps.push(Step::new(slot.line, "far jumps are relayed", Cost::Instructions(1)));
        }
        for (block, own) in truth.cfg.blocks() {
            for (index, insn) in
                own.insns.iter().enumerate().filter(|it| may_be_new(&it.1.op, target))
            {
                let point = Point { block, index };
                let Some(what) = describe(&truth, point, insn.op) else { continue };
                let added =
                    edit.replace(point, |writer| respell(writer, insn.op, attempt.object.endian))?;
                steps.push(Step::new(insn.line, what, Cost::Instructions(added)));
            }
        }
        if has_may_goto
            && may_goto_rounds(&truth).is_some_and(|rounds| rounds <= SAFE_MAY_GOTO_ROUNDS)
        {
            for (block, own) in truth.cfg.blocks() {
                let Terminator::MayGoto { next, .. } = own.terminator else { continue };
                let last = edit.last(block);
                edit.cfg[last].terminator = Terminator::Jump(next);
                steps.push(Step::new(
                    own.terminator_line,
                    "a `may_goto` goes, as its loop ends long before it would",
                    Cost::Instructions(0),
                ));
            }
        }
        if !steps.is_empty() {
            mended.get_or_insert_with(|| attempt.clone()).apply(edit, steps)?;
        }
    }
    mended
}

fn may_be_new(op: &Op, target: Target) -> bool {
    match *op {
        Op::Load { signed: true, .. }
        | Op::SignExtend { .. }
        | Op::Swap { order: SwapOrder::Reverse, .. }
        | Op::Alu { op: AluOp::SignedDiv | AluOp::SignedMod, .. } => !target.has(Ability::IsaV4),
        Op::Store { to, src: Operand::Imm(_), .. } => {
            to.base != Reg::R10 && !target.has(Ability::ContextImmediates)
        }
        Op::Atomic { op: AtomicOp::FetchAdd, .. } => target.kernel < FETCHING_ATOMICS,
        _ => false,
    }
}

/// What is done about an instruction, if anything is.
fn describe(truth: &Truth, point: Point, op: Op) -> Option<&'static str> {
    match op {
        Op::Store { to, .. } => {
            let (base, _) = truth.atoms.split_any(truth.at(point)?.reg(to.base)?)?;
            let is_context = match *truth.atoms.meaning(base) {
                Meaning::Made { at: None, location: Location::Reg(reg), .. } => {
                    is_declared_context(truth, reg) == Some(true)
                }
                ref meaning => *meaning == Meaning::Context,
            };
            is_context.then_some("a constant goes to the context by way of a register")
        }
        Op::Atomic { src, .. } => (!truth.live(point.next()).contains(src))
            .then_some("an atomic add no longer fetches what nothing reads"),
        Op::Swap { .. } => Some("a byte swap is spelled as before ISA v4"),
        Op::Alu { .. } => Some("a signed division is made of an unsigned one"),
        _ => Some("a sign is extended by shifts"),
    }
}

/// Whether the function's prototype makes an argument the context.
fn is_declared_context(truth: &Truth, reg: Reg) -> Option<bool> {
    let (object, btf) = (truth.surroundings().0, truth.surroundings().0.btf.as_ref()?);
    let parameter = btf.signature(object.functions[truth.id].btf?)?.1.get(reg.index() - 1)?;
    Some(ProgramType::with_context(&btf.name(btf.resolve(btf.pointee(parameter.ty)?))).is_some())
}

fn respell(writer: &mut Writer, op: Op, endian: Endian) -> Option<()> {
    let extend = |width: Width, dst, bits: u32| {
        [AluOp::Lsh, AluOp::Arsh].map(|op| Op::Alu {
            op,
            width,
            dst,
            src: ((width.bits() - bits) as i32).into(),
        })
    };
    match op {
        Op::Load { size, dst, from, .. } => writer.ops(
            [Op::load(size, dst, from)].into_iter().chain(extend(Width::W64, dst, size.bits())),
        ),
        Op::SignExtend { width, from, dst, src } => {
            writer.ops((dst != src).then(|| Op::mov(dst, src)).into_iter().chain(extend(
                width,
                dst,
                from.bits(),
            )));
        }
        Op::Swap { size, dst, .. } => {
            writer.ops([Op::Swap {
                order: if endian == Endian::Little { SwapOrder::Big } else { SwapOrder::Little },
                size,
                dst,
            }]);
        }
        Op::Store { size, to, src } => {
            let value = writer.scratch();
            writer.ops([Op::mov(value, src), Op::store(size, to, value)]);
        }
        Op::Atomic { size, at, src, .. } => {
            writer.ops([Op::Atomic { op: AtomicOp::Add, size, at, src }])
        }
        Op::Alu { op, width, dst, src } => divide(writer, op == AluOp::SignedDiv, width, dst, src),
        _ => return None,
    }
    Some(())
}

/// Divides the magnitudes, and gives the result its sign. That is also right for zero and for the least number.
fn divide(writer: &mut Writer, is_quotient: bool, width: Width, dst: Reg, src: Operand) {
    let alu = |op, dst, src: Operand| Op::Alu { op, width, dst, src };
    let sign_of = |sign, reg: Reg| {
        [
            alu(AluOp::Mov, sign, reg.into()),
            alu(AluOp::Arsh, sign, (width.bits() as i32 - 1).into()),
        ]
    };
    let negate_by =
        |reg, sign: Reg| [alu(AluOp::Xor, reg, sign.into()), alu(AluOp::Sub, reg, sign.into())];
    let (sign, unsigned) = (writer.scratch(), if is_quotient { AluOp::Div } else { AluOp::Mod });
    if let Operand::Imm(1..) = src {
        writer.ops(
            sign_of(sign, dst)
                .into_iter()
                .chain(negate_by(dst, sign))
                .chain([alu(unsigned, dst, src)]),
        );
    } else {
        let (divisor, other_sign) = (writer.scratch(), writer.scratch());
        writer.ops([alu(AluOp::Mov, divisor, src)]);
        writer.ops(
            [
                sign_of(other_sign, divisor),
                negate_by(divisor, other_sign),
                sign_of(sign, dst),
                negate_by(dst, sign),
            ]
            .concat(),
        );
        writer.ops([alu(unsigned, dst, divisor.into())]);
        writer.ops(is_quotient.then(|| alu(AluOp::Xor, sign, other_sign.into())));
    }
    writer.ops(negate_by(dst, sign));
}
