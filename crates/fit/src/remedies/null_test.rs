//! Tests a pointer for NULL sooner than the program does, and goes on the same way whatever comes out.
//!
//! ```text
//!                              if r0 == 0 goto +0
//! r0 += 96               ->    r0 += 96
//! if r7 == 0 goto out          if r7 == 0 goto out
//! ```
//!
//! The verifier then follows a pointer and a zero apart, and allows arithmetic and any test on both.
//! If the program truly lacks a test, the zero still comes to be dereferenced, and that is still refused.

use ebpf_ir::{Op, Reg, Relation};

use crate::attempt::Attempt;
use crate::case::Case;
use crate::truth::Meaning;
use crate::writer::Writer;

const WHAT: &str = "the pointer is tested for NULL before it is used as a number";

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let Some(spot) = case.spot() else { return Vec::new() };
    let (atoms, Some(op)) = (&spot.truth.atoms, spot.op) else { return Vec::new() };
    let pointers = op
        .uses()
        .iter()
        .filter_map(|reg| Some((reg, spot.state.reg(reg).filter(|it| !atoms.is_number(it))?)));
    if let Op::Alu { .. } = op {
        return pointers
            .filter_map(|(reg, _)| {
                case.inserting(spot.truth, spot.point, WHAT, |writer| test(writer, reg))
            })
            .collect();
    }
    let at_source = |atom| match *atoms.meaning(atom) {
        Meaning::Memory(point) | Meaning::Made { at: Some(point), is_number: false, .. } => {
            let reg = spot.truth.op(point)?.defs().iter().next()?;
            case.inserting(spot.truth, point.next(), WHAT, |writer| test(writer, reg))
        }
        _ => None,
    };
    pointers.flat_map(|it| it.1.atoms()).filter_map(at_source).collect()
}

fn test(writer: &mut Writer, reg: Reg) -> Option<()> {
    writer.code(|code| {
        let next = code.label();
        code.branch(reg, Relation::Eq, 0, next);
        code.fall_into(next);
    });
    Some(())
}
