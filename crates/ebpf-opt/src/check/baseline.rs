//! The file that a check compares with.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use super::Metric;
use crate::verify::{Verdict, Verification};
use crate::{Error, KernelVersion, Needs, Result, Stats};

const VERSION: u64 = 2;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The figures of one build, by object and program.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    pub(super) objects: BTreeMap<String, Programs>,
    /// By object. Version 1 has none, and so holds a build to none.
    pub(super) needs: BTreeMap<String, Needs>,
}

pub(super) type Programs = BTreeMap<String, Entry>;

// Unknown fields are refused, as a misspelled one would turn its check off.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<Objects, AllNeeds> {
    version: u64,
    objects: Objects,
    #[serde(skip_serializing_if = "Option::is_none")]
    needs: Option<AllNeeds>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    slots: u64,
    stack_depth: u64,
    maps: u64,
    tail_calls: u64,
    /// By series.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub estimates: BTreeMap<String, u64>,
    /// By series.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kernels: BTreeMap<String, KernelEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KernelEntry {
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    processed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    jit_bytes: Option<u64>,
    /// Not stored: it quotes registers and offsets, which would clutter every review.
    #[serde(skip)]
    pub reason: Option<String>,
}

impl Entry {
    pub fn figures(&self) -> [(Metric, Option<u64>); 4] {
        [
            (Metric::Slots, Some(self.slots)),
            (Metric::StackDepth, Some(self.stack_depth)),
            (Metric::Maps, Some(self.maps)),
            (Metric::TailCalls, Some(self.tail_calls)),
        ]
    }
}

impl KernelEntry {
    pub fn figures(&self) -> [(Metric, Option<u64>); 2] {
        [(Metric::Processed, self.processed), (Metric::JitBytes, self.jit_bytes)]
    }
}

#[derive(Debug, thiserror::Error)]
enum Unreadable {
    #[error("the baseline is damaged: {0}; restore it, or write it anew")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "the baseline has version {0}, and this ebpf-opt reads version {VERSION}; install a newer one"
    )]
    Version(u64),
    #[error(
        "the baseline is damaged: {0:?} is accepted on {1:?}, but lacks `processed` or `jit_bytes`; \
         restore it, or write it anew"
    )]
    Incomplete(String, String),
    #[error("the baseline is damaged: it lacks `needs`; restore it, or write it anew")]
    NoNeeds,
}

impl Baseline {
    /// One without objects.
    pub fn new() -> Baseline {
        Baseline::default()
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn parse(json: &[u8]) -> Result<Baseline> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let json = json.strip_prefix(BYTE_ORDER_MARK).unwrap_or(json);
        let parse = || match serde_json::from_slice::<Versioned>(json)?.version {
            newer if newer > VERSION => Err(Unreadable::Version(newer)),
            _ => {
                let File { version, objects, needs } = serde_json::from_slice(json)?;
                Baseline { objects, needs: Option::unwrap_or_default(needs) }.complete(version)
            }
        };
        parse().map_err(|cause| match cause {
            Unreadable::Version(_) => Error::in_input(0)(cause),
            _ => Error::in_input(0)(cause).with(crate::Remedy::UpdateBaseline),
        })
    }

    /// A figure that was lost, as in a merge, would turn its check off.
    fn complete(self, version: u64) -> std::result::Result<Baseline, Unreadable> {
        if version > 1 && self.needs.is_empty() && !self.objects.is_empty() {
            return Err(Unreadable::NoNeeds);
        }
        for (name, entry) in self.objects.values().flatten() {
            for (series, kernel) in &entry.kernels {
                let lacks_one = kernel.figures().iter().any(|(_, figure)| figure.is_none());
                if kernel.verdict == Verdict::Accepted && lacks_one {
                    return Err(Unreadable::Incomplete(name.clone(), series.clone()));
                }
            }
        }
        Ok(self)
    }

    /// The file: sorted, with one figure on each line.
    pub fn to_json(&self) -> String {
        let needs = Some(&self.needs).filter(|needs| !needs.is_empty());
        let version = if needs.is_some() { VERSION } else { 1 };
        let file = File { version, objects: &self.objects, needs };
        serde_json::to_string_pretty(&file).expect("every key is a string") + "\n"
    }

    /// Records an object under `name`, in place of any that had it.
    pub fn add(&mut self, name: impl Into<String>, stats: &Stats) {
        self.record(name.into(), stats, false);
    }

    /// As [`add`](Self::add), with the estimates. Those can change with the version of this crate.
    pub fn add_with_estimates(&mut self, name: impl Into<String>, stats: &Stats) {
        self.record(name.into(), stats, true);
    }

    /// Whether it holds any estimate.
    pub fn has_estimates(&self) -> bool {
        self.objects.values().flatten().any(|(_, entry)| !entry.estimates.is_empty())
    }

