//! What further analyses are built from.

use ebpf_ir::analysis::{Environment, Liveness, Notes};
use ebpf_ir::{Cfg, Order};

/// A function, with the basic analyses of its present form.
#[derive(Clone, Copy)]
pub(crate) struct Analyses<'a> {
    pub cfg: &'a Cfg,
    pub env: &'a Environment<'a>,
    pub order: &'a Order,
    pub notes: &'a Notes,
    pub liveness: &'a Liveness,
}
