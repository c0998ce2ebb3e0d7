//! What the caller chooses.

use ebpf_ir::Target;
use ebpf_ir::setting::Setting;

/// What to favour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// Never trades run time for slots.
    #[default]
    Speed,
    /// Takes the fewest slots, even if that runs slower.
    Size,
    /// Takes the least time, even if that takes more slots and asks more of kernel and loader.
    Fast,
}

/// How to optimize.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What to favour.
    pub level: Level,
    /// Where the output must load.
    pub target: Target,
    /// If given, the only passes to run.
    pub only: Option<Vec<String>>,
    /// Passes not to run.
    pub skip: Vec<String>,
    /// Functions that are never inlined or removed.
    pub keep: Vec<String>,
    /// Functions that are not rewritten at all.
    pub leave: Vec<String>,
    /// Programs that are not walked, as the caller will change them further and then does that itself.
    pub unwalked: Vec<String>,
    /// Read-only variables to freeze, with their values.
    pub set: Vec<Setting>,
    /// Numbers that a loader finds by their value, and replaces.
    pub placeholders: Vec<u64>,
    /// Stops after this many rewrites. Halving it finds a bad rewrite.
    pub fuel: Option<usize>,
    /// Runs the IR checker after every step, and not only at the end.
    pub check: bool,
}
