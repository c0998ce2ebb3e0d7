//! Running both sides packet by packet, until something tells them apart.

use std::collections::BTreeMap;

use super::fill::{Fields, Filling};
use super::plan::Plan;
use super::report::hex;
use super::session::{Effect, Session};
use super::{Comparison, Difference, Outcome};
use crate::{Error, Result};

/// Each packet is run once in each round.
const ROUNDS: [Option<Filling>; 4] =
    [None, Some(Filling::Flags), Some(Filling::Small), Some(Filling::Random)];
/// A map is compared after each packet while it is small, and then as often as this allows.
const ENTRIES_READ_PER_RUN: usize = 4;
const BYTES_PER_ENTRY: usize = 1024;
/// How many bytes of a differing value are shown.
const SHOWN_BYTES: usize = 16;

/// What differs, and its old and new value.
struct Mismatch(String, String, String);

struct Lockstep<'a> {
    session: Session<'a>,
    packets: &'a [Vec<u8>],
    fields: &'a Fields,
    seed: u64,
    /// How many runs have been tried, over all rounds.
    steps: usize,
    verdicts: BTreeMap<i32, usize>,
    refused: usize,
}

pub(super) fn run(plan: &Plan<'_>, packets: &[Vec<u8>], seed: u64) -> Result<Comparison> {
    let fields = &Fields::of(packets);
    let start = || {
        let session = Session::load(plan, packets.len())?;
        Ok(Lockstep {
            session,
            packets,
            fields,
            seed,
            steps: 0,
            verdicts: BTreeMap::new(),
            refused: 0,
        })
    };
    let mut lockstep = start()?;
    // For each map and variable, the last step at which it agreed and the next at which to look.
    let mut schedule = vec![(0, 1); lockstep.session.stores()];
    let mut found = None;
    while found.is_none() && lockstep.steps < packets.len() * ROUNDS.len() {
        let mismatch = lockstep.step();
        let now = lockstep.steps;
        found = mismatch.map(|mismatch| (now, mismatch));
        for (store, (agreed, next_look)) in schedule.iter_mut().enumerate() {
            // Filling would cover up what a round left behind. And a wrong verdict may only follow
            // from an earlier wrong update.
            if now < *next_look && now % packets.len() != 0 && found.is_none() {
                continue;
            }
            match lockstep.compare_store(store)? {
                (Some(mismatch), _) => {
                    let earliest = bisect(&start, store, *agreed, (now, mismatch))?;
                    found = found.filter(|(steps, _)| *steps <= earliest.0).or(Some(earliest));
                }
                (None, entries) => {
                    (*agreed, *next_look) = (now, now + entries / ENTRIES_READ_PER_RUN)
                }
            }
        }
    }
    if lockstep.verdicts.is_empty() {
        return Err(Error::in_input(0)("the kernel would not run it on any of the packets"));
    }

    let nondeterministic_helpers = plan.nondeterministic_helpers();
    Ok(Comparison {
        name: plan.name().to_owned(),
        outcome: match found {
            None => Outcome::Same,
            Some(_) if nondeterministic_helpers.is_empty() => Outcome::Different,
            Some(_) => Outcome::Nondeterministic,
        },
        runs: lockstep.verdicts.values().sum(),
        refused_packets: lockstep.refused,
        verdicts: lockstep.verdicts,
        difference: found.map(|(steps, Mismatch(subject, old, new))| {
            let index = (steps - 1) % packets.len();
            Difference {
                number: index + 1,
                packet: packets[index].clone(),
                maps_filled: steps > packets.len(),
                subject,
                old,
                new,
            }
        }),
        nondeterministic_helpers,
        not_compared: lockstep.session.not_compared,
        time: None,
    })
}

/// Narrows down, on fresh loads, after which step a map or variable stops agreeing.
fn bisect<'a>(
    start: &dyn Fn() -> Result<Lockstep<'a>>,
    store: usize,
    mut agreed: usize,
    mut differed: (usize, Mismatch),
) -> Result<(usize, Mismatch)> {
    while differed.0 - agreed > 1 {
        let middle = agreed.midpoint(differed.0);
        let mut replay = start()?;
        while replay.steps < middle {
            replay.step();
        }
        match replay.compare_store(store)?.0 {
            Some(mismatch) => differed = (middle, mismatch),
            None => agreed = middle,
        }
    }
    Ok(differed)
}

impl Lockstep<'_> {
    fn step(&mut self) -> Option<Mismatch> {
        let (round, index) = (self.steps / self.packets.len(), self.steps % self.packets.len());
        if let (Some(filling), 0) = (ROUNDS[round], index) {
            self.session.fill(self.fields, filling, self.seed);
        }
        self.steps += 1;
        let packet = &self.packets[index];
        let (old, new) = (self.session.run_old(packet), self.session.run_new(packet));
        let Ok(old) = old else {
            self.refused += usize::from(round == 0);
            return None;
        };
        *self.verdicts.entry(old.verdict as i32).or_default() += 1;
        match new {
            Ok(new) => compare_effects(&old, &new),
            Err(error) => {
                Some(Mismatch("the run".to_owned(), "succeeds".to_owned(), error.to_string()))
            }
        }
    }

    /// The first entry that differs, and how much had to be read.
    fn compare_store(&self, store: usize) -> Result<(Option<Mismatch>, usize)> {
        let (subject, old, new) = self.session.contents(store)?;
        let read = old.values().map(|value| 1 + value.len() / BYTES_PER_ENTRY).sum();
        let Some(key) = old.keys().chain(new.keys()).find(|&key| old.get(key) != new.get(key))
        else {
            return Ok((None, read));
        };
        let subject = if key.is_empty() { subject } else { format!("{subject}, key {}", hex(key)) };
        let mismatch = match (old.get(key), new.get(key)) {
            (Some(old), Some(new)) => compare_bytes(&subject, old, new),
            (old, new) => {
                let state = |value: Option<_>| value.map_or("absent", |_| "present").to_owned();
                Some(Mismatch(subject, state(old), state(new)))
            }
        };
        Ok((mismatch, read))
    }
}

fn compare_effects(old: &Effect, new: &Effect) -> Option<Mismatch> {
    let verdict = |effect: &Effect| (effect.verdict as i32).to_string();
    (old.verdict != new.verdict)
        .then(|| Mismatch("the verdict".to_owned(), verdict(old), verdict(new)))
        .or_else(|| compare_bytes("the packet", &old.packet, &new.packet))
        .or_else(|| compare_bytes("the context", &old.context, &new.context))
}

fn compare_bytes(subject: &str, old: &[u8], new: &[u8]) -> Option<Mismatch> {
    if old.len() != new.len() {
        return Some(Mismatch(
            format!("the length of {subject}"),
            old.len().to_string(),
            new.len().to_string(),
        ));
    }
    let start = old.iter().zip(new).position(|(old, new)| old != new)?;
    let shown = |bytes: &[u8]| hex(&bytes[start..bytes.len().min(start + SHOWN_BYTES)]);
    Some(Mismatch(format!("{subject}, from byte {start}"), shown(old), shown(new)))
}
