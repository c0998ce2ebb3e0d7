//! Runs backward rules. These may change whatever is not needed later. The walk works out the needs
//! from the code as already rewritten, so one rewrite cannot spoil what another relied on.

use ebpf_ir::analysis::{Needs, Note, Summary, Value, Verifier, VerifierNeeds};
use ebpf_ir::{AluOp, Block, Insn, Op, Operand, Reg, RegSet, Terminator};

use crate::forward::Rewrite;
use crate::map_references::MapReferences;
use crate::tally::Tally;
use crate::unit::{Change, Context, Unit};

/// How far back a rule looks for the instruction that set a register.
const LOOK_BACK: usize = 24;

/// A pass that looks at the needs after what it rewrites.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    /// Runs first, on a whole block.
    pub block: fn(&NotedBlock, &Context) -> Option<Patch>,
    pub terminator: fn(Terminator, &Note, &Needs, &Context) -> Option<Terminator>,
    pub insn: fn(&Site) -> Option<Edit>,
}

impl Rule {
    pub const NOTHING: Rule =
        Rule { block: |_, _| None, terminator: |_, _, _, _| None, insn: |_| None };
}

/// The instructions of a block, each with its note, and the needs after the last.
pub(crate) struct NotedBlock {
    pub insns: Vec<Insn>,
    pub notes: Vec<Note>,
    needs: Needs,
}

/// The part of [`Needs`] that is kept for every instruction of a noted block.
#[derive(Clone, Copy, Default)]
pub(crate) struct After {
    pub regs: RegSet,
    pub verifier: VerifierNeeds,
}

/// Replacements within a noted block.
#[derive(Default)]
pub(crate) struct Patch {
    /// For each instruction, what takes its place, if anything does.
    replacements: Vec<Option<Vec<(Op, Note)>>>,
    pub rewrites: usize,
}

impl Patch {
    pub fn delete(&mut self, index: usize) {
        self.replace(index, Vec::new());
    }

    pub fn replace(&mut self, index: usize, ops: Vec<(Op, Note)>) {
        self.replacements.resize(self.replacements.len().max(index + 1), None);
        self.replacements[index] = Some(ops);
    }

    pub fn unless_empty(self) -> Option<Patch> {
        (self.rewrites > 0).then_some(self)
    }
}

impl NotedBlock {
    /// What is needed after each instruction.
    pub fn needs_after(&self, cx: &Context) -> Vec<After> {
        let (mut needs, mut after) = (self.needs, vec![After::default(); self.insns.len()]);
        for ((insn, note), after) in self.insns.iter().zip(&self.notes).zip(&mut after).rev() {
            *after = After { regs: needs.regs, verifier: needs.verifier };
            needs.step(&insn.op, note, &cx.env);
        }
        after
    }

    fn slots(&self) -> usize {
        self.insns.iter().map(|insn| insn.op.slots()).sum()
    }

    fn apply(&mut self, mut patch: Patch) {
        patch.replacements.resize(self.insns.len(), None);
        let old = self.insns.split_off(0).into_iter().zip(self.notes.split_off(0));
        for ((insn, note), replacement) in old.zip(patch.replacements) {
            let kept = replacement.is_none().then_some((insn.op, note));
            for (op, note) in replacement.into_iter().flatten().chain(kept) {
                self.insns.push(Insn { op, ..insn });
                self.notes.push(note);
            }
        }
    }

    /// Rewrites one instruction. Deleting is cheap, since it lies near the end.
    fn rewrite(&mut self, index: usize, rewrite: Rewrite) {
        let Rewrite::Replace(op) = rewrite else {
            self.insns.remove(index);
            self.notes.remove(index);
            return;
        };
        let (old, note) =
            (std::mem::replace(&mut self.insns[index].op, op), &mut self.notes[index]);
        let operands = |op| {
            if let Op::Alu { dst, src, .. } = op {
                [Some(dst.into()), Some(src)]
            } else {
                [None; 2]
            }
        };
        let known = operands(old).into_iter().zip([note.dst, note.src]);
        let summary = |operand| match operand {
            Some(Operand::Imm(imm)) => Summary::from(&Value::constant(imm as u64)),
            _ => known.clone().find(|old| old.0 == operand).map_or(Summary::UNKNOWN, |old| old.1),
        };
        [note.dst, note.src] = operands(op).map(summary);
    }
}

/// An instruction as a rule sees it.
pub(crate) struct Site<'a> {
    pub op: Op,
    pub note: &'a Note,
    /// What is needed after it.
    pub needs: &'a Needs,
    pub cx: &'a Context<'a>,
    pub maps: &'a MapReferences,
    /// The block up to and including it.
    noted: &'a NotedBlock,
}

/// An earlier instruction of the same block.
#[derive(Clone, Copy)]
pub(crate) struct Earlier<'a> {
    pub op: Op,
    pub note: &'a Note,
    index: usize,
}

