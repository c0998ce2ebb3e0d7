//! Optimizes an object, and reports on it.

use std::collections::HashSet;

use ebpf_ir::{FuncId, Object};

use crate::function::Optimizer;
use crate::pipeline::PassSet;
use crate::replace::is_marked;
use crate::rounds::{Attempt, Restrictions};
use crate::watch::Observer;
use crate::{Error, FunctionReport, Level, Options, Pass, PassReport, Report, freeze};

/// Optimizes `object` in place. The result does not depend on the number of threads.
pub fn optimize(object: &mut Object, options: &Options) -> Result<Report, Error> {
    run(object, options, None)
}

/// Like [`optimize`], for a validator that wants to see each step.
pub fn optimize_observed(
    object: &mut Object,
    options: &Options,
    observer: Observer,
) -> Result<Report, Error> {
    run(object, options, Some(observer))
}

fn run(
    object: &mut Object,
    options: &Options,
    observer: Option<Observer>,
) -> Result<Report, Error> {
    object.mark_placeholders(&options.placeholders);
    let mut optimizer = Optimizer::new(object, options, observer)?;
    if let Some(name) = options.keep.iter().find(|name| object.function_named(name).is_none()) {
        return Err(Error::UnknownFunction(name.clone()));
    }
    let changed = freeze::freeze(object, &mut optimizer.globals, &options.set)?;
    let named = |names: &[String]| -> Vec<FuncId> {
        let names: HashSet<&str> = names.iter().map(String::as_str).collect();
        let ids = object.functions.iter().map(|(id, _)| id);
        ids.filter(|&id| names.contains(&*object.function_name(id))).collect()
    };
    let mut restrictions = Restrictions {
        keep: named(&options.keep).into_iter().collect(),
        skipped: named(&options.leave).into_iter().map(|id| (id, PassSet::ALL)).collect(),
    };
    if options.level == Level::Fast {
        let done = object.functions.iter().map(|(id, _)| id).filter(|&id| is_marked(object, id));
        restrictions.add(done, PassSet::ALL);
    }
    let mut attempt = optimizer.settle(object, &restrictions)?;
    // A bisection is to find a bad rewrite, and not to have it hidden.
    let back_offs = match options.fuel {
        None => {
            optimizer.choose(object, &mut attempt, &mut restrictions)?;
            optimizer.back_off(object, &mut attempt, &mut restrictions)?
        }
        Some(_) => Vec::new(),
    };
    let calls = optimizer.replace_calls(object, &mut attempt, &restrictions)?;
    let Attempt { object: mut output, work, removals: mut tally, kept, inlined } = attempt;
    work.values().for_each(|work| tally.add(work));
    let is_rewritten = !work.is_empty();
    let describe = |(id, function): (FuncId, &ebpf_ir::Function)| FunctionReport {
        id,
        name: object.function_name(id).into_owned(),
        slots_before: function.code.slots.len(),
        slots_after: output.functions.get(id).map_or(0, |function| function.code.slots.len()),
        kept: kept.get(&id).copied(),
        inlined: inlined.contains(&id),
    };
    let work = |(index, pass): (usize, &Pass)| PassReport {
        name: pass.name,
        rewrites: tally.0[index].rewrites,
        slots_saved: tally.0[index].slots_saved,
    };
    let report = Report {
        changed: changed || is_rewritten || output.slots() != object.slots(),
        functions: object.functions.iter().map(describe).collect(),
        passes: optimizer.enabled.passes().map(work).collect(),
        back_offs,
        calls,
    };
    if is_rewritten {
        align_variables(&mut output);
    }
    *object = output;
    Ok(report)
}

/// Merged accesses count on a section of variables starting at a multiple of eight, as its map does.
/// A static linker keeps only the alignment that the section asks for.
fn align_variables(object: &mut Object) {
    let ids = object
        .sections
        .iter()
        .filter(|(_, section)| section.holds_variables() && !section.is_in_family(".rodata"));
    for id in Vec::from_iter(ids.map(|(id, _)| id)) {
        object.sections[id].align = object.sections[id].align.max(8);
    }
}
