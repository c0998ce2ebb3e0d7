//! Which registers are wanted only as addresses, and how far from them the accesses lie.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::analysis::{Bounds, Environment, Flow, State};
use ebpf_ir::{
    AluOp, BlockId, Cfg, CoreValue, Entity, Offset, Op, Operand, Order, Reg, RegSet, Width,
};

use crate::kinds::{Fact, Point};
use crate::layout::Window;
use crate::loops::{Loop, entry_states, walk_rounds};
use crate::places::{Places, live_registers, spread_forward};

/// A need that has grown this often at one block is taken to grow for ever.
const PATIENCE: u8 = 6;

/// What is to become of a register's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Dead,
    /// It is read, but so far nothing has come of that.
    Idle,
    /// It only leads to the heap's bytes between these offsets, so it may be translated in place.
    Address(i64, i64),
    /// The number itself is wanted.
    Number,
}

impl Need {
    fn join(&mut self, other: Need) {
        *self = match (*self, other) {
            (Need::Address(a, b), Need::Address(c, d)) => Need::Address(a.min(c), b.max(d)),
            (Need::Number, _) | (_, Need::Number) => Need::Number,
            (Need::Dead, other)
            | (other, Need::Dead)
            | (Need::Idle, other)
            | (other, Need::Idle) => other,
        };
    }

    pub fn is_address(self) -> bool {
        matches!(self, Need::Address(..))
    }
}

pub(super) type Needs = [Need; Reg::COUNT];
/// What the verifier knows of each register, if it is a number.
pub(super) type Ranges = [Bounds; Reg::COUNT];

/// What an instruction does with heap pointers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Use {
    Other,
    /// It accesses bytes within reach of its base.
    Near(Need),
    /// Its access is too far from its base, or the verifier must see that it is aligned.
    Exact,
    /// It gives these buffers to the kernel.
    Buffers(RegSet),
    /// It copies this register, or adds a bounded number to it, and the result is only an address.
    Derives(Reg, Need),
}

pub(super) struct Survey<'a> {
    pub window: Window,
    pub strict_alignment: bool,
    facts: &'a BTreeMap<Point, Fact>,
    /// Before each instruction, and at the position of the terminator.
    ranges: HashMap<Point, Ranges>,
    /// At the start of each block, the values that are the result of arithmetic on some path.
    pub computed: Vec<Places>,
    pub entries: Vec<Needs>,
}

pub(super) fn step_computed(computed: &mut Places, op: &Op) {
    let (from, to) = Places::flow_of(op);
    computed
        .set(to, from.overlaps(*computed) || matches!(op, Op::Alu { op, .. } if *op != AluOp::Mov));
}

