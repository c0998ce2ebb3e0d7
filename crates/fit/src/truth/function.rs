//! What is true throughout one function.

use std::cell::OnceCell;
use std::rc::Rc;

use ebpf_ir::analysis::{Environment, stack_depth};
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    BlockId, Cfg, Entity, FuncId, Insn, LineId, Loop, Object, Op, Order, ProgramType, Reg, RegSet,
    Target, Terminator,
};

use super::calls::moves_packet;
use super::effects::{Arguments, Effects, LENGTHS, Passed, Surroundings, Touch, Usage};
use super::lending::only_lends_to_helpers;
use super::range::Range;
use super::solve::{Solution, solve};
use super::state::State;
use super::sum::{Atom, Atoms, Location, Meaning, Point};

/// No kernel takes a deeper frame, and no compiler makes one unless told to.
pub(super) const DEEPEST: i64 = 4096;

/// How far the accesses to a frame can go.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// The bytes below `r10`, in whole stack words, unless some access may go any distance.
    pub depth: Option<i16>,
    /// Whether one may pass the top. The verifier refuses that only for as long as nothing is put there.
    pub may_overflow: bool,
}

/// A function's graph, with a state for each point of it.
pub struct Truth<'a> {
    /// The function.
    pub id: FuncId,
    /// Its graph as lifted, in which each call reads no more than it has to.
    pub cfg: Rc<Cfg>,
    /// The order of its blocks.
    pub order: Order,
    /// Its loops. One that holds another comes before it.
    pub loops: Vec<Loop>,
    /// Its atoms.
    pub atoms: Rc<Atoms>,
    /// What it may assume of its arguments.
    pub arguments: Arguments,
    first_slots: Vec<usize>,
    extent: OnceCell<Extent>,
    live: LiveRegisters,
    solution: Solution,
    around: &'a dyn Surroundings,
}

