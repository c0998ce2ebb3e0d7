//! One walk through a joined function: drops the tests whose answers are known, and sends each
//! edge as far as what it has learnt leads.

use ebpf_ir::dataflow::{Forward, LiveRegisters};
use ebpf_ir::{
    AluOp, Block, BlockId, Cfg, Entity, Insn, Op, Order, Reg, RegSet, Terminator, Width,
};
use rustc_hash::{FxHashMap as HashMap, FxHashSet as HashSet};

use super::Surroundings;
use super::available::Place;
use super::reuse::{self, Repeat, Reusable};
use super::state::State;
use super::values::{Class, Value, Values};
use crate::fuel::Fuel;

/// The steps that each edge may look ahead. For going further, all edges share this many times the
/// function's length, which keeps a round linear.
const OWN_STEPS: usize = 48;
const SHARED_LOOK_AHEAD: usize = 8;

pub(crate) struct Threader<'a> {
    around: &'a Surroundings<'a>,
    /// The blocks made here, by what they hold.
    stubs: HashMap<(Vec<Op>, Terminator), BlockId>,
}

/// What a walk leaves for the passes after it.
pub(crate) struct Findings {
    /// The instructions that repeat an earlier program's.
    pub repeats: Vec<Repeat>,
    /// The loads from memory that another CPU may reach.
    pub shared_loads: HashSet<(BlockId, Op)>,
    /// Whether any edge changed.
    pub has_changed: bool,
}

struct Walk<'a> {
    around: &'a Surroundings<'a>,
    fuel: &'a Fuel,
    stubs: &'a mut HashMap<(Vec<Op>, Terminator), BlockId>,
    cfg: &'a mut Cfg,
    order: &'a Order,
    liveness: LiveRegisters,
    values: Values,
    states: Forward<'a, State>,
    /// The stubs that edges now lead to.
    used_stubs: Vec<BlockId>,
    /// The registers that new edges rely on, which `liveness` does not know.
    relied_on: RegSet,
    /// The numbers that are added to. A test of such a sum would spoil the bounds of their copies.
    offset: HashSet<Value>,
    shared_loads: HashSet<(BlockId, Op)>,
    edges: u64,
    shared_steps: usize,
    has_changed: bool,
}

impl<'a> Threader<'a> {
    pub fn new(around: &'a Surroundings) -> Threader<'a> {
        Threader { around, stubs: HashMap::default() }
    }

    pub fn run(&mut self, cfg: &mut Cfg, reusable: Reusable, fuel: &Fuel) -> Findings {
        // Dead code is removed from stubs as from any block.
        self.stubs.retain(|(ops, end), &mut id| {
            cfg[id].terminator == *end && cfg[id].insns.iter().map(|insn| &insn.op).eq(ops)
        });
        let order = Order::new(cfg);
        let mut values = Values::new();
        let mut entry = State::unknown(&mut values);
        entry.start(Reg::R1, RegSet::ARGUMENTS);
        let mut walk = Walk {
            around: self.around,
            fuel,
            stubs: &mut self.stubs,
            liveness: LiveRegisters::new(cfg, &order),
            values,
            states: Forward::once(cfg, &order, cfg.entry(), entry),
            used_stubs: Vec::new(),
            relied_on: self.around.context.into(),
            offset: HashSet::default(),
            shared_loads: HashSet::default(),
            edges: 0,
            shared_steps: SHARED_LOOK_AHEAD * (cfg.slots() + cfg.layout.len()),
            has_changed: false,
            order: &order,
            cfg,
        };
        let mut repeats = walk.run(reusable);
        let Walk { used_stubs, has_changed, relied_on, shared_loads, .. } = walk;
        repeats.iter_mut().for_each(|repeat| repeat.free = repeat.free - relied_on);
        let mut is_listed = vec![false; cfg.block_bound()];
        cfg.layout.iter().for_each(|block| is_listed[block.index()] = true);
        cfg.layout.extend(
            used_stubs
                .into_iter()
                .filter(|stub| !std::mem::replace(&mut is_listed[stub.index()], true)),
        );
        cfg.remove_unreachable();
        Findings { repeats, shared_loads, has_changed }
    }
}

impl Walk<'_> {
    fn run(&mut self, reusable: Reusable) -> Vec<Repeat> {
        let mut repeats = Vec::new();
        for (position, &block) in self.order.blocks().iter().enumerate() {
            let arrived = self.states.enter(block);
            let state = if self.order.is_loop_header(block) {
                Some(State::unknown(&mut self.values))
            } else {
                arrived
            };
            let Some(mut state) = state else { continue };
            if self.around.starts.contains(&block) {
                state.start(self.around.context, self.liveness[block]);
            }
            if self.around.speculating.contains(&block) {
                state.forget_numbers(&self.values);
            }
            let reusable = if self.order.in_loop(block) { Reusable::Nothing } else { reusable };
            repeats.extend(self.run_block(&mut state, position, block, reusable));
            self.leave(block, state);
        }
        repeats.retain(|repeat| !self.offset.contains(&repeat.value));
        repeats
    }

