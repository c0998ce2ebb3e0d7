//! Sends a jump past the branches whose outcome is known on its way.
//!
//! ```text
//!     r2 = 1                      r2 = 1
//!     if r1 == 5 goto test        if r1 == 5 goto yes
//!     r2 = 0                      r2 = 0
//! test:
//!     if r2 == 1 goto yes         if r2 == 1 goto yes
//! ```
//!
//! Nothing is copied: instructions on the way are skipped only if their results are dead or already
//! there. Loops are left alone.

use ebpf_ir::analysis::{Environment, Flow, Liveness, State};
use ebpf_ir::{BlockId, Cfg, Entity, Order, RegSet, Terminator};

use crate::unit::{Change, Unit};

/// The most instructions and blocks that one jump is followed through.
const MAX_STEPS: usize = 24;

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, order, env) = (unit.cfg(), unit.order(), &unit.cx.env);
    let is_skippable = |(id, block): (BlockId, &ebpf_ir::Block)| {
        let is_pure = block.insns.len() < MAX_STEPS
            && block.insns.iter().all(|insn| insn.op.pure_result().is_some() && !insn.frozen);
        (id, is_pure && !order.in_loop(id) && block.terminator != Terminator::Exit)
    };
    let (mut skippable, mut following) =
        (vec![false; cfg.block_bound()], vec![None; cfg.block_bound()]);
    cfg.blocks().map(is_skippable).for_each(|(id, verdict)| skippable[id.index()] = verdict);
    cfg.layout.windows(2).for_each(|pair| following[pair[0].index()] = Some(pair[1]));
    let threader = Threader { cfg, order, env, liveness: unit.liveness(), skippable };
    let (mut flow, mut changes) = (Flow::new(cfg, order, env), Vec::new());
    for &block in order.blocks() {
        let Some(mut state) = flow.enter(block) else { continue };
        cfg[block].insns.iter().for_each(|insn| state.step(&insn.op, env));
        let old = cfg[block].terminator;
        // An edge that costs no jump now would need one.
        let free = old.fall_through().filter(|&next| following[block.index()] == Some(next));
        let route = |target, state: &mut State| {
            if Some(target) == free { target } else { threader.destination(target, state) }
        };
        let new = flow.leave_by(block, old, state, route);
        changes.extend((new != old).then_some((block, new)));
    }
    unit.edit(|cfg, _| {
        changes.iter().for_each(|&(block, terminator)| cfg[block].terminator = terminator);
        if changes.is_empty() { Change::Nothing } else { Change::Edges }
    });
    changes.len()
}

struct Threader<'a> {
    cfg: &'a Cfg,
    order: &'a Order,
    env: &'a Environment<'a>,
    liveness: &'a Liveness,
    skippable: Vec<bool>,
}

impl Threader<'_> {
    /// The furthest block that an edge into `target` may lead to instead.
    fn destination(&self, target: BlockId, state: &State) -> BlockId {
        if !self.skippable[target.index()] {
            return target;
        }
        let (mut block, mut best, mut trial) = (target, target, state.clone());
        let (mut written, mut copied, mut steps) = (RegSet::EMPTY, RegSet::EMPTY, 0);
        while self.skippable[block.index()] && steps < MAX_STEPS {
            for insn in &self.cfg[block].insns {
                trial.step(&insn.op, self.env);
                written |= insn.op.defs();
                copied |= insn.op.as_copy().map(|(_, src)| src);
            }
            steps += self.cfg[block].insns.len() + 1;
            block = match self.cfg[block].terminator {
                Terminator::Jump(next) => next,
                Terminator::Branch { condition, taken, next } => match trial.decide(condition) {
                    Some(outcome) => {
                        if outcome {
                            taken
                        } else {
                            next
                        }
                    }
                    None => break,
                },
                Terminator::MayGoto { .. } | Terminator::Exit => break,
            };
            let needs = self.liveness.before(block);
            let is_in_place =
                (written & needs.regs).iter().all(|reg| state[reg].is_same_as(&trial[reg]));
            if is_in_place && (copied & needs.verifier.ids).is_empty() && !self.order.in_loop(block)
            {
                best = block;
            }
        }
        best
    }
}
