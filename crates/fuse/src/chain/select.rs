//! Finds the members among the inputs, and puts them in order.

use super::member::Selected;
use super::rules;
use crate::error::{refuse, usage};
use crate::{Inputs, Result};

/// The most members that one chain can have.
pub const MAX_MEMBERS: usize = 4096;

pub(super) fn select<'a>(
    inputs: &Inputs<'a>,
    count: usize,
    by_priority: bool,
) -> Result<Vec<Selected<'a>>> {
    if !(1..=MAX_MEMBERS).contains(&count) {
        return Err(usage!("a chain has 1 to {MAX_MEMBERS} members, and this one has {count}"));
    }
    let member = |input: usize| {
        let (file, function) = (inputs.selections[input].file, inputs.program(input)?);
        let crate::Source { name: file_name, object } = inputs.files[file];
        Ok(Selected {
            input,
            file,
            file_name,
            object,
            function,
            program: object.function_name(function).into_owned(),
        })
    };
    let mut members = (0..count).map(member).collect::<Result<Vec<_>>>()?;
    let mut slots = 0;
    for member in &members {
        slots += member.object.slots();
        if slots > 4 * ebpf_ir::limits::SLOTS {
            return Err(refuse!(
                member.input,
                "the chain's files have more than {} slots, which is the limit; split the chain",
                4 * ebpf_ir::limits::SLOTS
            ));
        }
    }
    if by_priority {
        members.sort_by_cached_key(|m| {
            (rules::priority(m).unwrap_or(rules::DEFAULT_PRIORITY), m.program.clone(), m.slots())
        });
    }
    Ok(members)
}
