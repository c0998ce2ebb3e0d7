//! Where the verifier's work goes: by function, loop and source line.
//!
//! The figures are estimates from a model of the verifier, which needs no kernel and no privilege. With
//! a [`Verifier`], the counts are those of a real log.
//!
//! ```
//! use ebpf_opt::profile::Profiler;
//!
//! # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/xdp_ports.o"))?;
//! let profile = Profiler::new().program("port_filter").profile(&object)?;
//! let program = &profile.programs[0];
//! assert!(program.estimated && program.rejection.is_none());
//! assert_eq!(program.lines.iter().map(|line| line.processed).sum::<u64>(), program.processed);
//! assert!(profile.flame_graph().contains("port_filter"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod annotated;
mod flame_graph;
mod loops;
mod report;
mod tally;

use ebpf_ir::setting::Setting;
use ebpf_ir::{FuncId, Object};
use ebpf_opt_walk::{Conditions, Count, Site};

pub use self::report::{
    Frame, FunctionWork, InstructionWork, LineWork, LoopWork, Profile, ProgramProfile, Split,
};
use crate::calls;
use crate::estimate::{Location, Model, Rejection};
use crate::verify::{ProgramVerdict, Question, Verdict, Verification, Verifier};
use crate::{Error, ErrorKind, KernelVersion, Result, Value, input, settings};

/// The most slots that are profiled at once, each function counted for every program that calls it.
const MAX_SLOTS: usize = 4 << 20;

/// What to profile, and how it is loaded.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Profiler {
    kernel: Option<KernelVersion>,
    program: Option<String>,
    low_capabilities: bool,
    values: Vec<Setting>,
    verifier: Option<Verifier>,
}

impl Profiler {
    /// Estimates every program, as root loads it on Linux 6.1.
    pub fn new() -> Profiler {
        Profiler::default()
    }

    /// The series to estimate for. The default is 6.1, or that of the kernel that is asked.
    pub fn kernel(self, kernel: KernelVersion) -> Profiler {
        Profiler { kernel: Some(kernel), ..self }
    }

    /// Profiles only this program.
    pub fn program(self, name: impl Into<String>) -> Profiler {
        Profiler { program: Some(name.into()), ..self }
    }

    /// Loads with only `CAP_BPF` and `CAP_NET_ADMIN`, which makes the verifier stricter.
    pub fn low_capabilities(self, low_capabilities: bool) -> Profiler {
        Profiler { low_capabilities, ..self }
    }

    /// Gives a global variable, or an element or field of one, its load-time [`Value`].
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<Value>) -> Profiler {
        self.values.push(settings::new(variable, value));
        self
    }

    /// Takes the counts from the logs of the `verifier`'s kernels, with a profile for each.
    pub fn verify(self, verifier: Verifier) -> Profiler {
        Profiler { verifier: Some(verifier), ..self }
    }

    /// Profiles an ELF object. A rejected program is profiled up to its rejection, and is no error.
    pub fn profile(&self, bytes: &[u8]) -> Result<Profile> {
        let object = input::read(bytes, 0)?;
        let load = self.verifier.clone().unwrap_or_default().assuming(&self.values);
        let low_capabilities = self.low_capabilities || load.has_low_capabilities();
        let load = load.low_capabilities(low_capabilities);
        settings::check_names(std::iter::once(&object), load.values())?;
        let programs = self.selection(&object).map_err(|error| error.at(0))?;
        let model = load.model(&object).map_err(|error| error.at(0))?;

        let mut profiles = Vec::new();
        if self.verifier.is_none() {
            profiles = estimates(&model, &programs, self.kernel.unwrap_or_default(), None);
        } else {
            let only = Vec::from_iter(self.program.clone());
            let question =
                Question { only: &only, counts_visits: true, ..Question::about(bytes, 0) };
            for answer in load.ask(&[question], None)?.remove(0) {
                let kernel = self.kernel.or(answer.kernel.parse().ok()).unwrap_or_default();
                profiles.extend(estimates(&model, &programs, kernel, Some(&answer)));
            }
        }
        Ok(Profile {
            programs: profiles,
            unread_variables: settings::unread(&object, load.values()),
        })
    }

    fn selection(&self, object: &Object) -> Result<Vec<FuncId>> {
        let mut programs = calls::programs(object)?;
        if let Some(name) = &self.program {
            programs.retain(|program| object.function_name(program.id) == **name);
            if programs.is_empty() {
                let known = input::list(object.programs().map(|id| object.function_name(id)));
                let message = format!("no program is called {name:?}; it has {known}");
                return Err(Error::new(ErrorKind::Usage, message));
            }
        }
        if programs.iter().map(|program| program.slots).sum::<usize>() > MAX_SLOTS {
            let message = format!(
                "more than {MAX_SLOTS} slots in the programs to profile, which is the limit; name one"
            );
            return Err(Error::new(ErrorKind::Input, message));
        }
        Ok(programs.iter().map(|program| program.id).collect())
    }
}

