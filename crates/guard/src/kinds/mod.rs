//! Tells heap pointers from the kernel's, and finds what a program holds where.
//!
//! The rule is that an access through a number is one to the heap. Like the verifier, the analysis
//! follows each call on its own and sees the frames of all callers, so one function may have
//! several [`Instance`]s. Where it cannot tell, it leaves an access to the verifier.

mod addresses;
mod buffers;
mod callbacks;
mod calls;
mod origin;
mod transfer;
mod value;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use addresses::Passed;
use ebpf_ir::index::Maps;
use ebpf_ir::{
    BlockId, Callee, Condition, Entity, FuncId, LineId, Object, Operand, ProgramType, Reg, RegSet,
    Relation, Size, Terminator,
};
use origin::Origins;
pub(crate) use value::Holdings;
use value::{Kinds, State, Value};

use crate::Error;
use crate::bodies::Bodies;
use crate::edit::in_frame;
use crate::places::Places;
use crate::resources::Acquire;
use crate::variables::{VariableId, Variables};

/// The instructions that one analysis may visit: some seconds' worth, and ten times the verifier's limit.
const MAX_STEPS: usize = 10_000_000;
const MAX_INSTANCES: usize = 50_000;

/// A position in [`Analysis::instances`]. A caller's is lower than its callees'.
pub(crate) type InstanceId = usize;
/// A position in [`Analysis::sites`].
pub(crate) type SiteId = usize;
/// A block, and the position of an instruction in it.
pub(crate) type Point = (BlockId, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Program,
    Called,
    /// A helper calls it during the run, with the caller's argument in this register.
    Callback(Reg),
    /// The kernel calls it with nothing of ours, as it does a timer's callback.
    Detached,
}

/// What one instruction of one instance does.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fact {
    /// The heap pointers that it follows, or hands to the kernel to follow.
    pub heap: RegSet,
    /// The buffers among them that the kernel only reads.
    pub read_only: RegSet,
    /// What a helper takes for an address of the kernel's, and may be a heap pointer.
    pub addresses: Vec<Passed>,
    /// What may be held before it.
    pub holdings: Holdings,
    /// The buffer that a helper needs aligned, and to what.
    pub aligned: Option<(Reg, Size)>,
    /// The numbers for which the verifier wants bounds here.
    pub bounded: RegSet,
    /// The variables to whose addresses it adds a number that is not a literal.
    pub indexes: BTreeSet<VariableId>,
    /// The function that it calls, or the callbacks among which a helper is given one.
    pub callees: BTreeSet<InstanceId>,
    /// Whether it calls a helper or a kfunc, which may take any time.
    pub calls_kernel: bool,
    /// The register in which a helper takes the argument for its callback.
    pub callback_argument: Option<Reg>,
    pub acquires: Option<SiteId>,
    pub releases: BTreeSet<SiteId>,
    fault: Option<&'static str>,
}

/// One function on one path of calls.
pub(crate) struct Instance {
    pub function: FuncId,
    pub role: Role,
    pub parent: Option<InstanceId>,
    pub facts: BTreeMap<Point, Fact>,
    /// What stands for each function whose address it takes, wherever the kernel is given that.
    pub addressed: BTreeMap<FuncId, BTreeSet<InstanceId>>,
    /// What may be held at the end of each block.
    pub holdings: BTreeMap<BlockId, Holdings>,
    /// Whether a heap pointer is passed or returned where BTF tells the verifier of a pointer.
    pub defies_prototype: bool,
    /// What stands for each function that it gives to the kernel.
    callbacks: BTreeMap<FuncId, InstanceId>,
    lines: BTreeMap<Point, Option<LineId>>,
    entries: Vec<Option<State>>,
    exit: Option<State>,
}

/// A call that may acquire something.
pub(crate) struct Site {
    pub instance: InstanceId,
    pub line: Option<LineId>,
    pub callee: Callee,
    pub acquire: Acquire,
    /// For an object on the stack, the instance whose frame it is in and its offset.
    pub object: Option<(InstanceId, i64)>,
    /// The call with which the program frees it, and what it adds to the pointer first.
    pub freed_by: Option<(Callee, i64)>,
    /// Whether the program gives it back in any way. If not, it is no resource.
    pub is_released: bool,
}