impl<'a> Survey<'a> {
    pub fn new(
        cfg: &Cfg,
        order: &Order,
        env: &Environment,
        facts: &'a BTreeMap<Point, Fact>,
        walked: &[BlockId],
        window: Window,
    ) -> Survey<'a> {
        let loops = Loop::all(cfg, order);
        let start = |live: RegSet| {
            Reg::ALL.map(|reg| if live.contains(reg) { Need::Idle } else { Need::Dead })
        };
        let mut survey = Survey {
            window,
            strict_alignment: env.target.strict_alignment,
            facts,
            ranges: ranges(cfg, order, env, &loops, walked),
            computed: spread_forward(cfg, order, Places::EMPTY, step_computed),
            entries: live_registers(cfg, order).into_iter().map(start).collect(),
        };
        // The verifier rejects arithmetic on a register that a path has not set.
        let at_entry = RegSet::WRITABLE - RegSet::ARGUMENTS;
        let mut as_numbers = spread_forward(cfg, order, at_entry.into(), |unset, op| {
            *unset = *unset - op.defs() | op.implicit_regs().1 - Reg::R0;
        });
        // A pointer that each round loads anew takes one mask inside the loop, or two outside.
        for shape in &loops {
            let changed = shape.ops(cfg).fold(Places::EMPTY, |all, op| all | op.defs());
            as_numbers[shape.header.index()] |= changed - survey.computed[shape.header.index()];
        }
        survey.solve(cfg, order, &as_numbers);
        survey
    }

    fn solve(&mut self, cfg: &Cfg, order: &Order, as_numbers: &[Places]) {
        let mut changes = vec![[0; Reg::COUNT]; cfg.block_bound()];
        let mut is_settled = false;
        while !std::mem::replace(&mut is_settled, true) {
            for &block in order.blocks().iter().rev() {
                let found = self.through(cfg, block)[0];
                for (reg, need) in Reg::ALL.into_iter().zip(&mut self.entries[block.index()]) {
                    let (before, count) = (*need, &mut changes[block.index()][reg.index()]);
                    need.join(found[reg.index()]);
                    *count += u8::from(*need != before);
                    let gives_up = *count >= PATIENCE && order.is_loop_header(block);
                    if *need != Need::Dead && (gives_up || as_numbers[block.index()].overlaps(reg))
                    {
                        *need = Need::Number;
                    }
                    *count = PATIENCE.min(*count);
                    is_settled &= *need == before;
                }
            }
        }
    }

    /// The needs before each instruction of a block, and before its terminator.
    pub fn through(&self, cfg: &Cfg, id: BlockId) -> Vec<Needs> {
        let (block, mut needs) = (&cfg[id], [Need::Dead; Reg::COUNT]);
        for next in block.terminator.successors() {
            needs
                .iter_mut()
                .zip(self.entries[next.index()])
                .for_each(|(need, theirs)| need.join(theirs));
        }
        block.terminator.uses().iter().for_each(|reg| needs[reg.index()] = Need::Number);
        let mut all = vec![needs; block.insns.len() + 1];
        for (index, insn) in block.insns.iter().enumerate().rev() {
            let (mut op, usage) = (insn.op, self.usage((id, index), &insn.op, &needs));
            op.defs().iter().for_each(|reg| needs[reg.index()] = Need::Dead);
            let mut numbers = op.uses();
            let mut want = |reg: Reg, need: Need| {
                numbers.remove(reg);
                needs[reg.index()].join(need);
            };
            match (usage, op.address_mut()) {
                (Use::Near(need), Some(at)) => {
                    want(at.base, need);
                    // The base may be the value that is stored, too.
                    at.base = Reg::R10;
                    numbers = op.uses();
                }
                (Use::Buffers(regs), _) => {
                    regs.iter().for_each(|reg| want(reg, Need::Address(0, 0)))
                }
                (Use::Derives(reg, need), _) => want(reg, need),
                _ => {}
            }
            numbers.iter().for_each(|reg| needs[reg.index()] = Need::Number);
            all[index] = needs;
        }
        all
    }

    pub fn ranges(&self, point: Point) -> Ranges {
        self.ranges.get(&point).copied().unwrap_or([Bounds::ANY; Reg::COUNT])
    }

    /// The need for bytes between these offsets from a masked pointer, if they are within its reach.
    pub fn within_reach(&self, low: i64, high: i64) -> Option<Need> {
        let is_near =
            low >= -(Window::REACH_BELOW as i64) && high <= self.window.reach_above() as i64;
        is_near.then_some(Need::Address(low, high))
    }

    pub fn usage(&self, point: Point, op: &Op, after: &Needs) -> Use {
        let heap = self.facts.get(&point).map_or(RegSet::EMPTY, |fact| fact.heap);
        match (*op, op.access()) {
            (Op::Call { .. }, _) if !heap.is_empty() => Use::Buffers(heap),
            (Op::Atomic { .. }, _) if !heap.is_empty() => Use::Exact,
            (_, Some((at, size))) if !heap.is_empty() => {
                let (Offset::Const(offset) | Offset::Core(CoreValue { local: offset, .. })) =
                    at.offset;
                let near =
                    self.within_reach(offset.into(), i64::from(offset) + size.bytes() as i64);
                near.filter(|_| !self.strict_alignment).map_or(Use::Exact, Use::Near)
            }
            (Op::Alu { op, width: Width::W64, dst, src }, _) if src != dst.into() => {
                self.derivation(point, op, dst, src, after[dst.index()]).unwrap_or(Use::Other)
            }
            _ => Use::Other,
        }
    }

    fn derivation(
        &self,
        point: Point,
        op: AluOp,
        dst: Reg,
        src: Operand,
        need: Need,
    ) -> Option<Use> {
        let ranges = self.ranges(point);
        let (low, high) = match (op, need) {
            (AluOp::Mov, Need::Idle | Need::Address(..)) => {
                return Some(Use::Derives(src.reg()?, need));
            }
            (AluOp::Add | AluOp::Sub, Need::Idle) => (0, 0),
            (AluOp::Add | AluOp::Sub, Need::Address(low, high)) => (low, high),
            _ => return None,
        };
        let with = |pointer: Reg, offset: Operand| {
            let (least, most) = signed_range(match offset {
                Operand::Reg(reg) => ranges[reg.index()],
                Operand::Imm(imm) => Bounds::constant(imm as u64),
                Operand::Core(_) => return None,
            })?;
            let (low, high) = if op == AluOp::Add {
                (low + least, high + most)
            } else {
                (low - most, high - least)
            };
            // From a known address, the whole heap is within reach.
            let known = ranges[pointer.index()].as_constant();
            let inside =
                known.and_then(|known| i64::try_from(known.checked_sub(self.window.address)?).ok());
            let bytes = self.window.bytes as i64;
            let wanted = match inside {
                Some(at) if at < bytes && at + low >= 0 && at + high <= bytes => {
                    Need::Address(0, 0)
                }
                _ => self.within_reach(low, high)?,
            };
            Some(Use::Derives(pointer, if need == Need::Idle { need } else { wanted }))
        };
        with(dst, src).or_else(|| with(src.reg().filter(|_| op == AluOp::Add)?, dst.into()))
    }
}

