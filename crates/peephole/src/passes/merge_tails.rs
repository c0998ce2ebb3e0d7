//! Lets blocks that end alike share one copy of their end.
//!
//! ```text
//!     r0 = 1
//!     goto out            goto a
//!     ...                 ...
//!     r0 = 1          a:  r0 = 1
//! out:                out:
//! ```
//!
//! For speed it does so only where no path gains a jump.

use std::collections::BTreeMap;

use ebpf_ir::analysis::{Note, Region};
use ebpf_ir::helpers::{Effect, Parameter};
use ebpf_ir::{AluOp, BlockId, Callee, Entity, Insn, Op, Operand, Terminator, Width};
use rustc_hash::FxHashMap as HashMap;

use crate::Level;
use crate::stubs::NEARBY_BLOCKS;
use crate::unit::{Change, Context, Unit};

/// What must be equal, besides the operation, for two instructions to become one; `None` if they cannot.
fn class(insn: &Insn, note: &Note, cx: &Context) -> Option<u8> {
    match insn.op {
        _ if insn.frozen => None,
        // The verifier rewrites an access for the one kind of pointer that it may have.
        op if op.access().is_some() => {
            (note.region.is_plain() || note.region == Region::Context).then_some(note.region as u8)
        }
        Op::Alu {
            op: AluOp::Add | AluOp::Sub, width: Width::W64, src: Operand::Reg(_), ..
        } => cx.env.may_share_addition(note).then_some(0),
        // It specialises a call only if the call has one map, key or callback.
        Op::Call { callee, .. } => {
            let is_special = |(_, parameter)| {
                use Parameter::*;
                !matches!(
                    parameter,
                    Anything
                        | Optional
                        | Bounded
                        | Context
                        | Key
                        | Value
                        | Reads
                        | Updates
                        | Writes
                        | Fills
                )
            };
            let is_plain = callee.helper().is_some_and(|helper| {
                helper.has(Effect::TakesAnyMap) || !helper.signature().any(is_special)
            });
            (is_plain || matches!(callee, Callee::Function(_))).then_some(0)
        }
        Op::Cast { .. } => None,
        _ => Some(0),
    }
}

/// A block that may give up its end or lend it.
#[derive(Clone, Copy)]
struct Candidate {
    block: BlockId,
    /// Whether leaving it takes no jump, beyond a branch's own.
    leaves_freely: bool,
    is_fallen_into: bool,
    terminator_slots: usize,
}

/// A block's instructions from `start` on.
#[derive(Clone, Copy)]
struct Tail {
    owner: Candidate,
    start: usize,
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let mut merges = Vec::new();
    for mut group in groups(unit) {
        group.sort_by_key(|candidate| (!candidate.leaves_freely, !candidate.is_fallen_into));
        merge_group(unit, &group, &mut merges);
    }
    unit.cx.fuel.ration(&mut merges);
    let rewrites = merges.len();
    unit.edit(|cfg, _| {
        // Splitting from the back keeps the earlier indices valid.
        let mut entries: BTreeMap<(BlockId, usize), BlockId> = merges
            .iter()
            .map(|(_, shared): &(Tail, Tail)| {
                ((shared.owner.block, shared.start), shared.owner.block)
            })
            .collect();
        let mut pieces = vec![Vec::new(); cfg.block_bound()];
        for (&(block, start), entry) in
            entries.iter_mut().rev().filter(|((_, start), _)| *start > 0)
        {
            *entry = cfg.split_block(block, start);
            pieces[block.index()].push(*entry);
        }
        for (own, shared) in &merges {
            let block = &mut cfg[own.owner.block];
            block.insns.truncate(own.start);
            block.terminator = Terminator::Jump(entries[&(shared.owner.block, shared.start)]);
        }
        cfg.layout = cfg
            .layout
            .iter()
            .flat_map(|&block| {
                [block].into_iter().chain(pieces[block.index()].iter().rev().copied())
            })
            .collect();
        Change::Edges.times(rewrites)
    });
    rewrites
}