#[derive(Default)]
pub(crate) struct Analysis {
    pub instances: Vec<Instance>,
    pub sites: Vec<Site>,
    /// The variables whose addresses meet heap pointers.
    pub mixing: BTreeSet<VariableId>,
    pub given_kernel_pointers: BTreeSet<VariableId>,
    pub used: BTreeSet<VariableId>,
    /// The offsets, in any structure, at which an address from outside may be stored.
    pub foreign_offsets: BTreeSet<i64>,
}

struct Analyzer<'a> {
    object: &'a Object,
    bodies: &'a Bodies,
    variables: &'a Variables,
    has_heap: bool,
    maps: Maps,
    program_type: Option<ProgramType>,
    steps: usize,
    found: Analysis,
}

impl Instance {
    /// The arguments that are sure to be numbers.
    pub fn scalar_arguments(&self) -> RegSet {
        let entry = self.entries.first().and_then(Option::as_ref);
        RegSet::ARGUMENTS
            .iter()
            .filter(|&reg| entry.is_some_and(|state| state[reg].is_scalar()))
            .collect()
    }

    /// Whether its result may point into the stack, which the verifier forbids.
    pub fn returns_stack(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| exit[Reg::R0].may_be(Kinds::STACK))
    }

    /// The registers and slots that may hold one of the kernel's pointers at the start of a block.
    pub fn pointers_at(&self, block: BlockId) -> Places {
        let pointers = self.values_at(block).filter(|(_, value)| value.may_be(Kinds::POINTER));
        pointers.fold(Places::EMPTY, |all, (place, _)| all | place)
    }

    /// The variables into which `places` may point at the start of a block.
    pub fn variables_at(
        &self,
        block: BlockId,
        places: Places,
    ) -> impl Iterator<Item = &VariableId> {
        self.values_at(block).filter(move |it| places.overlaps(it.0)).flat_map(|it| &it.1.variables)
    }

    fn values_at(&self, block: BlockId) -> impl Iterator<Item = (Places, &Value)> {
        self.entries[block.index()].iter().flat_map(|state| {
            let slots = state.frames.last().into_iter().flat_map(|frame| &frame.slots);
            let slots = slots
                .map(|(&slot, value)| (Places::slot(in_frame(slot.wrapping_mul(8) as i16)), value));
            RegSet::WRITABLE.iter().map(|reg| (reg.into(), &state[reg])).chain(slots)
        })
    }
}

impl Analysis {
    pub fn new(
        object: &Object,
        bodies: &Bodies,
        variables: &Variables,
        has_heap: bool,
    ) -> Result<Analysis, Error> {
        let mut analyzer = Analyzer {
            object,
            bodies,
            variables,
            has_heap,
            maps: Maps::new(object),
            program_type: None,
            steps: 0,
            found: Analysis::default(),
        };
        let has_loops = |id| bodies.get(id).is_some_and(|body| body.order.has_loops());
        for program in object.programs().filter(|&id| bodies.get(id).is_some()) {
            if has_heap || object.reachable_functions(program).into_iter().any(has_loops) {
                analyzer.program_type = object.program_type(program);
                let id = analyzer.add_instance(program, Role::Program, None)?;
                let mut state = State::default().entered();
                RegSet::ARGUMENTS.iter().for_each(|reg| state[reg] = Value::of(Kinds::UNKNOWN));
                if analyzer.program_type != Some(ProgramType::Ext) {
                    state[Reg::R1] = Value::at(Kinds::CONTEXT, 0);
                }
                analyzer.run(id, &state)?;
            }
        }
        Ok(analyzer.found)
    }

    pub fn refuse_faults(&self, object: &Object) -> Result<(), Error> {
        for instance in &self.instances {
            for (point, fact) in &instance.facts {
                if let Some(fault) = fact.fault {
                    let line = instance.lines[point];
                    return Err(Error::refusal(object, instance.function, line, fault));
                }
            }
        }
        Ok(())
    }

    /// By instance, whether `test` is true of an instruction of it or of a function that it calls.
    pub fn reaching(&self, test: impl Fn(&Fact) -> bool) -> Vec<bool> {
        let mut found = vec![false; self.instances.len()];
        for (id, instance) in self.instances.iter().enumerate() {
            if instance.facts.values().any(&test) {
                self.callers(id).for_each(|caller| found[caller] = true);
            }
        }
        found
    }

