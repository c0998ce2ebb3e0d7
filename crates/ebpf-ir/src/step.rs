//! What the optimizer shows of its work. The validator takes it, and so needs nothing of the passes.

use crate::{Cfg, FuncId, Object};

/// One step that changed a function. Block ids mean the same on both sides.
pub struct Step<'a> {
    /// The object, for the symbols and CO-RE records that the code names.
    pub object: &'a Object,
    /// The function.
    pub function: FuncId,
    /// The passes that fired.
    pub passes: &'a [&'static str],
    /// Whether it puts code in the place of helpers' calls. Such a step does nothing else.
    pub replaces_calls: bool,
    /// The function before.
    pub before: &'a Cfg,
    /// The function after.
    pub after: &'a Cfg,
}
