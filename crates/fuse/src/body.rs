//! A program's code, made ready to share a frame and registers with other programs.

use ebpf_ir::analysis::{Environment, FRAME_BYTES, Flow, speculates, stack_depth};
use ebpf_ir::helpers::Argument;
use ebpf_ir::{
    Address, Callee, Cfg, Entity, Insn, Op, Operand, Order, Reg, RegSet, Size, Terminator,
};

use crate::constants;

/// A set of the 64 slots of a frame. The highest bit is the slot next to `r10`.
pub(crate) type Slots = u64;

#[derive(Clone)]
pub(crate) struct Body {
    pub cfg: Cfg,
    /// The bytes of stack that it uses.
    pub depth: usize,
    /// The slots that it may leave holding a spill, or an object of the verifier's.
    pub spills: Slots,
    /// Whether it can be rejected if the verifier knows more of its numbers than it would alone.
    /// Without `CAP_PERFMON` the verifier also walks the edge of a branch that it has ruled out, and
    /// forgets there the bounds of what was compared.
    pub is_wary: bool,
    /// The slots that it may write in part before it has written them whole. Without `CAP_PERFMON`
    /// the verifier refuses that if they hold a spill.
    fragile: Slots,
    /// The registers that must outlive it and that it needs for itself, each with the slot that
    /// holds the value meanwhile.
    parked: Vec<(Reg, Address)>,
}

impl Body {
    pub fn new(cfg: Cfg, env: &Environment) -> Body {
        let depth = stack_depth(&cfg, env);
        let (mut spills, mut fragile, mut written) = (0, 0, 0);
        let mut note = |block, op: Option<&Op>, state: &ebpf_ir::analysis::State| {
            let Some(op) = op else { return };
            let usage = state.frame_use(op, env);
            let slots = usage.writes.words();
            let leaves_spill = match *op {
                Op::Store { size: Size::B8, src: Operand::Imm(0), .. } => false,
                Op::Store { size, src, .. } => {
                    let may_be_pointer = size == Size::B8 && !state.operand(src).is_scalar();
                    let may_be_tracked = usage.writes.starts_word() || !usage.exact;
                    may_be_pointer && env.guards_pointer_spills()
                        || may_be_tracked && env.guards_number_spills()
                }
                Op::Call { callee, .. } => {
                    let makes_objects = |helper: &ebpf_ir::helpers::Helper| {
                        helper.parameters().any(|p| p.1 == Argument::Other)
                    };
                    usage.runs_code || callee.helper().is_none_or(makes_objects)
                }
                _ => false,
            };
            spills |= if leaves_spill { slots } else { 0 };
            match op {
                Op::Store { size: Size::B8, .. } if usage.exact && block == cfg.entry() => {
                    written |= slots
                }
                Op::Store { size: Size::B8, .. } if usage.exact => {}
                _ => fragile |= slots & !written,
            }
        };
        let order = Order::new(&cfg);
        if depth > 0 {
            Flow::walk(&cfg, &order, env, &mut note);
        }
        let is_wary = relies_on_bounds(&cfg, &order, env);
        let frame = !Slots::MAX.checked_shr(depth.div_ceil(8) as u32).unwrap_or(0);
        Body {
            cfg,
            depth,
            is_wary,
            spills: spills & frame,
            fragile: fragile & frame,
            parked: Vec::new(),
        }
    }

