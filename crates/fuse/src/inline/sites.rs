//! Finds a function's tail calls, and the slots that each can reach.

use std::collections::BTreeMap;

use ebpf_ir::analysis::{Bounds, Environment, Flow, Kind, Span, State};
use ebpf_ir::dataflow::{Domain, Forward};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{
    AluOp, BlockId, Callee, Cfg, Entity, FuncId, Op, Operand, Order, Reg, Relation, SymbolId,
    Terminator, Width,
};

use super::arrays::Arrays;
use super::limit::TOO_MANY;

/// A call, and the setting of its arguments.
const MAX_COPIED_INSNS: usize = 4;
/// An index with a wider range than this is taken to reach an unknown slot.
const MAX_TRIED_INDICES: u64 = 4096;

/// A tail call. It is the last instruction of its block, which goes on to where a miss leads.
#[derive(Clone)]
pub(super) struct Site {
    pub block: BlockId,
    pub array: Option<SymbolId>,
    /// The index, if it is always the same.
    pub index: Option<u32>,
    /// The known slots that it can reach.
    pub hits: Vec<(u32, FuncId)>,
    /// Whether it can reach any other slot.
    pub may_miss: bool,
    /// Whether such a slot may hold a program.
    pub is_open: bool,
    /// The most calls that the function has made once it has made this one. Before Linux 6.12 the
    /// kernel counts those that miss.
    pub calls: usize,
}

fn is_tail_call(op: &Op) -> bool {
    matches!(op, Op::Call { callee: Callee::Helper(TAIL_CALL), .. })
}

/// Constants that pass through the stack. The verifier loses track of most, which is what a
/// `volatile` index is for; we need not.
#[derive(Clone, Default, PartialEq)]
struct StackConstants {
    stored: Vec<(Span, u64)>,
    /// Those that were loaded again, and what was computed from them.
    loaded: [Option<u64>; Reg::COUNT],
}

impl StackConstants {
    fn value(&self, operand: Operand, state: &State) -> Option<u64> {
        let own = if let Operand::Reg(reg) = operand { self.loaded[reg.index()] } else { None };
        own.or_else(|| state.operand(operand).as_constant())
    }

    fn step(&mut self, op: &Op, state: &State, env: &Environment) {
        let usage = state.frame_use(op, env);
        self.stored.retain(|(span, _)| !span.overlaps(usage.writes));
        let result = match *op {
            Op::Store { size, src, .. } if usage.exact => {
                let value = self.value(src, state);
                self.stored.extend(value.map(|value| (usage.writes, value & size.mask())));
                None
            }
            Op::Load { signed: false, .. } if usage.exact => {
                self.stored.iter().find(|stored| stored.0 == usage.reads).map(|stored| stored.1)
            }
            Op::Alu { op, width, dst, src } => {
                let left = if op == AluOp::Mov { Some(0) } else { self.value(dst.into(), state) };
                left.zip(self.value(src, state)).map(|(left, right)| op.apply(width, left, right))
            }
            _ => None,
        };
        op.defs().iter().for_each(|reg| self.loaded[reg.index()] = result);
    }
}

impl Domain for StackConstants {
    fn join(&mut self, other: &StackConstants) {
        self.stored.retain(|stored| other.stored.contains(stored));
        for (mine, theirs) in self.loaded.iter_mut().zip(other.loaded) {
            *mine = mine.filter(|&value| theirs == Some(value));
        }
    }
}

/// Ends a block after each tail call.
fn split_at_calls(cfg: &mut Cfg) {
    for mut block in std::mem::take(&mut cfg.layout) {
        cfg.layout.push(block);
        while let Some(call) = cfg[block].insns.iter().position(|insn| is_tail_call(&insn.op)) {
            block = cfg.split_block(block, call + 1);
            cfg.layout.push(block);
        }
    }
}

