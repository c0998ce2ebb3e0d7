//! One run of the passes over an object, with some programs held back.

use std::collections::{HashMap, HashSet};

use ebpf_ir::{FuncId, Object};
use ebpf_opt_peephole as peephole;

use super::origins::{Origins, Rewrite};
use super::proving;
use crate::calls::{self, Program};
use crate::{
    BackOff, Error, ErrorKind, HelperCalls, KeptFunction, LeftCalls, Level, Options, Output,
    PassReport, ProgramReport, Report, Result,
};

/// What is given up for a program that a kernel rejected. It holds for the functions that it calls too.
#[derive(Clone, Debug)]
pub(super) struct Concession {
    pub program: String,
    /// Why it was rejected.
    pub reason: String,
    /// The one pass that it goes without, or `None` for all of them.
    pub skip: Option<String>,
}

pub(super) fn run(
    rewrite: &Rewrite<'_>,
    options: &Options,
    concessions: &[Concession],
) -> Result<Output> {
    let before = calls::programs(&rewrite.object)?;
    let mut object = rewrite.object.clone();
    let mut report = Report { changed: rewrite.origins.same_as().is_none(), ..Report::default() };
    let stages =
        if options.level == Level::Off { Vec::new() } else { stages(&object, concessions) };
    for (stage, Stage { skip, leave }) in stages.into_iter().enumerate() {
        let mut settings = settings(&object, options);
        settings.skip.extend(skip);
        settings.leave = leave;
        if let Origins::Guarded { unwalked, .. } = &rewrite.origins {
            settings.unwalked.clone_from(unwalked);
        }
        let done = proving::optimize(&mut object, settings, options, &mut report.proof)?;
        report.changed |= done.changed;
        add_passes(&mut report.passes, &done);
        done.calls.iter().for_each(|calls| add_calls(&mut report.helper_calls, calls));
        report.back_offs.extend(done.back_offs.iter().map(|it| back_off(it, &rewrite.object)));
        let inlined = done.functions.iter().filter(|function| function.inlined);
        report.inlined_functions.extend(inlined.map(|function| function.name.clone()));
        if stage == 0 {
            report.kept = kept_functions(&done);
        }
    }
    if let Origins::Guarded { has_code: true, .. } = rewrite.origins {
        ebpf_opt_guard::finish(&mut object, options.target()).map_err(Error::in_input(0))?;
    }
    if options.strip {
        report.changed |= crate::strip::trim_types(&mut object) || object.had_dwarf;
    }
    let bytes = match rewrite.origins {
        Origins::Unchanged(bytes) | Origins::Raw(bytes, _) if !report.changed => bytes.to_vec(),
        Origins::Raw(..) => object.write_raw(),
        _ => {
            crate::provenance::record(&mut object, options);
            object.write().map_err(|cause| Error::new(ErrorKind::Input, cause))?
        }
    };
    report.missing_features = crate::features::missing(&object, options);
    report.unread_variables = crate::settings::unread(&rewrite.object, &options.values);
    report.dropped_dwarf = report.changed && object.had_dwarf;
    (report.slots_before, report.slots_after) = (rewrite.object.slots(), object.slots());
    report.programs = programs(&before, &object)?;
    if let (Origins::Raw(..), [program]) = (&rewrite.origins, &mut report.programs[..]) {
        // As in a kernel's report.
        program.name = "raw".to_owned();
    }
    Ok(Output { bytes, report })
}

/// One call of the optimizer.
struct Stage {
    skip: Option<String>,
    leave: Vec<String>,
}

