//! Walks each program, block by block, until its states no longer change.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::index::Maps;
use ebpf_ir::{
    BlockId, Condition, Entity, FuncId, Object, Operand, ProgramType, Reg, RegSet, Relation,
    Terminator,
};

use super::analysis::{Analysis, Fact, Instance, Role};
use super::ids::{InstanceId, Point};
use super::origin::Origins;
use super::value::{Kinds, State, Value};
use crate::Error;
use crate::bodies::Bodies;
use crate::edit::FRAME_END;
use crate::variables::Variables;

/// The instructions that one analysis may visit: some seconds' worth, and ten times the verifier's limit.
const MAX_STEPS: usize = 10_000_000;
const MAX_INSTANCES: usize = 50_000;

pub(super) struct Analyzer<'a> {
    pub object: &'a Object,
    pub bodies: &'a Bodies,
    pub variables: &'a Variables,
    pub has_heap: bool,
    pub maps: Maps,
    pub program_type: Option<ProgramType>,
    /// The instruction that is being looked at.
    pub point: Point,
    steps: usize,
    pub found: Analysis,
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
            point: (BlockId(0), 0),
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
        if has_heap {
            analyzer.review()?;
        }
        Ok(analyzer.found)
    }
}

impl Analyzer<'_> {
    pub(super) fn add_instance(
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

    /// Notes again how frames and variables are used, now that no first round of a loop passes for all.
    fn review(&mut self) -> Result<(), Error> {
        (self.found.locals, self.found.indexed, self.steps) = Default::default();
        for id in 0..self.found.instances.len() {
            let root =
                std::iter::successors(Some(id), |&id| self.found.instances[id].parent).last();
            self.program_type =
                root.and_then(|it| self.object.program_type(self.found.instances[it].function));
            for &block in self.bodies[self.found.instances[id].function].order.blocks() {
                self.run_block(id, block)?;
            }
        }
        Ok(())
    }

    /// Enters an instance in one more state, and returns all that it may leave in.
    pub(super) fn run(&mut self, id: InstanceId, entry: &State) -> Result<Option<State>, Error> {
        let body = &self.bodies[self.found.instances[id].function];
        let (mut pending, mut entry) = (BTreeSet::new(), entry.clone());
        if body.has_heap_frame {
            let end = entry[Reg::R10].moved(FRAME_END.frame_offset().map(i64::from));
            entry.write_stack(&end, Value::number(Origins::HEAP));
        }
        if State::merge(&mut self.found.instances[id].entries[body.cfg.entry().index()], &entry) {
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
            self.point = (block, index);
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

    pub(super) fn mix(&mut self, value: &Value) {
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
