//! The path being walked: its instructions and checkpoints, and the marks that flow back along it.
//!
//! The walk is depth-first, so each waiting branch starts from a prefix of this path. A checkpoint is
//! complete once the path has been cut back past it.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Address, AluOp, Op, Operand, Reg, RegSet};

use crate::program::{Action, Program};
use crate::state::{Holder, Holders, Location, MAX_FRAMES, State};
use crate::value::Pc;

pub(crate) type CheckpointId = u32;

/// How often a loop is walked whose bound is a setting that we do not know.
const ROUNDS_ON_A_SETTING: usize = 3;
const SETTING_TESTS_SEARCHED: usize = 256;

/// How many steps may be traced back for each that is walked. Before 6.12 a short loop can go without
/// any checkpoint, and tracing it takes quadratic time.
const TRACED_PER_STEP: isize = 64;

/// What is noted about one frame of a checkpoint.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    /// What some path from here reads before it writes.
    pub read: Holders,
    /// The numbers whose bounds some path from here relies on.
    pub precise: Holders,
    /// What was written since the checkpoint before.
    written: Holders,
    scalars: Holders,
    /// How many stack words the frame had.
    words: u8,
}

/// A state that was saved, so that later paths can be pruned.
pub(crate) struct Checkpoint {
    /// Dropped when it has missed too often.
    pub state: Option<State>,
    /// Where its frames lie in [`Path::marks`].
    first_frame: u32,
    frames: u8,
    /// How many steps lead to it.
    steps: u32,
    /// Its place among the path's checkpoints.
    rank: u32,
    pub is_complete: bool,
    /// The start of the loop that it lies in, if paths from it were pruned against an incomplete state.
    loop_entry: Option<CheckpointId>,
    pub hits: u32,
    pub misses: u32,
}

/// One instruction of the path.
#[derive(Clone, Copy)]
struct Step {
    pc: Pc,
    depth: u8,
    /// The frame and stack word of a spill or a fill.
    word: Option<(u8, u8)>,
    /// How many of [`Path::links`] this test reached.
    links: u8,
    /// See [`crate::program::Node::affected`].
    affected: RegSet,
}

/// A prefix of the path.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    steps: usize,
    links: usize,
    checkpoints: usize,
}

#[derive(Default)]
pub(crate) struct Path {
    steps: Vec<Step>,
    links: Vec<Location>,
    /// The steps that tested a setting.
    setting_tests: Vec<usize>,
    open: Vec<CheckpointId>,
    pub checkpoints: Vec<Checkpoint>,
    marks: Vec<Marks>,
    /// How many of `open`, from the first, have had all their numbers made precise.
    all_precise: usize,
    /// How many more steps may be traced back, before all numbers are simply made precise.
    tracing_left: isize,
}

/// A set of holders for each frame.
pub(crate) type Wanted = [Holders; MAX_FRAMES];

impl Path {
    pub fn position(&self) -> Position {
        Position { steps: self.steps.len(), links: self.links.len(), checkpoints: self.open.len() }
    }

    pub fn cut_back(&mut self, to: Position) {
        self.steps.truncate(to.steps);
        self.links.truncate(to.links);
        self.setting_tests.truncate(self.setting_tests.partition_point(|&index| index < to.steps));
        self.all_precise = self.all_precise.min(to.checkpoints);
        while self.open.len() > to.checkpoints
            && let Some(id) = self.open.pop()
        {
            self.checkpoints[id as usize].is_complete = true;
            if let Some(entry) = self.checkpoints[id as usize].loop_entry {
                self.join_loop(entry);
            }
        }
    }

    pub fn step(&mut self, pc: Pc, depth: usize, affected: RegSet) {
        self.tracing_left += TRACED_PER_STEP;
        self.steps.push(Step { pc, depth: depth as u8, word: None, links: 0, affected });
    }

    /// Notes that the present instruction spills to or fills from this stack word.
    pub fn note_word(&mut self, frame: u8, word: u8) {
        self.steps.last_mut().into_iter().for_each(|step| step.word = Some((frame, word)));
    }

    /// Notes that the present test teaches all of these.
    pub fn note_links(&mut self, links: &[Location]) {
        self.links.extend(links);
        self.steps.last_mut().into_iter().for_each(|step| step.links = links.len() as u8);
    }

