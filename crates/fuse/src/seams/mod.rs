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
//! Nor may the verifier know more than it did, in a program that is [wary](crate::body::Body::is_wary).
//! A number that is kept for it, or narrowed by a search, could decide one of its branches.

mod facts;
mod live;
mod reuse;
mod state;
mod switch;
mod thread;
mod values;

use ebpf_ir::helpers::SK_RELEASE;
use ebpf_ir::series::Ability;
use ebpf_ir::{BlockId, Callee, Cfg, Op, ProgramType, Reg, SymbolId, Target, Wide};
use rustc_hash::FxHashSet as HashSet;

use self::reuse::Reusable;
use self::thread::Threader;

/// Each round makes something dead that kept a test of the next alive.
const ROUNDS: [Reusable; 5] = [
    Reusable::Numbers,
    Reusable::Numbers,
    Reusable::Pointers,
    Reusable::Nothing,
    Reusable::Nothing,
];

/// Where the programs of a joined function meet.
pub(crate) struct Seams<'a> {
    /// The blocks at which a program starts: the stack is dead there, and no lock or reference is held.
    pub starts: &'a [BlockId],
    /// The blocks at which the wary ones start.
    pub wary: &'a [BlockId],
    /// The register that has the context there.
    pub context: Reg,
    pub program_type: Option<ProgramType>,
    /// The program arrays whose tail calls were inlined.
    pub arrays: &'a [SymbolId],
    pub target: Target,
}

struct Surroundings {
    starts: HashSet<BlockId>,
    wary: HashSet<BlockId>,
    context: Reg,
    program_type: ProgramType,
    arrays: HashSet<SymbolId>,
    releases_sockets: bool,
}

impl Surroundings {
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

pub(crate) fn optimize(cfg: &mut Cfg, seams: &Seams) {
    let Some(program_type) =
        seams.program_type.filter(|_| seams.target.has(Ability::LinkedRegisters))
    else {
        return;
    };
    let around = Surroundings {
        starts: seams.starts.iter().copied().collect(),
        wary: seams.wary.iter().copied().collect(),
        context: seams.context,
        program_type,
        arrays: seams.arrays.iter().copied().collect(),
        releases_sockets: cfg.insns().any(|insn| {
            matches!(
                insn.op,
                Op::Call { callee: Callee::Helper(SK_RELEASE) | Callee::Function(_), .. }
            )
        }),
    };
    let mut threader = Threader::new(&around);
    for reusable in ROUNDS {
        let (repeats, has_changed) = threader.run(cfg, reusable);
        let has_reused = reuse::apply(cfg, repeats);
        live::remove_unread_frame(cfg);
        live::remove_dead_code(cfg, &around);
        if !has_changed && !has_reused && reusable != Reusable::Numbers {
            break;
        }
    }
    switch::straighten(cfg);
    if seams.wary.is_empty() {
        switch::make_searches(cfg);
    }
    debug_assert_eq!(cfg.check(), Ok(()));
}