/// Walks each program as `kernel` would. The counts of `answer`, where it has any, replace the walk's.
fn estimates(
    model: &Model<'_>,
    programs: &[FuncId],
    kernel: KernelVersion,
    answer: Option<&Verification>,
) -> Vec<ProgramProfile> {
    let object = model.object;
    let walks = model.walk_all(programs, Conditions { profiles: true, ..model.conditions(kernel) });
    let mut profiles = Vec::new();
    for (&id, mut walk) in programs.iter().zip(walks) {
        let (name, estimate) = (object.function_name(id), model.estimate(&walk, kernel));
        let recorded = walk.profile.take().unwrap_or_default();
        let verdict = answer.and_then(|answer| answer.programs.iter().find(|it| it.name == name));
        let measured = answer.zip(verdict.filter(|it| it.verdict != Verdict::Unverifiable));
        let counts = measured.map_or(recorded.counts, |(_, verdict)| logged(object, id, verdict));
        let mut profile = ProgramProfile {
            name: name.into_owned(),
            kernel: kernel.to_string(),
            estimated: true,
            processed: estimate.processed,
            is_partial: estimate.is_partial,
            rejection: estimate.rejection,
            splits: recorded.splits.iter().map(|split| tally::split(object, split)).collect(),
            deepest_chain: tally::frames(object, &walk.deepest_chain),
            ..tally::work(object, id, &counts)
        };
        if let Some((answer, verdict)) = measured {
            let counted: u64 = counts.iter().map(|count| count.processed).sum();
            (profile.kernel, profile.estimated) = (answer.kernel.clone(), false);
            profile.processed = verdict.work.processed.into();
            // The instruction at which a verifier gives up may be counted, and not logged.
            profile.is_partial = counted + 1 < profile.processed;
            profile.rejection = verdict.failure.as_ref().map(|failure| Rejection {
                reason: failure.reason.clone(),
                at: (verdict.work.stopped_at)
                    .and_then(|index| sites(object, id).get(index as usize).copied())
                    .map(|site| Location::of(object, site)),
            });
        } else if let Some(answer) = answer {
            let failure = verdict.and_then(|verdict| verdict.failure.as_ref());
            let reason = failure.map_or("libbpf does not see it as a program", |it| &it.reason);
            profile.unmeasured = Some(format!("Linux {} cannot judge it: {reason}", answer.kernel));
        }
        profiles.push(profile);
    }
    profiles
}

/// What the kernel calls instruction 0, 1 and so on.
fn sites(object: &Object, program: FuncId) -> Vec<Site> {
    let of_function = |function: FuncId| {
        (0..object.functions[function].code.slots.len()).map(move |slot| Site { function, slot })
    };
    object.linked_functions(program).into_iter().flat_map(of_function).collect()
}

fn logged(object: &Object, program: FuncId, verdict: &ProgramVerdict) -> Vec<Count> {
    let sites = sites(object, program);
    let site = |index: &u32| sites.get(*index as usize).copied();
    let mut counts = Vec::new();
    for (calls, visits) in &verdict.work.visits {
        let calls = Vec::from_iter(calls.iter().filter_map(site));
        counts.extend(visits.iter().filter_map(|(index, times)| {
            Some(Count { calls: calls.clone(), site: site(index)?, processed: (*times).into() })
        }));
    }
    counts
}