impl<'a> Truth<'a> {
    pub(super) fn new(
        id: FuncId,
        cfg: Rc<Cfg>,
        arguments: Arguments,
        around: &'a dyn Surroundings,
    ) -> Truth<'a> {
        let (order, atoms) = (Order::new(&cfg), Rc::new(Atoms::default()));
        let (live, loops) = (LiveRegisters::new(&cfg, &order), Loop::all(&cfg, &order));
        let mut entry = State::new(atoms.clone());
        entry.atom(Meaning::Length, LENGTHS);
        for (reg, passed) in RegSet::ARGUMENTS.iter().zip(arguments) {
            entry.receive(reg, passed, |is_number| Meaning::Made {
                at: None,
                location: Location::Reg(reg),
                is_number,
            });
        }
        let solution = solve(&cfg, &order, &live, &loops, entry, around)
            .unwrap_or_else(|| Solution::ignorant(&cfg, &live, &atoms));
        let first_slots = Cfg::first_slots(&around.object().functions[id].code).unwrap_or_default();
        Truth {
            id,
            cfg,
            order,
            loops,
            atoms,
            arguments,
            first_slots,
            extent: OnceCell::new(),
            live,
            solution,
            around,
        }
    }

    /// The state at the start of a block, unless no run gets there.
    pub fn start(&self, block: BlockId) -> Option<&State> {
        self.solution.starts[block.index()].as_ref()
    }

    /// The state at a point, unless no run gets there.
    pub fn at(&self, point: Point) -> Option<State> {
        let mut state = self.start(point.block)?.clone();
        for (index, insn) in self.cfg[point.block].insns[..point.index].iter().enumerate() {
            state.step(Point { index, ..point }, &insn.op, self.around)?;
        }
        Some(state)
    }

    /// A state for a point that no run gets to, in which every register may hold anything.
    pub fn unknown_state(&self) -> State {
        Solution::unknown(self.cfg.entry(), RegSet::WRITABLE, &self.atoms)
    }

    /// The states that come to a block, each with the block that it leaves.
    pub fn edges_to(&self, block: BlockId) -> impl Iterator<Item = (BlockId, &State)> {
        self.solution.edges[block.index()].iter().map(|(edge, state)| (edge.0, state))
    }

    /// Shows `visit` each point that a run may get to, in order. That of a terminator has no instruction.
    pub fn visit(&self, mut visit: impl FnMut(Point, Option<&Op>, &State)) {
        'blocks: for &block in self.order.blocks() {
            let Some(mut state) = self.start(block).cloned() else { continue };
            self.around.count_steps(self.cfg[block].insns.len());
            for (index, insn) in self.cfg[block].insns.iter().enumerate() {
                visit(Point { block, index }, Some(&insn.op), &state);
                if state.step(Point { block, index }, &insn.op, self.around).is_none() {
                    continue 'blocks;
                }
            }
            visit(self.end(block), None, &state);
        }
    }

    /// The point of a block's terminator.
    pub fn end(&self, block: BlockId) -> Point {
        Point { block, index: self.cfg[block].insns.len() }
    }

    /// The point of the instruction in a slot.
    pub fn point(&self, slot: usize) -> Option<Point> {
        let block = self.first_slots.partition_point(|&first| first <= slot).checked_sub(1)?;
        let (block, mut start) = (BlockId::new(block), self.first_slots[block]);
        let is_before = |insn: &&Insn| {
            start += insn.op.slots();
            start <= slot
        };
        Some(Point { block, index: self.cfg[block].insns.iter().take_while(is_before).count() })
    }

    /// The source position of a point.
    pub fn line(&self, point: Point) -> Option<LineId> {
        let block = &self.cfg[point.block];
        block.insns.get(point.index).map_or(block.terminator_line, |insn| insn.line)
    }

    /// The instruction at a point, unless that is a terminator.
    pub fn op(&self, point: Point) -> Option<Op> {
        self.cfg[point.block].insns.get(point.index).map(|insn| insn.op)
    }

    /// The registers that are read from a point on.
    pub fn live(&self, point: Point) -> RegSet {
        self.live.before(&self.cfg, point.block, point.index)
    }

    /// The memory that an instruction may touch in a state.
    pub fn touches(&self, op: &Op, state: &State) -> Vec<Touch> {
        state.touches(op, self.around)
    }

    /// The function that a call runs in a state, with its arguments.
    pub fn runs(&self, op: &Op, state: &State) -> Option<(FuncId, Arguments)> {
        let Op::Call { callee, args } = *op else { return None };
        state.plan_call(callee, args, self.around).runs
    }

    /// Whether a call may get at the frame in ways that are not seen.
    pub fn leaks(&self, op: &Op, state: &State) -> bool {
        matches!(*op, Op::Call { callee, args } if state.plan_call(callee, args, self.around).leaks)
    }

    /// Whether pointers into the packet may be void after an instruction.
    pub fn moves_packet(&self, op: &Op) -> bool {
        moves_packet(op, self.around)
    }

    /// How often a loop's header can run each time that the loop is entered, if that has a bound.
    pub fn rounds(&self, header: BlockId) -> Option<u64> {
        self.solution.headers.get(&header)?.rounds
    }

    /// Whether an atom takes the same step in every round of some loop.
    pub fn is_counter(&self, atom: Atom) -> bool {
        self.solution.headers.values().any(|header| header.counters.contains(&atom))
    }

    /// The object, and the type of the program.
    pub fn surroundings(&self) -> (&Object, Option<ProgramType>) {
        (self.around.object(), self.around.program_type())
    }

    /// Whether a pointer into a frame may be somewhere unseen, at any point.
    pub fn has_escapes(&self) -> bool {
        let mut has_escapes = false;
        self.visit(|_, _, state| has_escapes |= state.has_escaped);
        has_escapes
    }

    /// How far the accesses to its frame can go.
    pub fn extent(&self) -> Extent {
        *self.extent.get_or_init(|| {
            let (mut lowest, mut may_overflow, frame) = (0, false, self.atoms.get(Meaning::Frame));
            let mut is_lost = false;
            self.visit(|_, op, state| {
                let Some(op) = op else { return };
                is_lost |= state.has_escaped || self.leaks(op, state);
                for Touch { bytes, .. } in
                    self.touches(op, state).into_iter().filter(|it| it.base == Some(frame))
                {
                    // Of some calls it is only known where they start.
                    may_overflow |= bytes.1 > 0
                        && (bytes.1 < i64::MAX
                            || op.access().is_some_and(|it| it.0.const_offset().is_some()));
                    lowest = lowest.min(bytes.0);
                }
            });
            if is_lost && only_lends_to_helpers(&self.cfg) {
                let (object, globals) = (self.around.object(), self.around.globals());
                let env = Environment::new(object, globals, self.id, Target::default());
                lowest = lowest.min(-(stack_depth(&self.cfg, &env) as i64));
            } else if is_lost {
                (lowest, may_overflow) = (i64::MIN, true);
            }
            Extent { depth: (lowest >= -DEEPEST).then(|| (7 - lowest) as i16 & !7), may_overflow }
        })
    }

    /// What a caller sees of it.
    pub fn effects(&self) -> Effects {
        let mut effects = Effects::default();
        self.visit(|point, op, state| {
            effects.leaks |= state.has_escaped;
            for touch in op.map(|op| self.touches(op, state)).unwrap_or_default() {
                let usage =
                    if touch.usage == Usage::Replaced { Usage::Written } else { touch.usage };
                match touch.base.map(|base| self.atoms.meaning(base)).as_deref() {
                    Some(&Meaning::Argument(reg)) => {
                        effects.touches.push((reg, touch.bytes, usage))
                    }
                    None if usage.writes() => effects.wild = Some(Usage::Updated),
                    None => effects.wild = effects.wild.or(Some(usage)),
                    _ => {}
                }
            }
            // A tail call or a packet load that leaves the function gives any result.
            let leaves = matches!(op, Some(Op::PacketLoad { .. }))
                || op.is_some_and(|op| op.encode().0.raw.calls_helper(ebpf_ir::helpers::TAIL_CALL));
            let result = match op {
                _ if leaves => Passed::Number(Range::ANY),
                None if self.cfg[point.block].terminator == Terminator::Exit => {
                    effects.leaks |= state.reg(Reg::R0).is_some_and(|it| self.atoms.is_local(it));
                    state.passed(state.reg(Reg::R0))
                }
                _ => return,
            };
            effects.result = Some(effects.result.map_or(result, |known| known.join(result)));
        });
        effects.touches.sort_unstable();
        effects.touches.dedup();
        effects
    }
}
