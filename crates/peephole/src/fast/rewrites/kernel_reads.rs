//! Loads in the place of probe reads. A load that faults gives 0, as the helper's fill does.
//!
//! ```text
//! bpf_probe_read_kernel(to, 8, address)    =>    r0 = bpf_rdonly_cast(address, ...)
//!                                                r1 = *(u64 *)(r0 + 0)
//!                                                *(u64 *)to = r1
//! ```
//!
//! The helper stays for three cases:
//!
//! - several loads that cross the end of a page, of which only some might fault;
//! - all zeros where the result is used, since only the helper can tell those from a fault;
//! - a user's address, which the old `bpf_probe_read` also takes.

use ebpf_ir::helpers::{PROBE_READ, PROBE_READ_KERNEL};
use ebpf_ir::{AluOp, KernelTest, Op, Reg::*, Relation};

use crate::fast::buffers::{Buffer, forget};
use crate::fast::imports::{Import, VIEW_BYTES};
use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[PROBE_READ, PROBE_READ_KERNEL], plan };

/// Every page is a multiple of this.
const PAGE_BYTES: i32 = 4096;

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let length = call.size(R2, VIEW_BYTES)?;
    scene.may_import()?;
    let (to, kept) = (scene.destination(call, R1, length)?, scene.keep(call, R1)?);
    let pieces = Buffer::behind(R0, 0).pieces(0, length);
    let (takes_user, is_split, is_checked) =
        (call.helper == PROBE_READ, pieces.len() > 1, call.is_result_used());
    let price = match () {
        _ if takes_user || is_split || is_checked => Price::Paths,
        _ if kept.save.is_none() && to.is_settled(length) => Price::FewSlots,
        _ => Price::ManySlots,
    };
    let plan = Plan::new(call, price, move |out| {
        out.ops(kept.save);
        if takes_user || is_split {
            // The address may be a pointer to the verifier, and a test must teach it nothing of the copies.
            out.ops([Op::mov(R4, R3), forget(R4)]);
        }
        if takes_user {
            out.only_if(R4, Relation::SignedLt, 0);
        }
        if is_split {
            out.ops([Op::alu64(AluOp::And, R4, PAGE_BYTES - 1)]);
            out.only_if(R4, Relation::Le, PAGE_BYTES - length as i32);
        }
        out.ops([Op::mov(R1, R3)]);
        out.cast();
        let (ops, to) = kept.reopen(to, R2);
        out.ops(ops);
        if is_checked {
            out.ops([Op::mov(R3, R0), Op::mov(R4, 0)]);
            out.before_helper(kept.load(R1).into_iter().chain([Op::mov(R2, length as i32)]));
        }
        for &(index, size) in &pieces {
            out.ops([Op::load(size, R1, Buffer::behind(R0, 0).at(index))]);
            match (is_checked, is_split) {
                (true, true) => out.ops([Op::alu64(AluOp::Or, R4, R1)]),
                (true, false) => out.only_if(R1, Relation::Ne, 0),
                (false, _) => {}
            }
            out.ops(to.store(index, size.bytes(), R1));
        }
        if is_checked && is_split {
            out.only_if(R4, Relation::Ne, 0);
        }
        out.ops([Op::mov(R0, 0)]);
        out.match_stores(to, length);
    });
    Ok(plan.importing(Import::Cast).behind(KernelTest::CAST, scene.target.kernel))
}
