//! Adds up the words of a checksum's difference.
//!
//! ```text
//! bpf_csum_diff(from, 4, to, 4, seed)    =>    fold(seed + ~*from + *to)
//! ```
//!
//! That is what the helper gives from Linux 6.13 on. Before, it gives 32 bits that fold to the same, so
//! there the result may only be folded or go to a checksum helper. Kernels also disagree on whether a
//! sum of zero is 0 or 0xffff, so the helper stays for that.

use ebpf_ir::helpers::CSUM_DIFF;
use ebpf_ir::series::Ability;
use ebpf_ir::{AluOp, Op, Reg, Reg::*, Relation, Size};

use crate::fast::buffers::Buffer;
use crate::fast::folding::is_only_folded;
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[CSUM_DIFF], plan };

const MAX_BYTES: usize = 64;

/// The loads of the words behind `pointer` into `r2`.
fn words(call: &Call, pointer: Reg, size: Reg) -> Result<Vec<Op>, Obstacle> {
    if call.constant(size) == Some(0) {
        return Ok(Vec::new());
    }
    let length = call.size(size, MAX_BYTES)?;
    let buffer: Buffer = call.source(pointer, length)?;
    let loads = (0..length).step_by(4).map(|index| Op::load(Size::B4, R2, buffer.at(index)));
    (length % 4 == 0 && buffer.offset % 4 == 0).then(|| loads.collect()).ok_or(Obstacle::Buffer)
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let (from, to) = (words(call, R1, R2)?, words(call, R3, R4)?);
    if !scene.target.has(Ability::FoldedDifferences) && !is_only_folded(scene, call) {
        return Err(Obstacle::Unfolded);
    }
    Ok(Plan::new(call, Price::Paths, move |out| {
        let add = Op::alu64(AluOp::Add, R0, R2);
        out.ops([Op::alu32(AluOp::Mov, R0, R5)]);
        out.ops(from.iter().flat_map(|&load| [load, Op::alu32(AluOp::Xor, R2, -1), add]));
        out.ops(to.iter().flat_map(|&load| [load, add]));
        out.fold(R0, R2);
        out.ops([Op::mov(R2, R0), Op::alu32(AluOp::Sub, R2, 1)]);
        out.only_if(R2, Relation::Lt, 0xfffe);
        out.before_helper([Op::mov(R2, 4 * from.len() as i32)]);
    }))
}