/// Compilers merge calls that differ in their array or index. Gives each way in a call of its own.
fn separate_calls(cfg: &mut Cfg) {
    let (order, mut ways_in) = (Order::new(cfg), cfg.predecessor_counts());
    let mut copies: BTreeMap<BlockId, Vec<BlockId>> = BTreeMap::new();
    for &from in order.blocks() {
        let mut terminator = cfg[from].terminator;
        terminator.retarget(|to| {
            let is_bare_call = cfg[to].insns.len() <= MAX_COPIED_INSNS
                && cfg[to].insns.last().is_some_and(|insn| is_tail_call(&insn.op));
            if !is_bare_call || order.in_loop(to) || ways_in[to.index()] == 1 {
                return to;
            }
            let sets = |reg| cfg[to].insns.iter().rev().skip(1).any(|i| i.op.defs().contains(reg));
            if sets(Reg::R2) && sets(Reg::R3) {
                return to;
            }
            ways_in[to.index()] -= 1;
            cfg[to].terminator.successors().for_each(|next| ways_in[next.index()] += 1);
            let copy = cfg.add_block(cfg[to].clone());
            copies.entry(to).or_default().push(copy);
            copy
        });
        cfg[from].terminator = terminator;
    }
    let with_copies = |block| [block].into_iter().chain(copies.remove(&block).unwrap_or_default());
    cfg.layout = std::mem::take(&mut cfg.layout).into_iter().flat_map(with_copies).collect();
}

/// Makes each tail call the end of a block, and describes the calls.
pub(super) fn find(cfg: &mut Cfg, env: &Environment, arrays: &Arrays) -> Vec<Site> {
    split_at_calls(cfg);
    separate_calls(cfg);
    let (mut sites, order) = (Vec::new(), Order::new(cfg));
    let (mut states, mut current) =
        (Forward::assuming(cfg, &order, StackConstants::default()), None);
    Flow::walk(cfg, &order, env, |block, op, state| {
        let constants = current.get_or_insert_with(|| states.enter(block).unwrap_or_default());
        let Some(op) = op else {
            states.leave(cfg, block, constants);
            return current = None;
        };
        if is_tail_call(op) {
            let array = match state[Reg::R2].kind {
                Kind::Map { id, .. } => env.globals.maps.definition(id).map(|map| map.symbol),
                _ => None,
            };
            let indices =
                constants.loaded[Reg::R3.index()].map_or(state[Reg::R3].bounds(), Bounds::constant);
            let indices = indices.truncate(Width::W32.mask());
            let can_be = |index: u64| {
                indices.compare(Relation::Eq, Width::W64, Bounds::constant(index)) != Some(false)
            };
            let known = array.and_then(|array| arrays.get(array));
            let slots = known.into_iter().flat_map(|array| &array.slots);
            let hits = slots.map(|(&index, &target)| (index, target));
            let is_unknown =
                |index: u64| known.is_none_or(|array| !array.slots.contains_key(&(index as u32)));
            let may_miss = indices.max() - indices.min() > MAX_TRIED_INDICES
                || (indices.min()..=indices.max()).any(|index| can_be(index) && is_unknown(index));
            sites.push(Site {
                block,
                array,
                index: indices.as_constant().map(|index| index as u32),
                hits: hits.filter(|hit| can_be(hit.0.into())).collect(),
                may_miss,
                is_open: may_miss && known.is_none_or(|array| !array.is_closed),
                calls: 1,
            });
        }
        constants.step(op, state, env);
    });
    debug_assert!(
        sites.iter().all(|site| matches!(cfg[site.block].terminator, Terminator::Jump(_)))
    );
    count_misses(cfg, &order, &mut sites);
    sites
}

fn count_misses(cfg: &Cfg, order: &Order, sites: &mut [Site]) {
    let repeats = sites.iter().any(|site| site.may_miss && order.in_loop(site.block));
    let mut by_block: BTreeMap<BlockId, &mut Site> =
        sites.iter_mut().map(|site| (site.block, site)).collect();
    Forward::once(cfg, order, cfg.entry(), 0).sweep(cfg, order.blocks(), |block, missed| {
        if repeats && order.in_loop(block) {
            *missed = TOO_MANY;
        }
        if let Some(site) = by_block.get_mut(&block) {
            site.calls = TOO_MANY.min(*missed + 1);
            // What follows a sure hit runs only once no call is left.
            *missed = if site.may_miss { site.calls } else { 0 };
        }
    });
}
