//! Code without addresses, in which equal tails are one, and its layout as a filter.

use rustc_hash::FxHashMap;

use crate::insn::{Insn, Operand, Test};

/// An instruction of a [`Graph`], with all that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Return(Insn),
    Then(Insn, Label),
    Branch { test: Test, operand: Operand, yes: Label, no: Label },
}

#[derive(Default)]
pub struct Graph {
    /// Each with the length of the longest path from it.
    steps: Vec<(Step, u32)>,
    labels: FxHashMap<Step, Label>,
}

impl Graph {
    pub fn exit(&mut self, insn: Insn) -> Label {
        self.add(Step::Return(insn), 0)
    }

    /// Instructions that do not jump, and then `next`.
    pub fn sequence(&mut self, insns: &[Insn], next: Label) -> Label {
        insns.iter().rfold(next, |next, &insn| self.add(Step::Then(insn, next), self.height(next)))
    }

    pub fn branch(&mut self, test: Test, operand: Operand, yes: Label, no: Label) -> Label {
        if yes == no {
            return yes;
        }
        self.add(Step::Branch { test, operand, yes, no }, self.height(yes).max(self.height(no)))
    }

    /// The instructions on the longest path from `label`.
    pub fn height(&self, label: Label) -> u32 {
        self.steps[label.0 as usize].1
    }

    /// Lays out the code that the last of `roots` reaches. What an earlier root reaches goes after
    /// all that only later ones reach.
    pub fn lay_out(&self, roots: &[Label]) -> Vec<Insn> {
        let unplaced = vec![None; self.steps.len()];
        let mut layout =
            Layout { graph: self, reversed: Vec::new(), home: unplaced.clone(), nearest: unplaced };
        let mut pending: Vec<_> = roots.iter().rev().copied().collect();
        while let Some(&label) = pending.last() {
            // What is placed last comes first. The kernel makes one instruction of a branch that
            // falls through when its test fails, and often two of another.
            let successors = match self.step(label) {
                Step::Return(_) => [None, None],
                Step::Then(_, next) => [Some(next), None],
                Step::Branch { yes, no, .. } => [Some(yes), Some(no)],
            };
            match successors.into_iter().flatten().find(|&next| !layout.is_placed(next)) {
                Some(next) => pending.push(next),
                None => {
                    if !layout.is_placed(label) {
                        layout.place(label);
                    }
                    pending.pop();
                }
            }
        }
        roots.last().into_iter().for_each(|&entry| layout.fall_into(entry));
        layout.reversed.into_iter().rev().collect()
    }

    fn step(&self, label: Label) -> Step {
        self.steps[label.0 as usize].0
    }

    fn add(&mut self, step: Step, height_below: u32) -> Label {
        *self.labels.entry(step).or_insert_with(|| {
            self.steps.push((step, height_below + 1));
            Label(self.steps.len() as u32 - 1)
        })
    }
}

/// Writes code from its end, so that each jump's target is known. Positions count from the end.
struct Layout<'a> {
    graph: &'a Graph,
    reversed: Vec<Insn>,
    home: Vec<Option<usize>>,
    /// The latest instruction that does what a label does: itself, a copy, or a jump to it.
    nearest: Vec<Option<usize>>,
}

const LONGEST_SKIP: usize = u8::MAX as usize;

impl Layout<'_> {
    fn is_placed(&self, label: Label) -> bool {
        self.home[label.0 as usize].is_some()
    }

    fn skip(&self, position: Option<usize>) -> usize {
        self.reversed.len() - 1 - position.expect("successors are placed first")
    }

    fn skip_to(&self, label: Label) -> usize {
        self.skip(self.nearest[label.0 as usize])
    }

    fn push(&mut self, label: Label, insn: Insn) {
        self.nearest[label.0 as usize] = Some(self.reversed.len());
        self.reversed.push(insn);
    }

    fn place(&mut self, label: Label) {
        let insn = match self.graph.step(label) {
            Step::Return(insn) => insn,
            Step::Then(insn, next) => {
                self.fall_into(next);
                insn
            }
            Step::Branch { yes, no, .. } => {
                // A relay for one target moves the other further away.
                while let Some(far) =
                    [yes, no].into_iter().find(|&to| self.skip_to(to) > LONGEST_SKIP)
                {
                    self.relay(far);
                }
                self.copy(label).expect("both targets are in reach")
            }
        };
        self.home[label.0 as usize] = Some(self.reversed.len());
        self.push(label, insn);
    }

    fn fall_into(&mut self, label: Label) {
        if self.skip_to(label) > 0 {
            self.relay(label);
        }
    }

    /// Makes the next instruction do what `label` does. A copy is as small as a jump, and faster.
    fn relay(&mut self, label: Label) {
        let jump = Insn::Jump(self.skip(self.home[label.0 as usize]) as u32);
        self.push(label, self.copy(label).unwrap_or(jump));
    }

    /// The one instruction that would do what `label` does if it were placed now.
    fn copy(&self, label: Label) -> Option<Insn> {
        match self.graph.step(label) {
            // In the kernel's check of scratch memory a return falls through. `RET A` ends the
            // general path, and a copy amid that path could fail the check.
            Step::Return(Insn::ReturnA) | Step::Then(..) => None,
            Step::Return(insn) => Some(insn),
            Step::Branch { test, operand, yes, no } => {
                let [yes, no] = [yes, no].map(|to| u8::try_from(self.skip_to(to)).ok());
                Some(Insn::Branch { test, operand, yes: yes?, no: no? })
            }
        }
    }
}
