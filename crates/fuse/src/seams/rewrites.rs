//! Which rewrites the seams may make, how many, and the account of those that they made.

use std::collections::HashMap;

use ebpf_ir::{Cfg, FuncId};

/// One kind of rewrite across seams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeamPass {
    /// Drops and skips tests.
    Tests,
    /// Keeps values in registers.
    Reuse,
    /// Removes what the others leave unused.
    DeadCode,
    /// Brings tests together.
    Branches,
    /// Makes binary searches.
    Search,
}

#[rustfmt::skip]
const PASSES: [(SeamPass, &str, &str); 5] = [
    (SeamPass::Tests,    "seam-tests",     "In fuse and inline, drop or jump past tests that an earlier program has answered"),
    (SeamPass::Reuse,    "seam-reuse",     "In fuse and inline, reuse what an earlier program read from the packet or the context"),
    (SeamPass::DeadCode, "seam-dead-code", "In fuse and inline, remove what the joined programs no longer need"),
    (SeamPass::Branches, "seam-branches",  "In fuse and inline, remove the copies and jumps between tests"),
    (SeamPass::Search,   "seam-search",    "In fuse and inline, turn many tests of one value into a binary search"),
];

impl SeamPass {
    /// Every pass, in the order in which they run.
    pub fn all() -> impl Iterator<Item = SeamPass> {
        PASSES.iter().map(|row| row.0)
    }

    /// The name that selects it.
    pub fn name(self) -> &'static str {
        PASSES[self as usize].1
    }

    /// What it does.
    pub fn summary(self) -> &'static str {
        PASSES[self as usize].2
    }
}

/// What one pass did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// How often it changed something.
    pub rewrites: usize,
    /// The slots that went.
    pub slots_saved: isize,
}

/// The rewrites that may still be made, and those that were. The default allows none.
#[derive(Clone, Debug, Default)]
pub struct Rewrites {
    allowed: Vec<SeamPass>,
    left: Option<usize>,
    tallies: [Tally; PASSES.len()],
    /// The slots that went from each function.
    pub slots_saved: HashMap<FuncId, isize>,
}

impl Rewrites {
    /// Allows these passes, and at most `limit` rewrites in all.
    pub fn new(allowed: impl IntoIterator<Item = SeamPass>, limit: Option<usize>) -> Rewrites {
        Rewrites { allowed: allowed.into_iter().collect(), left: limit, ..Rewrites::default() }
    }

    /// Whether any rewrite may still be made.
    pub fn allows_any(&self) -> bool {
        SeamPass::all().any(|pass| self.left_for(pass) > 0)
    }

    /// The passes that changed something.
    pub fn made(&self) -> impl Iterator<Item = (SeamPass, Tally)> {
        SeamPass::all().zip(self.tallies).filter(|(_, tally)| tally.rewrites > 0)
    }

    /// Notes that the code of `function` is now part of `whole`.
    pub(crate) fn credit(&mut self, function: FuncId, whole: FuncId) {
        *self.slots_saved.entry(whole).or_default() +=
            self.slots_saved.get(&function).copied().unwrap_or(0);
    }

    /// How many rewrites a pass may still make.
    pub(super) fn left_for(&self, pass: SeamPass) -> usize {
        if self.allowed.contains(&pass) { self.left.unwrap_or(usize::MAX) } else { 0 }
    }

    /// Says whether one more rewrite may be made, and counts it as made if so.
    pub(super) fn take(&mut self, pass: SeamPass) -> bool {
        let is_allowed = self.left_for(pass) > 0;
        if is_allowed {
            self.left = self.left.map(|left| left - 1);
            self.tallies[pass as usize].rewrites += 1;
        }
        is_allowed
    }

    /// Runs a pass, and credits it with the slots that go meanwhile.
    pub(super) fn run<T>(
        &mut self,
        pass: SeamPass,
        cfg: &mut Cfg,
        body: impl FnOnce(&mut Cfg, &mut Rewrites) -> T,
    ) -> T {
        let before = cfg.slots() as isize;
        let result = body(cfg, self);
        self.tallies[pass as usize].slots_saved += before - cfg.slots() as isize;
        result
    }
}
