//! Loops, dominators and the solvers, against their definitions on random graphs.

use ebpf_ir::dataflow::{Forward, LiveRegisters};
use ebpf_ir::{Block, BlockId, Cfg, Dominators, Entity, Loop, Op, Order, Reg, RegSet, Terminator};
use proptest::prelude::*;

use crate::seeded;

/// Each block makes one copy. Loops may have several ways in.
fn graphs() -> impl Strategy<Value = Cfg> {
    let block = (0..10usize, 0..10usize, 0..8, 0..64usize, 0..64usize);
    prop::collection::vec(block, 1..12).prop_map(|blocks| {
        let (mut cfg, count) = (Cfg::default(), blocks.len());
        for (dst, src, kind, taken, next) in blocks {
            let [taken, next] = [taken, next].map(|index| BlockId::new(index % count));
            let end = match kind {
                0 => Terminator::Exit,
                1 | 2 => Terminator::Jump(next),
                _ => Terminator::MayGoto { taken, next },
            };
            let copy = Op::mov(Reg::ALL[dst], Reg::ALL[src]);
            cfg.insert_block(None, Block::new(vec![copy.into()], end));
        }
        cfg.remove_unreachable();
        cfg
    })
}

/// The blocks that paths from `start` come to, going on only from those that `passes`.
fn reached(cfg: &Cfg, start: BlockId, passes: impl Fn(BlockId) -> bool) -> Vec<BlockId> {
    let (mut found, mut pending) = (Vec::new(), vec![start]);
    while let Some(block) = pending.pop() {
        if !found.contains(&block) {
            found.push(block);
            pending.extend(cfg[block].terminator.successors().filter(|_| passes(block)));
        }
    }
    found
}

fn comes_after(cfg: &Cfg, earlier: BlockId, later: BlockId) -> bool {
    cfg[earlier].terminator.successors().any(|next| reached(cfg, next, |_| true).contains(&later))
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn loops_hold_the_blocks_on_cycles(cfg in graphs()) {
        let order = Order::new(&cfg);
        let loops = Loop::all(&cfg, &order);
        for &block in &cfg.layout {
            prop_assert_eq!(order.in_loop(block), comes_after(&cfg, block, block));
            prop_assert_eq!(order.in_loop(block), loops.iter().any(|it| it.contains(block)));
        }
    }

    #[test]
    fn every_path_passes_a_dominator(cfg in graphs()) {
        let (before, after) = (Dominators::from_entry(&cfg), Dominators::to_exit(&cfg));
        for &block in &cfg.layout[1..] {
            let dominator = before.nearest(block).unwrap();
            prop_assert!(!reached(&cfg, cfg.entry(), |it| it != dominator).contains(&block));
            if let Some(meeting) = after.nearest(block) {
                let mut ends = reached(&cfg, block, |it| it != meeting).into_iter();
                prop_assert!(ends.all(|it| it == meeting || cfg[it].terminator != Terminator::Exit));
            }
        }
    }

    #[test]
    fn the_solvers_find_what_holds_on_some_path(cfg in graphs()) {
        let (order, op) = (Order::new(&cfg), |block: BlockId| cfg[block].insns[0].op);
        let live = LiveRegisters::new(&cfg, &order);
        let written = Forward::solve(&cfg, &order, RegSet::EMPTY, |id, set| *set |= op(id).defs());
        for &block in &cfg.layout {
            let earlier = cfg.layout.iter().filter(|&&it| comes_after(&cfg, it, block));
            let expected = earlier.fold(RegSet::EMPTY, |set, &it| set | op(it).defs());
            prop_assert_eq!(written[block.index()], expected);
            for reg in RegSet::WRITABLE.iter() {
                let reads = |it| op(it).uses() | (cfg[it].terminator.uses() - op(it).defs());
                let mut later = reached(&cfg, block, |it| !op(it).defs().contains(reg)).into_iter();
                prop_assert_eq!(live[block].contains(reg), later.any(|it| reads(it).contains(reg)));
            }
        }
    }
}
