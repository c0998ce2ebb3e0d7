//! The stack that chains of calls need: the kernel's `check_max_stack_depth`.

use ebpf_ir::analysis::{MAX_FRAMES, STACK_BYTES, TAIL_CALLER_BYTES};
use ebpf_ir::series::Series;

use crate::failure::Fault;
use crate::program::Program;

pub(crate) const MAX_STACK: u32 = STACK_BYTES as u32;

/// The most stack above one function at one depth of calls, and the caller on that chain.
#[derive(Clone, Copy)]
struct Arrival {
    above: u32,
    caller: usize,
}

/// Functions, each with the bytes that count for its frame.
type Chain = Vec<(usize, u32)>;

/// The deepest chain, and a function at which a limit is passed.
/// `is_root` marks the functions that the kernel enters with an empty stack.
pub(crate) fn deepest_chain(
    program: &Program,
    used: &[u32],
    is_root: impl Fn(usize) -> bool,
    series: Series,
) -> (Chain, Option<(usize, Fault)>) {
    let counted = |function: usize| series.counted_frame(used[function] as usize) as u32;
    let count = program.functions.len();
    let mut levels = vec![Vec::from_iter(
        (0..count).map(|function| is_root(function).then_some(Arrival { above: 0, caller: 0 })),
    )];
    let (mut deepest, mut fault) = ((0, 0, 0), None);
    for depth in 0..MAX_FRAMES {
        let mut next = vec![None::<Arrival>; count];
        for (function, arrival) in levels[depth].iter().enumerate() {
            let Some(Arrival { above, .. }) = *arrival else { continue };
            let (below, own) = (above + counted(function), &program.functions[function]);
            deepest = if below > deepest.0 { (below, depth, function) } else { deepest };
            let mut callees = own
                .callees
                .iter()
                .map(|&callee| callee as usize)
                .filter(|&callee| !is_root(callee));
            let limits = [
                (
                    own.has_tail_call && above as usize > TAIL_CALLER_BYTES,
                    Fault::StackAboveTailCall,
                ),
                (below > MAX_STACK, Fault::StackTooDeep),
                (depth + 1 == MAX_FRAMES && callees.next().is_some(), Fault::CallsTooDeep),
            ];
            fault =
                fault.or(limits.into_iter().find(|limit| limit.0).map(|limit| (function, limit.1)));
            for callee in callees {
                if next[callee].is_none_or(|known| known.above < below) {
                    next[callee] = Some(Arrival { above: below, caller: function });
                }
            }
        }
        levels.push(next);
    }
    let (_, depth, mut function) = deepest;
    let mut chain = Vec::new();
    for level in levels[..=depth].iter().rev() {
        chain.insert(0, (function, counted(function)));
        function = level[function].map_or(0, |arrival| arrival.caller);
    }
    (chain, fault)
}
