//! The table of passes. A new pass is one file here and one row below, and a line of [`ORDER`] if its place matters.

mod atomics;
mod block_layout;
mod branches;
mod coalesce;
mod constants;
mod copies;
mod core_offsets;
mod dead_code;
mod dead_stores;
mod fold_offsets;
mod fold_selects;
mod forward_stores;
mod hoist;
mod immediate_stores;
pub(crate) mod inline;
mod keep_addresses;
mod masks;
mod merge_stores;
mod merge_tails;
mod narrow;
mod reuse;
pub(crate) mod seams;
mod share_edges;
mod sign_extend;
mod sink_addresses;
mod skip_identities;
mod strength;
mod test_bits;
mod tested_values;
mod thread_jumps;
mod widen_loads;
mod widen_stores;
mod zero_extend;

use ebpf_ir::series::Ability;

use crate::fast::Rewrite;
use crate::fast::rewrites::{
    array_updates, checksum_diffs, checksum_updates, kernel_reads, own_reads, packet_bytes,
    packet_pulls, task_ids, task_name, task_reads, user_reads,
};
use crate::tally::MAX_PASSES;
use crate::unit::Unit;
use crate::{Level, Options, backward, forward};

/// How a pass is run.
#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// Ahead of all others, and only on a function that fusing or inlining has joined.
    Seams(seams::Step),
    /// In one walk with its neighbours of the same kind.
    Forward(forward::Rule),
    Backward(backward::Rule),
    /// Alone. It returns the number of its rewrites.
    Whole(fn(&mut Unit) -> usize),
    /// Alone, once the others have all but settled: it is costly, or hides facts from them.
    Late(fn(&mut Unit) -> usize),
    /// By the driver, across functions.
    Calls,
    /// Once on each call of some helpers, when all others are done. Those then run again.
    Replaces(Rewrite),
}

/// When a pass runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    Always,
    /// It leans on what verifiers see from Linux 5.10 on.
    Modern,
    /// The same, and it makes code slower.
    ForSize,
    /// The same, and it makes code longer, or asks more of kernel and loader.
    ForFast,
    /// The same, and it removes a function that others may attach to.
    Asked,
}

/// One transformation.
pub struct Pass {
    /// The name that selects it.
    pub name: &'static str,
    /// What it does.
    pub summary: &'static str,
    when: When,
    pub(crate) body: Body,
}

impl Pass {
    /// Whether it runs only on joined functions.
    pub fn crosses_seams(&self) -> bool {
        matches!(self.body, Body::Seams(_))
    }

    /// Whether it replaces calls of helpers.
    pub fn replaces_calls(&self) -> bool {
        matches!(self.body, Body::Replaces(_))
    }

    pub(crate) fn suits(&self, options: &Options) -> bool {
        let is_modern = options.target.has(Ability::LinkedRegisters);
        match self.when {
            When::Always => true,
            When::Modern => is_modern,
            When::ForSize => is_modern && options.level == Level::Size,
            When::ForFast => is_modern && options.level == Level::Fast,
            When::Asked => is_modern && options.level != Level::Speed,
        }
    }
}

/// Every pass, in the order in which they run.
pub fn passes() -> impl Iterator<Item = &'static Pass> {
    PASSES.iter()
}

const fn pass(name: &'static str, when: When, body: Body, summary: &'static str) -> Pass {
    Pass { name, summary, when, body }
}

use Body::{Backward, Calls, Forward, Late, Replaces, Seams, Whole};
use When::{Always, Asked, ForFast, ForSize, Modern};

