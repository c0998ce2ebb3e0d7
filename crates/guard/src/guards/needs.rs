//! Which registers are wanted only as addresses, and how far from them the accesses lie.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::analysis::{Bounds, Environment};
use ebpf_ir::dataflow::{Backward, Domain, LiveRegisters};
use ebpf_ir::{
    AluOp, BlockId, Cfg, CoreValue, Entity, Loop, Offset, Op, Operand, Order, Reg, RegSet, Size,
    Width,
};

use super::heap_map::HeapMap;
use super::ranges::{Ranges, ranges};
use crate::kinds::{Fact, Instance, Point};
use crate::layout::Window;
use crate::places::{Places, spread_forward};

/// A need that has grown this often at one block is taken to grow for ever.
const PATIENCE: u8 = 6;

/// The accesses that are made through a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reach {
    /// The offsets between which they lie.
    pub low: i64,
    pub high: i64,
    /// The alignment that the verifier must see, as it must for an atomic operation.
    pub required: Size,
    /// The alignment that every one of them implies in C. The mask may enforce that, and no more.
    implied: Size,
    /// Whether any of them writes.
    pub writes: bool,
}

impl Reach {
    /// That of a pointer which is handed to the kernel as it is.
    pub const START: Reach =
        Reach { low: 0, high: 0, required: Size::B1, implied: Size::B1, writes: false };
}

/// What is to become of a register's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Need {
    #[default]
    Dead,
    /// It is read, but so far nothing has come of that.
    Idle,
    /// It only leads into the heap, so it may be translated in place.
    Address(Reach),
    /// The number itself is wanted.
    Number,
}

impl Domain for Need {
    fn join(&mut self, other: &Need) {
        *self = match (*self, *other) {
            (Need::Address(a), Need::Address(b))
                if a.required.max(b.required) <= a.implied.min(b.implied) =>
            {
                Need::Address(Reach {
                    low: a.low.min(b.low),
                    high: a.high.max(b.high),
                    required: a.required.max(b.required),
                    implied: a.implied.min(b.implied),
                    writes: a.writes || b.writes,
                })
            }
            (Need::Dead, other) | (other, Need::Dead) => other,
            (Need::Idle, other) | (other, Need::Idle) => other,
            _ => Need::Number,
        };
    }
}

impl Need {
    pub fn is_address(self) -> bool {
        matches!(self, Need::Address(_))
    }

    pub fn writes(self) -> bool {
        matches!(self, Need::Address(Reach { writes: true, .. }))
    }

    /// What the mask must align the pointer to.
    pub fn alignment(self) -> Size {
        if let Need::Address(reach) = self { reach.required } else { Size::B1 }
    }
}

pub(super) type Needs = [Need; Reg::COUNT];

/// What an instruction does with heap pointers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Use {
    Other,
    /// It accesses bytes within reach of its base.
    Near(Need),
    /// Its offset is too far or too odd to come after the mask, which must align the sum to this.
    Exact(Size),
    /// It gives these buffers to the kernel.
    Buffers(RegSet),
    /// It copies this register, or adds a bounded number to it, and the result is only an address.
    Derives(Reg, Need),
}

pub(super) struct Survey<'a> {
    pub window: Window,
    strict_alignment: bool,
    checks_all: bool,
    facts: &'a BTreeMap<Point, Fact>,
    /// Before each instruction, and at the position of the terminator.
    ranges: HashMap<Point, Ranges>,
    /// At the start of each block, the values that are the result of arithmetic on some path.
    pub computed: Vec<Places>,
    /// For each block, the registers that the innermost loop round it writes.
    pub written_in_loop: Vec<RegSet>,
    pub entries: Backward<Needs>,
}

pub(super) fn step_computed(computed: &mut Places, op: &Op) {
    let (from, to) = Places::flow_of(op);
    let is_computed = match *op {
        // That picks one of two pointers.
        Op::Alu { op: AluOp::Xor, src: Operand::Reg(_), .. } => false,
        Op::Alu { op, .. } if op != AluOp::Mov => true,
        _ => from.overlaps(*computed),
    };
    computed.set(to, is_computed);
}