    /// Notes that the present instruction tests a setting. If the path has done so a few times, a setting
    /// may be the bound of a loop, and this gives where it went last time so that it can now leave.
    pub fn repeats_setting_test(&mut self) -> Option<Pc> {
        let (own, present) = self.steps.iter().enumerate().next_back()?;
        let mut earlier = self
            .setting_tests
            .iter()
            .rev()
            .take(SETTING_TESTS_SEARCHED)
            .filter(|&&index| self.steps[index].pc == present.pc);
        let went_to = earlier.next().map(|&index| self.steps[index + 1].pc);
        let has_repeated = earlier.nth(ROUNDS_ON_A_SETTING - 2).is_some();
        self.setting_tests.push(own);
        went_to.filter(|_| has_repeated)
    }

    pub fn save(&mut self, state: &mut State) -> CheckpointId {
        let (id, first_frame) = (self.checkpoints.len() as CheckpointId, self.marks.len() as u32);
        for frame in &mut state.frames {
            let written = std::mem::take(&mut frame.written);
            frame.regs.iter_mut().for_each(|value| value.is_precise = false);
            self.marks.push(Marks {
                written,
                scalars: frame.scalars(),
                words: frame.stack.len() as u8,
                ..Marks::default()
            });
        }
        state.history = 0;
        self.checkpoints.push(Checkpoint {
            state: Some(state.clone()),
            first_frame,
            frames: state.frames.len() as u8,
            steps: self.steps.len() as u32,
            rank: self.open.len() as u32,
            is_complete: false,
            loop_entry: None,
            hits: 0,
            misses: 0,
        });
        self.open.push(id);
        id
    }

    pub fn marks(&self, id: CheckpointId) -> &[Marks] {
        let checkpoint = &self.checkpoints[id as usize];
        &self.marks[checkpoint.first_frame as usize..][..checkpoint.frames.into()]
    }

    fn marks_at(&mut self, rank: usize) -> &mut [Marks] {
        let checkpoint = &self.checkpoints[self.open[rank] as usize];
        &mut self.marks[checkpoint.first_frame as usize..][..checkpoint.frames.into()]
    }

    /// The start of the outermost loop around a checkpoint, while that loop is being walked.
    pub fn open_loop(&self, id: CheckpointId) -> Option<CheckpointId> {
        let mut entry = self.checkpoints[id as usize].loop_entry?;
        while let Some(outer) =
            self.checkpoints[entry as usize].loop_entry.filter(|&outer| outer != entry)
        {
            entry = outer;
        }
        (!self.checkpoints[entry as usize].is_complete).then_some(entry)
    }

    /// Notes that the path leads back to `entry`.
    pub fn join_loop(&mut self, entry: CheckpointId) {
        let Some(&last) = self.open.last() else { return };
        let [own, other] =
            [last, entry].map(|id| &self.checkpoints[self.open_loop(id).unwrap_or(id) as usize]);
        if !other.is_complete && other.rank <= own.rank {
            self.checkpoints[last as usize].loop_entry = Some(entry);
        }
    }

    /// Marks holders that the present state has not written as read, back to where they were.
    pub fn mark_read(&mut self, depth: usize, mut holders: Holders) {
        for rank in (0..self.open.len()).rev() {
            let Some(marks) = self.marks_at(rank).get_mut(depth) else { return };
            holders = holders - marks.read;
            marks.read |= holders;
            holders = holders - marks.written;
            if holders.is_empty() {
                return;
            }
        }
    }

    fn mark_all_precise(&mut self, checkpoints: usize) {
        for rank in self.all_precise..checkpoints {
            self.marks_at(rank).iter_mut().for_each(|marks| marks.precise = marks.scalars);
        }
        self.all_precise = self.all_precise.max(checkpoints);
    }

