//! A program's code, made ready to share a frame and registers with other programs.

use ebpf_ir::analysis::{Environment, Residue, speculates, stack_depth};
use ebpf_ir::{
    Address, Callee, Cfg, Entity, Insn, Op, Operand, Order, Reg, RegSet, Size, Terminator,
};

use crate::constants;

#[derive(Clone)]
pub(crate) struct Body {
    pub cfg: Cfg,
    /// The bytes of stack that it uses.
    pub depth: usize,
    /// What it may leave in the frame.
    pub residue: Residue,
    /// Whether it can be rejected if the verifier knows more of its numbers than it would alone.
    /// Without `CAP_PERFMON` the verifier also walks the edge of a branch that it has ruled out, and
    /// forgets there the bounds of what was compared.
    pub speculates: bool,
    /// What it must not find in the frame, which it takes for unwritten.
    must_be_clean: Residue,
    /// The registers that must outlive it and that it needs for itself, each with the stack word that
    /// holds the value meanwhile.
    parked: Vec<(Reg, i16)>,
}

impl Body {
    pub fn new(cfg: Cfg, env: &Environment) -> Body {
        let (depth, order) = (stack_depth(&cfg, env), Order::new(&cfg));
        let (residue, must_be_clean) =
            if depth > 0 { Residue::of(&cfg, &order, env) } else { Default::default() };
        let frame = !u64::MAX.checked_shr(depth.div_ceil(8) as u32).unwrap_or(0);
        Body {
            speculates: relies_on_bounds(&cfg, &order, env),
            cfg,
            depth,
            residue: residue.map(|words| words & frame),
            must_be_clean: must_be_clean.map(|words| words & frame),
            parked: Vec::new(),
        }
    }

    /// Leaves the top stack word of the frame to others. Fails if the frame cannot be moved down.
    pub fn below_top_word(mut self) -> Option<Body> {
        self.cfg.move_frame(8)?;
        self.depth = self.depth.next_multiple_of(8) + 8;
        self.parked.iter_mut().for_each(|(_, word)| *word -= 8);
        self.residue = self.residue.map(|words| words >> 1);
        self.must_be_clean = self.must_be_clean.map(|words| words >> 1);
        Some(self)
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
                None => self.parked.push((reg, -8 - 8 * self.parked.len() as i16)),
            }
        }
        let count = self.parked.len();
        if count > 0 {
            self.cfg.move_frame(8 * count as i16)?;
            self.depth = self.depth.next_multiple_of(8) + 8 * count;
            self.residue = self.residue.map(|words| !(!words >> count));
            self.must_be_clean = self.must_be_clean.map(|words| words >> count);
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

    /// What runs ahead of the body, where earlier code may have left `found`.
    pub fn prologue(&self, found: Residue) -> impl Iterator<Item = Op> {
        let parks = self
            .parked
            .iter()
            .map(|&(reg, word)| Op::store(Size::B8, Address::new(Reg::R10, word), reg));
        parks.chain(found.scrub(self.must_be_clean))
    }

    /// What brings the carried registers back, once the body is done with them.
    pub fn epilogue(&self) -> impl Iterator<Item = Op> {
        self.parked.iter().map(|&(reg, word)| Op::load(Size::B8, reg, Address::new(Reg::R10, word)))
    }

    /// Reads a carried register while the body is still running.
    pub fn read_carried(&self, dst: Reg, carried: Reg) -> Op {
        let word = self.parked.iter().find(|parked| parked.0 == carried);
        word.map_or(Op::mov(dst, carried), |&(_, word)| {
            Op::load(Size::B8, dst, Address::new(Reg::R10, word))
        })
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
