//! Cuts a failing program down, instruction by instruction.

use std::ops::Range;

use crate::isa::Op;

/// The program without some instructions, and without those that nothing then reaches.
fn without(code: &[Op], removed: Range<usize>) -> Vec<Op> {
    let (mut keeps, mut seen) = (vec![false; code.len()], vec![false; code.len()]);
    let mut pending = vec![0];
    while let Some(at) = pending.pop() {
        if at >= code.len() || std::mem::replace(&mut seen[at], true) {
            continue;
        }
        keeps[at] = !removed.contains(&at);
        pending.extend(code[at].target().filter(|_| keeps[at]));
        if !keeps[at] || !matches!(code[at], Op::Exit | Op::Goto(_)) {
            pending.push(at + 1);
        }
    }
    let mut kept: Vec<Op> = code.iter().zip(&keeps).filter(|op| *op.1).map(|op| *op.0).collect();
    for target in kept.iter_mut().filter_map(Op::target_mut) {
        *target = keeps[..*target].iter().filter(|&&keeps| keeps).count();
    }
    kept
}

/// A part of `code` that `still_fails`, and from which no short run of instructions can go.
pub fn shrink(mut code: Vec<Op>, mut still_fails: impl FnMut(&[Op]) -> bool) -> Vec<Op> {
    loop {
        let length = code.len();
        for run in [32, 8, 4, 3, 2, 1] {
            let mut end = code.len();
            while end >= run {
                let candidate = without(&code, end - run..end);
                let is_closed = matches!(candidate.last(), Some(Op::Exit | Op::Goto(_)))
                    && candidate.iter().filter_map(|op| op.target()).all(|to| to < candidate.len());
                if is_closed && still_fails(&candidate) {
                    code = candidate;
                }
                end = (end - run.div_ceil(4)).min(code.len());
            }
        }
        if code.len() == length {
            return code;
        }
    }
}