/// The least and the greatest member, if all are small enough to add to a pointer.
fn signed_range(bounds: Bounds) -> Option<(i64, i64)> {
    let (least, most) = (bounds.min() as i64, bounds.max() as i64);
    (-(1 << 28) <= least && least <= most && most <= 1 << 28).then_some((least, most))
}

fn ranges(
    cfg: &Cfg,
    order: &Order,
    env: &Environment,
    loops: &[Loop],
    walked: &[BlockId],
) -> HashMap<Point, Ranges> {
    let of = |state: &State| Reg::ALL.map(|reg| state[reg].bounds());
    let (mut all, mut index) = (HashMap::new(), 0);
    Flow::walk(cfg, order, env, |block, op, state| {
        all.insert((block, index), of(state));
        index = op.map_or(0, |_| index + 1);
    });
    // The verifier knows the counter of such a loop in each round, and so do we by going round too.
    let entries = if walked.is_empty() { HashMap::new() } else { entry_states(cfg, order, env) };
    for shape in loops.iter().filter(|shape| walked.contains(&shape.header)) {
        let mut seen: HashMap<Point, Ranges> = HashMap::new();
        let visit = |point, state: &State| {
            let known = seen.entry(point).or_insert_with(|| of(state));
            known.iter_mut().zip(of(state)).for_each(|(known, now)| *known = known.join(now));
        };
        let entry = entries.get(&shape.header);
        if entry.and_then(|entry| walk_rounds(cfg, loops, shape, entry, env, visit)).is_none() {
            continue;
        }
        for (point, tight) in seen {
            for (wide, tight) in all.entry(point).or_insert(tight).iter_mut().zip(tight) {
                if tight.max() - tight.min() < wide.max() - wide.min() {
                    *wide = tight;
                }
            }
        }
    }
    all
}
