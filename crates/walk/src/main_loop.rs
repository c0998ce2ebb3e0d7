//! The main loop: one path at a time, depth first, with the other edges waiting. The kernel's `do_check`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use ebpf_ir::RegSet;
use ebpf_ir::series::{Ability, Series};
use rustc_hash::FxHashMap as HashMap;

use crate::arrivals::{Arrivals, Watcher};
use crate::failure::{Fault, require};
use crate::frames::deepest_chain;
use crate::outcome::{Conditions, Failure, Walk};
use crate::path::Path;
use crate::profile::Recorder;
use crate::program::Program;
use crate::state::{Entry, Frame, State};
use crate::subsumption::Comparer;
use crate::value::{Kind, Value};
use crate::walker::{Root, Waiting, Walker};
use crate::{Site, steps};

/// A path ends after this many failures, since they may be all that ends a loop.
const FAILURES_PASSED: u32 = 128;

impl Program<'_> {
    /// Walks the program as a verifier would.
    pub fn walk(&self, conditions: Conditions) -> Walk {
        let mut walker = self.start(conditions);
        walker.run_until(u64::MAX);
        walker.outcome
    }

    /// Also says what came to each place that `is_watched`.
    pub fn watch(
        &self,
        conditions: Conditions,
        is_watched: impl Fn(Site) -> bool,
    ) -> (Walk, BTreeMap<Site, Arrivals>) {
        let mut walker = self.start(conditions);
        walker.watcher = Some(Watcher::new(self, is_watched));
        walker.run_until(u64::MAX);
        (walker.outcome, walker.watcher.map(|it| it.finish(self)).unwrap_or_default())
    }

    /// A walk that has taken no step yet.
    pub(crate) fn start(&self, conditions: Conditions) -> Walker<'_> {
        let series = Series::new(conditions.kernel);
        let mut walker = Walker {
            program: self,
            conditions,
            series,
            state: State::new(Frame::new(0, Entry::Root, 0)),
            pc: 0,
            path: Path::default(),
            waiting: Vec::new(),
            saved: Vec::new(),
            lists: HashMap::default(),
            comparer: Comparer::new(
                series,
                conditions.privileged && series.has(Ability::UnsetStack),
            ),
            processed: 0,
            jumps: 0,
            saved_at: (0, 0),
            is_in_history: false,
            last_id: 0,
            stack_used: vec![0; self.functions.len()],
            roots: vec![Root::No; self.functions.len()],
            due: vec![(0, vec![Value::pointer(Kind::Context)])],
            is_reached: vec![false; self.nodes.len()],
            profile: conditions.profiles.then(Recorder::default),
            watcher: None,
            outcome: Walk::default(),
            is_over: false,
            has_widened: false,
        };
        if !series.has(Ability::LazyGlobalFunctions) {
            (0..self.functions.len() as u32)
                .rev()
                .for_each(|function| walker.schedule_global(function));
        }
        walker.take_next_path();
        walker
    }
}

impl Walker<'_> {
    /// Goes on until the walk is over, or has processed `pause` instructions in all.
    pub fn run_until(&mut self, pause: u64) {
        while !self.is_over && self.processed < pause {
            match self.follow_path(pause) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => self.take_next_path(),
                Err(fault) => self.meet(fault),
            }
        }
    }

    /// Takes up the edge that has waited least, or else the next function that is walked on its own.
    fn take_next_path(&mut self) {
        if let Some(Waiting { state, pc, position }) = self.waiting.pop() {
            (self.state, self.pc) = (state, pc);
            self.path.cut_back(position);
        } else if let Some((function, arguments)) = self.due.pop() {
            self.pc = self.program.functions[function as usize].start;
            self.state = State::new(Frame::new(0, Entry::Root, function));
            RegSet::ARGUMENTS.iter().zip(arguments).for_each(|(reg, value)| self.set(reg, value));
            (self.path, self.saved, self.lists) = Default::default();
        } else {
            self.finish(true);
        }
    }

    fn meet(&mut self, fault: Fault) {
        let State { is_speculative, is_doubtful, .. } = self.state;
        if is_speculative && self.series.has(Ability::SpeculationBarriers) && !fault.ends_walk() {
            return self.take_next_path();
        }
        self.fail(Failure { fault, site: self.program.site(self.pc), is_doubtful });
        let is_last = if self.conditions.keeps_going { self.is_refused() } else { !is_doubtful };
        if fault.ends_walk() || is_last {
            return self.finish(false);
        }
        self.state.failures += 1;
        let may_pass = self.conditions.keeps_going
            && !is_speculative
            && self.state.failures <= FAILURES_PASSED
            && fault != Fault::EndlessLoop
            && !fault.is_beyond_doubt();
        match may_pass.then(|| steps::excuse(self)).flatten() {
            Some(next) => self.pc = next,
            None => self.take_next_path(),
        }
    }

    /// Breaks where the path ends.
    fn follow_path(&mut self, pause: u64) -> Result<ControlFlow<()>, Fault> {
        let prunes_after_goto = !self.series.has(Ability::FewerPrunePoints);
        let iterates_callbacks = self.series.has(Ability::IteratedCallbacks);
        while self.processed < pause {
            self.processed += 1;
            require(self.processed <= self.conditions.budget, Fault::TooMuchWork)?;
            self.is_reached[self.pc as usize] = true;
            if let Some(profile) = &mut self.profile {
                profile.note_step(self.pc, &self.state);
            }
            if let Some(watcher) = &mut self.watcher {
                watcher.note(self.pc, &self.state);
            }
            let node = &self.program.nodes[self.pc as usize];
            let is_prune_point = node.is_prune_point
                || node.follows_goto && prunes_after_goto
                || iterates_callbacks && self.program.runs_callback(self.pc);
            if is_prune_point && self.is_pruned()? {
                return Ok(ControlFlow::Break(()));
            }
            self.is_in_history = false;
            if node.is_jump_point {
                self.note_in_history();
            }
            self.path.step(self.pc, self.state.depth(), node.affected);
            match steps::step(self, &node.action)? {
                Some(next) => self.pc = next,
                None => return Ok(ControlFlow::Break(())),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn fail(&mut self, failure: Failure) {
        if !self.outcome.failures.contains(&failure) {
            self.outcome.failures.push(failure);
        }
    }

    fn finish(&mut self, is_complete: bool) {
        let is_root = |function: usize| function == 0 || self.roots[function] == Root::Asynchronous;
        let (chain, fault) = deepest_chain(self.program, &self.stack_used, is_root, self.series);
        let functions = &self.program.functions;
        if let Some((function, fault)) = fault.filter(|_| is_complete) {
            let site = Site { function: functions[function].id, slot: 0 };
            self.fail(Failure { fault, site, is_doubtful: false });
        }
        self.outcome.processed = self.processed;
        self.outcome.reached =
            self.is_reached.iter().filter(|&&is_reached| is_reached).count() as u64;
        self.outcome.deepest_chain =
            chain.into_iter().map(|(function, bytes)| (functions[function].id, bytes)).collect();
        self.outcome.profile = self.profile.take().map(|profile| profile.finish(self.program));
        (self.path, self.saved, self.lists, self.waiting) = Default::default();
        self.is_over = true;
    }
}
