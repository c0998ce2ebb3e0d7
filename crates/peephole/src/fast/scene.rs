//! A function as a rewrite sees it: its calls of helpers, and what holds at each.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;

use ebpf_ir::analysis::{
    Environment, FRAME_BYTES, Flow, Liveness, Needs, Notes, State, stack_reach,
};
use ebpf_ir::{
    BlockId, Callee, Cfg, Condition, Entity, Insn, LineId, Object, Op, Order, ProgramType, Reg,
    Target, Terminator,
};

use super::obstacle::Obstacle;
use super::terms::Terms;

/// How many instructions are looked through for the next call.
const MAX_DISTANCE: usize = 100;

/// A block, and the index of an instruction in it.
pub(super) type Position = (BlockId, usize);

/// One call of a helper.
pub(super) struct Call {
    pub at: Position,
    pub helper: i32,
    pub state: State,
    pub terms: Terms,
    /// What is read after it.
    pub needs: Needs,
    /// Whether some verifier takes no narrow store over a spilled number here.
    pub guards_spills: bool,
}

impl Call {
    pub fn is_result_used(&self) -> bool {
        self.needs.regs.contains(Reg::R0)
    }

    pub fn constant(&self, reg: Reg) -> Option<u64> {
        self.state[reg].as_constant()
    }

    /// The size of a buffer, which is from one to `most` bytes.
    pub fn size(&self, reg: Reg, most: usize) -> Result<usize, Obstacle> {
        let size = self.constant(reg).filter(|&size| size > 0).ok_or(Obstacle::VariableSize)?;
        usize::try_from(size).ok().filter(|&size| size <= most).ok_or(Obstacle::TooLong)
    }
}

/// A part of the way from one call to another.
#[derive(Clone, Copy)]
pub(super) enum Passage {
    Insn(Insn),
    /// A branch that leaves the way for `to` where its test comes out as `when`.
    Exit {
        condition: Condition,
        when: bool,
        to: BlockId,
        line: Option<LineId>,
    },
}

pub(super) struct Scene<'a> {
    pub object: &'a Object,
    pub target: Target,
    pub env: Environment<'a>,
    pub cfg: &'a Cfg,
    pub order: Order,
    pub notes: Notes,
    pub liveness: Liveness,
    /// Each after those that dominate it.
    pub calls: Vec<Call>,
    by_position: HashMap<Position, usize>,
    predecessors: Vec<u32>,
    reach: OnceCell<usize>,
    /// The bytes below the frame that plans have reserved.
    reserved: Cell<usize>,
    /// Whether a direct write to the packet would add no work at the program's entry.
    pub unclones: OnceCell<bool>,
    /// Where merged reads of a process's memory go. No two of them are needed at once.
    pub user_copy: OnceCell<Result<i16, Obstacle>>,
}

