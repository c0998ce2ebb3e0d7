//! The list of the optimizer's passes.

/// A step of the optimizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Pass {
    /// The name that [`Options::passes`](crate::Options::passes) and
    /// [`Options::skip`](crate::Options::skip) take.
    pub name: &'static str,
    /// What it does, in a line.
    pub summary: &'static str,
}

/// The passes, in the order in which they run. Those named `seam-…` run only on joined programs.
pub fn passes() -> Vec<Pass> {
    let passes = ebpf_opt_peephole::passes();
    passes.map(|pass| Pass { name: pass.name, summary: pass.summary }).collect()
}
