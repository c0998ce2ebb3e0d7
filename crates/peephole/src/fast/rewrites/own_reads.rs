//! Copies from the function's own frame, which cannot fault.
//!
//! ```text
//! bpf_probe_read_kernel(to, 8, r10 - 16)    =>    r4 = *(u64 *)(r10 - 16)
//!                                                 *(u64 *)to = r4
//! ```

use ebpf_ir::helpers::{PROBE_READ, PROBE_READ_KERNEL};
use ebpf_ir::series::Ability;
use ebpf_ir::{Op, Reg::*};

use crate::fast::buffers::forget;
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[PROBE_READ, PROBE_READ_KERNEL], plan };

const MAX_BYTES: usize = 128;

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let length = call.size(R2, MAX_BYTES)?;
    let (to, from) = (scene.destination(call, R1, length)?, call.source(R3, length)?);
    let bytes = from.span(length).ok_or(Obstacle::Buffer)?;
    let is_readable = scene.target.has(Ability::UnsetStack) || call.terms.is_written(bytes);
    if !is_readable || to.span(length).is_some_and(|written| written.overlaps(bytes)) {
        return Err(Obstacle::Buffer);
    }
    let mut ops = Vec::new();
    for (index, size) in from.pieces(0, length) {
        // Authors use this call to hide a number from the verifier.
        ops.extend([Op::load(size, R4, from.at(index)), forget(R4)]);
        ops.extend(to.store(index, size.bytes(), R4));
    }
    // The call and the setting of its size and its source make room for four.
    let price =
        if ops.len() <= 3 && to.is_settled(length) { Price::Free } else { Price::ManySlots };
    Ok(Plan::new(call, price, move |out| out.ops(ops.iter().copied().chain([Op::mov(R0, 0)]))))
}
