//! Which programs to run against which, and what their code says about how.

use std::collections::BTreeSet;

use ebpf_ir::helpers::{Helper, TAIL_CALL};
use ebpf_ir::{FuncId, Object, Slot};
use ebpf_opt_verify as kernel;

use super::{Member, Options, Skipped};
use crate::{Error, ErrorKind, Result, input};

/// Helpers whose answer changes between two runs on one packet. Each test run has a new socket.
const NONDETERMINISTIC: [&str; 8] = [
    "ktime_get_ns",
    "ktime_get_boot_ns",
    "ktime_get_coarse_ns",
    "ktime_get_tai_ns",
    "jiffies64",
    "timer_start",
    "get_prandom_u32",
    "get_socket_cookie",
];

/// Hash maps are no larger than the packets can fill: Cilium's take seconds to create and list.
const ENTRIES_PER_PACKET: usize = 8;
const SPARE_ENTRIES: usize = 1024;

/// An object that was read.
pub(super) struct Input<'a> {
    pub member: Member<'a>,
    pub position: usize,
    pub object: Object,
}

impl<'a> Input<'a> {
    pub(super) fn read(member: Member<'a>, position: usize) -> Result<Input<'a>> {
        Ok(Input { member, position, object: input::read(member.bytes, position)? })
    }

    /// The selected program, or all of them.
    fn programs(&self) -> Result<Vec<FuncId>> {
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
                let message = format!("choose one program with FILE:PROG; it has {names}");
                Err(Error::new(ErrorKind::Usage, message).at(self.position))
            }
        }
    }
}

/// One program of an input.
pub(super) struct Subject<'a> {
    pub input: &'a Input<'a>,
    pub name: String,
    function: FuncId,
}

impl<'a> Subject<'a> {
    fn new(input: &'a Input<'a>, function: FuncId) -> Subject<'a> {
        Subject { input, name: input.object.function_name(function).into_owned(), function }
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
    pub chain: Option<Chain>,
    values: &'a [(String, i128)],
}

impl Plan<'_> {
    pub(super) fn name(&self) -> &str {
        &self.new.name
    }

    /// What the new object calls a map or variable of the member at `position`.
    pub(super) fn new_name<'a>(&'a self, position: usize, name: &'a str) -> &'a str {
        let renamed = self.chain.as_ref().and_then(|chain| chain.renamed(position, name));
        // A rename that did not happen means that the two were joined.
        renamed.filter(|name| self.new.input.object.symbol_named(name).is_some()).unwrap_or(name)
    }

    /// How to load `subjects`, which are programs of one object, to run on so many packets.
    pub(super) fn load_options(
        &self,
        subjects: &[&Subject<'_>],
        packets: usize,
    ) -> kernel::Options {
        let Input { object, position, .. } = subjects[0].input;
        let targets =
            subjects[0].tail_call_targets().map(|id| object.function_name(id).into_owned());
        let programs = subjects.iter().map(|subject| subject.name.clone()).chain(targets);
        let capacity =
            u32::try_from(SPARE_ENTRIES + packets * ENTRIES_PER_PACKET).unwrap_or(u32::MAX);
        let mut options =
            programs.fold(kernel::Options::new().hash_capacity(capacity), kernel::Options::only);
        for (name, value) in self.values {
            let is_new = *position == self.new.input.position;
            let renames =
                (0..self.old.len()).filter(|_| is_new).map(|member| self.new_name(member, name));
            for name in
                renames.chain([name.as_str()]).filter(|name| object.symbol_named(name).is_some())
            {
                options = options.set(name, *value);
            }
        }
        options
    }

    /// The numbers that the originals compare things to, or are given.
    pub(super) fn constants(&self) -> Vec<u32> {
        let slots = self.old.iter().flat_map(Subject::slots);
        let compared =
            slots.filter(|slot| slot.raw.jump_distance().is_some()).map(|slot| slot.raw.imm as u32);
        let given = self.values.iter().map(|&(_, value)| value as u32);
        Vec::from_iter(compared.chain(given).collect::<BTreeSet<_>>())
    }

    pub(super) fn nondeterministic_helpers(&self) -> Vec<String> {
        let calls = self
            .old
            .iter()
            .flat_map(Subject::slots)
            .filter(|slot| slot.raw.calls_helper(slot.raw.imm));
        let names = calls.filter_map(|slot| Some(Helper::get(slot.raw.imm)?.name));
        let found: BTreeSet<_> = names.filter(|name| NONDETERMINISTIC.contains(name)).collect();
        found.into_iter().map(|name| format!("bpf_{name}")).collect()
    }
}

/// The comparisons to make, and the originals that have none. The last input is the new object.
pub(super) fn make<'a>(
    inputs: &'a [Input<'a>],
    options: &'a Options,
) -> Result<(Vec<Plan<'a>>, Vec<Skipped>)> {
    let usage = |message: String| Error::new(ErrorKind::Usage, message);
    let values = &options.values[..];
    let is_known = |name| inputs.iter().any(|input| input.object.symbol_named(name).is_some());
    if let Some((name, _)) = values.iter().find(|(name, _)| !is_known(name)) {
        return Err(usage(format!("no object has a variable called {name:?}")));
    }
    let only = |input| Ok(Subject::new(input, Input::only_program(input)?));
    let (old, new) = match inputs {
        [old, new] => (old, new),
        [members @ .., new] if !members.is_empty() => {
            let old = members.iter().map(only).collect::<Result<Vec<_>>>()?;
            let chain = Some(Chain::of(members, options)?);
            // Tail-call targets come along into a fused object, so it may have several programs.
            let fused = new.object.function_named("fused").filter(|_| new.member.program.is_none());
            let new = fused.map_or_else(|| only(new), |fused| Ok(Subject::new(new, fused)))?;
            return Ok((vec![Plan { old, new, chain, values }], Vec::new()));
        }
        _ => return Err(usage("there is no original to compare with".to_owned())),
    };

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
            (_, Some(kind)) => format!("{} programs cannot be run on packets", kind.name()),
            (None, _) => "the new object has no program of this name".to_owned(),
            (Some(&counterpart), _) => {
                plans.push(Plan {
                    old: vec![original],
                    new: Subject::new(new, counterpart),
                    chain: None,
                    values,
                });
                continue;
            }
        };
        skipped.push(Skipped { name: original.name, reason });
    }
    if plans.is_empty() {
        let why = skipped.first().map_or("it has no programs".to_owned(), |first| {
            format!("{}: {}", first.name, first.reason)
        });
        return Err(Error::in_input(0)(format!("there is nothing to compare ({why})")));
    }
    Ok((plans, skipped))
}

/// The rule of a chain.
pub(super) struct Chain;
impl Chain {
    fn of(_: &[Input], _: &Options) -> Result<Chain> {
        Err(Error::new(ErrorKind::Usage, "chains cannot be compared yet"))
    }
    fn renamed(&self, _: usize, _: &str) -> Option<&str> {
        None
    }
    pub fn result(&self, v: &[u32]) -> Option<u32> {
        v.last().copied()
    }
}
