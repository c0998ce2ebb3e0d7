//! Removes stores to bytes of the stack that nothing reads, and stores of zeros over zeros.
//!
//! ```text
//! *(u32 *)(r10 - 4) = r1
//! *(u32 *)(r10 - 4) = r2      *(u32 *)(r10 - 4) = r2
//! ```
//!
//! Every byte that a call can reach counts as read, even a helper's output buffer: the helper may
//! leave it alone, and verifiers want it initialised if its size varies, some of them for root too.

use ebpf_ir::Op;
use ebpf_ir::analysis::Span;

use crate::backward::{Edit, Rule, Site};

pub(super) const RULE: Rule = Rule { insn, ..Rule::NOTHING };

fn insn(site: &Site) -> Option<Edit> {
    let Op::Store { src, .. } = site.op else { return None };
    let (note, bytes, verifier) = (site.note, site.note.frame.writes, site.verifier());
    // The verifier may have forgotten zeros that are still there.
    let is_idle =
        note.overwrites_zeros && note.src.as_constant() == Some(0) && verifier.may_forget(bytes);
    let word = Span { start: bytes.start & !7, end: bytes.end.next_multiple_of(8) };
    let is_needless = note.frame.exact && (is_idle || !site.needs.reads(bytes));
    (is_needless && verifier.may_drop_store(src, note, site.needs.reads(word)))
        .then_some(Edit::DELETE)
}
