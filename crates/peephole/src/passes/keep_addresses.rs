//! Keeps the address of a read-only variable in a free register until it is read again.
//!
//! ```text
//! r1 = config ll              r2 = config ll
//! r1 = *(u8 *)(r1 + 0)        r1 = *(u8 *)(r2 + 0)
//! if r1 == 0 goto out         if r1 == 0 goto out
//! r1 = config ll
//! r1 = *(u32 *)(r1 + 0)       r1 = *(u32 *)(r2 + 4)
//! ```
//!
//! One address is followed at a time, so no two compete for a register. No variable is reached from
//! another's address: a loader may take the address to name the variable.

use std::cmp::Reverse;

use ebpf_ir::analysis::Value;
use ebpf_ir::dataflow::Forward;
use ebpf_ir::{Address, BlockId, Insn, Op, Reg, RegSet};

use crate::unit::{Change, Context, Unit};

/// An address that is loaded for the sake of the next instruction alone, which reads from it.
struct Read {
    block: BlockId,
    /// Of the first of the two.
    index: usize,
    address: Value,
    /// The registers that are dead from the first to past the second.
    idle: RegSet,
}

/// The read that every path has passed, and the registers that could have kept its address since.
#[derive(Clone, Copy)]
struct Kept {
    read: usize,
    holders: RegSet,
}

/// A read that could do without its address.
struct Follower {
    read: usize,
    leader: Kept,
}

/// The address and offset, if these two instructions are a [`Read`] as far as they can tell.
fn as_read(pair: &[Insn], cx: &Context) -> Option<(Value, Address)> {
    let (Op::Wide { dst, value }, Op::Load { from, .. }) = (pair[0].op, pair[1].op) else {
        return None;
    };
    let is_free = pair.iter().all(|insn| !insn.frozen);
    (is_free && from.base == dst && cx.env.globals.is_read_only_address(value))
        .then(|| (cx.env.globals.value_of(value), from))
}

/// In the order of the walk.
fn reads(unit: &Unit) -> Vec<Read> {
    let (cfg, mut reads) = (unit.cfg(), Vec::new());
    for &block in unit.order().blocks() {
        let insns = &cfg[block].insns;
        let Some(lowest) = insns.windows(2).position(|pair| as_read(pair, &unit.cx).is_some())
        else {
            continue;
        };
        let first = reads.len();
        let mut live = unit.liveness().after(cfg, block).regs | cfg[block].terminator.uses();
        for (index, pair) in insns.windows(2).enumerate().skip(lowest).rev() {
            let load = pair[1].op;
            if let Some((address, from)) = as_read(pair, &unit.cx)
                && !(live - load.defs()).contains(from.base)
            {
                let idle = RegSet::WRITABLE - live - load.defs();
                reads.push(Read { block, index, address, idle });
            }
            live = (live - load.defs()) | load.uses();
        }
        reads[first..].reverse();
    }
    reads
}

fn followers(unit: &Unit, reads: &[Read]) -> Vec<Follower> {
    let (cfg, order) = (unit.cfg(), unit.order());
    // Saving one more register would cost more than it gains.
    let usable = cfg.insns().fold(RegSet::CALLER_SAVED, |regs, insn| regs | insn.op.defs());
    let mut forward = Forward::assuming(cfg, order, None::<Kept>);
    let (mut followers, mut coming) = (Vec::new(), reads.iter().enumerate().peekable());
    for &block in order.blocks() {
        let mut kept = forward.enter(block).flatten();
        for (index, insn) in cfg[block].insns.iter().enumerate() {
            let ends_here = |(_, read): &(_, &Read)| (read.block, read.index + 1) == (block, index);
            let leader = kept.filter(|kept| !kept.holders.is_empty());
            kept = leader.map(|kept| Kept { holders: kept.holders - insn.op.defs(), ..kept });
            let Some((read, own)) = coming.next_if(ends_here) else { continue };
            match leader.filter(|leader| reads[leader.read].address.is_same_as(&own.address)) {
                Some(leader) => followers.push(Follower { read, leader }),
                None => kept = Some(Kept { read, holders: own.idle & usable }),
            }
        }
        for next in cfg[block].terminator.successors() {
            forward.arrive_by(next, kept, |known, other| {
                let both = known.zip(*other).filter(|(a, b)| a.read == b.read);
                *known = both.map(|(a, b)| Kept { holders: a.holders & b.holders, ..a });
            });
        }
    }
    followers
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let reads = reads(unit);
    let mut followers = if reads.len() < 2 { Vec::new() } else { followers(unit, &reads) };
    unit.cx.fuel.ration(&mut followers);
    followers.sort_by_key(|follower| follower.leader.read);
    let mut needless = Vec::new();
    unit.edit(|cfg, _| {
        for group in followers.chunk_by(|a, b| a.leader.read == b.leader.read) {
            let served = |reg: Reg| group.iter().filter(move |it| it.leader.holders.contains(reg));
            let best = RegSet::WRITABLE.iter().min_by_key(|&reg| Reverse(served(reg).count()));
            let (holder, leader) = (best.unwrap_or(Reg::R0), &reads[group[0].leader.read]);
            if let Op::Wide { dst, .. } = &mut cfg[leader.block].insns[leader.index].op {
                *dst = holder;
            }
            let others = served(holder).map(|follower| &reads[follower.read]);
            for read in others.clone().chain([leader]) {
                if let Op::Load { from, .. } = &mut cfg[read.block].insns[read.index + 1].op {
                    from.base = holder;
                }
            }
            needless.extend(others.map(|read| (read.block, read.index, Vec::new())));
        }
        Change::Instructions.times(needless.len())
    });
    let rewrites = needless.len();
    unit.replace(needless);
    rewrites
}
