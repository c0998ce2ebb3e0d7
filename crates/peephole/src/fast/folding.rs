//! Whether the result of `bpf_csum_diff` matters only modulo 0xffff.
//!
//! It is followed along each path, through registers and the stack, until it is folded or dead.

use std::collections::HashSet;

use ebpf_ir::analysis::{Needs, Span};
use ebpf_ir::helpers::{CSUM_DIFF, L3_CSUM_REPLACE, L4_CSUM_REPLACE};
use ebpf_ir::{AluOp, Callee, Op, Operand, Reg, Relation, Size, Terminator, Width};

use super::scene::{Call, Position, Scene};

/// How many instructions are followed.
const MAX_STEPS: usize = 5000;

/// What has become of the sum. The number counts its folds so far, which are at most one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Sum(u8),
    /// Its low 16 bits.
    Low(u8),
    /// The rest.
    High(u8),
    /// The sum, in the upper half.
    Raised,
    /// The sum, under an upper half that depends on it.
    Extended,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Holders {
    regs: [Option<Form>; Reg::COUNT],
    /// The first byte and the end of each spill.
    spills: Vec<(u16, u16, Form)>,
}

pub(super) fn is_only_folded(scene: &Scene, call: &Call) -> bool {
    let mut first = Holders::default();
    first.regs[0] = Some(Form::Sum(0));
    let (mut pending, mut seen) = (vec![(call.at.0, call.at.1 + 1, first)], HashSet::new());
    let mut steps = 0;
    while let Some((block, start, mut holders)) = pending.pop() {
        steps += scene.cfg[block].insns.len() - start + 1;
        let mut indices = start..scene.cfg[block].insns.len();
        if steps > MAX_STEPS
            || !indices.all(|index| holders.step(scene, (block, index)).is_some())
            || !holders.allows(scene.cfg[block].terminator)
        {
            return false;
        }
        for next in scene.cfg[block].terminator.successors() {
            let live = holders.live(scene.liveness.before(next));
            if live != Holders::default() && seen.insert((next, live.clone())) {
                pending.push((next, 0, live));
            }
        }
    }
    true
}

impl Holders {
    fn of(&self, reg: Reg) -> Option<Form> {
        self.regs[reg.index()]
    }

    fn live(&self, needs: &Needs) -> Holders {
        let mut live = self.clone();
        live.regs = Reg::ALL.map(|reg| self.of(reg).filter(|_| needs.regs.contains(reg)));
        live.spills.retain(|&(start, end, _)| needs.reads(Span { start, end }));
        live
    }

    fn allows(&self, terminator: Terminator) -> bool {
        use Relation::*;
        // No sum is an error.
        let tests_for_error = matches!(terminator, Terminator::Branch { condition, .. }
        if condition.width == Width::W64
            && self.of(condition.left) == Some(Form::Sum(0))
            && matches!(
                (condition.relation, condition.right.imm()),
                (SignedLt | SignedGe, Some(0)) | (SignedGt | SignedLe, Some(-1))
            ));
        tests_for_error || terminator.uses().iter().all(|reg| self.of(reg).is_none())
    }

