//! The kernel gives each run 33 tail calls, and the members of a fused chain are one run.

use ebpf_ir::{Warning, WarningKind};

use super::hazards::Chain;
use crate::error::list;
use crate::inline::{self, MAX_CALLS, World};
use crate::{Error, Result, Unsettled};

/// Refuses a chain whose members may need more together, unless the user `accepts` that.
pub(super) fn check(
    chain: &Chain,
    world: World,
    accepts: bool,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let callers = chain.each().zip(chain.links).filter(|((_, survey), _)| survey.tail_calls);
    let callers: Vec<_> = callers.map(|((member, _), link)| (member, link.function)).collect();
    if callers.len() < 2 || world.settings.is_outline {
        return Ok(());
    }
    let most = inline::most_calls(chain.object, world, callers.iter().map(|caller| caller.1));
    // A member may only hold an array whose programs make the calls.
    let calls = callers.iter().map(|caller| caller.0).zip(most).filter(|at| at.1 != Some(0));
    let calls: Vec<_> = calls.collect();
    let total: Option<usize> = calls.iter().map(|at| at.1).sum();
    if calls.len() < 2 || total.is_some_and(|total| total <= MAX_CALLS) {
        return Ok(());
    }
    if accepts {
        let names = list(calls.iter().map(|(member, _)| &member.program));
        warnings.push(
            WarningKind::TailCallBudget
                .saying(format!("{names} now share one budget of {MAX_CALLS} tail calls")),
        );
        return Ok(());
    }
    let input = calls[1].0.input;
    let calls = calls.into_iter().map(|(member, most)| (member.program.clone(), most)).collect();
    Err(Error::Unsettled(input, Unsettled::TailCallBudget { calls }))
}
