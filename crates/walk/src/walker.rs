//! All that a walk holds, and what its steps do with that.

use ebpf_ir::series::Series;
use ebpf_ir::{Reg, RegSet};
use rustc_hash::FxHashMap as HashMap;

use crate::arrivals::Watcher;
use crate::failure::{Fault, require};
use crate::outcome::{Conditions, Failure, Walk};
use crate::path::{CheckpointId, Path, Position, Wanted};
use crate::profile::Recorder;
use crate::program::Program;
use crate::state::{Entry, Holder, Holders, State};
use crate::subsumption::Comparer;
use crate::surroundings::Passed;
use crate::value::{Kind, Pc, Value};

const MAX_WAITING: usize = 8192;
/// Without privilege most programs do fail. One that fails this often is not taken for a mistake of the model's.
const CONVINCING_FAILURES: usize = 3;

/// The instruction that comes next, unless the path ends.
pub(crate) type Next = Result<Option<Pc>, Fault>;

/// An edge that is still to be walked.
pub(crate) struct Waiting {
    pub state: State,
    pub pc: Pc,
    pub position: Position,
}

/// Whether a function has been given a walk of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Root {
    No,
    Global,
    /// The callback of a timer or a kfunc.
    Asynchronous,
}

pub(crate) struct Walker<'a> {
    pub program: &'a Program<'a>,
    pub conditions: Conditions,
    pub series: Series,
    pub state: State,
    pub pc: Pc,
    pub path: Path,
    pub waiting: Vec<Waiting>,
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
    pub last_id: u32,
    /// The bytes of stack that each function was seen to use.
    pub stack_used: Vec<u32>,
    pub roots: Vec<Root>,
    /// The roots that are still to be walked, each with its arguments.
    pub due: Vec<(u32, Vec<Value>)>,
    pub is_reached: Vec<bool>,
    pub profile: Option<Recorder>,
    pub watcher: Option<Watcher>,
    /// Its failures are noted as they are met, and the rest once the walk is over.
    pub outcome: Walk,
    pub is_over: bool,
    /// Whether it has met a loop that is walked until its states converge.
    pub has_widened: bool,
}

impl Walker<'_> {
    /// Whether it is over, and not because it gave up.
    pub fn has_ended(&self) -> bool {
        self.is_over && !self.outcome.failures.iter().any(|failure| failure.fault.ends_walk())
    }

    /// Whether it has met something at which a kernel stops too.
    pub fn is_refused(&self) -> bool {
        let is_sure = |failure: &Failure| failure.fault.is_beyond_doubt() && !failure.is_doubtful;
        let failures = &self.outcome.failures;
        failures.last().is_some_and(is_sure)
            || !self.conditions.privileged && failures.len() >= CONVINCING_FAILURES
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
        self.need_privilege_for(Fault::NeedsPrivilege)
    }

    pub fn need_privilege_for(&self, fault: Fault) -> Result<(), Fault> {
        require(self.conditions.privileged, fault)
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

    /// Leaves the registers as a call does.
    pub fn return_with(&mut self, result: Value) {
        RegSet::ARGUMENTS.iter().for_each(|reg| self.put(reg, Value::UNSET));
        self.set(Reg::R0, result);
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
