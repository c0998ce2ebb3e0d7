//! Turns tail calls into jumps.

mod arrays;
mod graph;
mod inliner;
mod limit;
mod obstacles;
mod record;
mod runs;
mod sites;
mod splice;
mod world;

use ebpf_ir::analysis::Globals;
use ebpf_ir::{FuncId, Object, Remedy, Warning};

pub(crate) use self::arrays::Arrays;
use self::graph::Graph;
pub(crate) use self::inliner::run;
pub(crate) use self::limit::MAX_CALLS;
use self::runs::Runs;
pub(crate) use self::world::World;
use crate::error::{list, refuse, usage};
use crate::link::{self, Linked, Root};
use crate::report::{Merge, TailCalls};
use crate::{Inputs, Result, Settings, Slot, describe, program_named};

/// An object whose tail calls were inlined, and an account of it.
#[derive(Clone, Debug)]
pub struct Inlined {
    /// The object.
    pub object: Object,
    /// What became of the calls.
    pub tail_calls: TailCalls,
    /// How other files were joined to it.
    pub merge: Merge,
    /// Each program of the object, with the inputs and programs whose code it holds.
    pub made_of: Vec<(String, Vec<(usize, String)>)>,
    /// What may not be as the user expects.
    pub warnings: Vec<Warning>,
}

/// Inlines the tail calls of the first input. Any others are there for slots to name.
pub fn inline(inputs: &Inputs, settings: &Settings) -> Result<Inlined> {
    let (object, file) = (inputs.object(0), inputs.selections[0].file);
    let mut roots: Vec<Root> = object
        .functions
        .iter()
        .map(|(function, _)| Root { input: 0, file, function, is_member: false })
        .collect();
    let own_roots = roots.len();
    roots.extend(slot_roots(inputs, 1, &settings.slots)?);
    let is_merged = roots.iter().any(|root| root.file != file);
    let mut linked = if is_merged {
        link::link(&inputs.files, &roots, None, settings)?
    } else if let Some(rename) = settings.renames.first() {
        return Err(usage!(
            "cannot rename {:?}: no other file is merged with the input",
            rename.from
        ));
    } else {
        let origin =
            |root: &Root| (root.function, (0, object.function_name(root.function).into_owned()));
        Linked {
            object: object.clone(),
            roots: roots.iter().map(|root| root.function).collect(),
            new_program: None,
            origins: roots.iter().map(origin).collect(),
            report: Merge::default(),
        }
    };
    if is_merged {
        describe::complete(&mut linked.object);
    }
    let mut warnings = Vec::new();
    let world =
        World { arrays: &Arrays::new(&linked, own_roots, settings)?, members: &[], settings };
    let outcome = run(&mut linked.object, world, &mut warnings)?;
    let Linked { object, origins, report: merge, .. } = linked;
    let parts = |id| outcome.parts(id).iter().map(|part| origins[part].clone()).collect();
    let made_of =
        object.programs().map(|id| (object.function_name(id).into_owned(), parts(id))).collect();
    Ok(Inlined { object, tail_calls: outcome.report, merge, made_of, warnings })
}

/// The program of each slot. One that names no file is looked for in the first `own` inputs.
pub(crate) fn slot_roots(inputs: &Inputs, own: usize, slots: &[Slot]) -> Result<Vec<Root>> {
    let root = |slot: &Slot| {
        let mut candidates = slot.input.map_or(0..own, |input| input..input + 1);
        let first = candidates.start;
        let found = candidates
            .find_map(|input| Some((input, program_named(inputs.object(input), &slot.program)?)));
        let (input, function) = found.ok_or_else(|| {
            let programs =
                inputs.object(first).programs().map(|id| inputs.object(first).function_name(id));
            refuse!(
                first,
                "slot {}:{}: no program is called {:?}; it has {}",
                slot.map,
                slot.index,
                slot.program,
                list(programs)
            )
            .with(Remedy::CorrectSlot)
        })?;
        Ok(Root { input, file: inputs.selections[input].file, function, is_member: false })
    };
    slots.iter().map(root).collect()
}

/// For each of `programs`, the most tail calls that one run makes, unless it may call an unknown slot.
pub(crate) fn most_calls(
    object: &Object,
    world: World,
    programs: impl Iterator<Item = FuncId>,
) -> Vec<Option<usize>> {
    let callers = graph::callers(object, &Globals::new(object), world);
    let graph = Graph::new(object, &callers, world);
    let runs = programs.map(|program| Runs::new(object, &graph, program));
    runs.map(|runs| (!runs.is_open).then_some(runs.most_calls)).collect()
}
