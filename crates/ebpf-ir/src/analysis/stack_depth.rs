//! How much stack a function uses.

use super::{Bounds, Environment, FRAME_BYTES, Flow, Kind, Value};
use crate::{Cfg, Order};

/// The bytes of stack that a function uses: the distance from `r10` to the lowest address that it forms.
pub fn stack_depth(cfg: &Cfg, env: &Environment) -> usize {
    let top = Bounds::constant(FRAME_BYTES.into());
    let depth_of = |offset: Bounds| match offset.as_constant() {
        Some(offset) => i64::from(FRAME_BYTES).saturating_sub(offset as i64),
        None if offset.max() <= top.max() => (top.max() - offset.min()) as i64,
        // An index counts upwards from an address that was formed before.
        None => 0,
    };
    let in_frame = |value: &Value| value.kind == Kind::Frame;
    let mut depth = 0;
    Flow::walk(cfg, &Order::new(cfg), env, |_, op, state| {
        let Some(op) = op else { return };
        let accessed = op
            .access()
            .filter(|(at, _)| in_frame(&state[at.base]))
            .map(|(at, _)| state.offset_of(at));
        let used =
            op.uses().iter().filter(|&reg| in_frame(&state[reg])).map(|reg| state[reg].offset());
        // Once it is merged with another kind of pointer, it is no longer seen.
        let formed = state.result(op, env).filter(in_frame).map(|value| value.offset());
        let indexes_top = formed.is_some_and(|offset| depth_of(offset) == 0 && offset.min() == 0)
            && op.uses().iter().any(|reg| in_frame(&state[reg]) && state[reg].offset() == top);
        let anywhere = indexes_top.then_some(Bounds::constant(0));
        depth =
            used.chain(accessed).chain(formed).chain(anywhere).map(depth_of).fold(depth, i64::max);
    });
    depth as usize
}

/// Like [`stack_depth`], but no access goes deeper. A compiler may form only the address of a buffer's
/// end, from which a loop or a callee counts down; that gives the whole frame.
pub fn stack_reach(cfg: &Cfg, env: &Environment) -> usize {
    let mut lowest = FRAME_BYTES;
    Flow::walk(cfg, &Order::new(cfg), env, |_, op, state| {
        let usage = op.map(|op| state.frame_use(op, env)).unwrap_or_default();
        let touched = [usage.reads, usage.writes].into_iter().filter(|span| !span.is_empty());
        lowest = touched.map(|span| span.start).fold(lowest, u16::min);
    });
    stack_depth(cfg, env).max((FRAME_BYTES - lowest).into())
}