impl<'a> Survey<'a> {
    pub fn new(
        cfg: &Cfg,
        order: &Order,
        env: &Environment,
        instance: &'a Instance,
        walked: &[BlockId],
        HeapMap { window, checks_all, .. }: HeapMap,
    ) -> Survey<'a> {
        let loops = Loop::all(cfg, order);
        let start = |live: RegSet| {
            Reg::ALL.map(|reg| if live.contains(reg) { Need::Idle } else { Need::Dead })
        };
        let mut survey = Survey {
            window,
            strict_alignment: env.strict_alignment,
            checks_all,
            facts: &instance.facts,
            ranges: ranges(cfg, order, env, instance, &loops, walked),
            computed: spread_forward(cfg, order, Places::EMPTY, step_computed),
            written_in_loop: vec![RegSet::EMPTY; cfg.block_bound()],
            entries: Backward::default(),
        };
        // The verifier rejects arithmetic on a register that a path has not set.
        let at_entry = RegSet::WRITABLE - RegSet::ARGUMENTS;
        let mut as_numbers = spread_forward(cfg, order, at_entry.into(), |unset, op| {
            *unset = (*unset - op.defs()) | (op.implicit_regs().1 - Reg::R0);
        });
        // An element that each round chooses, and that is written afterwards, is tested only then.
        let mut left_by_loop = vec![Places::EMPTY; cfg.block_bound()];
        // A pointer that each round loads anew takes one mask inside the loop, or two outside.
        for shape in &loops {
            let changed = shape.ops(cfg).fold(Places::EMPTY, |all, op| all | op.defs());
            shape
                .blocks
                .iter()
                .for_each(|block| survey.written_in_loop[block.index()] = changed.regs());
            as_numbers[shape.header.index()] |= changed - survey.computed[shape.header.index()];
            let is_sum =
                |op: &&Op| matches!(op, Op::Alu { op: AluOp::Add, src: Operand::Reg(_), .. });
            let indexed =
                shape.ops(cfg).filter(is_sum).fold(Places::EMPTY, |all, op| all | op.defs());
            let exits = shape.blocks.iter().flat_map(|&block| cfg[block].terminator.successors());
            exits
                .filter(|&to| !shape.contains(to))
                .for_each(|to| left_by_loop[to.index()] |= indexed);
        }
        let least = LiveRegisters::new(cfg, order).map(start);
        survey.entries = survey.solve(cfg, order, least, &as_numbers, &left_by_loop);
        survey
    }

    fn solve(
        &self,
        cfg: &Cfg,
        order: &Order,
        least: Backward<Needs>,
        as_numbers: &[Places],
        left_by_loop: &[Places],
    ) -> Backward<Needs> {
        let mut changes = vec![[0; Reg::COUNT]; cfg.block_bound()];
        least.settled(order, |block, known| {
            let (found, mut needs) =
                (self.back_from(cfg, block, known.after(cfg, block))[0], known[block]);
            for (reg, need) in Reg::ALL.into_iter().zip(&mut needs) {
                let (before, count) = (*need, &mut changes[block.index()][reg.index()]);
                need.join(&found[reg.index()]);
                *count += u8::from(*need != before);
                let gives_up = *count >= PATIENCE && order.is_loop_header(block)
                    || need.writes() && left_by_loop[block.index()].overlaps(reg);
                if *need != Need::Dead
                    && (gives_up || self.checks_all || as_numbers[block.index()].overlaps(reg))
                {
                    *need = Need::Number;
                }
                *count = PATIENCE.min(*count);
            }
            needs
        })
    }

    /// The needs before each instruction of a block, and before its terminator.
    pub fn through(&self, cfg: &Cfg, id: BlockId) -> Vec<Needs> {
        self.back_from(cfg, id, self.entries.after(cfg, id))
    }

    fn back_from(&self, cfg: &Cfg, id: BlockId, mut needs: Needs) -> Vec<Needs> {
        let block = &cfg[id];
        block.terminator.uses().iter().for_each(|reg| needs[reg.index()] = Need::Number);
        let mut all = vec![needs; block.insns.len() + 1];
        for (index, insn) in block.insns.iter().enumerate().rev() {
            let (mut op, usage) = (insn.op, self.usage((id, index), &insn.op, &needs));
            op.defs().iter().for_each(|reg| needs[reg.index()] = Need::Dead);
            let mut numbers = op.uses();
            let mut want = |reg: Reg, need: Need| {
                numbers.remove(reg);
                needs[reg.index()].join(&need);
            };
            match (usage, op.address_mut()) {
                (Use::Near(need), Some(at)) => {
                    want(at.base, need);
                    // The base may be the value that is stored, too.
                    at.base = Reg::R10;
                    numbers = op.uses();
                }
                (Use::Buffers(regs), _) => {
                    regs.iter().for_each(|reg| want(reg, self.buffer((id, index), reg)))
                }
                (Use::Derives(reg, need), _) => want(reg, need),
                _ => {}
            }
            numbers.iter().for_each(|reg| needs[reg.index()] = Need::Number);
            all[index] = needs;
        }
        all
    }

    fn buffer(&self, point: Point, reg: Reg) -> Need {
        let aligned = self.facts[&point].aligned.filter(|aligned| aligned.0 == reg);
        let size = aligned.map_or(Size::B1, |aligned| aligned.1);
        let writes = !self.facts[&point].read_only.contains(reg);
        Need::Address(Reach { required: size, implied: size, writes, ..Reach::START })
    }

    pub fn ranges(&self, point: Point) -> Ranges {
        self.ranges.get(&point).copied().unwrap_or([Bounds::ANY; Reg::COUNT])
    }

    /// Whether bytes between these offsets can be reached from a masked pointer.
    pub fn is_near(&self, low: i64, high: i64) -> bool {
        low >= -(Window::REACH_BELOW as i64) && high <= self.window.reach_above() as i64
    }

    pub fn usage(&self, point: Point, op: &Op, after: &Needs) -> Use {
        let heap = self.facts.get(&point).map_or(RegSet::EMPTY, |fact| fact.heap);
        match (*op, op.access()) {
            (Op::Call { .. }, _) if !heap.is_empty() => Use::Buffers(heap),
            (_, Some((at, size))) if !heap.is_empty() => {
                let (Offset::Const(offset) | Offset::Core(CoreValue { local: offset, .. })) =
                    at.offset;
                let must_align = self.strict_alignment || matches!(op, Op::Atomic { .. });
                let required = if must_align { size } else { Size::B1 };
                let (low, high) = (i64::from(offset), i64::from(offset) + size.bytes() as i64);
                let implied = size.min(alignment_of(Bounds::constant(low as u64)));
                let writes = !matches!(op, Op::Load { .. });
                match self.is_near(low, high) && required <= implied && !self.checks_all {
                    true => {
                        Use::Near(Need::Address(Reach { low, high, required, implied, writes }))
                    }
                    false => Use::Exact(required),
                }
            }
            (Op::Alu { op, width: Width::W64, dst, src }, _)
                if src != dst.into() && !self.checks_all =>
            {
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
        let reach = match (op, need) {
            (AluOp::Mov, Need::Idle | Need::Address(_)) => {
                return Some(Use::Derives(src.reg()?, need));
            }
            (AluOp::Add | AluOp::Sub, Need::Idle) => Reach::START,
            (AluOp::Add | AluOp::Sub, Need::Address(reach)) => reach,
            _ => return None,
        };
        let with = |pointer: Reg, offset: Operand| {
            let offset = match offset {
                Operand::Reg(reg) => ranges[reg.index()],
                Operand::Imm(imm) => Bounds::constant(imm as u64),
                Operand::Core(_) => return None,
            };
            let (least, most) = signed_range(offset)?;
            let (least, most) = if op == AluOp::Add { (least, most) } else { (-most, -least) };
            let (low, high) = (reach.low + least, reach.high + most);
            let implied = reach.implied.min(alignment_of(offset));
            // From a known address, the whole heap is within reach.
            let known = ranges[pointer.index()].as_constant();
            let inside =
                known.and_then(|known| i32::try_from(known.checked_sub(self.window.address)?).ok());
            let is_inside =
                |at: i64| at + low.min(0) >= 0 && at + high.max(1) <= self.window.bytes as i64;
            let (low, high) = match self.is_near(low, high) {
                true => (low, high),
                false => inside.filter(|&at| is_inside(at.into())).map(|_| (0, 0))?,
            };
            let wanted = Need::Address(Reach { low, high, implied, ..reach });
            (reach.required <= implied)
                .then_some(Use::Derives(pointer, if need == Need::Idle { need } else { wanted }))
        };
        with(dst, src).or_else(|| with(src.reg().filter(|_| op == AluOp::Add)?, dst.into()))
    }
}

/// The least and the greatest member, if all are small enough to add to a pointer.
fn signed_range(bounds: Bounds) -> Option<(i64, i64)> {
    let (least, most) = (bounds.min() as i64, bounds.max() as i64);
    (-(1 << 28) <= least && least <= most && most <= 1 << 28).then_some((least, most))
}

fn alignment_of(offset: Bounds) -> Size {
    Size::ALL.into_iter().rfind(|&size| offset.is_aligned(size)).unwrap_or(Size::B1)
}
