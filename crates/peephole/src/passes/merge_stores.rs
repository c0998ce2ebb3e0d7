//! Merges adjacent stores of constants.
//!
//! ```text
//! *(u16 *)(r10 - 8) = 1       *(u32 *)(r10 - 8) = 0x20001
//! *(u16 *)(r10 - 6) = 2
//! ```

use std::cell::LazyCell;

use ebpf_ir::analysis::{Note, Value};
use ebpf_ir::{Op, Operand, Size, Width};

use crate::backward::{NotedBlock, Patch, Rule};
use crate::memory::Accesses;
use crate::unit::Context;

pub(super) const RULE: Rule = Rule { block, ..Rule::NOTHING };

fn block(noted: &NotedBlock, cx: &Context) -> Option<Patch> {
    let is_constant =
        |op: &Op, note: &Note| matches!(op, Op::Store { .. }) && note.src.as_constant().is_some();
    let mut accesses = Accesses::new(noted, is_constant)?;
    let (after, endian, mut patch) =
        (LazyCell::new(|| noted.needs_after(cx)), cx.env.globals.endian, Patch::default());
    accesses.merge_runs(cx, |accesses, run| {
        let (mut bytes, size) = ([0; 8], run.place.size);
        for &(index, place) in run.members {
            let piece =
                &mut bytes[(place.offset - run.place.offset) as usize..][..place.size.bytes()];
            endian.write(noted.notes[index].src.as_constant()?, piece);
        }
        let value = endian.read(&bytes[..size.bytes()]);
        let imm = if size == Size::B8 { Width::W64 } else { Width::W32 }.immediate(value)?;
        let host = run.indices().find(|&host| {
            run.spares_verifier(&after, value == 0, cx) && run.can_gather(accesses, host)
        })?;
        cx.fuel.take().then_some(())?;
        // A register that holds the value already makes shorter machine code.
        let src = match noted.insns[host].op {
            Op::Store { src, .. } if noted.notes[host].src.as_constant() == Some(value) => src,
            _ => Operand::Imm(imm),
        };
        let note = Note { src: (&Value::constant(value)).into(), ..run.place.note(true) };
        run.indices().for_each(|index| patch.delete(index));
        patch.replace(
            host,
            vec![(Op::store(size, run.place.address(accesses.base_of(host)), src), note)],
        );
        patch.rewrites += 1;
        Some(host)
    });
    patch.unless_empty()
}
