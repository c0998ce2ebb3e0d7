//! Runs forward rules. These keep the value of every register, so many can share one walk, each
//! seeing the facts that the others' rewrites bring.

use ebpf_ir::analysis::{Flow, Note, State};
use ebpf_ir::{Insn, Op, Terminator};

use crate::tally::Tally;
use crate::unit::{Change, Context, Unit};

/// What becomes of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rewrite {
    Delete,
    Replace(Op),
}

impl Rewrite {
    pub fn op(self) -> Option<Op> {
        if let Rewrite::Replace(op) = self { Some(op) } else { None }
    }

    pub fn slots(self) -> usize {
        self.op().map_or(0, |op| op.slots())
    }
}

/// A pass that looks at one instruction and the state before it. It must make no cycle with another.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    pub insn: fn(&Op, &State, &Context) -> Option<Rewrite>,
    pub terminator: fn(Terminator, &State, &Context) -> Option<Terminator>,
}

impl Rule {
    pub const NOTHING: Rule = Rule { insn: |_, _, _| None, terminator: |_, _, _| None };
}

/// Each rule comes with its place in the table of passes.
pub(crate) fn sweep(unit: &mut Unit, rules: &[(usize, Rule)], tally: &mut Tally) {
    let cx = unit.cx;
    unit.edit_forward(|cfg, order, notes| {
        let mut change = Change::Nothing;
        let mut flow = Flow::new(cfg, order, &cx.env);
        for &id in order.blocks() {
            let Some(mut state) = flow.enter(id) else { continue };
            let block = &mut cfg[id];
            block.insns.retain_mut(|Insn { op, frozen, .. }| {
                let fire = |op: &Op| {
                    rules
                        .iter()
                        .find_map(|(pass, rule)| Some((*pass, (rule.insn)(op, &state, &cx)?)))
                };
                while let Some((pass, rewrite)) = (!*frozen).then(|| fire(op)).flatten()
                    && cx.fuel.take()
                {
                    tally.record(pass, 1, op.slots(), rewrite.slots());
                    change = change.max(Change::Instructions);
                    let Some(replacement) = rewrite.op() else { return false };
                    *op = replacement;
                }
                notes.push(Note::new(op, &state, &cx.env));
                state.step(op, &cx.env);
                true
            });
            let fire = |old| {
                rules
                    .iter()
                    .find_map(|(pass, rule)| Some((*pass, (rule.terminator)(old, &state, &cx)?)))
            };
            while let Some((pass, new)) = fire(block.terminator)
                && cx.fuel.take()
            {
                let folded = new.taken() != block.terminator.taken();
                tally.record(pass, 1, folded.into(), 0);
                change = change.max(if folded { Change::Edges } else { Change::Instructions });
                block.terminator = new;
            }
            notes.end_block(id, block.insns.len(), Note::of_terminator(block.terminator, &state));
            flow.leave(id, block.terminator, state);
        }
        change
    });
}
