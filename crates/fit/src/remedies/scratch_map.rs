//! Moves a function's largest buffer from the stack into an array with an element for each CPU.
//!
//! This is the one remedy that is not exact: a run that interrupts or preempts another on the same CPU
//! shares the buffer with it. So it is tried only where the user has asked for it.

use ebpf_ir::helpers::MAP_LOOKUP_ELEM;
use ebpf_ir::{
    Address, AluOp, Block, Builder, Callee, FuncId, Op, Operand, Reg, RegSet, Relation, Size,
    Terminator, Wide,
};

use super::share_stack::pack;
use super::stack_objects::Objects;
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::truth::{Analysis, Point, Truth, Usage};

/// A smaller object saves little more than the stack words that the lookup needs.
const LEAST_BYTES: usize = 64;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let frames = if case.settings.scratch_map { case.frames() } else { Vec::new() };
    frames.into_iter().filter_map(|id| move_buffer(case, id)).collect()
}

/// What moves.
struct Buffer {
    /// The instructions that reach it through `r10`.
    users: Vec<Point>,
    lowest: i16,
    bytes: usize,
}

/// The largest object. If pointers are lost from sight, it is the stretch of the frame around all of those,
/// as far as no other pointer reaches and none is spilled. The verifier then holds them to that.
fn buffer(truth: &Truth) -> Option<Buffer> {
    let objects = Objects::new(truth, 1)?;
    let word = |offset: i16| !offset as usize / 8;
    let mut moved =
        Vec::from_iter((0..objects.words.len()).max_by_key(|&object| objects.words[object].len()));
    if objects.has_escapes {
        let mut staying = vec![false; objects.words.len()];
        truth.visit(|point, op, state| {
            let Some((op, &Some(object))) = op.zip(objects.users.get(&point)) else { return };
            let spills_pointer = matches!(*op, Op::Store { size: Size::B8, src: Operand::Reg(src), .. } if state.reg(src).is_some_and(|it| !state.atoms.is_number(it)));
            staying[object] |= spills_pointer || op.access().is_none() && !objects.escaping.contains(&point);
        });
        let target = |&point: &Point| {
            let (dst, after) = (truth.op(point)?.pure_result()?, point.next().next());
            truth
                .at(Some(after).filter(|it| it.index <= truth.end(point.block).index)?)?
                .frame_offset(Address::new(dst, 0))
                .filter(|&it| it < 0)
                .map(word)
        };
        let targets = objects.escaping.iter().map(target).collect::<Option<Vec<_>>>()?;
        let is_free = |word: &usize| {
            objects.words.iter().zip(&staying).all(|(words, stays)| !stays || !words.contains(word))
        };
        let (first, last) = (*targets.iter().min()?, *targets.iter().max()?);
        (first..=last).all(|word| is_free(&word)).then_some(())?;
        let deepest = *objects.words.iter().flatten().max()?;
        let stretch = (0..=first).rev().take_while(is_free).last()?
            ..=(last..=deepest.max(last)).take_while(is_free).last()?;
        moved = (0..objects.words.len())
            .filter(|&object| objects.words[object].iter().any(|word| stretch.contains(word)))
            .collect();
    }
    let words =
        Vec::from_iter(moved.iter().flat_map(|&object| objects.words[object].iter().copied()));
    let (first, last) = (*words.iter().min()?, *words.iter().max()?);
    let is_lent =
        objects.frame.all().any(|it| it.usage == Usage::Lent && words.contains(&word(it.bytes.0)));
    let is_user = |(point, object): &(&Point, &Option<usize>)| {
        object.is_some_and(|it| moved.contains(&it)) || objects.escaping.contains(point)
    };
    let users = objects.users.iter().filter(is_user).map(|it| *it.0).collect();
    (!is_lent).then_some(Buffer {
        users,
        lowest: -8 - 8 * last as i16,
        bytes: 8 * (last - first + 1),
    })
}

