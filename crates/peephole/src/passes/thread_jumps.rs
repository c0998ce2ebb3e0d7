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
//! Instructions on the way are skipped if their results are dead or already there. One other may be
//! copied, where that gets past a flag which is then no longer needed. Loops are left alone.

use ebpf_ir::analysis::{Environment, Flow, Needs, State};
use ebpf_ir::{Block, BlockId, Entity, Insn, Op, RegSet, Terminator};
use rustc_hash::FxHashMap as HashMap;

use crate::stubs;
use crate::unit::{Change, Unit};

/// The most instructions and blocks that one jump is followed through.
const MAX_STEPS: usize = 24;

/// Where an edge may lead instead.
#[derive(Clone, Copy)]
struct Shortcut {
    block: BlockId,
    /// Whether the block's instructions are skipped too, up to its `exit`.
    exits: bool,
    /// The one instruction on the way that must still run.
    residue: Option<Insn>,
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, order, env) = (unit.cfg(), unit.order(), &unit.cx.env);
    let mut skippable = vec![false; cfg.block_bound()];
    for (id, block) in
        cfg.blocks().filter(|(id, block)| block.insns.len() < MAX_STEPS && !order.in_loop(*id))
    {
        skippable[id.index()] =
            block.insns.iter().all(|insn| insn.op.pure_result().is_some() && !insn.frozen);
    }
    let threader = Threader { unit, skippable };
    let (mut flow, mut shortcuts) = (Flow::new(cfg, order, env), Vec::new());
    for &block in order.blocks() {
        let Some(mut state) = flow.enter(block) else { continue };
        cfg[block].insns.iter().for_each(|insn| state.step(&insn.op, env));
        let terminator = cfg[block].terminator;
        flow.leave_by(block, terminator, state, |target, state| {
            // An edge that costs no jump now would need one.
            let can_move =
                !unit.falls_into(block, target) && terminator.taken() != terminator.fall_through();
            let Some(shortcut) = can_move
                .then(|| threader.shortcut(target, state))
                .flatten()
                .filter(|_| unit.cx.fuel.take())
            else {
                return target;
            };
            shortcuts.push((block, terminator.taken() == Some(target), shortcut));
            shortcut.residue.iter().for_each(|insn| state.step(&insn.op, env));
            shortcut.block
        });
    }
    unit.edit(|cfg, _| {
        let (mut known, mut added) = (HashMap::default(), Vec::new());
        let mut bare_exits = vec![None; cfg.block_bound()];
        for &(block, is_taken, Shortcut { block: destination, exits, residue }) in &shortcuts {
            let destination = match residue {
                Some(insn) => *known.entry((destination, insn.op)).or_insert_with(|| {
                    let stub = cfg.add_block(Block::new(vec![insn], Terminator::Jump(destination)));
                    added.push((stub, destination));
                    stub
                }),
                None if exits => *bare_exits[destination.index()].get_or_insert_with(|| {
                    cfg.split_block(destination, cfg[destination].insns.len())
                }),
                None => destination,
            };
            // The other edge may just have been sent to where this one leads.
            match &mut cfg[block].terminator {
                Terminator::Branch { taken, next, .. } | Terminator::MayGoto { taken, next } => {
                    *(if is_taken { taken } else { next }) = destination
                }
                jump => jump.retarget(|_| destination),
            }
        }
        stubs::follow(cfg, &bare_exits);
        stubs::place(cfg, added);
        Change::Edges.times(shortcuts.len())
    });
    shortcuts.len()
}

struct Threader<'a> {
    unit: &'a Unit<'a>,
    skippable: Vec<bool>,
}

impl Threader<'_> {
    /// The furthest place that an edge into `target` may lead to instead.
    fn shortcut(&self, target: BlockId, state: &State) -> Option<Shortcut> {
        let unit = self.unit;
        let mut trial = self.skippable[target.index()].then(|| state.clone())?;
        let (mut block, mut best, mut path, mut steps, mut flags) =
            (target, None, Vec::<Insn>::new(), 0, 0);
        while self.skippable[block.index()] && steps < MAX_STEPS {
            let Block { insns, terminator, .. } = &unit.cfg()[block];
            insns.iter().for_each(|insn| trial.step(&insn.op, &unit.cx.env));
            path.extend(insns);
            steps += insns.len() + 1;
            block = match *terminator {
                Terminator::Jump(next) => next,
                Terminator::Branch { condition, taken, next } => {
                    let Some(outcome) = trial.decide(condition) else { break };
                    flags += usize::from(
                        insns.iter().any(|insn| insn.op.defs().contains(condition.left)),
                    );
                    if outcome { taken } else { next }
                }
                Terminator::Exit => {
                    let mut needs = Needs::default();
                    needs.step_terminator(Terminator::Exit, unit.notes().at_end(block));
                    if !insns.is_empty()
                        && outdated(&path, &needs, state, &trial, &unit.cx.env)
                            .is_some_and(RegSet::is_empty)
                    {
                        best = Some(Shortcut { block, exits: true, residue: None });
                    }
                    break;
                }
                Terminator::MayGoto { .. } => break,
            };
            let regs = outdated(&path, unit.liveness().before(block), state, &trial, &unit.cx.env)
                .filter(|_| !unit.order().in_loop(block));
            let residue = regs.filter(|_| flags > 0).and_then(|regs| residue(&path, regs));
            if regs.is_some_and(RegSet::is_empty) || residue.is_some() {
                best = Some(Shortcut { block, exits: false, residue });
            }
        }
        best
    }
}

/// The needed registers that `path` changes, unless the verifier needs one of its moves.
fn outdated(
    path: &[Insn],
    needs: &Needs,
    before: &State,
    after: &State,
    env: &Environment,
) -> Option<RegSet> {
    let written = path.iter().fold(RegSet::EMPTY, |regs, insn| regs | insn.op.defs());
    let gives_id = |insn: &Insn| {
        insn.op.as_copy().is_some_and(|(_, src)| {
            !env.verifier(&needs.verifier).may_lose_id(src) && !after[src].is_pointer()
        })
    };
    let is_changed = |reg: &ebpf_ir::Reg| !before[*reg].is_same_as(&after[*reg]);
    (!path.iter().any(gives_id)).then(|| (written & needs.regs).iter().filter(is_changed).collect())
}

/// The one move of `path` that sets all of `regs` from what held before it.
fn residue(path: &[Insn], regs: RegSet) -> Option<Insn> {
    let last = path.iter().rposition(|insn| !(insn.op.defs() & regs).is_empty())?;
    let is_independent =
        path[..last].iter().all(|insn| (insn.op.defs() & path[last].op.uses()).is_empty());
    let is_move = matches!(path[last].op, Op::Alu { op: ebpf_ir::AluOp::Mov, .. });
    (is_move && is_independent && path[last].op.defs() == regs).then_some(path[last])
}
