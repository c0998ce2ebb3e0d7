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
//! Nor may the verifier know more than it did, in a program where [speculation matters](crate::body::Body::speculates).
//! A number that is kept for it, or narrowed by a search, could decide one of its branches.

mod facts;
mod live;
mod reuse;
mod rewrites;
mod state;
mod switch;
mod thread;
mod values;

use ebpf_ir::analysis::Globals;
use ebpf_ir::helpers::SK_RELEASE;
use ebpf_ir::series::Ability;
use ebpf_ir::{BlockId, Callee, Cfg, FuncId, Op, ProgramType, Reg, SymbolId, Target, Wide};
use rustc_hash::FxHashSet as HashSet;

use self::reuse::Reusable;
pub use self::rewrites::{Rewrites, SeamPass, Tally};
use self::thread::{Findings, Threader};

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
    pub function: FuncId,
    pub globals: &'a Globals,
    /// The blocks at which a program starts: the stack is dead there, and no lock or reference is held.
    pub starts: &'a [BlockId],
    /// The blocks at which those start in which speculation matters.
    pub speculating: &'a [BlockId],
    /// The register that has the context there.
    pub context: Reg,
    pub program_type: Option<ProgramType>,
    /// The program arrays whose tail calls were inlined.
    pub arrays: &'a [SymbolId],
    pub target: Target,
}

struct Surroundings<'a> {
    globals: &'a Globals,
    starts: HashSet<BlockId>,
    speculating: HashSet<BlockId>,
    context: Reg,
    program_type: ProgramType,
    arrays: HashSet<SymbolId>,
    releases_sockets: bool,
}

impl Surroundings<'_> {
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

pub(crate) fn optimize(cfg: &mut Cfg, seams: &Seams, rewrites: &mut Rewrites) {
    let Some(program_type) = seams
        .program_type
        .filter(|_| seams.target.has(Ability::LinkedRegisters) && rewrites.allows_any())
    else {
        return;
    };
    let around = Surroundings {
        globals: seams.globals,
        starts: seams.starts.iter().copied().collect(),
        speculating: seams.speculating.iter().copied().collect(),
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
    let (mut threader, slots) = (Threader::new(&around), cfg.slots() as isize);
    for reusable in ROUNDS {
        let Findings { repeats, shared_loads, has_changed } =
            rewrites
                .run(SeamPass::Tests, cfg, |cfg, rewrites| threader.run(cfg, reusable, rewrites));
        let has_reused = rewrites
            .run(SeamPass::Reuse, cfg, |cfg, rewrites| reuse::apply(cfg, repeats, rewrites));
        rewrites.run(SeamPass::DeadCode, cfg, |cfg, rewrites| {
            live::remove_unread_frame(cfg, rewrites);
            live::remove_dead_code(cfg, &around, &shared_loads, rewrites);
        });
        if !has_changed && !has_reused && reusable != Reusable::Numbers {
            break;
        }
    }
    rewrites.run(SeamPass::Branches, cfg, switch::straighten);
    if seams.speculating.is_empty() {
        rewrites.run(SeamPass::Search, cfg, switch::make_searches);
    }
    *rewrites.slots_saved.entry(seams.function).or_default() += slots - cfg.slots() as isize;
    debug_assert_eq!(cfg.check(), Ok(()));
}
