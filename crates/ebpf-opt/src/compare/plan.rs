//! Which programs to run against which, and what their code says about how.

use std::collections::BTreeSet;

use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::setting::Setting;
use ebpf_ir::{DataTarget, FuncId, MapDefinition, Object, Slot};
use ebpf_opt_fuse::Fused;
use ebpf_opt_verify as kernel;

use super::dump::Entries;
use super::stores::MAPPED_BYTES;
use super::{Options, Skipped, dump, world};
use crate::fuse::{Chain, Member, NameKind};
use crate::{Error, ErrorKind, Result, input, settings};

/// Hash maps are no larger than the packets can fill: Cilium's take seconds to create and list.
const ENTRIES_PER_PACKET: usize = 8;
const SPARE_ENTRIES: usize = 1024;

/// Which form of the objects to load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Code {
    AsGiven,
    /// Reading the [`world`]'s clocks and random numbers.
    WithStubs,
}

/// An object that was read.
pub(super) struct Input<'a> {
    pub member: Member<'a>,
    pub position: usize,
    pub object: Object,
    with_stubs: Option<Vec<u8>>,
}

impl<'a> Input<'a> {
    pub(super) fn read(member: Member<'a>, position: usize) -> Result<Input<'a>> {
        let object = input::read(member.bytes, position)?;
        Ok(Input { member, position, with_stubs: world::with_stubs(&object), object })
    }

    pub(super) fn bytes(&self, code: Code) -> &[u8] {
        self.with_stubs.as_deref().filter(|_| code == Code::WithStubs).unwrap_or(self.member.bytes)
    }

    /// The maps worth mapping into memory. An inner map must keep the flags of its pattern.
    fn large_maps(&self) -> Vec<&str> {
        let maps = self.object.maps();
        let is_inner = |map: &MapDefinition| {
            let mut inner = maps.iter().flat_map(|outer| &outer.initial_values);
            inner.any(|&(_, target)| target == DataTarget::Symbol(map.symbol))
        };
        let large = maps.iter().filter(|map| {
            u64::from(map.value_size) * u64::from(map.max_entries) >= MAPPED_BYTES && !is_inner(map)
        });
        large.map(|map| self.object.symbol_name(map.symbol)).collect()
    }

    fn is_same_file(&self, other: &Input<'_>) -> bool {
        (self.member.file, self.member.bytes) == (other.member.file, other.member.bytes)
    }

    /// The selected program, or all of them.
    pub(super) fn programs(&self) -> Result<Vec<FuncId>> {
        match self.member.program {
            Some(name) => Ok(vec![
                input::function(&self.object, name).map_err(|error| error.at(self.position))?,
            ]),
            None => Ok(self.object.programs().collect()),
        }
    }

    fn only_program(&self) -> Result<FuncId> {
        match self.programs()?[..] {
            [program] => Ok(program),
            ref programs => {
                let names = input::list(programs.iter().map(|&id| self.object.function_name(id)));
                let message = format!("it has several programs; choose one of {names}");
                Err(Error::new(ErrorKind::Usage, message)
                    .with(crate::Remedy::ChooseProgram)
                    .at(self.position))
            }
        }
    }
}

/// One program of an input.
pub(super) struct Subject<'a> {
    pub input: &'a Input<'a>,
    pub name: String,
    function: FuncId,
    /// Which of the loaded copies of the originals it is in.
    pub load: usize,
}

impl<'a> Subject<'a> {
    fn new(input: &'a Input<'a>, function: FuncId) -> Subject<'a> {
        Subject {
            input,
            name: input.object.function_name(function).into_owned(),
            function,
            load: 0,
        }
    }

    /// The programs that the object itself puts into its program arrays.
    pub(super) fn tail_call_targets(&self) -> impl Iterator<Item = FuncId> {
        let object = &self.input.object;
        let pointers = object
            .section_named(".maps")
            .into_iter()
            .flat_map(|maps| object.sections[maps].relocs());
        pointers.filter_map(|pointer| object.pointed_function(pointer.target))
    }

    /// All the code that a run can reach.
    fn slots(&self) -> Vec<&'a Slot> {
        let object = &self.input.object;
        let reach = |root| {
            object
                .reachable_functions(root)
                .into_iter()
                .flat_map(|id| &object.functions[id].code.slots)
        };
        let mut slots: Vec<_> = reach(self.function).collect();
        if slots.iter().any(|slot| slot.raw.calls_helper(TAIL_CALL)) {
            slots.extend(self.tail_call_targets().flat_map(reach));
        }
        slots
    }
}

