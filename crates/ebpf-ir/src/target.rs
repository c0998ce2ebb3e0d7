//! The kernels that the output must load on.

use crate::KernelVersion;
use crate::series::{Ability, Series};

/// Where the output must load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The oldest kernel.
    pub kernel: KernelVersion,
    /// Whether the CPU, or the loader's flags, forbid unaligned access.
    pub strict_alignment: bool,
    /// Whether the loader has `CAP_PERFMON`.
    pub privileged: bool,
}

impl Default for Target {
    fn default() -> Target {
        Target { kernel: KernelVersion::new(6, 1), strict_alignment: false, privileged: false }
    }
}

impl Target {
    /// Whether every kernel that the output must load on has this ability.
    pub fn has(&self, ability: Ability) -> bool {
        Series::first_release(self.kernel).has(ability)
    }
}
