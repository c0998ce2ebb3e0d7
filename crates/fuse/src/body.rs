//! A program's code, made ready to share a frame and registers with other programs.

use ebpf_ir::analysis::{Environment, FRAME_BYTES, Flow, State, speculates, stack_depth};
use ebpf_ir::dataflow::{Domain, Forward};
use ebpf_ir::helpers::Helper;
use ebpf_ir::{
    Address, Callee, Cfg, Entity, Insn, Op, Operand, Order, Reg, RegSet, Size, Terminator,
};

use crate::constants;

/// A set of the 64 stack words of a frame. The highest bit is the word next to `r10`.
type StackWords = u64;

/// The stack words that earlier code has used, as far as the verifier minds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Residue {
    /// Those with a pointer, an object of the verifier's, or a number that it guards. It refuses to
    /// read part of a pointer, and without `CAP_PERFMON` to write part of any of them.
    spills: StackWords,
    /// Those with anything. The verifier tells paths apart by a number that is read again.
    written: StackWords,
}

impl std::ops::BitOr for Residue {
    type Output = Residue;

    fn bitor(self, other: Residue) -> Residue {
        Residue { spills: self.spills | other.spills, written: self.written | other.written }
    }
}

impl Residue {
    fn map(self, change: impl Fn(StackWords) -> StackWords) -> Residue {
        Residue { spills: change(self.spills), written: change(self.written) }
    }
}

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
            if depth > 0 { use_of_frame(&cfg, &order, env) } else { Default::default() };
        let frame = !StackWords::MAX.checked_shr(depth.div_ceil(8) as u32).unwrap_or(0);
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
        parks.chain(scrub(
            found.spills & self.must_be_clean.spills | found.written & self.must_be_clean.written,
        ))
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

/// The stack words that every path has stored whole, and those of which it has written any part.
#[derive(Clone, Copy, Default, PartialEq)]
struct Fresh {
    replaced: StackWords,
    touched: StackWords,
}

impl Domain for Fresh {
    fn join(&mut self, other: &Fresh) {
        self.replaced &= other.replaced;
        self.touched &= other.touched;
    }
}

/// What a function leaves in its frame, and what it must not find there.
///
/// With `CAP_PERFMON` it may read a stack word that it has not written, as on a path that no run takes.
fn use_of_frame(cfg: &Cfg, order: &Order, env: &Environment) -> (Residue, Residue) {
    let (mut residue, mut must_be_clean) = (Residue::default(), Residue::default());
    let (mut states, mut current) =
        (Forward::once(cfg, order, cfg.entry(), Fresh::default()), None);
    Flow::walk(cfg, order, env, |block, op, state| {
        let fresh = current.take().or_else(|| states.enter(block)).unwrap_or_default();
        let Some(op) = op else { return states.leave(cfg, block, &fresh) };
        let Fresh { replaced, touched } = fresh;
        let usage = state.frame_use(op, env);
        let (read, written) = (usage.reads.words() & !touched, usage.writes.words());
        let is_whole = usage.exact && matches!(op, Op::Store { size: Size::B8, .. });
        residue.written |= written;
        residue.spills |= if leaves_spill(op, state, env) { written } else { 0 };
        must_be_clean.spills |=
            if is_whole || !env.guards_pointer_spills() { 0 } else { written & !replaced };
        must_be_clean.spills |= if usage.runs_code { read | written & !replaced } else { 0 };
        must_be_clean.written |= if op.access().is_some() { read } else { 0 };
        current = Some(Fresh {
            replaced: replaced | if is_whole { written } else { 0 },
            touched: touched | if usage.exact { written } else { 0 },
        });
    });
    (residue, must_be_clean)
}

fn leaves_spill(op: &Op, state: &State, env: &Environment) -> bool {
    let usage = state.frame_use(op, env);
    match *op {
        Op::Store { size: Size::B8, src: Operand::Imm(0), .. } => false,
        Op::Store { size, src, .. } => {
            let may_be_tracked = usage.writes.starts_word() || !usage.exact;
            size == Size::B8 && !state.operand(src).is_scalar()
                || may_be_tracked && env.guards_number_spills()
        }
        Op::Call { callee, .. } => {
            let makes_objects = |helper: &Helper| helper.signature().any(|p| p.1.is_special());
            usage.runs_code || callee.helper().is_none_or(makes_objects)
        }
        _ => false,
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

/// Stores that make the verifier forget what these stack words held.
fn scrub(words: StackWords) -> impl Iterator<Item = Op> {
    let offsets = (0..64)
        .filter(move |word| words >> word & 1 == 1)
        .map(|word: i16| 8 * word - FRAME_BYTES as i16);
    offsets.map(|offset| Op::store(Size::B8, Address::new(Reg::R10, offset), 0))
}
