//! The places where a detour may stand, and what the code after each still needs.

use std::collections::BTreeMap;

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{BlockId, Callee, Cfg, Entity, FuncId, Object, Op, RegSet, Target, Terminator};

use crate::Error;
use crate::bodies::Bodies;
use crate::kinds::Analysis;
use crate::loops::wanted_everywhere;
use crate::places::{Places, word_read_by, words_read};
use crate::variables::Variables;

/// The start of a block.
pub(super) type JunctionId = (FuncId, BlockId);

pub(super) struct Junction {
    /// Whether a `may_goto` stands there. Elsewhere paths meet, or a call begins or has ended.
    pub is_loop: bool,
    pub live: RegSet,
    /// The stack words that the function reads by name, but not from here before it writes them again.
    pub stale: Places,
    /// The numbers whose bounds the verifier may need later.
    pub bounded: Places,
    /// Whether a resource may be held. Any number may then say if it is, which the walk would not notice.
    pub holds: bool,
}

pub(super) struct Junctions {
    pub bodies: Bodies,
    pub all: BTreeMap<JunctionId, Junction>,
}

impl Junctions {
    pub fn find(object: &Object, target: Target) -> Result<Junctions, Error> {
        let bodies = Bodies::lift_prepared(object, target, split_at_junctions)?;
        let analysis = Analysis::new(object, &bodies, &Variables::of(object), false)?;
        let mut all = BTreeMap::new();
        let wanted = wanted_everywhere(object, &bodies, &analysis, true);
        let mut by_function = BTreeMap::new();
        for (instance, wanted) in analysis.instances.iter().zip(wanted) {
            let blocks: &Vec<BlockId> = by_function.entry(instance.function).or_insert_with(|| {
                let found = in_function(&bodies, instance.function);
                let blocks = found.iter().map(|it| it.0.1).collect();
                all.extend(found);
                blocks
            });
            for &block in blocks {
                let junction = all.get_mut(&(instance.function, block)).expect("it was added");
                let first = instance.facts.get(&(block, 0)).map(|fact| &fact.holdings);
                let holdings = first.or(instance.holdings.get(&block));
                junction.bounded |= wanted.at[block];
                junction.holds |= holdings.is_some_and(|it| !it.held.is_empty());
            }
        }
        Ok(Junctions { bodies, all })
    }
}

fn is_call(op: &Op) -> bool {
    matches!(op, Op::Call { callee: Callee::Function(_), .. })
}

/// Gives each call of a function and each `may_goto` a block of its own.
fn split_at_junctions(cfg: &mut Cfg) {
    for block in std::mem::take(&mut cfg.layout) {
        let insns = &cfg[block].insns;
        let is_cut = |&index: &usize| {
            let is_last = index == insns.len();
            is_call(&insns[index - 1].op)
                || !is_last && is_call(&insns[index].op)
                || is_last && matches!(cfg[block].terminator, Terminator::MayGoto { .. })
        };
        let cuts = Vec::from_iter((1..=insns.len()).rev().filter(is_cut));
        let parts = Vec::from_iter(cuts.into_iter().map(|index| cfg.split_block(block, index)));
        cfg.layout.push(block);
        cfg.layout.extend(parts.into_iter().rev());
    }
}

fn in_function(bodies: &Bodies, function: FuncId) -> Vec<(JunctionId, Junction)> {
    let (cfg, order) = (&bodies[function].cfg, &bodies[function].order);
    let (live, predecessors) = (LiveRegisters::new(cfg, order), order.predecessors(cfg));
    let ever_read = cfg.insns().fold(Places::EMPTY, |all, insn| all | word_read_by(&insn.op));
    let read = words_read(cfg, order);
    let calls = |block: BlockId| cfg[block].insns.first().is_some_and(|insn| is_call(&insn.op));
    let junction = |&block: &BlockId| {
        let is_loop = cfg[block].insns.is_empty()
            && matches!(cfg[block].terminator, Terminator::MayGoto { .. });
        let from = &predecessors[block.index()];
        let is_wanted =
            is_loop || calls(block) || from.len() > 1 || from.iter().any(|&it| calls(it));
        let (live, stale) = (live[block], ever_read - read[block]);
        let junction = Junction { is_loop, live, stale, bounded: Places::EMPTY, holds: false };
        is_wanted.then_some(((function, block), junction))
    };
    order.blocks().iter().filter_map(junction).collect()
}
