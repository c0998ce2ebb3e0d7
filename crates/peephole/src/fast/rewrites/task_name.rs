//! The current task's name, from its field.
//!
//! ```text
//! bpf_get_current_comm(to, 16)    =>    two loads of task->comm, cleared from the first zero on
//! ```
//!
//! Before Linux 6.4 the helper may leave the end of the buffer as it was, so there it goes only if that is zero.

use ebpf_ir::helpers::GET_CURRENT_COMM;
use ebpf_ir::{Address, AluOp, CoreValue, KernelTest, Op, Operand, Reg, Reg::*, Size};

use crate::fast::obstacle::Obstacle;
use crate::fast::plan::{Plan, Rewrite};
use crate::fast::scene::{Call, Scene};
use crate::fast::task;

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[GET_CURRENT_COMM], plan };

const NAME_BYTES: usize = 16;
const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;

/// Clears all but the first `kept` bytes of `word`.
fn shorten(word: Reg, kept: usize) -> Vec<Op> {
    match kept {
        0 => vec![Op::mov(word, 0)],
        8.. => Vec::new(),
        _ => [AluOp::Lsh, AluOp::Rsh].map(|op| Op::alu64(op, word, 64 - 8 * kept as i32)).into(),
    }
}

/// Clears `word` from its first zero byte on. `r3` is left negative if it has none.
fn end_at_zero(word: Reg) -> [Op; 9] {
    [
        // Each byte becomes 0xff, or 0x7f if it was zero.
        Op::mov(R3, word),
        Op::alu64(AluOp::And, R3, R5),
        Op::alu64(AluOp::Add, R3, R5),
        Op::alu64(AluOp::Or, R3, word),
        Op::alu64(AluOp::Or, R3, R5),
        // The ones that adding one would clear.
        Op::mov(R4, -2),
        Op::alu64(AluOp::Sub, R4, R3),
        Op::alu64(AluOp::And, R3, R4),
        Op::alu64(AluOp::And, word, R3),
    ]
}

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    let length = call.size(R2, NAME_BYTES)?;
    let (to, kept) = (scene.destination(call, R1, length)?, scene.keep(call, R1)?);
    let plan = task::plan(scene, call, kept.save, move |out, task| {
        let offset = CoreValue { reloc: task.comm.reloc, local: task.comm.local.into() };
        let word = |dst, offset| Op::load(Size::B8, dst, Address::new(R0, offset));
        out.ops([Op::alu64(AluOp::Add, R0, Operand::Core(offset)), Op::constant(R5, LOW_BITS)]);
        out.ops([word(R1, 0)].into_iter().chain(shorten(R1, length - 1)).chain(end_at_zero(R1)));
        if length > 8 {
            out.ops([word(R2, 8), Op::alu64(AluOp::Arsh, R3, 63), Op::alu64(AluOp::And, R2, R3)]);
            out.ops(shorten(R2, length - 9).into_iter().chain(end_at_zero(R2)));
        }
        let (ops, to) = kept.reopen(to, R3);
        out.ops(ops.into_iter().chain(to.store(0, length.min(8), R1)));
        out.ops(to.store(8, length.saturating_sub(8), R2).into_iter().chain([Op::mov(R0, 0)]));
    })?;
    Ok(match to.span(length).is_some_and(|bytes| call.state.holds_zeros(bytes)) {
        true => plan,
        false => plan.behind(KernelTest::PADDED_NAME, scene.target.kernel),
    })
}
