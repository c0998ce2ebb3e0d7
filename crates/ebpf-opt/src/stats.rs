//! What each program costs.

use std::collections::{HashMap, HashSet};

use ebpf_ir::analysis::{Globals, Stacks};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Function, MapId, Target};
use serde::Serialize;

use crate::calls::{self, Program};
use crate::verify::{Verification, Verifier};
use crate::{Estimate, KernelVersion, Needs, Result, input};

/// The figures of one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The slots of all functions, each counted once.
    pub slots: usize,
    /// The programs, in the object's order.
    pub programs: Vec<ProgramStats>,
    /// The version and the options of each rewrite by `ebpf-opt` that changed it.
    pub made_by: Vec<String>,
    /// What it needs where it is deployed. Only [`figures_for`] leaves this out.
    pub needs: Option<Needs>,
    /// What each kernel that was asked made of them.
    pub verification: Vec<Verification>,
}

/// The figures of one program, with the functions that it calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProgramStats {
    /// Its name.
    pub name: String,
    /// Its section.
    pub section: String,
    /// Its type as bpftool spells it, unless the section leaves that to the loader.
    #[serde(rename = "type")]
    pub program_type: Option<String>,
    /// Its code, in slots of 8 bytes.
    pub slots: usize,
    /// The bytes of stack on its deepest chain of calls, before the kernel rounds each frame up.
    pub stack_depth: usize,
    /// The maps that it refers to. As in the kernel, each section of global data is one.
    pub maps: usize,
    /// The places where it makes a tail call.
    pub tail_calls: usize,
    /// What a model of the verifier makes of it.
    pub estimate: Estimate,
}

/// Measures an ELF object, without privilege and without a kernel.
///
/// ```
/// # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/tail_calls.o"))?;
/// let stats = ebpf_opt::stats(&object)?;
/// let dispatch = stats.programs.iter().find(|program| program.name == "dispatch").unwrap();
/// assert_eq!(dispatch.maps, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn stats(object: &[u8]) -> Result<Stats> {
    measure(object, 0, KernelVersion::default(), &Verifier::new(), true)
}

/// As [`stats`] for each object, and with the verdicts of the `verifier`'s kernels if there is one.
pub fn stats_all(objects: &[&[u8]], verifier: Option<&Verifier>) -> Result<Vec<Stats>> {
    stats_for(objects, KernelVersion::default(), verifier)
}

/// As [`stats_all`], with estimates for `kernel` and not for 6.1. They assume the `verifier`'s values
/// and capabilities.
pub fn stats_for(
    objects: &[&[u8]],
    kernel: KernelVersion,
    verifier: Option<&Verifier>,
) -> Result<Vec<Stats>> {
    measure_all(objects, kernel, verifier, true)
}

/// As [`stats_for`], but without [`Stats::needs`], which takes an analysis of its own.
pub fn figures_for(
    objects: &[&[u8]],
    kernel: KernelVersion,
    verifier: Option<&Verifier>,
) -> Result<Vec<Stats>> {
    measure_all(objects, kernel, verifier, false)
}

fn measure_all(
    objects: &[&[u8]],
    kernel: KernelVersion,
    verifier: Option<&Verifier>,
    with_needs: bool,
) -> Result<Vec<Stats>> {
    let load = verifier.cloned().unwrap_or_default().target(kernel);
    let mut all = (0..objects.len())
        .map(|position| measure(objects[position], position, kernel, &load, with_needs))
        .collect::<Result<Vec<_>>>()?;
    if verifier.is_some() {
        for (stats, verification) in all.iter_mut().zip(load.verify_all(objects)?) {
            stats.verification = verification;
        }
    }
    Ok(all)
}

/// The figures of a function without its callees.
#[derive(Default)]
struct Own {
    maps: HashSet<MapId>,
    tail_calls: usize,
}

fn measure(
    bytes: &[u8],
    position: usize,
    kernel: KernelVersion,
    load: &Verifier,
    with_needs: bool,
) -> Result<Stats> {
    let object = &input::read(bytes, position)?;
    let globals = Globals::new(object);
    let own = |function: &Function| Own {
        maps: function.code.slots.iter().filter_map(|slot| globals.maps.loaded_by(slot)).collect(),
        tail_calls: function
            .code
            .slots
            .iter()
            .filter(|slot| slot.raw.calls_helper(TAIL_CALL))
            .count(),
    };
    let own: HashMap<_, _> = object.functions.iter().map(|(id, f)| (id, own(f))).collect();
    let mut stacks = Stacks::new(&globals, Target::default());
    let program = |(Program { id, functions, slots }, estimate)| ProgramStats {
        name: object.function_name(id).into_owned(),
        section: object.sections[object.functions[id].section].name.clone(),
        program_type: object.program_type(id).map(|program_type| program_type.to_string()),
        slots,
        stack_depth: stacks.of(object, id).used,
        maps: functions.iter().flat_map(|f| &own[f].maps).collect::<HashSet<_>>().len(),
        tail_calls: functions.iter().map(|f| own[f].tail_calls).sum(),
        estimate,
    };
    let programs = calls::programs(object).map_err(|error| error.at(position))?;
    let model = load.model(object).map_err(|error| error.at(position))?;
    let estimates = model.estimates(&Vec::from_iter(programs.iter().map(|it| it.id)), kernel);
    let programs = programs.into_iter().zip(estimates).map(program).collect();
    Ok(Stats {
        slots: object.slots(),
        programs,
        made_by: crate::provenance::read(object),
        needs: with_needs.then(|| Needs::of(object)),
        verification: Vec::new(),
    })
}
