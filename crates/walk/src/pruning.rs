//! Where paths meet: whether this one may stop, and whether its state is saved. The kernel's `is_state_visited`.

use ebpf_ir::Reg;
use ebpf_ir::series::Ability;

use crate::failure::Fault;
use crate::path::{CheckpointId, Wanted};
use crate::program::Action;
use crate::state::{Holder, State};
use crate::subsumption::{Difference, Strictness};
use crate::value::{Kind, Value};
use crate::walker::Walker;

/// A checkpoint is due after this many jumps and instructions.
const SPACING: (u64, u64) = (2, 8);
/// Within a loop, it waits for either of these.
const LOOP_SPACING: (u64, u64) = (20, 100);
/// A longer history than this forces a checkpoint.
const MAX_HISTORY: u32 = 40;
/// A checkpoint is dropped after this many misses for each hit; at an iterator, while it is incomplete, after the second.
const PATIENCE: (u32, u32) = (3, 64);

impl Walker<'_> {
    /// Says whether a saved state stands for the present one.
    pub fn is_pruned(&mut self) -> Result<bool, Fault> {
        let iterates = self.iterates_here();
        let is_forced = iterates
            || self.series.has(Ability::ShortHistories) && self.state.history > MAX_HISTORY;
        let (jumps, steps) = (self.jumps - self.saved_at.0, self.processed - self.saved_at.1);
        let mut saves = is_forced || jumps >= SPACING.0 && steps >= SPACING.1;
        let (list, mut apart) = (self.saved_list(), None);
        for position in (0..self.saved[list].len()).rev() {
            let id = self.saved[list][position];
            let is_complete = self.path.checkpoints[id as usize].is_complete;
            let outcome = if is_complete {
                self.matches_complete(id)
            } else {
                self.matches_open(id, iterates)?
            };
            match outcome {
                Ok(()) => {
                    self.inherit_marks(id);
                    return Ok(true);
                }
                Err(Difference::At(depth, holder)) => apart = apart.or(Some((depth, holder))),
                Err(Difference::Other) => {}
            }
            saves &= is_complete || is_forced || jumps >= LOOP_SPACING.0 || steps >= LOOP_SPACING.1;
            let checkpoint = &mut self.path.checkpoints[id as usize];
            checkpoint.misses += u32::from(saves);
            let patience = if iterates && !is_complete { PATIENCE.1 } else { PATIENCE.0 };
            if checkpoint.misses > (checkpoint.hits + 1).saturating_mul(patience) {
                checkpoint.state = None;
                self.saved[list].remove(position);
            }
        }
        if let (Some(profile), Some((depth, holder))) = (&mut self.profile, apart) {
            profile.note_difference(self.pc, &self.state.frames[usize::from(depth)], holder);
        }
        if saves {
            self.saved_at = (self.jumps, self.processed);
            let id = self.path.save(&mut self.state);
            self.saved[list].push(id);
        }
        Ok(false)
    }

    /// The list of the states saved here. The kernel keeps one for each call of a function.
    fn saved_list(&mut self) -> usize {
        let next = self.saved.len();
        let list = *self.lists.entry((self.pc, self.state.top().entry)).or_insert(next);
        if list == next {
            self.saved.push(Vec::new());
        }
        list
    }

    /// Whether the present instruction begins a round of a loop that is walked until its states converge.
    fn iterates_here(&self) -> bool {
        match self.program.nodes[self.pc as usize].action {
            Action::MayGoto(_) => true,
            Action::Kfunc(kfunc) => self.program.advances_iterator(kfunc),
            Action::Helper(_) => {
                self.series.has(Ability::IteratedCallbacks) && self.program.runs_callback(self.pc)
            }
            _ => false,
        }
    }

    fn compare(&mut self, id: CheckpointId, strictness: Strictness) -> Result<(), Difference> {
        let old = self.path.checkpoints[id as usize].state.as_ref().ok_or(Difference::Other)?;
        let live =
            self.series.has(Ability::StaticLiveness).then(|| self.program.live_before(self.pc));
        self.comparer.compare((old, self.path.marks(id)), &self.state, strictness, live)
    }

    fn matches_complete(&mut self, id: CheckpointId) -> Result<(), Difference> {
        let entry = self.path.open_loop(id);
        self.compare(id, if entry.is_some() { Strictness::Ranges } else { Strictness::Marked })?;
        entry.into_iter().for_each(|entry| self.path.join_loop(entry));
        Ok(())
    }

    /// The path has come round to one of its own states.
    fn matches_open(
        &mut self,
        id: CheckpointId,
        iterates: bool,
    ) -> Result<Result<(), Difference>, Fault> {
        let Some(old) = &self.path.checkpoints[id as usize].state else {
            return Ok(Err(Difference::Other));
        };
        if old.rounds != self.state.rounds {
            if !iterates {
                return Ok(Err(Difference::Other));
            }
            let outcome = self.compare(id, Strictness::Ranges);
            if outcome.is_ok()
                && !matches!(self.program.nodes[self.pc as usize].action, Action::Helper(_))
            {
                self.path.join_loop(id);
            }
            return Ok(outcome);
        }
        let mut regs = Reg::ALL.into_iter();
        if let Some(reg) = regs.find(|&reg| !old[reg].is_identical(&self.state[reg])) {
            return Ok(Err(Difference::At(self.state.depth() as u8, Holder::Reg(reg))));
        }
        let is_exact = self.series.has(Ability::IteratedCallbacks);
        match self.compare(id, if is_exact { Strictness::Exact } else { Strictness::Marked }) {
            Ok(()) => Err(Fault::EndlessLoop),
            Err(difference) => Ok(Err(difference)),
        }
    }

    /// What the paths from a checkpoint read and rely on, this one would have too.
    fn inherit_marks(&mut self, id: CheckpointId) {
        self.path.checkpoints[id as usize].hits += 1;
        let mut wanted = Wanted::default();
        for (depth, frame) in self.state.frames.iter().enumerate() {
            let marks = self.path.marks(id)[depth];
            self.path.mark_read(depth, marks.read - frame.written);
            wanted[depth] = marks.read & marks.precise;
        }
        if wanted.iter().any(|holders| !holders.is_empty()) {
            self.path.mark_precise(wanted, self.state.depth(), true, self.program, self.series);
        }
    }

    /// Forgets each number of `state` that has changed since the round before, unless it was needed
    /// precisely: the kernel's `widen_imprecise_scalars`. `skipped` open checkpoints here are passed over.
    pub fn widen(&mut self, state: &mut State, skipped: usize) {
        self.has_widened = true;
        let Some(&list) = self.lists.get(&(self.pc, state.top().entry)) else { return };
        let earlier = self.saved[list].iter().rev().filter_map(|&id| {
            let checkpoint = &self.path.checkpoints[id as usize];
            let old = checkpoint
                .state
                .as_ref()
                .filter(|old| !checkpoint.is_complete && old.has_same_calls(state));
            Some((id, old?))
        });
        let Some((id, old)) = earlier.into_iter().nth(skipped) else { return };
        self.comparer.forget_ids();
        let frames = old.frames.iter().zip(&mut state.frames).zip(self.path.marks(id));
        for ((old, new), marks) in frames.rev() {
            for (holder, before) in
                old.values().filter(|(holder, _)| !marks.precise.contains(*holder))
            {
                if let Some(now) = new.get(holder)
                    && (before.kind, now.kind) == (Kind::Scalar, Kind::Scalar)
                    && !(before.is_like(now) && self.comparer.same_id(before.id, now.id))
                {
                    let Value { may_point, is_guess, set_at, .. } = *now;
                    new.revise(holder, Value { may_point, is_guess, set_at, ..Value::UNKNOWN });
                }
            }
        }
    }
}
