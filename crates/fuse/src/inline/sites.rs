//! Finds a function's tail calls, and the slots that each can reach.

use std::collections::BTreeMap;

use ebpf_ir::analysis::{Bounds, Environment, Flow, Kind, Span, State};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{
    BlockId, Callee, Cfg, FuncId, Op, Order, Reg, Relation, SectionId, SymbolId, Terminator, Width,
};

use crate::survey::Maps;

/// The known contents of program arrays. An array that is not listed has none.
pub(super) type Arrays = BTreeMap<SymbolId, BTreeMap<u32, FuncId>>;

/// A tail call. It is the last instruction of its block, which goes on to where a miss leads.
#[derive(Clone)]
pub(super) struct Site {
    pub block: BlockId,
    pub array: Option<SymbolId>,
    /// The index, if it is always the same.
    pub index: Option<u32>,
    /// The filled slots that it can reach, unless the array's contents are unknown.
    pub hits: Option<Vec<(u32, FuncId)>>,
}

fn is_tail_call(op: &Op) -> bool {
    matches!(op, Op::Call { callee: Callee::Helper(TAIL_CALL), .. })
}

/// Constants that pass through the stack within one block. The verifier loses track of most, which
/// is what a `volatile` index is for; we need not.
#[derive(Default)]
struct StackConstants {
    stored: Vec<(Span, u64)>,
    loaded: [Option<u64>; Reg::COUNT],
}

impl StackConstants {
    fn step(&mut self, op: &Op, state: &State, env: &Environment) {
        let usage = state.frame_use(op, env);
        self.stored.retain(|(span, _)| !span.overlaps(usage.writes));
        op.defs().iter().for_each(|reg| self.loaded[reg.index()] = None);
        match *op {
            Op::Store { size, src, .. } if usage.exact => {
                self.stored.extend(
                    state
                        .operand(src)
                        .as_constant()
                        .map(|value| (usage.writes, value & size.mask())),
                );
            }
            Op::Load { signed: false, dst, .. } if usage.exact => {
                self.loaded[dst.index()] = self
                    .stored
                    .iter()
                    .find(|stored| stored.0 == usage.reads)
                    .map(|stored| stored.1);
            }
            _ => {}
        }
    }
}

/// Ends a block after each tail call, and describes the calls.
pub(super) fn find(cfg: &mut Cfg, env: &Environment, maps: &Maps, arrays: &Arrays) -> Vec<Site> {
    for mut block in std::mem::take(&mut cfg.layout) {
        cfg.layout.push(block);
        while let Some(call) = cfg[block].insns.iter().position(|insn| is_tail_call(&insn.op)) {
            block = cfg.split_block(block, call + 1);
            cfg.layout.push(block);
        }
    }
    let (mut sites, mut constants) = (Vec::new(), StackConstants::default());
    Flow::walk(cfg, &Order::new(cfg), env, |block, op, state| {
        let Some(op) = op else { return constants = StackConstants::default() };
        if is_tail_call(op) {
            let array = match (state[Reg::R2].kind, state[Reg::R2].offset().as_constant()) {
                (Kind::Map { family, .. }, Some(offset)) => {
                    maps.at((SectionId(family), offset)).map(|map| map.symbol)
                }
                _ => None,
            };
            let indices =
                constants.loaded[Reg::R3.index()].map_or(state[Reg::R3].bounds(), Bounds::constant);
            let indices = indices.truncate(Width::W32.mask());
            let can_be = |&(index, _): &(u32, FuncId)| {
                indices.compare(Relation::Eq, Width::W64, Bounds::constant(index.into()))
                    != Some(false)
            };
            let slots = array.and_then(|array| arrays.get(&array));
            let hits = slots.map(|slots| {
                slots.iter().map(|(&index, &target)| (index, target)).filter(can_be).collect()
            });
            sites.push(Site {
                block,
                array,
                index: indices.as_constant().map(|index| index as u32),
                hits,
            });
        }
        constants.step(op, state, env);
    });
    debug_assert!(
        sites.iter().all(|site| matches!(cfg[site.block].terminator, Terminator::Jump(_)))
    );
    sites
}
