//! Repeats a proven check of the packet's length, on the very pointer that is used.
//!
//! ```text
//! r4 = r2; r4 += r3; r4 += 6             r4 = r2; r4 += r3; r4 += 6
//! if r4 > r1 goto out             ->     if r4 > r1 goto out
//! r2 += r3                               r2 += r3
//!                                        r4 = r2; r4 += 6; if r4 > r1 goto dead
//! r1 = *(u8 *)(r2 + 5)                   r1 = *(u8 *)(r2 + 5)
//! ```

use ebpf_ir::{Op, Terminator};

use crate::attempt::Attempt;
use crate::case::{Case, Spot};
use crate::restate::{Detail, MAX_PACKET_OFFSET};
use crate::truth::{Meaning, Touch};

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let Some(spot) = case.spot() else { return Vec::new() };
    let touches = spot.op.map(|op| spot.truth.touches(&op, &spot.state)).unwrap_or_default();
    let in_packet = |touch: &&Touch| {
        touch.base.is_some_and(|base| *spot.truth.atoms.meaning(base) == Meaning::Packet)
    };
    let ways = touches.iter().filter(in_packet).flat_map(|&touch| [(touch, false), (touch, true)]);
    ways.filter_map(|(touch, forms_again)| check(case, &spot, touch, forms_again)).collect()
}

fn check(case: &Case, spot: &Spot, touch: Touch, forms_again: bool) -> Option<Attempt> {
    let (op, reg, pointer) = (spot.op?, touch.reg, spot.state.reg(touch.reg)?);
    let (_, offset) = spot.state.pointer(pointer)?;
    let left = spot.state.bytes_left(pointer).min(MAX_PACKET_OFFSET.saturating_sub(offset.max));
    (touch.bytes.0 >= 0 && touch.bytes.1.saturating_sub(offset.max) <= left).then_some(())?;
    let what = format!("the pointer is checked for the {left} bytes that are proven to be there");
    case.replacing(spot, what, |writer| {
        if forms_again {
            writer.form_again(reg, pointer, Detail::Bounds, false)?;
            writer.give_back();
        }
        if let Some(dead_end) = writer.dead_end() {
            if !forms_again {
                writer.check_length(reg, left, dead_end)?;
                writer.give_back();
            }
            writer.ops([op]);
            return Some(());
        }
        // Something must still be released, so the path that no run takes only skips the access.
        let (skip, done) = writer.code(|code| (code.label(), code.label()));
        writer.check_length(reg, left, skip).filter(|()| !matches!(op, Op::Call { .. }))?;
        writer.code(|code| {
            code.ops([op]);
            code.end(Terminator::Jump(done));
            code.begin(skip);
            code.ops(op.defs().iter().map(|dst| Op::mov(dst, 0)));
            code.fall_into(done);
        });
        Some(())
    })
}
