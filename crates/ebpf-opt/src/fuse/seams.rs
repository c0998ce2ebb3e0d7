//! The rewrites across seams, as passes that run ahead of the optimizer's.

use std::collections::HashMap;

use ebpf_opt_fuse::{Rewrites, SeamPass};

use super::{Merge, NameKind};
use crate::rewrite::{self, Memory, Rewrite};
use crate::{Level, Options, Output, PassReport, Result};

pub(super) fn allowed(options: &Options) -> Rewrites {
    let is_on = |pass: &SeamPass| {
        let is_in = |names: &Vec<String>| names.iter().any(|name| name == pass.name());
        options.level != Level::Off
            && options.passes.as_ref().is_none_or(is_in)
            && !is_in(&options.skip)
    };
    Rewrites::new(SeamPass::all().filter(is_on), options.fuel)
}

/// Optimizes a joined object with the rewrites that its seams have left, and reports on both.
pub(crate) fn finish(
    rewrite: Rewrite<'_>,
    (merge, seams): (&Merge, &Rewrites),
    options: &Options,
    memory: &Memory,
) -> Result<Output> {
    let mut options = options.clone();
    let spent: usize = seams.made().map(|(_, tally)| tally.rewrites).sum();
    options.fuel = options.fuel.map(|fuel| fuel - spent);
    options.keep = options.keep.iter().flat_map(|name| new_names(merge, name)).collect();
    let saved_in = |program| -> isize {
        let functions = rewrite.object.reachable_functions(program);
        functions.iter().filter_map(|id| seams.slots_saved.get(id)).sum()
    };
    let saved: HashMap<String, isize> = (rewrite.object.programs())
        .map(|id| (rewrite.object.function_name(id).into_owned(), saved_in(id)))
        .collect();

    let mut output = rewrite::finish_attempt(rewrite, &options, memory)?;
    let report = &mut output.report;
    for program in &mut report.programs {
        let saved = saved.get(&program.name).copied().unwrap_or(0);
        program.slots_before = program.slots_before.saturating_add_signed(saved);
    }
    let saved = seams.made().map(|(_, tally)| tally.slots_saved).sum();
    report.slots_before = report.slots_before.saturating_add_signed(saved);
    let passes = seams.made().map(|(pass, tally)| PassReport {
        name: pass.name().to_owned(),
        rewrites: tally.rewrites,
        slots_saved: tally.slots_saved,
    });
    report.passes.splice(..0, passes);
    Ok(output)
}

/// What the functions that the inputs call `name` are called now.
fn new_names(merge: &Merge, name: &str) -> Vec<String> {
    let renames = merge.renames.iter();
    let renames = renames.filter(|rename| rename.kind == NameKind::Function && rename.from == name);
    let names: Vec<String> = renames.map(|rename| rename.to.clone()).collect();
    if names.is_empty() { vec![name.to_owned()] } else { names }
}