/// The sets of nearby blocks outside loops that have the same terminator.
fn groups(unit: &Unit) -> impl Iterator<Item = Vec<Candidate>> + use<> {
    let cfg = unit.cfg();
    let (mut groups, mut indices) = (Vec::<Vec<Candidate>>::new(), HashMap::default());
    let (mut is_fallen_into, mut has_exit) = (true, false);
    for (position, (id, block)) in cfg.blocks().enumerate() {
        let (terminator, next) = (block.terminator, block.terminator.fall_through());
        let falls = next.is_some() && next == cfg.layout.get(position + 1).copied();
        // The first exit holds the epilogue, and the others jump to it.
        let leaves_freely = falls || next.is_none() && !std::mem::replace(&mut has_exit, true);
        // A loader follows a frozen test back to its load only through blocks with one way in.
        let ends_frozen =
            block.insns.last().is_some_and(|insn| insn.frozen) && terminator.taken().is_some();
        let terminator_slots = usize::from(!falls) + usize::from(terminator.taken().is_some());
        if !unit.order().in_loop(id)
            && !ends_frozen
            && !matches!(terminator, Terminator::MayGoto { .. })
        {
            let index =
                *indices.entry((terminator, position / NEARBY_BLOCKS)).or_insert(groups.len());
            groups.resize(groups.len().max(index + 1), Vec::new());
            groups[index].push(Candidate {
                block: id,
                leaves_freely,
                is_fallen_into,
                terminator_slots,
            });
        }
        is_fallen_into = falls;
    }
    groups.into_iter().filter(|group| group.len() > 1)
}

/// Each block either finds its longest end in an earlier one, or offers its own to the later ones.
fn merge_group(unit: &Unit, group: &[Candidate], merges: &mut Vec<(Tail, Tail)>) {
    let mut tails = vec![Tail { owner: group[0], start: unit.cfg()[group[0].block].insns.len() }];
    let mut longer: HashMap<(usize, Op, u8), usize> = HashMap::default();
    for &owner in group {
        let insns = &unit.cfg()[owner.block].insns;
        let keys = insns.iter().zip(unit.notes().of(owner.block)).rev();
        let mut keys =
            keys.map_while(|(insn, note)| Some((insn.op, class(insn, note, &unit.cx)?))).peekable();
        let (mut shared, mut start) = (0, insns.len());
        while let Some(&next) =
            keys.peek().and_then(|&(op, class)| longer.get(&(shared, op, class)))
        {
            (shared, start, _) = (next, start - 1, keys.next());
        }
        let own = Tail { owner, start };
        if owner.block != tails[shared].owner.block && is_worthwhile(unit, own, tails[shared]) {
            merges.push((own, tails[shared]));
            continue;
        }
        for (op, class) in keys {
            longer.insert((shared, op, class), tails.len());
            (shared, start) = (tails.len(), start - 1);
            tails.push(Tail { owner, start });
        }
    }
}

fn is_worthwhile(unit: &Unit, own: Tail, shared: Tail) -> bool {
    let block = &unit.cfg()[own.owner.block];
    let slots = block.insns[own.start..].iter().map(|insn| insn.op.slots()).sum::<usize>()
        + own.owner.terminator_slots;
    // Jumps to a block that is wholly replaced go straight to the other.
    let needs_jump = own.start > 0 || own.owner.is_fallen_into;
    let is_branch = block.terminator.taken().is_some();
    let jumps_before = usize::from(!own.owner.leaves_freely);
    let jumps_after = usize::from(needs_jump) + usize::from(!shared.owner.leaves_freely);
    let is_as_fast = jumps_after <= jumps_before && !(is_branch && needs_jump);
    let is_empty_jump =
        own.start == block.insns.len() && matches!(block.terminator, Terminator::Jump(_));
    slots > usize::from(needs_jump)
        && !is_empty_jump
        && (is_as_fast || unit.cx.level == Level::Size)
}
