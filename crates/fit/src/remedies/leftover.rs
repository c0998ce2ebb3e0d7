//! Makes Linux 6.18 forget a large constant that was added to an index before it was masked.
//!
//! ```text
//! r1 = r1     gives it an id,
//! r1 += 0     and with that, a new constant takes the old one's place
//! r2 += r1
//! ```

use ebpf_ir::{AluOp, Op};

use crate::attempt::Attempt;
use crate::case::Case;

const WHAT: &str = "the verifier is made to forget what was added to an index";

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let Some(spot) = case.spot() else { return Vec::new() };
    let forget = |reg| {
        case.inserting(spot.truth, spot.point, WHAT, |writer| {
            writer.ops([Op::mov(reg, reg), Op::alu64(AluOp::Add, reg, 0)]);
            Some(())
        })
    };
    let is_number = |&reg: &_| spot.state.reg(reg).is_some_and(|it| spot.state.atoms.is_number(it));
    spot.op.iter().flat_map(|op| op.uses().iter()).filter(is_number).filter_map(forget).collect()
}
