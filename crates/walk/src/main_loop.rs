//! The main loop: one path at a time, depth first, with the other edges waiting. The kernel's `do_check`.

use ebpf_ir::RegSet;
use ebpf_ir::series::{Ability, Series};
use rustc_hash::FxHashMap as HashMap;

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

impl Program<'_> {
    /// Walks the program as a verifier would.
    pub fn walk(&self, conditions: Conditions) -> Walk {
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
            outcome: Walk::default(),
        };
        if !series.has(Ability::LazyGlobalFunctions) {
            (0..self.functions.len() as u32)
                .rev()
                .for_each(|function| walker.schedule_global(function));
        }
        let mut goes_on = true;
        while goes_on && let Some((function, arguments)) = walker.due.pop() {
            goes_on = walker.walk_from(function, &arguments);
        }
        walker.finish(goes_on)
    }
}

impl Walker<'_> {
    /// Says whether the verifier would go on to other functions.
    fn walk_from(&mut self, function: u32, arguments: &[Value]) -> bool {
        self.pc = self.program.functions[function as usize].start;
        self.state = State::new(Frame::new(0, Entry::Root, function));
        RegSet::ARGUMENTS.iter().zip(arguments).for_each(|(reg, &value)| self.set(reg, value));
        (self.path, self.saved, self.lists) = Default::default();
        loop {
            if let Err(fault) = self.follow_path() {
                let gets_barrier =
                    self.state.is_speculative && self.series.has(Ability::SpeculationBarriers);
                if fault.ends_walk() || !gets_barrier {
                    let is_doubtful = self.state.is_doubtful;
                    self.fail(Failure { fault, site: self.program.site(self.pc), is_doubtful });
                    let stops = fault == Fault::TooNew || !self.conditions.keeps_going;
                    if fault.ends_walk() || stops && !is_doubtful {
                        return false;
                    }
                }
            }
            let Some(Waiting { state, pc, position }) = self.waiting.pop() else { return true };
            (self.state, self.pc) = (state, pc);
            self.path.cut_back(position);
        }
    }

    fn follow_path(&mut self) -> Result<(), Fault> {
        let prunes_after_goto = !self.series.has(Ability::FewerPrunePoints);
        let iterates_callbacks = self.series.has(Ability::IteratedCallbacks);
        loop {
            self.processed += 1;
            require(self.processed <= self.conditions.budget, Fault::TooMuchWork)?;
            self.is_reached[self.pc as usize] = true;
            if let Some(profile) = &mut self.profile {
                profile.note_step(self.pc, &self.state);
            }
            let node = &self.program.nodes[self.pc as usize];
            let is_prune_point = node.is_prune_point
                || node.follows_goto && prunes_after_goto
                || iterates_callbacks && self.program.runs_callback(self.pc);
            if is_prune_point && self.is_pruned()? {
                return Ok(());
            }
            self.is_in_history = false;
            if node.is_jump_point {
                self.note_in_history();
            }
            self.path.step(self.pc, self.state.depth(), node.affected);
            match steps::step(self, &node.action)? {
                Some(next) => self.pc = next,
                None => return Ok(()),
            }
        }
    }

    fn fail(&mut self, failure: Failure) {
        if !self.outcome.failures.contains(&failure) {
            self.outcome.failures.push(failure);
        }
    }

    fn finish(mut self, is_complete: bool) -> Walk {
        let is_root = |function: usize| function == 0 || self.roots[function] == Root::Asynchronous;
        let (chain, fault) = deepest_chain(self.program, &self.stack_used, is_root, self.series);
        let functions = &self.program.functions;
        if let Some((function, fault)) = fault.filter(|_| is_complete) {
            let site = Site { function: functions[function].id, slot: 0 };
            self.fail(Failure { fault, site, is_doubtful: false });
        }
        Walk {
            processed: self.processed,
            reached: self.is_reached.iter().filter(|&&is_reached| is_reached).count() as u64,
            deepest_chain: chain
                .into_iter()
                .map(|(function, bytes)| (functions[function].id, bytes))
                .collect(),
            profile: self.profile.map(|profile| profile.finish(self.program)),
            ..self.outcome
        }
    }
}