    /// Marks all that went into the `wanted` numbers as precise: the kernel's `mark_chain_precision`.
    /// They are those before the last step, or with `includes_last` those after it.
    pub fn mark_precise(
        &mut self,
        mut wanted: Wanted,
        depth: usize,
        includes_last: bool,
        program: &Program,
        series: Series,
    ) {
        if self.tracing_left < 0 {
            return self.mark_all_precise(self.open.len());
        }
        let (mut index, mut links, mut later_depth) =
            (self.steps.len(), self.links.len(), depth as u8);
        if !includes_last && let Some(last) = self.steps.last() {
            (index, links) = (index - 1, links - usize::from(last.links));
        }
        for rank in (0..self.open.len()).rev() {
            let start = self.checkpoints[self.open[rank] as usize].steps as usize;
            for step in self.steps[start.min(index)..index].iter().rev() {
                self.tracing_left -= 1;
                let own = wanted[usize::from(step.depth)].regs | Reg::R10;
                let is_plain = step.depth == later_depth && step.links == 0 && step.word.is_none();
                if is_plain && (own & step.affected).is_empty() {
                    continue;
                }
                let linked = &self.links[links - usize::from(step.links)..links];
                links -= linked.len();
                if !series.has(Ability::PrecisionAcrossCalls) && program.hides_precision(step.pc) {
                    return self.mark_all_precise(rank + 1);
                }
                spread(&mut wanted, linked);
                step.trace_back(&mut wanted, later_depth, program, series);
                spread(&mut wanted, linked);
                later_depth = step.depth;
                if wanted[usize::from(later_depth)].is_empty()
                    && wanted.iter().all(|holders| holders.is_empty())
                {
                    return;
                }
            }
            index = start;
            let is_unallocated = |(marks, holders): (&Marks, &Holders)| {
                holders.words.unbounded_shr(marks.words.into()) != 0
            };
            if !series.has(Ability::PrecisionThroughPointers)
                && self.marks(self.open[rank]).iter().zip(&wanted).any(is_unallocated)
            {
                self.mark_all_precise(rank);
            }
            let mut is_new = false;
            for (marks, holders) in self.marks_at(rank).iter_mut().zip(&mut wanted) {
                *holders = *holders & marks.scalars;
                let new = *holders - marks.precise;
                marks.precise |= new;
                is_new |= !new.is_empty();
                if series.has(Ability::PrecisionAcrossCalls) {
                    *holders = new;
                }
            }
            if !is_new {
                return;
            }
        }
    }
}

/// If one of the registers that a test reached is wanted, all are.
fn spread(wanted: &mut Wanted, linked: &[Location]) {
    if linked.iter().any(|&(depth, holder)| wanted[usize::from(depth)].contains(holder)) {
        linked.iter().for_each(|&(depth, holder)| wanted[usize::from(depth)] |= holder.into());
    }
}

impl Step {
    /// Turns what is wanted after this step into what is wanted before it.
    fn trace_back(&self, wanted: &mut Wanted, later_depth: u8, program: &Program, series: Series) {
        let (depth, action) = (usize::from(self.depth), &program.nodes[self.pc as usize].action);
        if later_depth != self.depth {
            let other = &mut wanted[usize::from(later_depth)];
            let passed = match action {
                Action::Exit => other.regs & Reg::R0.into(),
                Action::Call(_) => other.regs & RegSet::ARGUMENTS,
                _ => RegSet::EMPTY,
            };
            *other = if later_depth > self.depth {
                Holders::default()
            } else {
                Holders { regs: other.regs - Reg::R0, ..*other }
            };
            wanted[depth].regs |= passed;
            return;
        }
        // An older verifier goes by the instruction alone, whether or not that was a spill or a fill.
        let word = |at: Address| match series.has(Ability::PrecisionThroughPointers) {
            true => self.word.map(|(frame, word)| (usize::from(frame), Holder::StackWord(word))),
            false => at
                .frame_offset()
                .filter(|offset| (-512..0).contains(offset))
                .map(|offset| (depth, Holder::StackWord((!offset / 8) as u8))),
        };
        let regs = &mut wanted[depth].regs;
        match *action {
            Action::Op(Op::Alu { op, dst, src, .. }) if regs.contains(dst) => {
                regs.set(dst, op != AluOp::Mov);
                *regs |= src.reg();
            }
            Action::Op(Op::SignExtend { dst, src, .. } | Op::Cast { dst, src, .. })
                if regs.contains(dst) =>
            {
                *regs = (*regs - dst) | src;
            }
            Action::Op(Op::Load { dst, from, .. }) if regs.contains(dst) => {
                regs.remove(dst);
                word(from).into_iter().for_each(|(frame, holder)| wanted[frame] |= holder.into());
            }
            Action::Op(Op::Store { to, src, .. }) => {
                if let Some((frame, holder)) =
                    word(to).filter(|&(frame, holder)| wanted[frame].contains(holder))
                {
                    wanted[frame] = wanted[frame] - holder.into();
                    wanted[depth].regs |= src.reg();
                }
            }
            Action::Op(op @ (Op::Atomic { .. } | Op::PacketLoad { .. })) => {
                *regs = *regs - op.defs()
            }
            Action::Set { dst, .. } | Action::Relocated { dst, op: AluOp::Mov, .. } => {
                regs.remove(dst)
            }
            Action::Helper(_) | Action::Kfunc(_) | Action::Global(_) => {
                *regs = *regs - RegSet::CALLER_SAVED
            }
            Action::If(condition, _)
                if matches!(condition.right, Operand::Reg(_))
                    && !(*regs & condition.uses()).is_empty() =>
            {
                *regs |= condition.uses();
            }
            _ => {}
        }
        wanted[depth].regs.remove(Reg::R10);
    }
}