fn move_buffer(case: &Case, id: FuncId) -> Option<Attempt> {
    let truth = case.truth(id)?;
    let Buffer { users, lowest, bytes } = buffer(truth).filter(|it| it.bytes >= LEAST_BYTES)?;
    let mut attempt = case.attempt.clone();
    let name = attempt.fresh_name(&format!("{}_scratch", attempt.object.function_name(id)));
    let (int, start) = (attempt.number_type(), Point::start(truth.cfg.entry()));
    let map = attempt.object.add_per_cpu_value(&name, int, bytes as u32)?;

    let mut edit = Edit::new(truth);
    let pointer = edit.word();
    for point in users {
        let mut op = truth.op(point)?;
        edit.replace(point, |writer| {
            let buffer = if let Op::Load { dst, .. } = op {
                dst
            } else {
                op.as_copy().map_or_else(|| writer.scratch(), |it| it.0)
            };
            writer.ops([Op::load(Size::B8, buffer, pointer)]);
            match op.address_mut() {
                Some(address) => *address = Address::new(buffer, address.frame_offset()? - lowest),
                None => writer.ops([Op::alu64(AluOp::Add, buffer, i32::from(-lowest))]),
            }
            op.visit_named_regs(|reg, _| *reg = if *reg == Reg::R10 { buffer } else { *reg });
            writer.ops((op.as_copy() != Some((buffer, buffer))).then_some(op));
            Some(())
        })?;
    }
    // The lookup comes before all else, when no callee-saved register is in use yet.
    let arguments = Vec::from_iter(
        (truth.live(start) & RegSet::ARGUMENTS)
            .iter()
            .filter(|&reg| truth.start(start.block).is_some_and(|it| it.reg(reg).is_some())),
    );
    let (dead_end, fifth) = (edit.dead_end(start)?, (arguments.len() > 4).then(|| edit.word()));
    let entry = edit.cfg.add_block(Block::new(Vec::new(), Terminator::Exit));
    edit.cfg.layout.insert(0, entry);
    let mut code = Builder::at(&mut edit.cfg, entry);
    code.line = truth.line(start);
    let saved = || arguments.iter().copied().zip(RegSet::CALLEE_SAVED.iter());
    code.ops(
        saved()
            .map(|(reg, home)| Op::mov(home, reg))
            .chain(fifth.map(|word| Op::store(Size::B8, word, Reg::R5))),
    );
    code.ops([
        Op::mov(Reg::R1, 0),
        Op::store(Size::B8, pointer, Reg::R1),
        Op::mov(Reg::R2, Reg::R10),
    ]);
    code.ops([
        Op::alu64(AluOp::Add, Reg::R2, i32::from(pointer.const_offset()?)),
        Op::Wide { dst: Reg::R1, value: Wide::Symbol { symbol: map, addend: 0 } },
    ]);
    code.ops([Op::call(Callee::Helper(MAP_LOOKUP_ELEM))]);
    code.branch(Reg::R0, Relation::Eq, 0, dead_end);
    code.ops([Op::store(Size::B8, pointer, Reg::R0)]);
    code.ops(
        saved()
            .map(|(reg, home)| Op::mov(reg, home))
            .chain(fifth.map(|word| Op::load(Size::B8, Reg::R5, word))),
    );
    code.end(Terminator::Jump(start.block));
    let what = format!(
        "a buffer of {bytes} bytes moves to the per-CPU map `{name}`, so the program must not nest or be preempted"
    );
    let added = edit.cfg.slots() - truth.cfg.slots();
    attempt.apply(edit, [Step::new(truth.line(start), what, Cost::Calls(1, added))])?;

    let unpacked = attempt.clone();
    let analysis = Analysis::new(&unpacked.object, case.judge.program, &unpacked.private);
    pack(&analysis.truth(id)?, case.settings.target, &mut attempt);
    attempt.steps.truncate(unpacked.steps.len());
    Some(attempt)
}
