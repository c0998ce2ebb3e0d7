//! Forms constants and addresses before paths part, instead of after they meet.
//!
//! ```text
//!                                 r3 = 1
//!     if r1 < 26 goto a           if r1 < 26 goto a
//!     r1 = 26                     r1 = 26
//! a:  r0 += r1                a:  r0 += r1
//!     r1 = 1
//!     lock *(r0 + 0) += r1        lock *(r0 + 0) += r3
//! ```
//!
//! Each path runs as many instructions as before. The verifier, which may walk the end once for each
//! path, walks these only once.

use ebpf_ir::{Block, BlockId, Cfg, Entity, Insn, Op, Operand, Reg, RegSet, Role, Terminator};

use crate::unit::{Change, Context, Unit};

/// The most blocks that an instruction is moved past.
const MAX_BLOCKS: usize = 40;
/// How many instructions at the start of a block are looked at.
const LOOK_AHEAD: usize = 16;

/// Gives the value that `insns[0]` makes a register out of `free`, if the value ends within `insns`.
fn rename(insns: &mut [Insn], free: RegSet) -> Option<()> {
    let old = insns[0].op.pure_result()?;
    let replaces = |op: &Op| {
        let (mut copy, mut is_updated) = (*op, false);
        copy.visit_named_regs(|reg, role| is_updated |= *reg == old && role == Role::Update);
        op.defs().contains(old) && !is_updated
    };
    let last = 1 + insns[1..].iter().take(LOOK_AHEAD).position(|insn| replaces(&insn.op))?;
    let life = &mut insns[..=last];
    let is_fixed = |insn: &Insn| insn.frozen || insn.op.implicit_regs().0.contains(old);
    let new = life.iter().fold(free, |free, insn| free - insn.op.regs()).iter().next();
    let new = new.filter(|_| !life.iter().any(is_fixed))?;
    for (index, insn) in life.iter_mut().enumerate() {
        insn.op.visit_named_regs(|reg, role| {
            if *reg == old && (role == Role::Def) == (index == 0) {
                *reg = new;
            }
        });
    }
    Some(())
}

/// Takes from `join` what depends on nothing, and can wait in a register that is not `busy`.
fn take_independent(join: &mut Block, mut busy: RegSet, cx: &Context) -> Vec<Op> {
    // `ready` holds the results of what was taken, until an instruction that stays names them.
    let (mut taken, mut ready, mut read_only, mut index) =
        (Vec::new(), RegSet::EMPTY, RegSet::EMPTY, 0);
    while let Some(&Insn { op, frozen: false, .. }) = join.insns.get(index)
        && index + taken.len() < LOOK_AHEAD
        && cx.fuel.is_left()
    {
        let is_independent = match op {
            Op::Wide { .. } => true,
            Op::Alu { src: Operand::Imm(_), .. } => (op.uses() - ready).is_empty(),
            Op::Load { from, .. } => {
                (ready & read_only).contains(from.base) && from.const_offset().is_some()
            }
            _ => op.as_copy().is_some_and(|(_, src)| src == Reg::R10),
        };
        let free = RegSet::CALLER_SAVED - busy;
        if is_independent
            && ((op.defs() - free - ready).is_empty()
                || rename(&mut join.insns[index..], free).is_some())
        {
            let op = join.insns.remove(index).op;
            cx.fuel.take();
            let address =
                matches!(op, Op::Wide { value, .. } if cx.env.globals.is_read_only_address(value));
            read_only = if address { read_only | op.defs() } else { read_only - op.defs() };
            (ready, busy) = (ready | op.defs(), busy | op.defs());
            taken.push(op);
        } else {
            (ready, busy, index) = (ready - op.regs(), busy | op.regs(), index + 1);
        }
    }
    taken
}

struct Hoister<'a> {
    cx: Context<'a>,
    predecessors: Vec<u32>,
    /// By block, the registers that are live at its start, hoisted values included.
    live: Vec<RegSet>,
    /// The blocks since the present fork, and the edges that leave them.
    passed: Vec<BlockId>,
    edges: Vec<BlockId>,
}

impl Hoister<'_> {
    /// Takes what it can from the blocks that every path from `fork` reaches and no other does.
    fn gather(&mut self, cfg: &mut Cfg, fork: BlockId) -> Vec<Op> {
        let (mut hoisted, mut last, mut busy) = (Vec::new(), fork, RegSet::EMPTY);
        let Hoister { passed, edges, .. } = self;
        passed.clear();
        edges.clear();
        while let terminator @ (Terminator::Jump(_) | Terminator::Branch { .. }) =
            cfg[last].terminator
            && passed.len() < MAX_BLOCKS
            && !(RegSet::CALLER_SAVED - busy).is_empty()
        {
            busy |= terminator.uses();
            edges.extend(terminator.successors());
            let is_complete = |block: &&BlockId| {
                let arrived = edges.iter().filter(|edge| edge == block).count();
                arrived == self.predecessors[block.index()] as usize
            };
            let Some(&next) = edges.iter().find(is_complete) else { break };
            edges.retain(|&edge| edge != next);
            passed.push(next);
            if edges.is_empty() {
                let live = self.live[next.index()];
                let taken = take_independent(&mut cfg[next], busy | live, &self.cx);
                let regs = taken.iter().fold(RegSet::EMPTY, |regs, op| regs | op.defs());
                passed.iter().for_each(|block| self.live[block.index()] |= regs);
                busy |= regs;
                hoisted.extend(taken);
            }
            let calls = |insn: &Insn| matches!(insn.op, Op::Call { .. });
            if cfg[next].insns.iter().any(calls) {
                break;
            }
            busy = cfg[next].insns.iter().fold(busy, |busy, insn| busy | insn.op.regs());
            last = next;
        }
        hoisted
    }
}

pub(super) fn run(unit: &mut Unit) -> usize {
    let (cfg, mut rewrites) = (unit.cfg(), 0);
    let mut live = vec![RegSet::EMPTY; cfg.block_bound()];
    cfg.layout.iter().for_each(|&id| live[id.index()] = unit.liveness().before(id).regs);
    let mut hoister = Hoister {
        cx: unit.cx,
        predecessors: cfg.predecessor_counts(),
        live,
        passed: Vec::new(),
        edges: Vec::new(),
    };
    unit.edit(|cfg, order| {
        // From the front, each value gets a register that lasts the whole way. From the back, it then
        // goes on past any number of blocks.
        for (turn, &fork) in order.blocks().iter().chain(order.blocks().iter().rev()).enumerate() {
            if turn == order.blocks().len() && rewrites == 0 {
                break;
            }
            if matches!(cfg[fork].terminator, Terminator::Branch { .. }) && !order.in_loop(fork) {
                let (hoisted, line) = (hoister.gather(cfg, fork), cfg[fork].terminator_line);
                rewrites += hoisted.len();
                cfg[fork].insns.extend(hoisted.into_iter().map(|op| Insn::new(op, line)));
            }
        }
        Change::Instructions.times(rewrites)
    });
    rewrites
}