/// First every function that no concession touches, then those of each pass that is left out. A
/// function that programs with different concessions share is left alone.
fn stages(object: &Object, concessions: &[Concession]) -> Vec<Stage> {
    let functions = |wanted: &dyn Fn(&Concession) -> bool| -> HashSet<FuncId> {
        let of_program = |concession: &Concession| match object.function_named(&concession.program)
        {
            Some(program) => object.reachable_functions(program),
            // The kernel's name for it is not ours, so any function may be meant.
            None => object.functions.iter().map(|(id, _)| id).collect(),
        };
        concessions.iter().filter(|concession| wanted(concession)).flat_map(of_program).collect()
    };
    let names = |left: &dyn Fn(&FuncId) -> bool| {
        let ids = object.functions.iter().map(|(id, _)| id);
        ids.filter(left).map(|id| object.function_name(id).into_owned()).collect()
    };
    let touched = functions(&|_| true);
    let mut stages = vec![Stage { skip: None, leave: names(&|id| touched.contains(id)) }];
    for skip in concessions.iter().map(|concession| &concession.skip) {
        if stages.iter().all(|stage| stage.skip != *skip) {
            let own =
                &functions(&|other| other.skip == *skip) - &functions(&|other| other.skip != *skip);
            stages.push(Stage { skip: skip.clone(), leave: names(&|id| !own.contains(id)) });
        }
    }
    stages
}

/// The options, without the names that are meant for other objects.
pub(super) fn settings(object: &Object, options: &Options) -> peephole::Options {
    peephole::Options {
        level: match options.level {
            Level::Size => peephole::Level::Size,
            Level::Fast => peephole::Level::Fast,
            Level::Off | Level::Speed => peephole::Level::Speed,
        },
        target: options.target(),
        only: options.passes.clone(),
        skip: options.skip.clone(),
        keep: options
            .keep
            .iter()
            .filter(|name| object.function_named(name).is_some())
            .cloned()
            .collect(),
        set: crate::settings::of(object, &options.values).cloned().collect(),
        fuel: options.fuel,
        placeholders: options.placeholders.clone(),
        ..peephole::Options::default()
    }
}

pub(super) fn add_passes(passes: &mut Vec<PassReport>, done: &peephole::Report) {
    for pass in done.passes.iter().filter(|pass| pass.rewrites > 0) {
        let position =
            passes.iter().position(|known| known.name == pass.name).unwrap_or_else(|| {
                passes.push(PassReport {
                    name: pass.name.to_string(),
                    rewrites: 0,
                    slots_saved: 0,
                });
                passes.len() - 1
            });
        passes[position].rewrites += pass.rewrites;
        passes[position].slots_saved += pass.slots_saved;
    }
}

fn add_calls(helpers: &mut Vec<HelperCalls>, calls: &peephole::Calls) {
    let helper = format!("bpf_{}", calls.helper);
    let position = helpers.iter().position(|known| known.helper == helper).unwrap_or_else(|| {
        helpers.push(HelperCalls { helper, ..HelperCalls::default() });
        helpers.len() - 1
    });
    let known = &mut helpers[position];
    match calls.fate {
        peephole::Fate::Replaced => known.replaced += calls.count,
        peephole::Fate::Replaceable => known.replaceable += calls.count,
        peephole::Fate::Left(why) => {
            known.left.push(LeftCalls { reason: why.to_string(), calls: calls.count })
        }
    }
}

pub(super) fn back_off(done: &peephole::BackOff, object: &Object) -> BackOff {
    let name = |&id: &FuncId| object.function_name(id).into_owned();
    BackOff {
        program: name(&done.program),
        kernel: done.objection.conditions.kernel.to_string(),
        privileged: done.objection.conditions.privileged,
        rejection: done.objection.failure.map(|failure| failure.fault.to_string()),
        functions: done.functions.iter().map(name).collect(),
        skipped: done
            .skipped
            .as_ref()
            .map(|passes| passes.iter().map(|&pass| pass.into()).collect()),
    }
}

fn kept_functions(done: &peephole::Report) -> Vec<KeptFunction> {
    let kept = done.functions.iter().filter_map(|function| Some((function, function.kept?)));
    kept.map(|(function, why)| KeptFunction {
        name: function.name.clone(),
        reason: why.to_string(),
    })
    .collect()
}

fn programs(before: &[Program], object: &Object) -> Result<Vec<ProgramReport>> {
    let before: HashMap<_, _> = before.iter().map(|program| (program.id, program.slots)).collect();
    let report = |program: Program| ProgramReport {
        name: object.function_name(program.id).into_owned(),
        slots_before: before.get(&program.id).copied().unwrap_or(0),
        slots_after: program.slots,
    };
    Ok(calls::programs(object)?.into_iter().map(report).collect())
}