    /// Returns the repeats whose results are needed by more than other repeats.
    fn run_block(
        &mut self,
        state: &mut State,
        position: usize,
        block: BlockId,
        reusable: Reusable,
    ) -> Vec<Repeat> {
        let insns = &self.cfg[block].insns;
        let at_end = self.liveness.before(self.cfg, block, insns.len());
        let (mut live, mut live_after) = (at_end, vec![RegSet::EMPTY; insns.len()]);
        for (index, insn) in insns.iter().enumerate().rev() {
            live_after[index] = live;
            live = (live - insn.op.defs()) | insn.op.uses();
        }
        let mut repeats = Vec::new();
        for (index, insn) in insns.iter().enumerate() {
            if let Op::Alu { op: AluOp::Add, width: Width::W64, dst, .. } = insn.op
                && self.values.class(state[dst]) == Class::Number
            {
                self.offset.insert(state[dst]);
            }
            if state.loads_shared(&insn.op, &self.values) {
                self.shared_loads.insert((block, insn.op));
            }
            state.step(&insn.op, &mut self.values, self.around);
            repeats.extend(reuse::note(
                state,
                insn,
                Place { position, block, index },
                live_after[index],
                reusable,
                &self.values,
            ));
        }
        let (mut live, mut needed) = (at_end, Vec::new());
        for (index, Insn { op, .. }) in insns.iter().enumerate().rev() {
            let is_dead = op.pure_result().is_some_and(|dst| !live.contains(dst));
            let repeat = repeats.pop_if(|repeat| repeat.place.index == index);
            live = (live - op.defs())
                | if is_dead || repeat.is_some() { RegSet::EMPTY } else { op.uses() };
            needed.extend(repeat.filter(|_| !is_dead));
        }
        needed
    }

    fn leave(&mut self, block: BlockId, mut state: State) {
        let terminator = self.cfg[block].terminator;
        if self.order.in_loop(block)
            || !matches!(terminator, Terminator::Branch { .. } | Terminator::Jump(_))
        {
            // No test is followed here, so the verifier may know more of any register.
            state.untested = RegSet::EMPTY;
            state.available.clear();
            return terminator.successors().for_each(|next| self.arrive(next, state.clone()));
        }
        let Terminator::Branch { condition, taken, next } = terminator else {
            let mut jump = terminator;
            jump.retarget(|next| self.route(next, state.clone()));
            return self.cfg[block].terminator = jump;
        };
        let (test, sense) = state.test(condition, &mut self.values);
        let edge = |holds: bool| if holds == sense { taken } else { next };
        // Where the branch leads if the answer is yes, and if it is no.
        let mut ends = [edge(true), edge(false)];
        match state.facts.decide(test, &self.values) {
            Some(holds)
                if state.is_lost_on_verifier(
                    test,
                    holds,
                    self.liveness[edge(holds)],
                    &self.values,
                ) && self.fuel.take() =>
            {
                self.has_changed = true;
                return self.cfg[block].terminator =
                    Terminator::Jump(self.route(edge(holds), state));
            }
            // The verifier needs the test, and will walk the edge that no run takes. Any exit will do for it.
            Some(holds)
                if !state.may_hold_lock_or_reference
                    && let Some(exit) = self.any_exit(edge(!holds)) =>
            {
                ends[usize::from(holds)] = exit;
                state.show(test, holds, &self.values);
                ends[usize::from(!holds)] = self.route(edge(holds), state);
            }
            _ => {
                for (end, holds) in ends.iter_mut().zip([true, false]) {
                    let mut state = state.clone();
                    self.edges += 1;
                    state.show(test, holds, &self.values);
                    state.learn(test, holds, self.edges, &self.values);
                    *end = self.route(*end, state);
                }
            }
        }
        let [taken, next] = if sense { ends } else { [ends[1], ends[0]] };
        self.has_changed |= terminator != Terminator::Branch { condition, taken, next };
        self.cfg[block].terminator = Terminator::Branch { condition, taken, next };
    }

    fn arrive(&mut self, block: BlockId, state: State) {
        let is_start = self.around.starts.contains(&block);
        let join = |known: &mut State, other: &State| known.join(other, is_start, &mut self.values);
        self.states.arrive_by(block, state, join);
    }

    /// An exit to go to in place of `target`, which no run comes to.
    fn any_exit(&mut self, target: BlockId) -> Option<BlockId> {
        let verdict = i32::from(!self.around.program_type.needs_perfmon());
        self.exit(vec![Op::mov(Reg::R0, verdict)], target)
    }

