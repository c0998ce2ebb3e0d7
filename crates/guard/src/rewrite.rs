//! Rewrites one instance of a function.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::analysis::{Environment, FRAME_BYTES, stack_reach};
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Block, BlockId, Builder, Callee, Cfg, FuncId, Insn, LineId, Loop, Object, Op, Order, Reg,
    RegSet, SymbolId, Target, Terminator, Wide,
};

use crate::Error;
use crate::allocator::Allocator;
use crate::bodies::Bodies;
use crate::cancel::{CallDuty, Canceller, Channel, HeapEntry, StackKeeper, Table};
use crate::edit::{Stack, in_frame};
use crate::kinds::{Analysis, Confined, Fact, InstanceId, Point, Role};
use crate::loops::{Choice, Wanted};
use crate::report::Guards;
use crate::variables::Variables;
use crate::{confine, guards, selects};

/// What has been decided for all instances.
pub(crate) struct Plan<'a> {
    pub bodies: &'a Bodies,
    pub analysis: &'a Analysis,
    pub allocator: Allocator,
    pub choices: Vec<Choice<'a>>,
    /// By instance, where a disabled run stops.
    pub gates: Vec<Vec<Point>>,
    pub table: Table,
    pub target: Target,
    /// By instance, what a branch may have to bound. It is there if code may grow to save branches.
    pub bounded: Option<Vec<Wanted>>,
    pub control: SymbolId,
    pub heap: Option<(HeapEntry<'a>, &'a Variables)>,
    /// By instance, whether it or a callee reaches the heap.
    pub uses_heap: Vec<bool>,
    /// By instance, whether it or a callee has a frame in the heap.
    pub uses_stack: Vec<bool>,
    /// Whether they reach the heap, or may have a helper read it.
    pub prepares_heap: Vec<bool>,
    /// By instance, whether it or a callee reads or writes the record of the run.
    pub uses_record: Vec<bool>,
}

/// The source position that stands for a loop: that of its test.
pub(crate) fn line_of(object: &Object, cfg: &Cfg, shape: &Loop) -> Option<LineId> {
    let lines = shape.latches.iter().chain(&shape.blocks).flat_map(|&id| {
        [cfg[id].terminator_line]
            .into_iter()
            .chain(cfg[id].insns.iter().rev().map(|insn| insn.line))
    });
    lines.flatten().find(|&line| object.lines[line].number() != 0)
}

/// The points before which code is due, each with the registers that are live there.
struct Marks {
    gates: BTreeMap<Point, RegSet>,
    confined: BTreeMap<Point, (Confined, RegSet)>,
}

/// Each point, with the registers that are live before it.
fn live_at(cfg: &Cfg, points: impl Iterator<Item = Point>) -> BTreeMap<Point, RegSet> {
    let live = LiveRegisters::new(cfg, &Order::new(cfg));
    points.map(|(block, index)| ((block, index), live.before(cfg, block, index))).collect()
}

