//! What code leaves in a frame that other code uses after it.

use super::{Environment, FRAME_BYTES, Flow, State};
use crate::dataflow::{Domain, Forward};
use crate::helpers::Helper;
use crate::{Address, Cfg, Op, Operand, Order, Reg, Size};

/// A set of the 64 stack words of a frame. The highest bit is the word next to `r10`.
type StackWords = u64;

/// The stack words that earlier code has used, as far as the verifier minds.
#[derive(Clone, Copy, Default)]
pub struct Residue {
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
    /// The same for words that have moved.
    pub fn map(self, change: impl Fn(StackWords) -> StackWords) -> Residue {
        Residue { spills: change(self.spills), written: change(self.written) }
    }

    /// What a function leaves in its frame, and what it must not find there.
    ///
    /// With `CAP_PERFMON` it may read a stack word that it has not written, as on a path that no run takes.
    pub fn of(cfg: &Cfg, order: &Order, env: &Environment) -> (Residue, Residue) {
        use_of_frame(cfg, order, env)
    }

    /// Stores that make the verifier forget as much of this as lies in `must_be_clean`.
    pub fn scrub(self, must_be_clean: Residue) -> impl Iterator<Item = Op> {
        let words = self.spills & must_be_clean.spills | self.written & must_be_clean.written;
        let offsets = (0..64)
            .filter(move |word| words >> word & 1 == 1)
            .map(|word: i16| 8 * word - FRAME_BYTES as i16);
        offsets.map(|offset| Op::store(Size::B8, Address::new(Reg::R10, offset), 0))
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
