//! Makes one function of those that call each other. A call among them saves what is live on the run's
//! stack in the heap, and jumps:
//!
//! ```text
//! | the caller's frame | saved registers and stack words, the number of the call | the callee's frame |
//! ```
//!
//! An exit reads the number, and goes back to that call. Both are then loops, which burn fuel.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Address, AluOp, BlockId, Builder, Callee, Cfg, Entity, FuncId, Object, Op, Reg, RegSet,
    Relation, Size, Terminator,
};
use petgraph::graph::DiGraph;

use super::invariants::{Base, Invariants, at_calls};
use super::relocation::{frame_end, step};
use crate::Error;
use crate::bodies::{Bodies, Body};
use crate::edit::{FRAME_END, Stack, in_frame};
use crate::kinds::Point;
use crate::loops::Home;
use crate::places::{words_read, words_read_before};

/// The number of the call from outside.
const OUTERMOST: i32 = 0;
const ALIGNMENT: usize = 16;

/// Each set of functions that call each other.
pub(super) fn cycles(object: &Object, bodies: &Bodies) -> Vec<Vec<FuncId>> {
    let mut calls = DiGraph::<(), ()>::new();
    for function in bodies.functions().into_iter().filter(|&it| !object.is_program(it)) {
        for insn in bodies[function].cfg.insns() {
            if let Op::Call { callee: Callee::Function(callee), .. } = insn.op {
                calls.extend_with_edges([(function.0, callee.0)]);
            }
        }
    }
    let mut cycles = petgraph::algo::tarjan_scc(&calls);
    cycles.retain(|cycle| cycle.len() > 1 || calls.contains_edge(cycle[0], cycle[0]));
    cycles.iter().map(|cycle| cycle.iter().map(|it| FuncId::new(it.index())).collect()).collect()
}

/// Gives each function of the cycle the code of all. Returns the most that one call saves.
pub(super) fn make_loop(
    object: &mut Object,
    bodies: &Bodies,
    cycle: &[FuncId],
) -> Result<u64, Error> {
    let mut most = ALIGNMENT;
    for &entry in cycle {
        let mut merger = Merger::new(bodies, cycle, entry);
        for ((function, point), (callee, known)) in at_calls(bodies, cycle, entry).into_iter().rev()
        {
            most = most.max(merger.replace_call(function, point, callee, &known));
        }
        object.functions[entry].code = merger.finish(entry).lower()?;
    }
    Ok(most as u64)
}

struct Merger<'a> {
    bodies: &'a Bodies,
    cfg: Cfg,
    blocks: HashMap<(FuncId, BlockId), BlockId>,
    /// For each function, where its exits now lead.
    exits: BTreeMap<FuncId, BlockId>,
    /// For each call, its callee and where it goes on.
    calls: Vec<(FuncId, BlockId)>,
    stack: Stack,
    /// Where the arguments of the outermost call are kept.
    arguments: BTreeMap<Reg, Address>,
}