/// One comparison.
pub(super) struct Plan<'a> {
    pub old: Vec<Subject<'a>>,
    pub new: Subject<'a>,
    pub chain: Option<Fused>,
    values: &'a [Setting],
    pub given: &'a [Given],
}

/// The entries that the user gave for a map.
pub(super) struct Given {
    pub map: String,
    pub entries: Entries,
    /// The position of their file among the inputs.
    pub position: usize,
}

impl<'p> Plan<'p> {
    pub(super) fn with_entries(self, given: &'p [Given]) -> Plan<'p> {
        Plan { given, ..self }
    }

    pub(super) fn name(&self) -> &str {
        &self.new.name
    }

    /// How many objects the originals are loaded as.
    pub(super) fn loads(&self) -> usize {
        self.old.iter().map(|subject| subject.load + 1).max().unwrap_or(0)
    }

    /// What the new object calls a map or variable of one of those.
    pub(super) fn new_name<'a>(&'a self, load: usize, name: &'a str) -> &'a str {
        let is_in_load = |position| {
            self.old.iter().any(|old| old.input.position == position && old.load == load)
        };
        let mut renames = self.chain.iter().flat_map(|chain| &chain.merge.renames);
        let rename = renames.find(|rename| {
            matches!(rename.kind, NameKind::Map | NameKind::Variable)
                && rename.from == name
                && is_in_load(rename.input)
        });
        // A rename that did not happen means that the two were joined by `--share`.
        rename
            .map(|rename| &*rename.to)
            .filter(|to| self.new.input.object.symbol_named(to).is_some())
            .unwrap_or(name)
    }

    /// How to load `subjects`, which are programs of one object, to run on so many packets.
    pub(super) fn load_options(
        &self,
        subjects: &[&Subject<'_>],
        packets: usize,
    ) -> Result<kernel::Options> {
        let Input { object, position, .. } = subjects[0].input;
        let targets =
            subjects[0].tail_call_targets().map(|id| object.function_name(id).into_owned());
        let programs = subjects.iter().map(|subject| subject.name.clone()).chain(targets);
        let capacity = u32::try_from(
            SPARE_ENTRIES
                + packets * ENTRIES_PER_PACKET
                + self.given.iter().map(|it| it.entries.len()).sum::<usize>(),
        )
        .unwrap_or(u32::MAX);
        let options =
            programs.fold(kernel::Options::new().hash_capacity(capacity), kernel::Options::only);
        let options =
            subjects[0].input.large_maps().into_iter().fold(options, kernel::Options::mappable);
        let mut values = Vec::new();
        for setting in self.values {
            let originals = self.old.iter().filter(|_| *position == self.new.input.position);
            values.extend(originals.filter_map(|old| self.renamed(old, setting)));
            values.push(setting.clone());
        }
        settings::supply(options, object, &values).map_err(|error| error.at(*position))
    }

    /// A setting for a variable of `old`, in the new object's names.
    fn renamed(&self, old: &Subject<'_>, setting: &Setting) -> Option<Setting> {
        let name = setting.variable(&old.input.object)?.name;
        let path = [self.new_name(old.load, name), &setting.path[name.len()..]].concat();
        Some(Setting::new(path, &setting.value))
    }

    /// The numbers that the originals compare things to, or are given.
    pub(super) fn constants(&self) -> Vec<u32> {
        let slots = self.old.iter().flat_map(Subject::slots);
        let compared =
            slots.filter(|slot| slot.raw.jump_distance().is_some()).map(|slot| slot.raw.imm as u32);
        let given = self.values.iter().flat_map(Setting::numbers).map(|value| value as u32);
        Vec::from_iter(compared.chain(given).collect::<BTreeSet<_>>())
    }

    /// The helpers through which the originals read clocks or random numbers.
    pub(super) fn varying_helpers(&self) -> BTreeSet<&'static str> {
        self.old.iter().flat_map(Subject::slots).filter_map(world::varying_helper).collect()
    }

    pub(super) fn needs_stubs(&self) -> bool {
        let mut slots = self.old.iter().chain([&self.new]).flat_map(Subject::slots);
        slots.any(|slot| world::varying_helper(slot).is_some())
    }
}

/// Refuses a value that no object has a variable for, or that does not fit one.
pub(super) fn check_values(inputs: &[Input<'_>], options: &Options) -> Result<()> {
    settings::check_names(inputs.iter().map(|input| &input.object), &options.values)?;
    for Input { object, position, .. } in inputs {
        for setting in settings::of(object, &options.values) {
            setting.resolve(object).map_err(|cause| settings::misfit(cause).at(*position))?;
        }
    }
    Ok(())
}

/// `chain` against the last input. Fusing it afresh gives its order, its rule and its renames.
pub(super) fn for_chain<'a>(
    chain: &Chain<'_>,
    inputs: &'a [Input<'a>],
    options: &'a Options,
) -> Result<Plan<'a>> {
    let fused = chain.outline()?;

    let mut old: Vec<Subject> = Vec::new();
    for member in &fused.members {
        let input = &inputs[member.input];
        let mut subject = Subject::new(input, input::function(&input.object, &member.program)?);
        // Different programs of one file share a load, and a repeated program gets its own.
        let admits = |load: &usize| {
            old.iter()
                .filter(|other| other.load == *load)
                .all(|other| other.input.is_same_file(input) && other.name != subject.name)
        };
        subject.load = (0..).find(admits).expect("an unused load admits it");
        old.push(subject);
    }
    // Tail-call targets come along into a fused object, so it may have several programs.
    let new = &inputs[chain.members.len()];
    let by_name =
        new.object.function_named(&fused.program).filter(|_| new.member.program.is_none());
    let new = Subject::new(new, by_name.map_or_else(|| new.only_program(), Ok)?);
    Ok(Plan { old, new, chain: Some(fused), values: &options.values, given: &[] })
}

