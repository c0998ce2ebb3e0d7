//! Comparing tracers: both are attached in a guest, while a command runs there.
//!
//! A second copy of the original is attached too. Where the two originals differ, a difference proves nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use ebpf_ir::ProgramType;
use ebpf_opt_verify::{self as kernel, Guest, GuestCommand, Seen, Watch};
use serde::Serialize;

use super::options::Options;
use super::plan::Input;
use super::report::{Outcome, Skipped};
use super::stores::{Mismatch, compare_bytes, compare_events, describe};
use super::{gate, world};
use crate::verify::kernel_error;
use crate::{Error, ErrorKind, Result, settings};

/// The command that makes the events, and the kernel that it runs under.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workload {
    guest: Guest,
    command: Vec<OsString>,
    tools: Vec<PathBuf>,
    shared: Vec<PathBuf>,
}

impl Workload {
    /// Runs `command` as root under this x86-64 kernel image, in QEMU. Its program is a path or a name
    /// on `PATH`, and is copied into the guest with its libraries.
    ///
    /// The guest runs a copy of the current executable, whose `main` must begin with
    /// [`serve_guest`](crate::verify::serve_guest).
    pub fn new(
        image: impl Into<PathBuf>,
        command: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Workload {
        let command = command.into_iter().map(Into::into).collect();
        Workload { guest: Guest::new(image), command, tools: Vec::new(), shared: Vec::new() }
    }

    /// Brings along another program that the command runs.
    pub fn tool(mut self, program: impl Into<PathBuf>) -> Workload {
        self.tools.push(program.into());
        self
    }

    /// Copies a file or folder to the same path in the guest.
    pub fn share(mut self, path: impl Into<PathBuf>) -> Workload {
        self.shared.push(path.into());
        self
    }

    /// Boots with KVM, and not under software emulation.
    pub fn kvm(self, kvm: bool) -> Workload {
        Workload { guest: self.guest.kvm(kvm), ..self }
    }

    /// How long the guest may take. The default is five minutes.
    pub fn timeout(self, timeout: Duration) -> Workload {
        Workload { guest: self.guest.timeout(timeout), ..self }
    }
}

/// The result of [`compare_attached`](super::compare_attached).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AttachedReport {
    /// Whether the two behaved alike.
    pub outcome: Outcome,
    /// The original's programs that were attached.
    pub programs: Vec<String>,
    /// Those that were not.
    pub skipped: Vec<Skipped>,
    /// How often they ran.
    pub runs: u64,
    /// How many events the original sent.
    pub events: usize,
    /// How many entries its maps held at the end, zeros in arrays apart.
    pub entries: usize,
    /// The first difference in each buffer, map or variable.
    pub differences: Vec<StoreDifference>,
    /// The original's maps that hold neither data nor events, or that the new object lacks.
    pub not_compared: Vec<String>,
    /// The command's exit status, unless a signal ended it.
    pub command_status: Option<i32>,
    /// The end of what the command wrote.
    pub command_output: String,
}

impl AttachedReport {
    /// Whether they are the [same](Outcome::Same), and the new object lacks no program.
    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Same && !self.skipped.iter().any(|skipped| skipped.missing)
    }
}

/// What two tracers left differently.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StoreDifference {
    /// What differs, such as `event 3 of events, from byte 16`.
    pub subject: String,
    /// What the original has there.
    pub old: String,
    /// What the new object has.
    pub new: String,
    /// Whether two copies of the original differ in that buffer, map or variable too.
    pub is_nondeterministic: bool,
}

fn prepare(input: &Input<'_>, options: &Options) -> Result<(Vec<u8>, kernel::Options)> {
    let Input { object, position, .. } = input;
    let mut programs = input.programs()?;
    programs.retain(|&id| object.likely_type(id).is_some_and(ProgramType::needs_perfmon));
    if programs.is_empty() {
        return Err(Error::in_input(*position)(
            "it has no tracing program; packet programs are compared without a command",
        ));
    }
    let bytes = gate::gated(object, &programs, options.seed);
    let bytes = bytes
        .ok_or_else(|| Error::in_input(*position)("it has a program that is not understood"))?;
    let only = programs
        .iter()
        .map(|&id| object.function_name(id))
        .fold(kernel::Options::new(), kernel::Options::only);
    Ok((
        bytes,
        settings::supply(only, object, &options.values).map_err(|error| error.at(*position))?,
    ))
}

