//! Removes stores to bytes of the stack that nothing reads, and stores of zeros over zeros.
//!
//! ```text
//! *(u32 *)(r10 - 4) = r1
//! *(u32 *)(r10 - 4) = r2      *(u32 *)(r10 - 4) = r2
//! ```
//!
//! Every byte that a call can reach counts as read, even a helper's output buffer: without
//! `CAP_PERFMON` the verifier wants it initialised.

use ebpf_ir::analysis::Span;
use ebpf_ir::{Op, Size};

use crate::backward::{Edit, Rule, Site};

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Store { size, src, .. } = site.op else { return None };
    let bytes = site.note.frame.writes;
    let verifier = site.needs.verifier;
    // The verifier may have forgotten zeros that are still there.
    let is_idle = site.note.overwrites_zeros
        && site.note.src.as_constant() == Some(0)
        && (verifier.bound_words | verifier.key_words) & bytes.words() == 0;
    let cuts_link = src.reg().is_some_and(|src| verifier.needs_cut(src, &site.note.src));
    if cuts_link || !site.note.frame.exact || site.needs.reads(bytes) && !is_idle {
        return None;
    }
    // Overwriting a spill is what lets narrow accesses into its stack word.
    let frees_word = if size == Size::B8 {
        !site.cx.env.privileged && site.needs.verifier.narrow_words & bytes.words() != 0
    } else {
        site.needs.reads(Span { start: bytes.start & !7, end: bytes.end.next_multiple_of(8) })
    };
    (!(site.note.hits_spill && frees_word)).then_some(Edit::DELETE)
}
