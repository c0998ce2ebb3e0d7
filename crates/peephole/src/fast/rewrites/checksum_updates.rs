//! Updates an IP header's checksum in place.
//!
//! ```text
//! bpf_l3_csum_replace(skb, 24, old, new, 4)    =>    if data + 26 <= data_end:
//!                                                        *check = ~fold(~*check + ~old + new)
//! ```

use ebpf_ir::helpers::{L3_CSUM_REPLACE, L4_CSUM_REPLACE};
use ebpf_ir::{AluOp, Op, Reg::*, Size};

use crate::fast::obstacle::Obstacle;
use crate::fast::packet::Window;
use crate::fast::plan::{Plan, Price, Rewrite};
use crate::fast::scene::{Call, Scene};

pub(crate) const REWRITE: Rewrite = Rewrite { helpers: &[L3_CSUM_REPLACE, L4_CSUM_REPLACE], plan };

fn plan(scene: &Scene, call: &Call) -> Result<Plan, Obstacle> {
    if call.helper == L4_CSUM_REPLACE {
        return Err(Obstacle::Offload);
    }
    // The flags give the size of the field that changed, or zero if `r4` is a difference already.
    let field = match call.constant(R5) {
        Some(0) if call.constant(R3) == Some(0) => 0,
        Some(size @ (2 | 4)) => size as i32,
        _ => return Err(Obstacle::Flags),
    };
    let window = Window::new(scene, call, false, true)?;
    // The helper refuses an odd offset.
    if !call.state[R2].bounds().is_aligned(Size::B2) {
        return Err(Obstacle::Flags);
    }
    Ok(Plan::new(call, Price::Paths, move |out| {
        let check = window.open(out, 2).at(0);
        out.before_helper([Op::mov(R5, field)]);
        out.ops([Op::load(Size::B2, R0, check), Op::alu64(AluOp::Xor, R0, 0xffff)]);
        let mask = if field == 2 { 0xffff } else { -1 };
        let add = |reg, flipped| {
            let cut = [Op::alu32(AluOp::Mov, reg, reg), Op::alu32(AluOp::And, reg, mask)];
            let sum = [Op::alu32(AluOp::Xor, reg, flipped), Op::alu64(AluOp::Add, R0, reg)];
            cut.into_iter().chain(sum)
        };
        out.ops(add(R4, 0).chain(add(R3, mask).filter(|_| field != 0)));
        // Except for a 16-bit field the kernel complements 32 bits of the checksum, so its sum is never zero.
        out.ops((field != 2).then(|| Op::alu64(AluOp::Add, R0, 0xffff)));
        out.fold(R0, R2);
        out.ops([
            Op::alu64(AluOp::Xor, R0, 0xffff),
            Op::store(Size::B2, check, R0),
            Op::mov(R0, 0),
        ]);
    }))
}
