//! What the remedies for loops share: which loops to try, and what they carry from round to round.

use ebpf_ir::{BlockId, Entity, FuncId, Loop, Terminator};
use ebpf_opt_walk::Fault;
use rustc_hash::FxHashMap as HashMap;

use crate::case::Case;
use crate::truth::{FrameUse, Location, Meaning, Point, Truth};

/// No kernel cuts a function short whose `may_goto`s run this often in all. Beyond it, new ones look at the clock.
pub(super) const SAFE_MAY_GOTO_ROUNDS: u64 = 0xffff;
const CANDIDATES: usize = 3;
/// A loop must take this fraction of the work.
const LEAST_SHARE: u64 = 10;

/// The loops that the verifier spends its time in. An inner one comes before the one around it, unless it has few rounds.
pub(crate) fn hot<'c>(case: &'c Case) -> Vec<(&'c Truth<'c>, &'c Loop)> {
    let (mut work, mut total) = (HashMap::<(FuncId, usize), u64>::default(), 0);
    for count in &case.profile().counts {
        total += count.processed;
        for site in count.calls.iter().chain([&count.site]) {
            *work.entry((site.function, site.slot)).or_default() += count.processed;
        }
    }
    let mut blocks = HashMap::<FuncId, Vec<u64>>::default();
    for ((id, slot), work) in work {
        let Some(truth) = case.truth(id).filter(|it| !it.loops.is_empty()) else { continue };
        let own = blocks.entry(id).or_insert_with(|| vec![0; truth.cfg.block_bound()]);
        truth.point(slot).into_iter().for_each(|point| own[point.block.index()] += work);
    }
    let mut loops = Vec::new();
    for (&id, work) in &blocks {
        let Some(truth) = case.truth(id) else { continue };
        for own in &truth.loops {
            let work: u64 = own.blocks.iter().map(|block| work[block.index()]).sum();
            let site = case.trouble.site;
            let is_culprit = id == site.function
                && truth.point(site.slot).is_some_and(|it| own.contains(it.block));
            if if case.fault() == Fault::EndlessLoop {
                is_culprit
            } else {
                work * LEAST_SHARE >= total
            } {
                let rounds = truth.rounds(own.header).unwrap_or(u64::MAX);
                loops.push((
                    std::cmp::Reverse((work * LEAST_SHARE / total.max(1) / 3, rounds)),
                    id,
                    own.header,
                    truth,
                    own,
                ));
            }
        }
    }
    loops.sort_unstable_by_key(|it| (it.0, it.1, it.2));
    loops.into_iter().map(|it| (it.3, it.4)).take(CANDIDATES).collect()
}

/// The locations that a round leaves for the next with another value.
pub(super) fn carried(truth: &Truth, frame: &FrameUse, header: BlockId) -> Vec<Location> {
    let is_live = |location| match location {
        Location::Reg(reg) => truth.live(Point::start(header)).contains(reg),
        Location::Stack(offset, size) => {
            (offset..offset + size.bytes() as i16).any(|it| frame.live(header).contains(it))
        }
    };
    let is_own = |atom| matches!(*truth.atoms.meaning(atom), Meaning::Joined { block, .. } if block == header);
    let values = truth.start(header).into_iter().flat_map(|state| state.values());
    values
        .filter(|(location, value)| {
            is_live(*location) && truth.atoms.roots(value).into_iter().any(is_own)
        })
        .map(|it| it.0)
        .collect()
}

/// How often a block can run in one call of its function.
pub(super) fn runs(truth: &Truth, block: BlockId) -> Option<u64> {
    let mut around = truth.loops.iter().filter(|it| it.contains(block));
    around.try_fold(1u64, |product, own| product.checked_mul(truth.rounds(own.header)?))
}

/// How often the `may_goto`s of a function can run in one call.
pub(super) fn may_goto_rounds(truth: &Truth) -> Option<u64> {
    let mut blocks =
        truth.cfg.blocks().filter(|it| matches!(it.1.terminator, Terminator::MayGoto { .. }));
    blocks.try_fold(0u64, |sum, (block, _)| sum.checked_add(runs(truth, block)?))
}

/// The blocks outside a loop that it leads to, each once. The last is where it goes after its last round, most likely.
pub(super) fn exits(truth: &Truth, own: &Loop) -> Vec<BlockId> {
    let mut exits = Vec::new();
    for to in own
        .blocks
        .iter()
        .flat_map(|&block| truth.cfg[block].terminator.successors())
        .filter(|&to| !own.contains(to))
    {
        exits.retain(|&known| known != to);
        exits.push(to);
    }
    exits
}
