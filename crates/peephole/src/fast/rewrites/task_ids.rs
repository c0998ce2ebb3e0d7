//! The current task's ids, from its fields. New kernels and arm64 get the task without a call.
//!
//! ```text
//! bpf_get_current_pid_tgid()    =>    task->tgid << 32 | task->pid
//! bpf_get_current_uid_gid()     =>    task->cred->gid << 32 | task->cred->uid
//! ```

use ebpf_ir::helpers::{GET_CURRENT_PID_TGID, GET_CURRENT_UID_GID};
use ebpf_ir::{Address, AluOp, CoreValue, Offset, Op, Reg, Reg::*, Relation, Size};

use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Rewrite};
use crate::fast::scene::{Call, Scene};
use crate::fast::task;

pub(crate) const REWRITE: Rewrite =
    Rewrite { helpers: &[GET_CURRENT_PID_TGID, GET_CURRENT_UID_GID], plan };

fn field(size: Size, dst: Reg, base: Reg, offset: CoreValue<i16>) -> Op {
    Op::load(size, dst, Address { base, offset: Offset::Core(offset) })
}

/// Puts two fields behind `r1` in the halves of `r0`, as far as `bits` of it are read.
fn halves(high: CoreValue<i16>, low: CoreValue<i16>, bits: u64) -> Vec<Op> {
    let mut ops = vec![field(Size::B4, R0, R1, high), Op::alu64(AluOp::Lsh, R0, 32)];
    match (bits >> 32 != 0, bits as u32 != 0) {
        (true, true) => ops.extend([field(Size::B4, R1, R1, low), Op::alu64(AluOp::Or, R0, R1)]),
        (true, false) => {}
        (false, _) => ops = vec![field(Size::B4, R0, R1, low)],
    }
    ops
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let (is_process, bits) = (call.helper == GET_CURRENT_PID_TGID, call.needs.bits(R0));
    task::plan(scene, call, None, move |out, task| {
        if is_process {
            return out.ops([Op::mov(R1, R0)].into_iter().chain(halves(task.tgid, task.pid, bits)));
        }
        // The pointer is never null, but a kernel that was built with clang wants the test.
        let done = out.code.label();
        out.ops([field(Size::B8, R1, R0, task.cred), Op::mov(R0, 0)]);
        out.code.branch(R1, Relation::Eq, 0, done);
        out.ops(halves(task.gid, task.uid, bits));
        out.code.fall_into(done);
    })
}