    /// Moves past an instruction, unless it can tell the forms of the sum apart.
    fn step(&mut self, scene: &Scene, at: Position) -> Option<()> {
        let (op, frame) = (scene.cfg[at.0].insns[at.1].op, scene.notes.of(at.0)[at.1].frame);
        let is_read =
            |spill: &&(u16, u16, Form)| frame.reads.overlaps(Span { start: spill.0, end: spill.1 });
        let filled = self.spills.iter().find(is_read).copied();
        let (mut excused, mut spill) = (None, None);
        let result = match (op, filled) {
            (Op::Load { size, signed: false, .. }, Some((start, end, form))) => {
                let is_whole = frame.exact && frame.reads.start == start && frame.reads.end <= end;
                Some(is_whole.then(|| resized(form, size))??)
            }
            (_, Some(_)) => return None,
            (Op::Store { size, to, src: Operand::Reg(src) }, _)
                if src != to.base && frame.exact =>
            {
                excused = Some(src);
                spill = self.of(src).map(|form| resized(form, size).ok_or(())).transpose().ok()?;
                None
            }
            (Op::Alu { .. }, _) if op.uses().iter().any(|reg| self.of(reg).is_some()) => {
                let result = self.compute(scene, at, op)?;
                op.defs().iter().for_each(|reg| self.regs[reg.index()] = result);
                return Some(());
            }
            (Op::Call { callee: Callee::Helper(helper), .. }, _) => {
                excused = sum_argument(scene, at, helper)
                    .filter(|&reg| matches!(self.of(reg), Some(Form::Sum(_) | Form::Extended)));
                excused.filter(|_| helper == CSUM_DIFF).map(|_| Form::Sum(0))
            }
            _ => None,
        };
        op.uses().iter().all(|reg| Some(reg) == excused || self.of(reg).is_none()).then_some(())?;
        let written = frame.writes;
        let is_covered = |start, end| frame.exact && written.start <= start && end <= written.end;
        self.spills.retain(|&(start, end, _)| !is_covered(start, end));
        let is_hit = |&(start, end, _): &(u16, u16, Form)| written.overlaps(Span { start, end });
        // A part of it may be left, which a later load would take for the whole.
        (!self.spills.iter().any(is_hit)).then_some(())?;
        self.spills.extend(spill.map(|form| (written.start, written.end, form)));
        op.defs().iter().for_each(|reg| self.regs[reg.index()] = None);
        let dst = if let Op::Load { dst, .. } = op { dst } else { Reg::R0 };
        self.regs[dst.index()] = result.or(self.of(dst));
        Some(())
    }

    /// What arithmetic makes of the sum: `Some(None)` once it is folded.
    fn compute(&self, scene: &Scene, at: Position, op: Op) -> Option<Option<Form>> {
        use Form::*;
        let Op::Alu { op, width, dst, src } = op else { return None };
        let (other, is_wide) = (src.reg().and_then(|reg| self.of(reg)), width == Width::W64);
        let size = if is_wide { Size::B8 } else { Size::B4 };
        let own = self.of(dst).and_then(|form| resized(form, size));
        Some(Some(match (op, own, other, src.imm()) {
            (AluOp::Mov, _, Some(form), _) => resized(form, size)?,
            (AluOp::And, Some(Sum(folds)), _, Some(0xffff)) => Low(folds),
            (AluOp::And, Some(Extended), _, Some(0xffff)) => Low(0),
            (AluOp::Rsh, Some(Sum(folds)), _, Some(16)) => High(folds),
            (AluOp::Lsh, Some(Sum(0) | Extended), _, Some(32)) if is_wide => Raised,
            (AluOp::Rsh, Some(Raised), _, Some(32)) => Sum(0),
            (AluOp::Rsh, Some(Raised), _, Some(48)) => High(0),
            (AluOp::Arsh, Some(Raised), _, Some(32)) => Extended,
            (AluOp::Add, Some(a), Some(b), _) => match (a, b) {
                (Low(0), High(0)) | (High(0), Low(0)) => Sum(1),
                (Low(1), High(1)) | (High(1), Low(1)) => return Some(None),
                (Sum(1), High(1)) | (High(1), Sum(1)) => {
                    let (_, needs) = scene.needs_backwards(at.0).find(|it| it.0 == at.1)?;
                    return (needs.bits(dst) >> 16 == 0).then_some(None);
                }
                _ => return None,
            },
            _ => return None,
        }))
    }
}

/// What is left of a form in its low `size` bytes.
fn resized(form: Form, size: Size) -> Option<Form> {
    match (form, size) {
        (_, Size::B8) => Some(form),
        (Form::Extended, Size::B4) => Some(Form::Sum(0)),
        (Form::Sum(_) | Form::Low(_) | Form::High(_), Size::B4) => Some(form),
        _ => None,
    }
}

/// The argument that a helper adds to a checksum as 32 bits.
fn sum_argument(scene: &Scene, at: Position, helper: i32) -> Option<Reg> {
    const HALF_WORD_FIELD: u64 = 2;
    match helper {
        CSUM_DIFF => Some(Reg::R5),
        L3_CSUM_REPLACE | L4_CSUM_REPLACE => {
            let flags = scene.call_at(at)?.state[Reg::R5];
            (flags.possible_ones() & HALF_WORD_FIELD == 0).then_some(Reg::R4)
        }
        _ => None,
    }
}