impl Plan<'_> {
    /// `functions` has what each callee became. `verdict` is what a cancelled run of it returns.
    pub fn rewrite(
        &self,
        object: &Object,
        id: InstanceId,
        functions: &[FuncId],
        verdict: i32,
    ) -> Result<(Cfg, Guards), Error> {
        self.check_callbacks(object, id, functions)?;
        let (instance, choice) = (&self.analysis.instances[id], &self.choices[id]);
        let body = &self.bodies[instance.function];
        let env = Environment::new(object, &self.bodies.globals, instance.function, self.target);
        let is_open_below = stack_reach(&body.cfg, &env) > body.stack_bytes.next_multiple_of(8);
        let place = if is_open_below { Stack::above } else { Stack::below };
        let (mut cfg, mut stack) = (body.cfg.clone(), place(body.stack_bytes));
        self.redirect(object, &mut cfg, id, functions);
        let straightened =
            self.bounded.as_ref().map(|it| selects::straighten(&mut cfg, body, instance, &it[id]));
        let instance = straightened.as_deref().unwrap_or(instance);
        // An entry of our own, as the function's may be a loop's header.
        let start = cfg.add_block(Block::new(Vec::new(), Terminator::Jump(cfg.entry())));
        cfg.layout.insert(0, start);

        let is_root = matches!(instance.role, Role::Program | Role::Detached);
        let words = is_root.then(|| (self.table.words_of(id), self.uses_stack[id]));
        let frame = body.has_heap_frame.then(|| in_frame(stack.take(1)));
        let mut canceller = self.uses_record[id].then(|| {
            Canceller::new(&mut cfg, &mut stack, self.control, words, (body, &choice.cancellable))
                .with_discount(self.allocator.discount(self.analysis, id))
        });
        if let Some(canceller) = &canceller {
            self.add_points(object, &mut cfg, &mut stack, id, canceller);
        }
        let (mut counts, mut starts) = (Guards::default(), BTreeMap::new());
        if let Some((entry, _)) = &self.heap
            && instance.facts.values().any(|fact| !fact.heap.is_empty())
        {
            (counts, starts) = guards::place(
                &mut cfg,
                (object, &env),
                instance,
                &choice.walked,
                &body.copies,
                (entry.map, frame),
                &mut stack,
            );
        }
        let moved = |point: &Point| (point.0, starts.get(point).copied().unwrap_or(point.1));
        let gates = live_at(&cfg, self.gates[id].iter().map(moved));
        let confined = instance.facts.iter().filter_map(|(at, it)| Some((moved(at), it.confined?)));
        let confined = BTreeMap::from_iter(confined);
        let live = live_at(&cfg, confined.keys().copied());
        let confined = confined.into_iter().map(|(at, it)| (at, (it, live[&at]))).collect();
        let marks = Marks { gates, confined };
        for &block in &body.cfg.layout {
            self.finish_block(&mut cfg, &mut stack, (id, block), &marks, &mut canceller);
        }
        if let Some(canceller) = &canceller {
            canceller.write_pads(&mut cfg, &self.table.released_in(id), verdict);
        }
        let keeper = self.keeper().zip(canceller.as_ref()).filter(|_| self.uses_stack[id]);
        if let Some((keeper, canceller)) = keeper {
            keeper.follow(object, &mut cfg, &mut stack, canceller, (frame, is_root));
        }

        let first = cfg.split_block(start, 0);
        cfg.layout.insert(1, first);
        let mut cursor = Builder::at(&mut cfg, start);
        if let Some((entry, _)) = self.heap.as_ref().filter(|_| is_root && self.prepares_heap[id]) {
            entry.write(&mut cursor, body.arguments);
            canceller.iter().for_each(|canceller| canceller.note_disabled(&mut cursor, Reg::R0));
        }
        match (&canceller, words) {
            (Some(canceller), Some(words)) => canceller.begin_run(&mut cursor, Reg::R0, words),
            (Some(canceller), None) => canceller.begin_call(&mut cursor, self.channel(id)),
            (None, _) => {}
        }
        if let Some((keeper, canceller)) = keeper.filter(|_| body.has_heap_frame) {
            let line = body.cfg.insns().find_map(|insn| insn.line);
            let number = line.map_or(0, |line| object.lines[line].number());
            keeper.begin(&mut cursor, &mut stack, canceller, (body.arguments, number));
        }
        cursor.end(Terminator::Jump(first));
        cfg.remove_unreachable();
        self.settle_frame(object, instance.function, &mut cfg, &stack)?;
        Ok((cfg, counts))
    }

    fn keeper(&self) -> Option<StackKeeper> {
        let (entry, _) = self.heap.as_ref()?;
        Some(StackKeeper { map: entry.map, stacks: entry.heap.stacks? })
    }

    /// One address cannot stand for two forms of a function.
    fn check_callbacks(
        &self,
        object: &Object,
        id: InstanceId,
        functions: &[FuncId],
    ) -> Result<(), Error> {
        let mut addressed = self.analysis.instances[id].addressed.iter();
        let differ = |uses: &BTreeSet<InstanceId>| {
            uses.iter().zip(uses.iter().skip(1)).any(|(&a, &b)| functions[a] != functions[b])
        };
        let Some((&callback, _)) = addressed.find(|(_, uses)| differ(uses)) else { return Ok(()) };
        let reason = "one function hands out this callback for uses that need different guards; \
                      give each use a callback of its own";
        Err(self.refusal(object, callback, reason))
    }

    fn settle_frame(
        &self,
        object: &Object,
        function: FuncId,
        cfg: &mut Cfg,
        stack: &Stack,
    ) -> Result<(), Error> {
        let limit = usize::from(FRAME_BYTES);
        if stack.bytes > limit && self.bodies[function].stack_bytes <= limit {
            let reason = format!(
                "with its guards and its fuel it needs {} bytes of stack, and the limit is {limit}; \
                 move an array to the heap",
                stack.bytes
            );
            return Err(Error::FullFrame(self.refusal(object, function, &reason).into()));
        }
        let reason = "it stores or compares r10 itself, so its frame has no room for guards; \
                      copy r10 to a register first";
        stack.settle(cfg).ok_or_else(|| self.refusal(object, function, reason))
    }

    /// Names the first line of a function.
    fn refusal(&self, object: &Object, function: FuncId, reason: &str) -> Error {
        let line = self.bodies[function].cfg.insns().find_map(|insn| insn.line);
        Error::refusal(object, function, line, reason)
    }

    fn channel(&self, id: InstanceId) -> Channel {
        let instance = &self.analysis.instances[id];
        match instance.role {
            Role::Callback(parameter) => Channel::Boxed(parameter),
            _ => Channel::beside(self.bodies[instance.function].arguments),
        }
    }

    /// Points calls at what their callees became, and makes numbers of the addresses of moved and confined variables.
    fn redirect(&self, object: &Object, cfg: &mut Cfg, id: InstanceId, functions: &[FuncId]) {
        let instance = &self.analysis.instances[id];
        let address = |symbol, addend| {
            let (entry, variables) = self.heap.as_ref()?;
            let (variable, within) = variables.at(object, symbol, addend)?;
            let confined = variables.confined.get(&variable).map(|&it| confine::number_for(it));
            Some(entry.heap.addresses.get(&variable).copied().or(confined)?.wrapping_add(within))
        };
        let became =
            |instances: Option<&BTreeSet<InstanceId>>| Some(functions[*instances?.first()?]);
        cfg.for_each_block(|block, contents| {
            for (index, insn) in contents.insns.iter_mut().enumerate() {
                let callees = instance.facts.get(&(block, index)).map(|fact| &fact.callees);
                match &mut insn.op {
                    Op::Call { callee: Callee::Function(function), .. } => {
                        *function = became(callees).unwrap_or(*function);
                    }
                    Op::Wide { value: Wide::Function(function), .. } => {
                        *function = became(instance.addressed.get(function)).unwrap_or(*function);
                    }
                    &mut Op::Wide { dst, value: Wide::Symbol { symbol, addend } } => {
                        insn.op =
                            address(symbol, addend).map_or(insn.op, |it| Op::constant(dst, it));
                    }
                    _ => {}
                }
            }
        });
    }

    fn add_points(
        &self,
        object: &Object,
        cfg: &mut Cfg,
        stack: &mut Stack,
        id: InstanceId,
        canceller: &Canceller,
    ) {
        let body = &self.bodies[self.analysis.instances[id].function];
        let live = LiveRegisters::new(&body.cfg, &body.order);
        for target in &self.choices[id].cancellable {
            let (header, line) = (target.shape.header, line_of(object, &body.cfg, target.shape));
            let mut entrances = target.shape.entrances.clone();
            entrances.extend((header == body.cfg.entry()).then(|| cfg.entry()));
            let number = line.map_or(0, |line| object.lines[line].number());
            canceller.add_point(cfg, stack, target, &entrances, live[header], (line, number));
        }
    }

    /// Writes one of the function's own blocks again, with its gate and what its calls and its exit owe.
    fn finish_block(
        &self,
        cfg: &mut Cfg,
        stack: &mut Stack,
        (id, block): (InstanceId, BlockId),
        Marks { gates, confined }: &Marks,
        canceller: &mut Option<Canceller>,
    ) {
        let instance = &self.analysis.instances[id];
        let is_call = |op: &Op| matches!(op, Op::Call { .. });
        let originals = self.bodies[instance.function].cfg[block].insns.iter().enumerate();
        let mut facts = originals
            .filter(|(_, insn)| is_call(&insn.op))
            .map(|(index, _)| instance.facts.get(&(block, index)));
        let (terminator, terminator_line) =
            (cfg[block].terminator, cfg[block].terminator_line.take());
        let insns = std::mem::take(&mut cfg[block].insns);
        let mut cursor = Builder::at(cfg, block);
        for (index, insn) in insns.into_iter().map(Some).chain([None]).enumerate() {
            cursor.line = insn.map_or(terminator_line, |insn| insn.line);
            if let Some((canceller, &live)) = canceller.as_ref().zip(gates.get(&(block, index))) {
                canceller.gate(&mut cursor, stack, live);
            }
            let Some(insn) = insn else { break };
            if let Some(((_, variables), &(place, live))) =
                self.heap.as_ref().zip(confined.get(&(block, index)))
            {
                confine::access(&mut cursor, stack, variables, (insn, live), place);
                continue;
            }
            match is_call(&insn.op).then(|| facts.next()).flatten().flatten() {
                Some(fact) => self.call(&mut cursor, stack, insn, fact, canceller),
                None => cursor.insns([insn]),
            }
        }
        if terminator == Terminator::Exit {
            canceller.iter().for_each(|canceller| canceller.before_exit(&mut cursor));
            // C has `memcpy` return its destination, which compilers have no use for.
            if self.bodies.supplied.contains(&instance.function) && instance.returns_stack() {
                cursor.ops([Op::mov(Reg::R0, 0)]);
            }
        }
        cursor.end(terminator);
    }

    fn call(
        &self,
        cursor: &mut Builder,
        stack: &mut Stack,
        insn: Insn,
        fact: &Fact,
        canceller: &mut Option<Canceller>,
    ) {
        let afterwards = self.heap.as_ref().map(|it| it.0.map.lend(cursor, stack, &fact.addresses));
        let callee = fact.callees.first().copied().filter(|&callee| self.uses_record[callee]);
        let channel =
            callee.map(|it| fact.callback_argument.map_or(self.channel(it), Channel::Boxed));
        let is_opaque = callee.is_some_and(|it| self.allocator.has(it));
        let duty = CallDuty { is_opaque, ..CallDuty::of(fact, &self.table, channel) };
        confine::with_lengths(cursor, &fact.lengths, |cursor| match canceller {
            Some(it) => it.call(cursor, stack, insn, &duty),
            None => cursor.insns([insn]),
        });
        cursor.ops(afterwards.into_iter().flatten());
    }
}