impl<'a> Site<'a> {
    /// The instruction that last wrote `reg`, if nothing has read it since.
    pub fn producer(&self, reg: Reg) -> Option<Earlier<'a>> {
        self.producer_before(self.noted.insns.len() - 1, reg)
    }

    /// The same, as seen from an earlier instruction.
    pub fn producer_for(&self, consumer: Earlier, reg: Reg) -> Option<Earlier<'a>> {
        self.producer_before(consumer.index, reg)
    }

    fn producer_before(&self, end: usize, reg: Reg) -> Option<Earlier<'a>> {
        let insns = &self.noted.insns;
        let touches = |&index: &usize| insns[index].op.regs().contains(reg);
        let index = (0..end).rev().take(LOOK_BACK).find(touches)?;
        let Insn { op, frozen, .. } = insns[index];
        (op.pure_result() == Some(reg) && !frozen).then(|| Earlier {
            op,
            note: &self.noted.notes[index],
            index,
        })
    }

    /// The instructions between `earlier` and this one.
    pub fn since(&self, earlier: Earlier) -> impl Iterator<Item = &'a Op> + use<'a> {
        self.noted.insns[earlier.index + 1..self.noted.insns.len() - 1].iter().map(|insn| &insn.op)
    }

    /// The verifier after this instruction.
    pub fn verifier(&self) -> Verifier<'a> {
        self.cx.env.verifier(&self.needs.verifier)
    }

    /// The instruction that clears the upper half of `reg`, which holds `value`. A move leaves a number
    /// that fits linked to its copies, and an addition does not.
    pub fn zero_extension(&self, reg: Reg, value: &Summary) -> Op {
        match self.verifier().may_change_bounds(reg) || self.verifier().may_stay_linked(reg, value)
        {
            true => Op::alu32(AluOp::Mov, reg, reg),
            false => Op::alu32(AluOp::Add, reg, 0),
        }
    }
}

/// What becomes of an instruction, and of up to two before it.
pub(crate) struct Edit {
    own: Rewrite,
    /// From the nearest.
    earlier: [Option<(usize, Rewrite)>; 2],
}

impl Edit {
    pub const DELETE: Edit = Edit { own: Rewrite::Delete, earlier: [None; 2] };

    pub fn replace(op: Op) -> Edit {
        Edit { own: Rewrite::Replace(op), ..Edit::DELETE }
    }

    /// Also rewrites an earlier instruction.
    pub fn and(mut self, earlier: Earlier, rewrite: Rewrite) -> Edit {
        self.earlier[self.earlier.iter().flatten().count()] = Some((earlier.index, rewrite));
        self
    }

    /// Does the work of both instructions in the place of the earlier.
    pub fn fuse(earlier: Earlier, op: Op) -> Edit {
        Edit::DELETE.and(earlier, Rewrite::Replace(op))
    }
}

struct Walk<'a> {
    rules: &'a [(usize, Rule)],
    cx: Context<'a>,
    tally: &'a mut Tally,
    maps: MapReferences,
    change: Change,
}

/// Each rule comes with its place in the table of passes.
pub(crate) fn sweep(unit: &mut Unit, rules: &[(usize, Rule)], tally: &mut Tally) {
    let maps = MapReferences::new(unit.cfg(), &unit.cx);
    let mut walk = Walk { rules, cx: unit.cx, tally, maps, change: Change::Nothing };
    unit.edit_backward(|cfg, order, notes, liveness| {
        let mut noted =
            NotedBlock { insns: Vec::new(), notes: Vec::new(), needs: Needs::default() };
        for &id in order.blocks().iter().rev() {
            noted.needs = liveness.after(cfg, id);
            noted.notes.extend_from_slice(notes.of(id));
            walk.block(&mut cfg[id], &mut noted);
            if !order.is_loop_header(id) {
                liveness.set(id, noted.needs);
            }
        }
        walk.change
    });
}

impl Walk<'_> {
    fn record(&mut self, pass: usize, rewrites: usize, slots_before: usize, slots_after: usize) {
        self.tally.record(pass, rewrites, slots_before, slots_after);
        self.change = self.change.max(Change::Instructions);
    }

    /// Empties the noted block into the block, last instruction first, and leaves the needs at its start.
    fn block(&mut self, block: &mut Block, noted: &mut NotedBlock) {
        let note = noted.notes.pop().unwrap_or_default();
        for &(pass, rule) in self.rules {
            if let Some(new) = (rule.terminator)(block.terminator, &note, &noted.needs, &self.cx)
                && self.cx.fuel.take()
            {
                self.record(pass, 1, usize::from(new.taken().is_none()), 0);
                block.terminator = new;
            }
        }
        noted.needs.step_terminator(block.terminator, &note);
        noted.insns.append(&mut block.insns);
        for &(pass, rule) in self.rules {
            if let Some(patch) = (rule.block)(noted, &self.cx) {
                let (rewrites, before) = (patch.rewrites, noted.slots());
                noted.apply(patch);
                self.record(pass, rewrites, before, noted.slots());
            }
        }
        while let (Some(&insn), Some(note)) = (noted.insns.last(), noted.notes.last()) {
            let site = Site {
                op: insn.op,
                note,
                needs: &noted.needs,
                cx: &self.cx,
                maps: &self.maps,
                noted,
            };
            let fire = |(pass, rule): &(usize, Rule)| Some((*pass, (rule.insn)(&site)?));
            if let Some((pass, edit)) =
                (!insn.frozen).then(|| self.rules.iter().find_map(fire)).flatten()
                && self.cx.fuel.take()
            {
                self.apply(pass, edit, noted);
            } else {
                noted.needs.step(&insn.op, note, &self.cx.env);
                block.insns.extend(noted.insns.pop());
                noted.notes.pop();
            }
        }
        block.insns.reverse();
    }

    fn apply(&mut self, pass: usize, edit: Edit, noted: &mut NotedBlock) {
        let (mut before, mut after) = (0, 0);
        if let (Some(_), Some(note)) = (edit.earlier[0], noted.notes.last_mut()) {
            // What fed the instruction is about to change.
            note.dst = Summary::UNKNOWN;
        }
        for (index, rewrite) in
            [Some((noted.insns.len() - 1, edit.own))].into_iter().chain(edit.earlier).flatten()
        {
            self.maps.remove(&noted.insns[index].op);
            (before, after) = (before + noted.insns[index].op.slots(), after + rewrite.slots());
            noted.rewrite(index, rewrite);
        }
        self.record(pass, 1, before, after);
    }
}