/// Rules that share a walk are tried in this order. Passes that only read the same analyses stand
/// together, so that a quiet round makes each analysis once.
#[rustfmt::skip]
pub(crate) static PASSES: &[Pass] = &[
    pass("seam-tests",       Modern,  Seams(seams::Step::Tests),      "In fuse and inline, drop or jump past tests that an earlier program has answered"),
    pass("seam-reuse",       Modern,  Seams(seams::Step::Reuse),      "In fuse and inline, reuse what an earlier program read from the packet or the context"),
    pass("seam-dead-code",   Modern,  Seams(seams::Step::DeadCode),   "In fuse and inline, remove what the joined programs no longer need"),
    pass("seam-branches",    Modern,  Seams(seams::Step::Branches),   "In fuse and inline, remove the copies and jumps between tests"),
    pass("seam-search",      Modern,  Seams(seams::Step::Search),     "In fuse and inline, turn many tests of one value into a binary search"),
    pass("branches",         Always,  Whole(branches::run),            "Skip jumps to jumps, and join blocks that always follow each other"),
    pass("constants",        Always,  Forward(constants::RULE),        "Propagate and fold constants, and fold branches that they decide"),
    pass("core-offsets",     Always,  Forward(core_offsets::RULE),     "Add CO-RE field offsets as immediates"),
    pass("reuse",            Modern,  Forward(reuse::RULE),            "Reuse constants, addresses, context fields and helpers' answers that are in a register"),
    pass("forward-stores",   Modern,  Forward(forward_stores::RULE),   "Take values from registers instead of reloading them from the stack"),
    pass("copies",           Modern,  Forward(copies::RULE),           "Use a copy's source in its place"),
    pass("dead-code",        Always,  Backward(dead_code::RULE),       "Remove instructions whose results are not used"),
    pass("dead-stores",      Modern,  Backward(dead_stores::RULE),     "Remove stores to stack bytes that are never read"),
    pass("widen-loads",      Modern,  Backward(widen_loads::RULE),     "Load values at once that were put together from bytes"),
    pass("widen-stores",     Modern,  Backward(widen_stores::RULE),    "Store and copy at once what was stored in pieces"),
    pass("merge-stores",     Modern,  Backward(merge_stores::RULE),    "Merge adjacent stores of constants"),
    pass("masks",            Modern,  Backward(masks::RULE),           "Remove masks and extensions that nothing can observe"),
    pass("zero-extend",      Modern,  Backward(zero_extend::RULE),     "Turn shift pairs into 32-bit moves, and fold those into their neighbours"),
    pass("sign-extend",      Modern,  Backward(sign_extend::RULE),     "Remove or shorten sign extensions"),
    pass("narrow",           Modern,  Backward(narrow::RULE),          "Use 32-bit arithmetic and comparisons where the upper half does not matter"),
    pass("strength",         Modern,  Backward(strength::RULE),        "Multiply and divide by powers of two with shifts and masks"),
    pass("fold-offsets",     Modern,  Backward(fold_offsets::RULE),    "Fold added constants into each other and into accesses"),
    pass("atomics",          ForSize, Backward(atomics::RULE),         "Turn load, add and store into an atomic add"),
    pass("coalesce",         Modern,  Late(coalesce::run),             "Rename registers to remove moves, and keep spills in free registers"),
    pass("immediate-stores", Modern,  Late(immediate_stores::run),     "Store constants without a register"),
    pass("sink-addresses",   Modern,  Late(sink_addresses::run),       "Form an address where it is passed on, instead of keeping it until then"),
    pass("keep-addresses",   Modern,  Late(keep_addresses::run),       "Keep a read-only variable's address in a free register until its next use"),
    pass("thread-jumps",     Modern,  Late(thread_jumps::run),         "Jump past branches whose outcome is known on the way to them"),
    pass("fold-selects",     Modern,  Late(fold_selects::run),         "Fold arithmetic on a choice between constants into the constants"),
    pass("skip-identities",  Modern,  Late(skip_identities::run),      "Do arithmetic with a chosen constant only where it changes something"),
    pass("tested-values",    Modern,  Late(tested_values::run),        "Choose a constant from the register that a branch found equal to it"),
    pass("test-bits",        Modern,  Late(test_bits::run),            "Test bits in the branch itself"),
    pass("share-edges",      Modern,  Late(share_edges::run),          "Set a register once on the way to a block, not before each branch to it"),
    pass("block-layout",     Always,  Late(block_layout::run),         "Order blocks so that fewer need a jump"),
    pass("merge-tails",      Modern,  Late(merge_tails::run),          "Share equal ends of blocks"),
    pass("hoist",            Modern,  Late(hoist::run),                "Form constants and addresses before paths part, instead of after they meet"),
    pass("inline",           Asked,   Calls,                           "Inline static functions: for size where that takes no more slots, for fast where frames fit"),
    pass("own-reads",        Modern,  Replaces(own_reads::REWRITE),        "Copy from the function's own frame instead of probing it"),
    pass("kernel-reads",     ForFast, Replaces(kernel_reads::REWRITE),     "Load from the kernel's memory instead of probing it"),
    pass("task-reads",       ForFast, Replaces(task_reads::REWRITE),       "Before Linux 6.2, load through the typed current task instead of probing"),
    pass("user-reads",       ForFast, Replaces(user_reads::REWRITE),       "Read neighbouring fields of a process at once"),
    pass("task-ids",         ForFast, Replaces(task_ids::REWRITE),         "Take the current pid, tgid, uid and gid from the task's fields"),
    pass("task-name",        ForFast, Replaces(task_name::REWRITE),        "Take the current task's name from its field"),
    pass("packet-bytes",     ForFast, Replaces(packet_bytes::REWRITE),     "Load and store a packet's bytes directly"),
    pass("packet-pulls",     ForFast, Replaces(packet_pulls::REWRITE),     "Pull a packet's bytes into its linear part only if they are not there"),
    pass("checksum-diffs",   ForFast, Replaces(checksum_diffs::REWRITE),   "Add up a checksum's difference without a call"),
    pass("checksum-updates", ForFast, Replaces(checksum_updates::REWRITE), "Update an IP header's checksum in place"),
    pass("array-updates",    ForFast, Replaces(array_updates::REWRITE),    "Update an array's element in place"),
];