pub(super) fn run(
    old: &Input<'_>,
    new: &Input<'_>,
    workload: &Workload,
    options: &Options,
) -> Result<AttachedReport> {
    if workload.command.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "there is no command to make the events"));
    }
    let (old, new) = (prepare(old, options)?, prepare(new, options)?);
    let sides = [&old, &new, &old];
    let (command, gate) = (workload.command.clone(), gate::SECTION.to_owned());
    let watch = Watch { command, gate, options: sides.map(|side| side.1.clone()).into() };
    let bring = |command| {
        let command = workload.tools.iter().fold(command, GuestCommand::tool);
        workload.shared.iter().fold(command, GuestCommand::share)
    };
    let watched = workload
        .guest
        .watch(&watch, &sides.map(|side| &*side.0), bring)
        .map_err(|cause| kernel_error(cause, None))?;
    let loaded = watched.seen.into_iter().enumerate().map(|(side, seen)| match side {
        1 => seen.map_err(|reason| Error::new(ErrorKind::Rejected, reason).at(1)),
        _ => seen.map_err(Error::in_input(0)),
    });
    let [old, new, again] = &loaded.collect::<Result<Vec<_>>>()?[..] else {
        return Err(Error::new(ErrorKind::NoKernel, "the guest's answer is incomplete"));
    };
    if let ([], Some((name, reason))) = (&old.programs[..], old.skipped.first()) {
        return Err(Error::in_input(0)(format!(
            "no program of it could be attached; {name}: {reason}"
        )));
    }
    let (unsteady, mut not_compared) = (differences(old, again), old.other_maps.clone());
    let difference = |(store, Mismatch(subject, old, new))| StoreDifference {
        subject,
        old,
        new,
        is_nondeterministic: unsteady.contains_key(store),
    };
    let differences = Vec::from_iter(differences(old, new).into_iter().map(difference));
    not_compared
        .extend(stores(old).filter(|name| stores(new).all(|other| other != *name)).cloned());
    Ok(AttachedReport {
        outcome: match differences.iter().map(|it| it.is_nondeterministic).min() {
            None => Outcome::Same,
            Some(false) => Outcome::Different,
            Some(true) => Outcome::Nondeterministic,
        },
        programs: old.programs.clone(),
        skipped: skipped(old, new),
        runs: old
            .entries
            .get(world::SECTION)
            .and_then(|it| it.first())
            .map_or(0, |it| gate::runs(&it.1, options.seed)),
        events: old.events.values().map(|it| it.events.len()).sum(),
        entries: old.entries.iter().filter(|it| it.0 != world::SECTION).map(|it| it.1.len()).sum(),
        differences,
        not_compared,
        command_status: watched.status,
        command_output: watched.output,
    })
}

fn stores(seen: &Seen) -> impl Iterator<Item = &String> {
    seen.events.keys().chain(seen.entries.keys()).chain(seen.variables.keys())
}

fn skipped(old: &Seen, new: &Seen) -> Vec<Skipped> {
    let own = old.skipped.iter().map(|(name, reason)| Skipped {
        name: name.clone(),
        reason: reason.clone(),
        missing: false,
    });
    let lost = old.programs.iter().filter(|name| !new.programs.contains(name)).map(|name| {
        let reason = new
            .skipped
            .iter()
            .find(|it| it.0 == *name)
            .map(|it| format!("in the new object, {}", it.1));
        Skipped {
            name: name.clone(),
            reason: reason.unwrap_or("the new object lacks it".to_owned()),
            missing: true,
        }
    });
    own.chain(lost).collect()
}

/// The first difference in each buffer, map and variable that both have.
fn differences<'a>(old: &'a Seen, new: &Seen) -> BTreeMap<&'a String, Mismatch> {
    let events = old
        .events
        .iter()
        .filter_map(|(name, old)| Some((name, compare_events(name, old, new.events.get(name)?)?)));
    let variables = old.variables.iter().filter_map(|(name, old)| {
        Some((name, compare_bytes(&format!("variable {name}"), old, new.variables.get(name)?)?))
    });
    let maps = old.entries.iter().filter(|it| it.0 != world::SECTION).filter_map(|(name, old)| {
        let [old, new] = [old, new.entries.get(name)?]
            .map(|it| BTreeMap::from_iter(it.iter().map(|(key, value)| (key, value))));
        let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
        let differs = |key: &&Vec<u8>| {
            describe(&format!("map {name}"), key, old.get(key).copied(), new.get(key).copied())
        };
        Some((name, keys.into_iter().find_map(differs)?))
    });
    events.chain(variables).chain(maps).collect()
}
