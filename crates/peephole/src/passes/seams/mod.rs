//! Removes work that one program repeats after another.
//!
//! ```text
//! r2 = data; r3 = data_end                 r2 = data; r3 = data_end
//! if r2 + 42 > r3 goto second              if r2 + 42 > r3 goto done
//! r2 = port                                r5 = port
//! if r2 == 53 goto drop                    if r5 == 53 goto drop
//! second:                            =>    if r5 == 80 goto drop
//! r2 = data; r3 = data_end                 done:
//! if r2 + 42 > r3 goto done
//! r2 = port
//! if r2 == 80 goto drop
//! done:
//! ```
//!
//! Values are symbolic, so what one program learns of the packet and the context holds for the next.
//! The verifier knows none of that: to it every load is new. So a test goes only if the verifier has
//! no use for what it would learn there, and a jump skips code only to where a program starts or the
//! run ends, since nothing is expected of the stack or of bounds in those places.
//!
//! Only the packet and the context, which no other CPU sees, are ever read less often. Every other
//! access stays, and in its order.
//!
//! Nor may the verifier know more than it did, in a program of [`Seams::speculating`].
//! A number that is kept for it, or narrowed by a search, could decide one of its branches.

mod available;
pub(crate) mod dead_code;
mod facts;
pub(crate) mod reuse;
mod state;
pub(crate) mod switch;
pub(crate) mod thread;
mod values;

use ebpf_ir::analysis::Globals;
use ebpf_ir::helpers::SK_RELEASE;
use ebpf_ir::{BlockId, Callee, Op, ProgramType, Reg, Seams, SymbolId, Wide};
use rustc_hash::FxHashSet as HashSet;

/// One row of the table of passes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Tests,
    Reuse,
    DeadCode,
    Branches,
    Search,
}

/// What holds throughout one joined function.
pub(crate) struct Surroundings<'a> {
    globals: &'a Globals,
    starts: HashSet<BlockId>,
    speculating: HashSet<BlockId>,
    context: Reg,
    program_type: ProgramType,
    arrays: HashSet<SymbolId>,
    releases_sockets: bool,
}

impl<'a> Surroundings<'a> {
    pub fn new(seams: &Seams, globals: &'a Globals) -> Surroundings<'a> {
        Surroundings {
            globals,
            starts: seams.starts.iter().copied().collect(),
            speculating: seams.speculating.iter().copied().collect(),
            context: seams.context,
            program_type: seams.program_type,
            arrays: seams.arrays.iter().copied().collect(),
            releases_sockets: seams.cfg.insns().any(|insn| {
                matches!(
                    insn.op,
                    Op::Call { callee: Callee::Helper(SK_RELEASE) | Callee::Function(_), .. }
                )
            }),
        }
    }

    /// Whether the instruction does nothing but set a register. Loading a map's address may be what
    /// ties a program to its arena.
    fn is_pure(&self, op: &Op) -> bool {
        match op {
            Op::Wide { value: Wide::Symbol { symbol, .. }, .. } => self.arrays.contains(symbol),
            Op::Wide { value: Wide::Pseudo { .. }, .. } => false,
            _ => op.pure_result().is_some(),
        }
    }
}
