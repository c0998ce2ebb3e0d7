//! The main loop: one path at a time, depth first, with the other edges waiting. The kernel's `do_check`.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Reg, RegSet};
use rustc_hash::FxHashMap as HashMap;

use crate::failure::{Fault, require};
use crate::frames::deepest_chain;
use crate::outcome::{Conditions, Failure, Walk};
use crate::path::{CheckpointId, Path, Position, Wanted};
use crate::profile::Recorder;
use crate::program::Program;
use crate::state::{Entry, Frame, Holder, Holders, State};
use crate::subsumption::Comparer;
use crate::surroundings::Passed;
use crate::value::{Kind, Pc, Value};
use crate::{Site, steps};

const MAX_WAITING: usize = 8192;

/// An edge that is still to be walked.
struct Waiting {
    state: State,
    pc: Pc,
    position: Position,
}

/// Whether a function has been given a walk of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Root {
    No,
    Global,
    /// A timer's callback.
    Asynchronous,
}

pub(crate) struct Walker<'a> {
    pub program: &'a Program<'a>,
    pub conditions: Conditions,
    pub series: Series,
    pub state: State,
    pub pc: Pc,
    pub path: Path,
    waiting: Vec<Waiting>,
    /// The checkpoints of each place, from the oldest.
    pub saved: Vec<Vec<CheckpointId>>,
    pub lists: HashMap<(Pc, Entry), usize>,
    pub comparer: Comparer,
    pub processed: u64,
    pub jumps: u64,
    /// `jumps` and `processed` at the last checkpoint, on whatever path.
    pub saved_at: (u64, u64),
    /// Whether the kernel's history has an entry for the present instruction.
    pub is_in_history: bool,
    last_id: u32,
    /// The bytes of stack that each function was seen to use.
    pub stack_used: Vec<u32>,
    roots: Vec<Root>,
    /// The roots that are still to be walked, each with its arguments.
    due: Vec<(u32, Vec<Value>)>,
    is_reached: Vec<bool>,
    pub profile: Option<Recorder>,
    pub outcome: Walk,
}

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

    /// Has a function walked on its own, once.
    pub fn schedule(&mut self, function: u32, root: Root, arguments: Vec<Value>) {
        if std::mem::replace(&mut self.roots[function as usize], root) == Root::No {
            self.due.push((function, arguments));
        }
    }

    pub fn schedule_global(&mut self, function: u32) {
        let Some(prototype) = self.program.functions[function as usize].prototype else { return };
        let argument = |passed: &Passed| match *passed {
            Passed::Number => Value::UNKNOWN,
            Passed::Context => Value::pointer(Kind::Context),
            Passed::Memory { size: Some(size), is_nullable } => {
                let pointer = Value::pointer(Kind::Memory(size));
                if is_nullable { self.or_null(pointer) } else { pointer }
            }
            _ => Value::GUESS,
        };
        let arguments = prototype.parameters.iter().map(argument).collect();
        self.schedule(function, Root::Global, arguments);
    }

    /// Leaves `state` to be walked from `pc`, as what follows the present instruction.
    pub fn defer(&mut self, state: State, pc: Pc) -> Result<(), Fault> {
        self.waiting.push(Waiting { state, pc, position: self.path.position() });
        require(self.waiting.len() <= MAX_WAITING, Fault::TooManyBranches)
    }

    pub fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    pub fn or_null(&mut self, pointer: Value) -> Value {
        Value { is_nullable: true, id: self.new_id(), ..pointer }
    }

    pub fn note_in_history(&mut self) {
        self.state.history += u32::from(!std::mem::replace(&mut self.is_in_history, true));
    }

    /// Fails unless the loader has `CAP_PERFMON`.
    pub fn need_privilege(&self) -> Result<(), Fault> {
        require(self.conditions.privileged, Fault::NeedsPrivilege)
    }

    pub fn mark_read(&mut self, depth: usize, holders: Holders) {
        let unwritten = holders - self.state.frames[depth].written;
        if !unwritten.is_empty() {
            self.path.mark_read(depth, unwritten);
        }
    }

    pub fn read(&mut self, reg: Reg) -> Result<Value, Fault> {
        self.mark_read(self.state.depth(), Holder::Reg(reg).into());
        let value = self.state[reg];
        require(value.kind != Kind::Unset, Fault::UnsetRegister).map(|()| value)
    }

    /// Puts a value that was made before into a register.
    pub fn put(&mut self, reg: Reg, value: Value) {
        let frame = self.state.top_mut();
        frame.regs[reg.index()] = value;
        frame.written.regs.insert(reg);
    }

    /// Puts a value that the present instruction makes into a register.
    pub fn set(&mut self, reg: Reg, value: Value) {
        self.put(reg, Value { set_at: self.pc, ..value });
    }

    /// Notes that the present instruction relies on the bounds of the number in `reg`.
    pub fn rely_on(&mut self, reg: Reg) {
        if self.state[reg].is_scalar() {
            let (mut wanted, depth) = (Wanted::default(), self.state.depth());
            wanted[depth].regs.insert(reg);
            self.path.mark_precise(wanted, depth, false, self.program, self.series);
        }
    }

    /// The value of a setting: as the object has it, or unknown.
    pub fn setting(&mut self, value: Value, unknown: Value) -> Value {
        self.outcome.reads_settings = true;
        if self.conditions.any_settings {
            Value { is_guess: true, is_setting: true, ..unknown }
        } else {
            value
        }
    }
}
