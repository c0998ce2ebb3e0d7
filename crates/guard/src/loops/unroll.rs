//! Repeats the body of a short loop, so that one cancellation point serves several rounds.
//!
//! A point is about ten machine instructions, which is as much as a walk along a list takes.

use std::collections::HashMap;

use ebpf_ir::{Block, BlockId, Cfg, Entity, Loop, Op, Order, Size, Terminator};

use super::rounds::Loops;
use crate::places::Places;

/// The most instructions that a loop may have afterwards, and the most rounds.
const MAX_INSNS: usize = 48;
pub(crate) const MAX_ROUNDS: usize = 4;

/// Unrolls the loops that are not known to end. Returns how many rounds each now takes at once, by header.
pub(crate) fn unroll(cfg: &mut Cfg, order: &Order, loops: &Loops) -> HashMap<BlockId, usize> {
    let predecessors = order.predecessors(cfg);
    let is_simple = |shape: &Loop| {
        let is_plain = |&block: &BlockId| {
            !order.is_loop_header(block)
                && predecessors[block.index()].iter().all(|&from| shape.contains(from))
        };
        // A call costs more than a point, and a loop with an atomic operation seldom goes round.
        shape.blocks[1..].iter().all(is_plain)
            && shape.ops(cfg).all(|op| op.pure_result().is_some() || matches!(op, Op::Store { .. }))
            && shape
                .blocks
                .iter()
                .all(|&it| !matches!(cfg[it].terminator, Terminator::MayGoto { .. }))
    };
    let chosen = loops.0.iter().filter(|(shape, rounds)| {
        rounds.is_none() && is_simple(shape) && !stores_its_result(cfg, shape)
    });
    let factor =
        |shape: &Loop| (MAX_INSNS / (shape.ops(cfg).count() + shape.blocks.len())).min(MAX_ROUNDS);
    let chosen =
        Vec::from_iter(chosen.map(|(shape, _)| (shape, factor(shape))).filter(|it| it.1 > 1));
    chosen.iter().for_each(|&(shape, rounds)| repeat(cfg, shape, rounds));
    chosen.into_iter().map(|(shape, rounds)| (shape.header, rounds)).collect()
}

/// Linux 6.12 tells apart the ways in which results on the stack equal each other, as on
/// a skip list's path. More ways out of each loop then multiply its work.
fn stores_its_result(cfg: &Cfg, shape: &Loop) -> bool {
    let written = shape.ops(cfg).fold(Places::EMPTY, |all, op| all | op.defs());
    let exits = shape.blocks.iter().flat_map(|&block| cfg[block].terminator.successors());
    exits.filter(|&to| !shape.contains(to)).any(|exit| {
        let mut results = written;
        cfg[exit].insns.iter().any(|insn| {
            let (from, to) = Places::flow_of(&insn.op);
            results.set(to, from.overlaps(results));
            matches!(insn.op, Op::Store { size: Size::B8, .. }) && from.overlaps(results)
        })
    })
}

fn repeat(cfg: &mut Cfg, shape: &Loop, rounds: usize) {
    let template =
        Vec::from_iter(shape.blocks.iter().map(|&id| Block { label: None, ..cfg[id].clone() }));
    let mut copies = vec![shape.blocks.clone()];
    copies.extend(
        (1..rounds)
            .map(|_| Vec::from_iter(template.iter().map(|block| cfg.add_block(block.clone())))),
    );
    let all = copies.concat();
    for (position, &id) in all.iter().enumerate() {
        let (round, terminator) = (position / template.len(), &mut cfg[id].terminator);
        terminator.retarget(|to| match shape.blocks.iter().position(|&block| block == to) {
            Some(0) => copies[(round + 1) % rounds][0],
            Some(index) => copies[round][index],
            None => to,
        });
        // Each round falls into the next.
        if let Terminator::Branch { condition, taken, next } = *terminator
            && let Some(condition) =
                condition.negated().filter(|_| all.get(position + 1) == Some(&taken))
        {
            *terminator = Terminator::Branch { condition, taken: next, next: taken };
        }
    }
    let first = cfg.layout.iter().position(|&block| shape.contains(block)).unwrap_or(0);
    cfg.layout.retain(|&block| !shape.contains(block));
    cfg.layout.splice(first..first, all);
}
