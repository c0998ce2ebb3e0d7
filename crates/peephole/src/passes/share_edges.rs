//! Sets a register once on the way to a block, instead of before each branch to it.
//!
//! ```text
//!     w8 = -134
//!     if w0 s< 0 goto out         if w0 s< 0 goto fail
//!     ...                         ...
//!     w8 = -134
//!     if w0 s< 0 goto out         if w0 s< 0 goto fail
//!     ...                   fail: w8 = -134
//! out:                      out:
//! ```
//!
//! Each check that passes runs one instruction fewer, and the one that fails takes at most one jump more.

use ebpf_ir::{AluOp, Block, Entity, Insn, Op, Terminator};
use rustc_hash::FxHashMap as HashMap;

use crate::handovers::Handover;
use crate::stubs;
use crate::unit::{Change, Unit};

/// Equal instructions that are handed over to one block.
struct Group {
    insn: Insn,
    /// One that stands right before an unconditional edge, where the others can join it.
    host: Option<Handover>,
    /// The others, each with the slots that moving it saves.
    guests: Vec<(Handover, isize)>,
}

impl Group {
    fn profit(&self) -> isize {
        let stub = if self.host.is_some() { 0 } else { self.insn.op.slots() as isize + 1 };
        self.guests.iter().map(|guest| guest.1).sum::<isize>() - stub
    }
}

fn gain(unit: &Unit, site: &Handover) -> isize {
    let insns = &unit.cfg()[site.block].insns[..=site.index];
    // A copy that was made only to get out of the way goes too.
    let frees_copy = matches!(insns, [.., Insn { op: Op::Alu { op: AluOp::Mov, src, .. }, .. }, own] if src.reg() == own.op.pure_result());
    let jumps = site.sources.iter().filter(|&&source| unit.falls_into(source, site.target)).count();
    (insns[site.index].op.slots() + usize::from(frees_copy)) as isize - jumps as isize
}

fn groups(unit: &Unit) -> Vec<Group> {
    let (mut groups, mut indices) = (Vec::new(), HashMap::default());
    for site in unit.handovers() {
        let block = &unit.cfg()[site.block];
        let insn = block.insns[site.index];
        let index = *indices.entry((site.target, insn.op)).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), || Group {
            insn,
            host: None,
            guests: Vec::new(),
        });
        let (group, gain) = (&mut groups[index], gain(unit, site));
        let can_host = site.index + 1 == block.insns.len()
            && block.terminator == Terminator::Jump(site.target);
        if can_host && (group.host.is_none() || unit.falls_into(site.block, site.target)) {
            group.host = Some(site.clone());
        } else if gain > 0 && !can_host {
            group.guests.push((site.clone(), gain));
        }
    }
    groups
}

pub(super) fn run(unit: &mut Unit) -> usize {
    // A block can be edited once in a round, so the best groups go first.
    let mut groups = groups(unit);
    groups.sort_by_key(|group| -group.profit());
    let mut is_claimed = vec![false; unit.cfg().block_bound()];
    groups.retain_mut(|group| {
        let blocks = |site: &Handover| {
            Vec::from_iter(site.sources.iter().chain([&site.block]).map(|block| block.index()))
        };
        let is_free = |site: &Handover| blocks(site).iter().all(|&block| !is_claimed[block]);
        group.guests.retain(|guest| is_free(&guest.0));
        let goes = group.profit() > 0 && group.host.iter().all(is_free) && unit.cx.fuel.take();
        let sites = group.guests.iter().map(|guest| &guest.0).chain(&group.host);
        sites.filter(|_| goes).flat_map(blocks).for_each(|block| is_claimed[block] = true);
        goes
    });
    unit.edit(|cfg, _| {
        let (mut pieces, mut added) = (vec![None; cfg.block_bound()], Vec::new());
        for Group { insn, host, guests } in &groups {
            let target = guests[0].0.target;
            let stub = match host {
                Some(host) => {
                    *pieces[host.block.index()].insert(cfg.split_block(host.block, host.index))
                }
                None => {
                    let stub = cfg.add_block(Block::new(vec![*insn], Terminator::Jump(target)));
                    added.push((stub, target));
                    stub
                }
            };
            for (guest, _) in guests {
                cfg[guest.block].insns.remove(guest.index);
                for &source in &guest.sources {
                    cfg[source].terminator.retarget(|old| if old == target { stub } else { old });
                }
            }
        }
        stubs::follow(cfg, &pieces);
        stubs::place(cfg, added);
        Change::Edges.times(groups.len())
    });
    groups.len()
}
