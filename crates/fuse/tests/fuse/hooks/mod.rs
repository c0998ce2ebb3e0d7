//! Fused programs against the kernel's own chains.
//!
//! The members of `fixtures/chains` follow a script in a map, and leave a trace there. Each test
//! attaches them, plays every script, and does the same with the fused program in their place.

mod cgroup;
mod network;
mod tracing;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Stdio};

use ebpf_opt::fuse::Hook;
use ebpf_opt_verify::{Loaded, Map, Options, Program, isolated, load, testing};

use crate::support::{chain_of, fixture};

const KEY: [u8; 4] = [0; 4];

/// Three members, `NAME_0` to `NAME_2`, and what they may be told to do.
#[derive(Clone, Copy)]
struct Case {
    file: &'static str,
    name: &'static str,
    hook: Option<Hook>,
    verdicts: &'static [i32],
    actions: &'static [i32],
    /// How many different things the scripts make user space see.
    outcomes: usize,
}

/// What one script led to.
#[derive(Debug, PartialEq)]
struct Observation {
    script: Vec<i32>,
    seen: Vec<i32>,
    /// A digit for each run of a member.
    trace: String,
    outcome: String,
}

/// A loaded chain, or the one program that stands for it.
struct Subject<'a> {
    loaded: &'a Loaded,
    programs: Vec<&'a Program>,
    case: Case,
}

impl Subject<'_> {
    fn play<T: Debug>(&self, trigger: impl FnMut() -> T) -> Vec<Observation> {
        self.case.play(self.loaded.map("script").unwrap(), trigger)
    }
}

fn triples(values: &[i32]) -> impl Iterator<Item = [i32; 3]> {
    let n = values.len();
    (0..n * n * n).map(move |index| [index / n / n, index / n % n, index % n].map(|at| values[at]))
}

impl Case {
    fn new(file: &'static str, name: &'static str) -> Case {
        Case { file, name, hook: None, verdicts: &[0, 1], actions: &[0], outcomes: 2 }
    }

    fn members(&self) -> [String; 3] {
        [0, 1, 2].map(|position| format!("{}_{position}", self.name))
    }

    fn play<T: Debug>(&self, map: &Map, mut trigger: impl FnMut() -> T) -> Vec<Observation> {
        let scripts = triples(self.verdicts)
            .flat_map(|verdicts| triples(self.actions).map(move |actions| [verdicts, actions]));
        let observe = |script: [[i32; 3]; 2]| {
            let words = script.as_flattened().iter().chain(&[0; 4]);
            map.update(&KEY, &Vec::from_iter(words.flat_map(|word| word.to_ne_bytes()))).unwrap();
            let outcome = format!("{:?}", trigger());
            let value = map.lookup(&KEY).unwrap().unwrap();
            let words = Vec::from_iter(value.as_chunks().0.iter().map(|&w| i32::from_ne_bytes(w)));
            let (script, seen) = (words[..6].to_vec(), words[6..9].to_vec());
            Observation { script, seen, trace: format!("{:x}", words[9]), outcome }
        };
        scripts.map(observe).collect()
    }

    /// `run` attaches a subject's programs so that they run in order, and plays the scripts. It is
    /// called in a new network namespace.
    fn check(self, run: impl Fn(&Subject) -> Vec<Observation> + Sync) {
        let (bytes, members) = (fixture(self.file), self.members());
        let chain = self.hook.into_iter().fold(chain_of(&bytes, &members), |c, hook| c.hook(hook));
        let fused = chain.fuse(&ebpf_opt::Options::new()).unwrap().bytes;
        let observe = |bytes: &[u8], names: &[String]| {
            let loaded = load(bytes, &names.iter().fold(Options::new(), Options::only)).unwrap();
            let programs = names.iter().map(|name| loaded.program(name).unwrap()).collect();
            isolated(|| run(&Subject { loaded: &loaded, programs, case: self })).unwrap()
        };
        let expected = observe(&bytes, &members);
        self.compare(&expected, &observe(&fused, &["fused".to_owned()]));
        // A guest is too slow to play all scripts a third time.
        if !testing::in_guest() {
            let fused =
                chain.counters(true).switches(true).fuse(&ebpf_opt::Options::new()).unwrap();
            self.compare(&expected, &observe(&fused.bytes, &["fused".to_owned()]));
        }
    }

    fn compare(&self, chain: &[Observation], fused: &[Observation]) {
        let name = self.name;
        assert_eq!(chain.len(), fused.len());
        chain.iter().zip(fused).for_each(|(chain, fused)| assert_eq!(chain, fused, "{name}"));
        for member in ['1', '2', '3'] {
            assert!(
                fused.iter().any(|run| run.trace.contains(member)),
                "{name}: {member} never ran"
            );
        }
        let outcomes = BTreeSet::from_iter(fused.iter().map(|run| &run.outcome));
        assert_eq!(outcomes.len(), self.outcomes, "{name}: {outcomes:?}");
    }
}

/// Runs lines of `ip` in this thread's network namespace.
fn ip(lines: &str) {
    let mut child = Command::new("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{lines}").unwrap();
    assert!(child.wait().unwrap().success(), "{lines}");
}

fn errno<T>(result: std::io::Result<T>) -> Result<T, Option<i32>> {
    result.map_err(|error| error.raw_os_error())
}