    /// Arranges for `carried`, which are callee-saved, to outlive the body. `context` is the one among
    /// them that holds the context, if any does. Fails if the frame cannot be moved down to make room.
    pub fn carrying(mut self, carried: RegSet, context: Option<Reg>) -> Option<Body> {
        let mut settled = RegSet::EMPTY;
        for reg in carried.iter() {
            let written = self.cfg.insns().fold(RegSet::EMPTY, |regs, insn| regs | insn.op.defs());
            let copy =
                self.context_copy().filter(|&copy| context == Some(reg) && !settled.contains(copy));
            let mut unused = (RegSet::CALLEE_SAVED - written - settled).iter();
            match copy.or(unused.next()) {
                Some(spare) => {
                    self.swap(reg, spare);
                    settled.insert(reg);
                }
                None => self
                    .parked
                    .push((reg, Address::new(Reg::R10, -8 - 8 * self.parked.len() as i16))),
            }
        }
        let count = self.parked.len();
        if count > 0 {
            self.cfg.move_frame(8 * count as i16)?;
            self.depth = self.depth.next_multiple_of(8) + 8 * count;
            (self.spills, self.fragile) = (!(!self.spills >> count), self.fragile >> count);
        }
        Some(self)
    }

    /// A callee-saved register that gets the context at the start, and is never written again.
    fn context_copy(&self) -> Option<Reg> {
        let entry = self.cfg.entry();
        let start =
            self.cfg[entry].insns.iter().take_while(|insn| !insn.op.defs().contains(Reg::R1));
        let writes = |reg| self.cfg.insns().filter(|insn| insn.op.defs().contains(reg)).count();
        let mut copies = start.filter_map(|insn| insn.op.as_copy());
        let copy = copies.find(|&(dst, src)| {
            src == Reg::R1 && RegSet::CALLEE_SAVED.contains(dst) && writes(dst) == 1
        });
        copy.map(|copy| copy.0).filter(|_| self.cfg.predecessor_counts()[entry.index()] == 1)
    }

    fn swap(&mut self, one: Reg, other: Reg) {
        let rename = |reg: &mut Reg| {
            *reg = if *reg == one {
                other
            } else if *reg == other {
                one
            } else {
                *reg
            };
        };
        self.cfg.for_each_block(|_, block| {
            block.insns.iter_mut().for_each(|insn| insn.op.visit_named_regs(|reg, _| rename(reg)));
            if let Terminator::Branch { condition, .. } = &mut block.terminator {
                rename(&mut condition.left);
                if let Operand::Reg(reg) = &mut condition.right {
                    rename(reg);
                }
            }
        });
    }

    /// What runs ahead of the body, where earlier code may have left spills in `dirty`.
    pub fn prologue(&self, dirty: Slots) -> impl Iterator<Item = Op> {
        let parks = self.parked.iter().map(|&(reg, slot)| Op::store(Size::B8, slot, reg));
        parks.chain(scrub(dirty & self.fragile))
    }

    /// What brings the carried registers back, once the body is done with them.
    pub fn epilogue(&self) -> impl Iterator<Item = Op> {
        self.parked.iter().map(|&(reg, slot)| Op::load(Size::B8, reg, slot))
    }

    /// Reads a carried register while the body is still running.
    pub fn read_carried(&self, dst: Reg, carried: Reg) -> Op {
        let slot = self.parked.iter().find(|parked| parked.0 == carried);
        slot.map_or(Op::mov(dst, carried), |&(_, slot)| Op::load(Size::B8, dst, slot))
    }
}

/// Whether a number that is compared can go on to be an index, a size or a checked verdict.
fn relies_on_bounds(cfg: &Cfg, order: &Order, env: &Environment) -> bool {
    let calls_function =
        |insn: &Insn| matches!(insn.op, Op::Call { callee: Callee::Function(_), .. });
    // Verdicts that are constants need no bounds, whatever the hook checks.
    let mut env = *env;
    env.has_checked_result &= constants::verdicts(cfg).is_none();
    env.may_speculate() && (cfg.insns().any(calls_function) || speculates(cfg, order, &env))
}

/// Stores that make the verifier forget what these slots held.
fn scrub(slots: Slots) -> impl Iterator<Item = Op> {
    let offsets = (0..64)
        .filter(move |slot| slots >> slot & 1 == 1)
        .map(|slot: i16| 8 * slot - FRAME_BYTES as i16);
    offsets.map(|offset| Op::store(Size::B8, Address::new(Reg::R10, offset), 0))
}