/// A pass, one that must come after it, and why. The build fails with the reason if the table disagrees.
#[rustfmt::skip]
const ORDER: &[(&str, &str, &str)] = &[
    ("seam-search",    "branches",         "only the graph as it was joined shows where programs start"),
    ("branches",       "constants",        "joined blocks give the rules longer runs of instructions"),
    ("constants",      "reuse",            "an immediate is better than a copy of a constant"),
    ("core-offsets",   "forward-stores",   "a filled offset becomes an immediate, and not a copy"),
    ("forward-stores", "copies",           "fills become moves, whose sources can then be used"),
    ("copies",         "dead-code",        "forward rules only make instructions dead"),
    ("forward-stores", "dead-stores",      "a spill dies with its last fill"),
    ("dead-code",      "masks",            "no other rule is to spend a rewrite on a dead instruction"),
    ("widen-loads",    "widen-stores",     "a copy is widened from the widest loads"),
    ("zero-extend",    "narrow",           "a test is narrowed only after a 32-bit move"),
    ("merge-stores",   "immediate-stores", "fewer stores make immediates worth their bytes"),
    ("coalesce",       "hoist",            "hoisted values take the registers that renaming needs"),
    ("fold-selects",   "share-edges",      "a shared constant is no longer one side of a choice"),
    ("thread-jumps",   "block-layout",     "new edges and stubs need a place"),
    ("share-edges",    "block-layout",     "new edges and stubs need a place"),
    ("block-layout",   "merge-tails",      "whether a shared end costs a jump depends on the layout"),
    ("hoist",          "inline",           "a callee is judged by its optimized size"),
    ("inline",         "own-reads",        "a buffer that a callee was given is then seen to lie in the frame"),
    ("own-reads",      "kernel-reads",     "a copy needs no cast"),
];

const _: () = {
    const fn place(name: &str) -> usize {
        let mut index = 0;
        while !PASSES[index].name.as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
            index += 1;
        }
        index
    }
    assert!(PASSES.len() <= MAX_PASSES);
    let mut rest = ORDER;
    while let [(earlier, later, reason), others @ ..] = rest {
        assert!(place(earlier) < place(later), "{}", *reason);
        rest = others;
    }
};
