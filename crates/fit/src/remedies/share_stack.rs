//! Packs a frame: objects whose lives do not overlap share their stack words, and holes are closed.
//!
//! A byte lives from where it may be written to where it may be read for the last time.

use ebpf_ir::dataflow::Domain;
use ebpf_ir::{AluOp, Insn, Offset, Op, Operand, Target};

use super::stack_objects::Objects;
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::truth::{Bytes, FrameUse, Point, Truth, Usage};

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let mut attempt = case.attempt.clone();
    for id in case.frames() {
        case.truth(id).and_then(|truth| pack(truth, case.settings.target, &mut attempt));
    }
    Vec::from_iter((attempt.steps.len() > case.attempt.steps.len()).then_some(attempt))
}

/// How many stack words the objects take once they are packed, and how far each moves up.
fn place(truth: &Truth, objects: &Objects, target: Target) -> Option<(usize, Vec<i16>)> {
    let depth = objects.words.iter().flatten().max()? + 1;
    let clashes = clashes(truth, &objects.frame, depth, target);
    let mut order = Vec::from_iter(0..objects.words.len());
    order.sort_by_key(|&object| std::cmp::Reverse(objects.words[object].len()));
    // For each new stack word, the old ones that lie there. Each object goes as high as it can.
    let (mut tenants, mut moves) = (vec![Vec::<usize>::new(); 2 * depth], vec![0; order.len()]);
    for object in order {
        let words = &objects.words[object];
        let is_free = |top: &usize| {
            words.iter().all(|&word| {
                tenants
                    .get(top + word - words[0])
                    .is_some_and(|it| it.iter().all(|&other| !clashes[word][other]))
            })
        };
        let top = (0..depth).find(is_free)?;
        words.iter().for_each(|&word| tenants[top + word - words[0]].push(word));
        moves[object] = 8 * (words[0] as i16 - top as i16);
    }
    Some((tenants.iter().rposition(|it| !it.is_empty())? + 1, moves))
}

pub(super) fn pack(truth: &Truth, target: Target, attempt: &mut Attempt) -> Option<()> {
    // Neighbours in one stack word can stay together, or be free to move apart.
    let divisions = [8, 1]
        .into_iter()
        .filter_map(|grain| Objects::new(truth, grain))
        .filter(|it| !it.has_escapes);
    let layouts = divisions.filter_map(|objects| Some((place(truth, &objects, target)?, objects)));
    let ((packed, moves), objects) = layouts.min_by_key(|it| it.0.0)?;
    let depth = objects.words.iter().flatten().max()? + 1;
    (packed < depth).then_some(())?;
    let (mut cfg, mut added) = (ebpf_ir::Cfg::clone(&truth.cfg), 0);
    for (&Point { block, index }, object) in objects.users.iter().rev() {
        let (insns, distance) = (&mut cfg[block].insns, object.map_or(0, |object| moves[object]));
        let Insn { op, line, .. } = insns[index];
        if let Some(address) = insns[index].op.address_mut() {
            // An access that no run makes must still lie within the frame.
            let offset = address.frame_offset()?;
            address.offset = Offset::Const(if object.is_some() { offset + distance } else { -8 });
        } else if distance != 0 {
            let dst = op.pure_result()?;
            match insns.get_mut(index + 1).map(|insn| &mut insn.op) {
                Some(next)
                    if let Op::Alu { src: Operand::Imm(imm), .. } = *next
                        && *next == Op::alu64(AluOp::Add, dst, imm) =>
                {
                    *next = Op::alu64(AluOp::Add, dst, imm.checked_add(distance.into())?);
                }
                _ => {
                    insns.insert(
                        index + 1,
                        Insn::new(Op::alu64(AluOp::Add, dst, i32::from(distance)), line),
                    );
                    added = 1;
                }
            }
        }
    }
    attempt.object.functions[truth.id].code = cfg.lower().ok()?;
    let what = format!(
        "objects whose lives do not overlap share the stack of `{}`: {} bytes, from {}",
        attempt.object.function_name(truth.id),
        8 * packed,
        8 * depth
    );
    attempt.steps.push(Step::new(
        truth.line(Point::start(cfg.entry())),
        what,
        Cost::Instructions(added),
    ));
    Some(())
}

/// For each two stack words, whether one is touched while the other matters.
fn clashes(truth: &Truth, frame: &FrameUse, depth: usize, target: Target) -> Vec<Vec<bool>> {
    // Without `CAP_PERFMON` the verifier refuses a read of bytes that were never written, so they stay so.
    let mut unwritten = Bytes::default();
    for access in frame.all().filter(|it| it.usage.reads() && !target.privileged) {
        let written = frame.written_before(access.point);
        (access.bytes.0..access.bytes.1)
            .filter(|&it| !written.contains(it))
            .for_each(|it| unwritten.set((it, it + 1), true));
    }
    // The verifier keeps track of its own objects after the program is done with them.
    let mut lent = Bytes::default();
    frame.all().filter(|it| it.usage == Usage::Lent).for_each(|it| lent.set(it.bytes, true));
    let mut clashes = vec![vec![false; depth]; depth];
    for &block in truth.order.blocks() {
        let steps = Vec::from_iter(frame.of(block).chunk_by(|a, b| a.point == b.point));
        let (mut written, mut live) =
            (frame.written_before(Point::start(block)), frame.live_at(truth, truth.end(block)));
        let mut written_after = Vec::new();
        written.join(&unwritten);
        for step in &steps {
            FrameUse::step(&mut written, step);
            written_after.push(written.clone());
        }

        for (step, written) in steps.iter().zip(written_after).rev() {
            let mut touched = Bytes::default();
            step.iter().for_each(|it| touched.set(it.bytes, true));
            let matters = live.and(&written);
            for word in touched.words() {
                for other in matters.words().chain(touched.words()).chain(lent.words()) {
                    (clashes[word][other], clashes[other][word]) = (true, true);
                }
            }
            FrameUse::step_back(&mut live, step);
        }
    }
    clashes
}