    fn record(&mut self, name: String, stats: &Stats, with_estimates: bool) {
        let is_lowered = stats.verification.iter().any(|answer| answer.low_capabilities);
        let mut programs = Programs::new();
        let mut keys = BTreeMap::<&str, Vec<String>>::new();
        for program in &stats.programs {
            // Programs without symbols, and static ones that were linked together, can share a name.
            let namesakes = keys.entry(&program.name).or_default();
            let key = match namesakes.len() {
                0 => program.name.clone(),
                earlier => format!("{}#{}", program.name, earlier + 1),
            };
            namesakes.push(key.clone());
            let estimate =
                (series_name(program.estimate.kernel, is_lowered), program.estimate.processed);
            let entry = Entry {
                slots: program.slots as u64,
                stack_depth: program.stack_depth as u64,
                maps: program.maps as u64,
                tail_calls: program.tail_calls as u64,
                estimates: with_estimates.then_some(estimate).into_iter().collect(),
                kernels: BTreeMap::new(),
            };
            programs.insert(key, entry);
        }
        for verification in &stats.verification {
            let series = series(verification);
            let mut keys: BTreeMap<_, _> =
                keys.iter().map(|(&name, keys)| (name, keys.iter())).collect();
            for program in &verification.programs {
                let key = keys.get_mut(&*program.name).and_then(Iterator::next);
                let Some(entry) = key.and_then(|key| programs.get_mut(key)) else { continue };
                let figures = KernelEntry {
                    verdict: program.verdict,
                    processed: program.cost.map(|cost| cost.processed.into()),
                    jit_bytes: program.cost.map(|cost| cost.jit_bytes.into()),
                    reason: program.failure.as_ref().map(ToString::to_string),
                };
                // Of two kernels of one series the first counts, unless it would hide a rejection.
                let recorded =
                    entry.kernels.entry(series.clone()).or_insert_with(|| figures.clone());
                if figures.verdict == Verdict::Rejected {
                    *recorded = figures;
                }
            }
        }
        match &stats.needs {
            Some(needs) => self.needs.insert(name.clone(), needs.clone()),
            None => self.needs.remove(&name),
        };
        self.objects.insert(name, programs);
    }

    /// Names for the objects at these absolute `paths` that do not depend on where the build lies:
    /// each file's name, with as many of its folders as tell it from the others, or as it has here.
    pub fn names_for(&self, paths: &[impl AsRef<Path>]) -> Vec<String> {
        let endings = |path: &Path| {
            let is_name = |part: &Component<'_>| matches!(part, Component::Normal(_));
            let parts = path.components().filter(is_name);
            let parts: Vec<_> = parts.map(|part| part.as_os_str().to_string_lossy()).collect();
            (0..parts.len()).rev().map(|first| parts[first..].join("/")).collect::<Vec<_>>()
        };
        let all: Vec<_> = paths.iter().map(|path| endings(path.as_ref())).collect();
        let mut owners = BTreeMap::<&str, usize>::new();
        for ending in std::collections::BTreeSet::from_iter(&all).into_iter().flatten() {
            *owners.entry(ending).or_default() += 1;
        }
        let name = |endings: &Vec<String>| {
            let mut own = endings.iter().filter(|ending| owners[ending.as_str()] == 1);
            let known = own.clone().rfind(|ending| self.objects.contains_key(*ending));
            known.or(own.next()).or(endings.last()).cloned().unwrap_or_default()
        };
        all.iter().map(name).collect()
    }

    /// Takes over from `earlier` the figures of kernel series that were not asked this time, so that
    /// an update on one kernel does not end the check on another.
    pub fn inherit(&mut self, earlier: &Baseline) {
        for (object, programs) in &mut self.objects {
            for (name, entry) in programs {
                let old = earlier.objects.get(object).and_then(|programs| programs.get(name));
                for (series, figures) in old.into_iter().flat_map(|old| &old.kernels) {
                    entry.kernels.entry(series.clone()).or_insert_with(|| figures.clone());
                }
                for (series, &estimate) in old.into_iter().flat_map(|old| &old.estimates) {
                    entry.estimates.entry(series.clone()).or_insert(estimate);
                }
            }
        }
    }
}

/// Figures compare only between kernels of one series, asked with the same capabilities.
fn series(verification: &Verification) -> String {
    let version = verification.kernel.parse::<KernelVersion>();
    let series =
        version.map_or_else(|_| verification.kernel.clone(), |version| version.to_string());
    series_name(series, verification.low_capabilities)
}

fn series_name(series: impl std::fmt::Display, low_capabilities: bool) -> String {
    format!("{series}{}", if low_capabilities { "-low-capabilities" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_take_only_the_folders_that_tell_objects_apart() {
        let paths = ["/ci/x86/out/a.o", "/ci/arm/out/a.o", "/ci/x86/out/b.o", "/ci/x86/out/b.o"];
        assert_eq!(Baseline::new().names_for(&paths), ["x86/out/a.o", "arm/out/a.o", "b.o", "b.o"]);
    }

    #[test]
    fn one_object_alone_finds_its_longer_name() {
        let json = br#"{"version": 1, "objects": {"x86/a.o": {}, "arm/a.o": {}}}"#;
        assert_eq!(Baseline::parse(json).unwrap().names_for(&["/elsewhere/arm/a.o"]), ["arm/a.o"]);
    }
}
