//! Counts what the passes do.

/// As many as a [`PassSet`](crate::pipeline::PassSet) has bits.
pub(crate) const MAX_PASSES: usize = 64;

/// The work of one pass.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub rewrites: usize,
    pub slots_saved: isize,
}

/// The work of every pass so far, by its place in the table.
#[derive(Clone, Debug)]
pub(crate) struct Tally(pub Vec<Work>);

impl Default for Tally {
    fn default() -> Tally {
        Tally(vec![Work::default(); MAX_PASSES])
    }
}

impl Tally {
    pub fn record(
        &mut self,
        pass: usize,
        rewrites: usize,
        slots_before: usize,
        slots_after: usize,
    ) {
        self.0[pass].rewrites += rewrites;
        self.0[pass].slots_saved += slots_before as isize - slots_after as isize;
    }

    pub fn add(&mut self, other: &Tally) {
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            mine.rewrites += theirs.rewrites;
            mine.slots_saved += theirs.slots_saved;
        }
    }

    pub fn rewrites(&self) -> usize {
        self.0.iter().map(|pass| pass.rewrites).sum()
    }
}
