//! Where the programs of a joined function meet.

use super::Cfg;
use crate::{BlockId, ProgramType, Reg, SymbolId};

/// What fusing and inlining know of a function that they made, and its code does not show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seams {
    /// The graph that the function's code was lowered from. Once that code changes, none of this holds.
    pub cfg: Cfg,
    /// The blocks at which a program starts: the stack is dead there, and no lock or reference is held.
    pub starts: Vec<BlockId>,
    /// The starts of those that may be rejected if the verifier knows more of their numbers than it
    /// would alone.
    pub speculating: Vec<BlockId>,
    /// The register that has the context at a start.
    pub context: Reg,
    /// What the function runs as.
    pub program_type: ProgramType,
    /// The program arrays whose tail calls were inlined.
    pub arrays: Vec<SymbolId>,
}