    /// `id`, its caller, and so on up to the function that the kernel called.
    pub fn callers(&self, id: InstanceId) -> impl Iterator<Item = InstanceId> {
        std::iter::successors(Some(id), |&id| {
            self.instances[id].parent.filter(|_| self.instances[id].role != Role::Detached)
        })
    }
}

impl Analyzer<'_> {
    fn add_instance(
        &mut self,
        function: FuncId,
        role: Role,
        parent: Option<InstanceId>,
    ) -> Result<InstanceId, Error> {
        if self.found.instances.len() == MAX_INSTANCES {
            return Err(Error::TooComplex);
        }
        self.found.instances.push(Instance {
            function,
            role,
            parent,
            facts: BTreeMap::new(),
            addressed: BTreeMap::new(),
            holdings: BTreeMap::new(),
            defies_prototype: false,
            callbacks: BTreeMap::new(),
            lines: BTreeMap::new(),
            entries: vec![None; self.bodies[function].cfg.block_bound()],
            exit: None,
        });
        Ok(self.found.instances.len() - 1)
    }

    /// Enters an instance in one more state, and returns all that it may leave in.
    fn run(&mut self, id: InstanceId, entry: &State) -> Result<Option<State>, Error> {
        let body = &self.bodies[self.found.instances[id].function];
        let mut pending = BTreeSet::new();
        if State::merge(&mut self.found.instances[id].entries[body.cfg.entry().index()], entry) {
            pending.insert(0);
        }
        while let Some(position) = pending.pop_first() {
            let block = body.order.blocks()[position];
            let Some(state) = self.run_block(id, block)? else { continue };
            let terminator = body.cfg[block].terminator;
            if let Terminator::Branch { condition, .. } = terminator {
                self.compare(&state, condition);
            }
            let instance = &mut self.found.instances[id];
            instance.holdings.insert(block, state.holdings.clone());
            if terminator == Terminator::Exit {
                State::merge(&mut instance.exit, &state);
            }
            for (next, is_taken) in terminator.successors().zip([false, true]) {
                let mut state = state.clone();
                if let Terminator::Branch { condition, .. } = terminator {
                    learn_null(&mut state, condition, is_taken);
                }
                if State::merge(&mut instance.entries[next.index()], &state) {
                    pending.insert(body.order.position(next));
                }
            }
        }
        Ok(self.found.instances[id].exit.clone())
    }

    /// The state before the terminator, if any path has led to the block.
    fn run_block(&mut self, id: InstanceId, block: BlockId) -> Result<Option<State>, Error> {
        let instance = &self.found.instances[id];
        let insns = &self.bodies[instance.function].cfg[block].insns;
        let Some(mut state) = instance.entries[block.index()].clone() else { return Ok(None) };
        self.steps += insns.len() + 1;
        if self.steps > MAX_STEPS {
            return Err(Error::TooComplex);
        }
        for (index, insn) in insns.iter().enumerate() {
            let known = self.found.instances[id].facts.remove(&(block, index)).unwrap_or_default();
            let (Fact { callees, acquires, .. }, holdings) = (known, state.holdings.clone());
            let mut fact = Fact { callees, acquires, holdings, ..Fact::default() };
            self.step(id, insn, &mut state, &mut fact)?;
            let instance = &mut self.found.instances[id];
            if fact.fault.is_some() {
                instance.lines.insert((block, index), insn.line);
            }
            instance.facts.insert((block, index), fact);
        }
        Ok(Some(state))
    }

    /// A variable's address can equal a heap pointer only if the variable is in the heap.
    fn compare(&mut self, state: &State, condition: Condition) {
        let Operand::Reg(right) = condition.right else { return };
        for (one, other) in [(condition.left, right), (right, condition.left)] {
            if state[other].may_be(Kinds::NUMBER) {
                self.mix(&state[one]);
            }
        }
    }

    fn mix(&mut self, value: &Value) {
        self.found.mixing.extend(&value.variables);
    }
}

/// Nothing is held where the result of an acquiring call has been found to be null.
fn learn_null(state: &mut State, condition: Condition, outcome: bool) {
    let right = match condition.right {
        Operand::Reg(reg) => state[reg].literal(),
        other => other.imm().map(i64::from),
    };
    let is_equal = condition.relation == if outcome { Relation::Eq } else { Relation::Ne };
    if is_equal && right == Some(0) && !state[condition.left].is_cast {
        let sites = state[condition.left].sites.clone();
        state.holdings.held.retain(|site| !sites.contains(site));
    }
}