impl<'a> Scene<'a> {
    /// Looks at the calls of the helpers that `is_wanted`.
    pub fn new(
        object: &'a Object,
        target: Target,
        env: Environment<'a>,
        cfg: &'a Cfg,
        is_wanted: impl Fn(i32) -> bool,
    ) -> Scene<'a> {
        let order = Order::new(cfg);
        let helper_of = |insn: &Insn| match insn.op {
            Op::Call { callee: Callee::Helper(number), .. } if !insn.frozen => {
                Some(number).filter(|&number| is_wanted(number))
            }
            _ => None,
        };
        let (mut states, mut index) = (HashMap::new(), 0);
        Flow::walk(cfg, &order, &env, |block, op, state| {
            if let Some(helper) = op.and_then(|_| helper_of(&cfg[block].insns[index])) {
                states.insert((block, index), (helper, state.clone()));
            }
            index = if op.is_some() { index + 1 } else { 0 };
        });
        let notes = Notes::new(cfg, &order, &env);
        let mut calls = Vec::new();
        Terms::walk(cfg, &order, &notes, |block, index, terms| {
            if let Some((helper, state)) = states.remove(&(block, index)) {
                let (at, terms, needs) = ((block, index), terms.clone(), Needs::default());
                let guards_spills = env.guards_number_spills();
                calls.push(Call { at, helper, state, terms, needs, guards_spills });
            }
        });
        let mut scene = Scene {
            object,
            target,
            env,
            cfg,
            liveness: Liveness::new(cfg, &order, &notes, &env),
            order,
            notes,
            by_position: calls.iter().enumerate().map(|(index, call)| (call.at, index)).collect(),
            calls: Vec::new(),
            predecessors: cfg.predecessor_counts(),
            reach: OnceCell::new(),
            user_copy: OnceCell::new(),
            reserved: Cell::new(0),
            unclones: OnceCell::new(),
        };
        for calls in calls.chunk_by_mut(|a, b| a.at.0 == b.at.0) {
            let mut needs = scene.needs_backwards(calls[0].at.0);
            for call in calls.iter_mut().rev() {
                call.needs = needs.find(|it| it.0 == call.at.1).expect("it is in the block").1;
            }
        }
        scene.calls = calls;
        scene
    }

    /// Each index of a block from the last, with what is read after that instruction.
    pub fn needs_backwards(&self, block: BlockId) -> impl Iterator<Item = (usize, Needs)> {
        let mut needs = self.liveness.after(self.cfg, block);
        needs.step_terminator(self.cfg[block].terminator, self.notes.at_end(block));
        let insns = self.cfg[block].insns.iter().zip(self.notes.of(block)).enumerate();
        insns.rev().map(move |(index, (insn, note))| {
            let after = needs;
            needs.step(&insn.op, note, &self.env);
            (index, after)
        })
    }

    pub fn call_at(&self, at: Position) -> Option<&Call> {
        self.by_position.get(&at).map(|&index| &self.calls[index])
    }

    /// The next call after `from`, if only `from` leads there, by instructions that `may_pass`.
    pub fn next_call(
        &self,
        from: Position,
        may_pass: impl Fn(&Insn) -> bool,
    ) -> Option<(Vec<Passage>, &Call)> {
        let (mut pending, mut budget) = (vec![(from.0, from.1 + 1, Vec::new())], MAX_DISTANCE);
        while let Some((block, start, mut way)) = pending.pop() {
            let insns = &self.cfg[block].insns[start..];
            let passed = insns.iter().take(budget).take_while(|insn| may_pass(insn)).count();
            budget = budget.checked_sub(passed + 1)?;
            way.extend(insns[..passed].iter().copied().map(Passage::Insn));
            if passed < insns.len() {
                match self.call_at((block, start + passed)) {
                    Some(call) => return Some((way, call)),
                    None => continue,
                }
            }
            let line = self.cfg[block].terminator_line;
            let edges = match self.cfg[block].terminator {
                Terminator::Jump(next) => vec![(next, None)],
                Terminator::Branch { condition, taken, next } => {
                    let exit = |when, to| Some(Passage::Exit { condition, when, to, line });
                    vec![(taken, exit(false, next)), (next, exit(true, taken))]
                }
                Terminator::MayGoto { .. } | Terminator::Exit => Vec::new(),
            };
            for (to, exit) in edges.into_iter().filter(|it| self.predecessors[it.0.index()] == 1) {
                pending.push((to, 0, way.iter().copied().chain(exit).collect()));
            }
        }
        None
    }

    /// The offset of `bytes` of stack below all that the function uses.
    pub fn below_frame(&self, bytes: usize) -> Result<i16, Obstacle> {
        let reach = *self.reach.get_or_init(|| stack_reach(self.cfg, &self.env));
        let depth = reach.next_multiple_of(8) + bytes.next_multiple_of(8);
        (depth <= FRAME_BYTES.into()).then(|| -(depth as i16)).ok_or(Obstacle::NoRoom)
    }

    /// The offset of `bytes` below the frame that no other plan gets. The first word there stays for
    /// those that need one only briefly.
    pub fn reserve(&self, bytes: usize) -> Result<i16, Obstacle> {
        let reserved = self.reserved.get() + bytes.next_multiple_of(8);
        self.below_frame(8 + reserved).inspect(|_| self.reserved.set(reserved))
    }

    /// Whether the function runs only in programs of these types.
    pub fn runs_only_in(&self, types: impl IntoIterator<Item = ProgramType>) -> bool {
        self.env.runs_in.is_within(types)
    }

    /// Whether whoever loads it has `CAP_PERFMON`.
    pub fn is_privileged(&self) -> bool {
        self.target.privileged
            || self.runs_only_in(ProgramType::all().filter(|ty| ty.needs_perfmon()))
    }

    /// Says why the object may not be given kfuncs or questions about the kernel's types.
    pub fn may_import(&self) -> Result<(), Obstacle> {
        // CO-RE records are written beside those of the functions' types.
        let has_types = self.object.functions.values().any(|function| function.btf.is_some());
        match () {
            _ if self.object.btf.is_none() || !has_types => Err(Obstacle::NoBtf),
            _ if !self.object.is_gpl_compatible() => Err(Obstacle::License),
            _ => Ok(()),
        }
    }
}