/// Each program of `old` against its namesake, and the programs that cannot be compared.
pub(super) fn by_name<'a>(
    old: &'a Input<'a>,
    new: &'a Input<'a>,
    options: &'a Options,
) -> Result<(Vec<Plan<'a>>, Vec<Skipped>)> {
    let values = &options.values[..];
    let (originals, candidates) = (old.programs()?, new.programs()?);
    let (mut plans, mut skipped) = (Vec::new(), Vec::new());
    for &function in &originals {
        let original = Subject::new(old, function);
        let namesake = candidates.iter().find(|&&id| new.object.function_name(id) == original.name);
        let counterpart = namesake
            .or(candidates.first().filter(|_| originals.len() == 1 && candidates.len() == 1));
        let kind = old.object.program_type(function);
        let reason = match (
            counterpart,
            kind.filter(|kind| !kernel::ProgramType(kind.number()).takes_packets()),
        ) {
            (None, _) => "the new object has no program of this name".to_owned(),
            (_, Some(kind)) => format!(
                "{} programs cannot be run on packets; tracers are compared in a kernel image, while a command runs",
                kind.name()
            ),
            (Some(&counterpart), _) => {
                plans.push(Plan {
                    old: vec![original],
                    new: Subject::new(new, counterpart),
                    chain: None,
                    given: &[],
                    values,
                });
                continue;
            }
        };
        // What a tail call reaches is run through its caller, so it may have been inlined.
        let missing = counterpart.is_none()
            && new.member.program.is_none()
            && original.tail_call_targets().all(|target| target != function);
        skipped.push(Skipped { name: original.name, reason, missing });
    }
    if plans.is_empty() {
        let why = skipped.first().map_or("it has no programs".to_owned(), |first| {
            format!("{}: {}", first.name, first.reason)
        });
        return Err(Error::in_input(0)(format!("there is nothing to compare ({why})")));
    }
    Ok((plans, skipped))
}

pub(super) fn given_entries(inputs: &[Input<'_>], options: &Options) -> Result<Vec<Given>> {
    let first = inputs.len() + usize::from(options.capture.is_some());
    let read = |((map, file), position): (&(String, Vec<u8>), usize)| {
        let has_map = |Input { object, .. }: &Input| {
            object.maps().iter().any(|it| object.symbol_name(it.symbol) == map)
        };
        if !inputs[..inputs.len() - 1].iter().any(has_map) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("no original has a map called {map:?}"),
            ));
        }
        Ok(Given {
            map: map.clone(),
            entries: dump::entries(file).map_err(Error::in_input(position))?,
            position,
        })
    };
    options.dumps.iter().zip(first..).map(read).collect()
}
