//! Where a walk's work goes, and what keeps its states apart.

use rustc_hash::FxHashMap as HashMap;

use crate::program::Program;
use crate::site::Site;
use crate::state::{Entry, Frame, Holder, MAX_FRAMES, State};
use crate::value::Pc;

/// The work of one walk.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// Each instruction that was reached, once for each chain of calls. Sorted by `calls` and `site`.
    pub counts: Vec<Count>,
    /// From the most frequent.
    pub splits: Vec<Split>,
}

/// How often one instruction was processed under one chain of calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count {
    /// The calls that led to its function, from the outermost. A global function is verified with none.
    pub calls: Vec<Site>,
    /// The instruction.
    pub site: Site,
    /// How often.
    pub processed: u64,
}

/// A reason why paths that met were not pruned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Split {
    /// Where they met.
    pub site: Site,
    /// The first register or stack word in which the path differed from the state saved last.
    pub holder: Holder,
    /// The instruction that made its value, unless the stack word holds no spill.
    pub set_at: Option<Site>,
    /// How often.
    pub paths: u64,
}

#[derive(Default)]
pub(crate) struct Recorder {
    counts: HashMap<([Option<Pc>; MAX_FRAMES], Pc), u64>,
    splits: HashMap<(Pc, Holder, Option<Pc>), u64>,
}

impl Recorder {
    pub fn note_step(&mut self, pc: Pc, state: &State) {
        let call = |depth: usize| match state.frames.get(depth)?.entry {
            Entry::Call(site) | Entry::Callback(site) => Some(site),
            Entry::Root => None,
        };
        *self.counts.entry((std::array::from_fn(call), pc)).or_default() += 1;
    }

    pub fn note_difference(&mut self, pc: Pc, frame: &Frame, holder: Holder) {
        let set_at = frame.get(holder).map(|value| value.set_at);
        *self.splits.entry((pc, holder, set_at)).or_default() += 1;
    }

    pub fn finish(self, program: &Program) -> Profile {
        let site = |pc| program.site(pc);
        let mut counts =
            Vec::from_iter(self.counts.into_iter().map(|((calls, pc), processed)| Count {
                calls: calls.into_iter().flatten().map(site).collect(),
                site: site(pc),
                processed,
            }));
        let mut splits =
            Vec::from_iter(self.splits.into_iter().map(|((pc, holder, set_at), paths)| Split {
                site: site(pc),
                holder,
                set_at: set_at.map(site),
                paths,
            }));
        counts.sort_unstable();
        splits.sort_unstable_by_key(|split| (std::cmp::Reverse(split.paths), *split));
        Profile { counts, splits }
    }
}
