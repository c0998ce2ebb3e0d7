//! Turns tail calls into jumps, counting them as Linux 6.12 does.

mod graph;
mod inliner;
mod sites;
mod splice;

use std::collections::HashMap;

use ebpf_ir::{Object, map_type};

use self::inliner::Outcome;
use self::sites::Arrays;
use crate::error::{list, refuse, usage};
use crate::link::{self, Linked, Root};
use crate::report::{Merge, TailCalls};
use crate::{Inputs, Result, Settings, describe, program_named};

/// What a loader puts in a slot of a program array.
#[derive(Clone, Debug)]
pub struct Slot {
    /// The array.
    pub map: String,
    /// The index.
    pub index: u32,
    /// The program's name or section.
    pub program: String,
    /// The input that has the program, unless that is the object itself or a member.
    pub input: Option<usize>,
}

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
    pub warnings: Vec<String>,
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
        let (share, license) = (&settings.share[..], settings.license.as_deref());
        link::link(&inputs.files, &roots, link::Settings { share, license, new_program: None })?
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
    let outcome = inline_linked(&mut linked, own_roots, settings, &mut warnings)?;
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
                "--slot {}:{}: no program is called {:?}; it has {}",
                slot.map,
                slot.index,
                slot.program,
                list(programs)
            )
        })?;
        Ok(Root { input, file: inputs.selections[input].file, function, is_member: false })
    };
    slots.iter().map(root).collect()
}

/// The programs of the settings' slots are the roots from `first_slot` on.
pub(crate) fn inline_linked(
    linked: &mut Linked,
    first_slot: usize,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Outcome> {
    let object = &mut linked.object;
    let mut maps = object.maps();
    maps.retain(|map| map.is(map_type::BPF_MAP_TYPE_PROG_ARRAY));
    let mut arrays = Arrays::new();
    for map in &maps {
        // A loader may size an array that the object leaves without a size.
        let values = map
            .initial_values
            .iter()
            .filter(|value| map.max_entries == 0 || value.0 < map.max_entries);
        for (index, program) in
            values.filter_map(|value| Some((value.0, object.pointed_function(value.1)?)))
        {
            arrays.entry(map.symbol).or_default().insert(index, program);
        }
    }
    let mut given = HashMap::new();
    for (Slot { map: name, index, .. }, &program) in
        settings.slots.iter().zip(&linked.roots[first_slot..])
    {
        let map =
            maps.iter().find(|map| object.symbol_name(map.symbol) == name).ok_or_else(|| {
                let names = list(maps.iter().map(|map| object.symbol_name(map.symbol)));
                usage!("--slot {name}:{index}: no program array has that name; there are {names}")
            })?;
        if map.max_entries != 0 && *index >= map.max_entries {
            return Err(usage!(
                "--slot {name}:{index}: the array has only {} slots, counted from 0",
                map.max_entries
            ));
        }
        if given.insert((map.symbol, index), program).is_some_and(|earlier| earlier != program) {
            return Err(usage!(
                "--slot {name}:{index} is given twice, with different programs; leave one out"
            ));
        }
        arrays.entry(map.symbol).or_default().insert(*index, program);
    }
    inliner::run(object, &arrays, settings, warnings)
}
