//! The kernel's limit on tail calls.

/// The tail calls that one run can make. The next falls through.
pub(crate) const MAX_CALLS: usize = 33;
pub(super) const TOO_MANY: usize = MAX_CALLS + 1;