impl<'a> Merger<'a> {
    fn new(bodies: &'a Bodies, cycle: &[FuncId], entry: FuncId) -> Merger<'a> {
        let (mut cfg, mut blocks, mut exits) = (Cfg::default(), HashMap::new(), BTreeMap::new());
        Builder::new(&mut cfg, Default::default());
        for &function in [entry].iter().chain(cycle.iter().filter(|&&it| it != entry)) {
            let own = &bodies[function].cfg;
            let copies = cfg.import(own);
            cfg.layout.extend(&copies);
            blocks.extend(own.layout.iter().map(|&it| (function, it)).zip(copies.iter().copied()));
            let exit = Builder::at(&mut cfg, copies[0]).label_at_end();
            for &block in &copies {
                if cfg[block].terminator == Terminator::Exit {
                    cfg[block].terminator = Terminator::Jump(exit);
                }
            }
            exits.insert(function, exit);
        }
        let bytes = cycle.iter().map(|&it| bodies[it].stack_bytes).fold(8, usize::max);
        let (calls, stack, arguments) = (Vec::new(), Stack::below(bytes), BTreeMap::new());
        Merger { bodies, cfg, blocks, exits, calls, stack, arguments }
    }

    fn start_of(&self, function: FuncId) -> BlockId {
        self.blocks[&(function, self.bodies[function].cfg.entry())]
    }

    /// Returns the bytes that it saves. Calls that come later in the block must have been replaced.
    fn replace_call(
        &mut self,
        function: FuncId,
        (block, index): Point,
        callee: FuncId,
        known: &Invariants,
    ) -> usize {
        let live = live_after(&self.bodies[function], (block, index));
        let saved = Vec::from_iter(live.iter().copied().filter(|&home| known.get(home).is_none()));
        let bytes = (8 + 8 * saved.len()).next_multiple_of(ALIGNMENT);
        let (mut saving, mut restoring) = (Vec::new(), Vec::new());
        for &home in &live {
            let position = saved.iter().position(|&it| it == home).unwrap_or(0) as i16;
            let slot = |end| Address::new(end, -16 - 8 * position);
            // Registers come first, so `r6` is free by the time that stack words are saved.
            let (from, to, word) = match home {
                Home::Register(reg) => (reg, reg, None),
                Home::StackWord(at, _) => (Reg::R6, Reg::R2, Some(at)),
            };
            restoring.push(match known.get(home) {
                Some((Base::Wide(value), _)) => Op::Wide { dst: to, value },
                Some((Base::Argument(reg), _)) => {
                    let kept =
                        self.arguments.entry(reg).or_insert_with(|| in_frame(self.stack.take(1)));
                    Op::load(Size::B8, to, *kept)
                }
                None => {
                    saving.extend(word.map(|at| Op::load(Size::B8, from, at)));
                    saving.push(Op::store(Size::B8, slot(Reg::R0), from));
                    Op::load(Size::B8, to, slot(Reg::R1))
                }
            });
            let added = known.get(home).map(|it| it.1).filter(|&added| added != 0);
            restoring.extend(added.map(|added| Op::alu64(AluOp::Add, to, added)));
            restoring.extend(word.map(|at| Op::store(Size::B8, at, to)));
        }

        let (block, start) = (self.blocks[&(function, block)], self.start_of(callee));
        let rest = self.cfg.split_block(block, index + 1);
        let mut cursor = Builder::at(&mut self.cfg, block);
        cursor.line = cursor.current().insns.pop().and_then(|call| call.line);
        let back = cursor.label();
        self.calls.push((callee, back));
        push(&mut cursor, bytes, self.calls.len() as i32);
        cursor.ops(saving);
        cursor.end(Terminator::Jump(start));
        cursor.begin(back);
        cursor.ops([frame_end(Reg::R1)].into_iter().chain(restoring));
        cursor.ops(step(Reg::R1, -(bytes as i32)));
        cursor.fall_into(rest);
        bytes
    }

    fn finish(mut self, entry: FuncId) -> Cfg {
        let (first, start) = (self.cfg.entry(), self.start_of(entry));
        let mut cursor = Builder::at(&mut self.cfg, first);
        cursor.ops(self.arguments.iter().map(|(&reg, &at)| Op::store(Size::B8, at, reg)));
        // A register that is live on one path only is saved on all, so it must be set.
        cursor.ops(RegSet::CALLEE_SAVED.iter().map(|reg| Op::mov(reg, 0)));
        push(&mut cursor, ALIGNMENT, OUTERMOST);
        cursor.ops([Op::mov(Reg::R0, 0)]);
        cursor.end(Terminator::Jump(start));
        for (&function, &exit) in &self.exits {
            cursor.block = exit;
            cursor
                .ops([frame_end(Reg::R1), Op::load(Size::B8, Reg::R1, Address::new(Reg::R1, -8))]);
            let calls = self.calls.iter().zip(OUTERMOST + 1..).filter(|it| it.0.0 == function);
            let mut calls = Vec::from_iter(calls.map(|(call, number)| (call.1, number)));
            let last = calls.pop_if(|_| function != entry);
            calls
                .iter()
                .for_each(|&(back, number)| cursor.branch(Reg::R1, Relation::Eq, number, back));
            match last {
                Some((back, _)) => cursor.end(Terminator::Jump(back)),
                None => cursor.ops(step(Reg::R1, -(ALIGNMENT as i32))),
            }
        }
        self.cfg
    }
}

/// Makes room for a call, and notes its number. Leaves the room's end in `r0`.
fn push(cursor: &mut Builder, bytes: usize, number: i32) {
    cursor.ops(step(Reg::R0, bytes as i32));
    cursor.ops([frame_end(Reg::R0), Op::store(Size::B8, Address::new(Reg::R0, -8), number)]);
}

/// The registers, then the stack words, that must last across a call.
fn live_after(Body { cfg, order, .. }: &Body, (block, index): Point) -> Vec<Home> {
    let regs = LiveRegisters::new(cfg, order).before(cfg, block, index + 1) & RegSet::CALLEE_SAVED;
    let later = cfg[block].insns[index + 1..].iter().map(|insn| &insn.op);
    let read = later.rfold(words_read(cfg, order).after(cfg, block), words_read_before);
    let words = (1..=64).map(|word| in_frame(-8 * word)).filter(|&at| at != FRAME_END);
    let words =
        words.map(|at| Home::StackWord(at, Size::B8)).filter(|it| read.overlaps(it.place()));
    regs.iter().map(Home::Register).chain(words).collect()
}