    /// The block that runs `ops` and exits, unless it is not `target` and no rewrite is left.
    fn exit(&mut self, ops: Vec<Op>, target: BlockId) -> Option<BlockId> {
        let key = (ops, Terminator::Exit);
        if self.stubs.get(&key) != Some(&target) && !self.fuel.take() {
            return None;
        }
        let stub = *self.stubs.entry(key).or_insert_with_key(|(ops, end)| {
            self.cfg.add_block(Block::new(ops.iter().copied().map(Insn::from).collect(), *end))
        });
        self.used_stubs.push(stub);
        Some(stub)
    }

    /// Where an edge to `target` should lead instead.
    fn route(&mut self, target: BlockId, mut state: State) -> BlockId {
        match self.look_ahead(target, &state) {
            Some((ops, Terminator::Jump(start))) if start == target || self.fuel.take() => {
                if start != target {
                    self.relied_on |=
                        ops.iter().fold(self.liveness[start], |regs, op| regs | op.uses());
                }
                for op in &ops {
                    state.step(op, &mut self.values, self.around);
                    state.clobber(op.defs());
                }
                self.arrive(start, state);
                if ops.is_empty() {
                    return start;
                }
                // Each edge gets a block of its own, since a shared one would be a meeting of paths.
                let stub = self.cfg.add_block(Block::new(
                    ops.into_iter().map(Insn::from).collect(),
                    Terminator::Jump(start),
                ));
                self.used_stubs.push(stub);
                stub
            }
            Some((ops, Terminator::Exit)) if let Some(exit) = self.exit(ops.clone(), target) => {
                exit
            }
            _ => {
                self.arrive(target, state);
                target
            }
        }
    }

    /// Follows code that has no effect and no open question. Returns the last place on the way that
    /// is a program's start or an exit, with the instructions that stand for all that lies before it.
    fn look_ahead(&mut self, mut block: BlockId, from: &State) -> Option<(Vec<Op>, Terminator)> {
        let is_skippable = |insn: &Insn| match insn.op {
            _ if insn.frozen => false,
            Op::Store { to, .. } => to.frame_offset().is_some(),
            op => self.around.is_pure(&op),
        };
        if from.may_hold_lock_or_reference {
            return None;
        }
        let (mut state, mut best, mut answers) = (from.clone(), None, 0);
        let mut own_steps = OWN_STEPS;
        while !self.order.in_loop(block) {
            if self.around.starts.contains(&block) {
                let ops = self.restore(self.liveness[block], from, &state);
                best = ops
                    .filter(|ops| answers > 0 || ops.is_empty())
                    .map(|ops| (ops, Terminator::Jump(block)))
                    .or(best);
                state.start(self.around.context, self.liveness[block]);
            }
            let Block { insns, terminator, .. } = &self.cfg[block];
            let steps =
                if own_steps > insns.len() { &mut own_steps } else { &mut self.shared_steps };
            if *steps <= insns.len() || !insns.iter().all(is_skippable) {
                break;
            }
            *steps -= insns.len() + 1;
            for insn in insns {
                if state.loads_shared(&insn.op, &self.values) {
                    return best;
                }
                state.step(&insn.op, &mut self.values, self.around);
            }
            block = match *terminator {
                Terminator::Jump(next) => next,
                Terminator::Branch { condition, taken, next } => {
                    let (test, sense) = state.test(condition, &mut self.values);
                    let Some(holds) = state.facts.decide(test, &self.values) else { break };
                    answers += 1;
                    if holds == sense { taken } else { next }
                }
                Terminator::Exit => {
                    let verdict = state[Reg::R0].as_constant();
                    return verdict
                        .map(|verdict| (vec![Op::constant(Reg::R0, verdict)], Terminator::Exit))
                        .or(best);
                }
                Terminator::MayGoto { .. } => break,
            };
        }
        best
    }

    /// The instructions that give `live` the values of `later`, starting from `now`.
    fn restore(&self, live: RegSet, now: &State, later: &State) -> Option<Vec<Op>> {
        let changed: RegSet = live.iter().filter(|&reg| now[reg] != later[reg]).collect();
        // A skipped test may have been what told the verifier about a pointer into the packet.
        let keeps_range = |reg: Reg| !self.values.class(now[reg]).is_in_packet();
        let context = (RegSet::WRITABLE - changed).iter().find(|&reg| now[reg] == Value::CONTEXT);
        let set = |reg: Reg| match later[reg] {
            Value::CONTEXT => context.map(|context| Op::mov(reg, context)),
            value => value.as_constant().map(|constant| Op::constant(reg, constant)),
        };
        (live - changed).iter().all(keeps_range).then(|| changed.iter().map(set).collect())?
    }
}
