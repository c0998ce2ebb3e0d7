//! Running both sides packet by packet, until something tells them apart.

use std::collections::BTreeMap;

use super::fill::{Fields, Filling};
use super::plan::{Code, Plan};
use super::session::{Effect, Session};
use super::stores::{Mismatch, compare_bytes};
use super::world::{TIMER_START, World};
use super::{Comparison, Difference, Options, Outcome, Stage};
use crate::{Error, Result};

/// Each packet is run once in each round.
const ROUNDS: [Option<Filling>; 4] =
    [None, Some(Filling::Flags), Some(Filling::Small), Some(Filling::Random)];
/// A map is compared after each packet while it is small, and then as often as this allows.
const ENTRIES_READ_PER_RUN: usize = 4;

/// What stays the same from one load to the next, so that each replays the first.
struct Script<'a> {
    plan: &'a Plan<'a>,
    code: Code,
    packets: &'a [Vec<u8>],
    fields: Fields,
    options: &'a Options,
}

/// One load of both sides, and how far it has come.
struct Lockstep<'a> {
    script: &'a Script<'a>,
    session: Session<'a>,
    world: World,
    /// How many runs have been tried, over all rounds.
    steps: usize,
    verdicts: BTreeMap<i32, usize>,
    refused: usize,
}

/// A difference, and the step after which it shows.
type Found = (usize, Mismatch);

pub(super) fn run(plan: &Plan<'_>, packets: &[Vec<u8>], options: &Options) -> Result<Comparison> {
    options.tell(plan.name(), Stage::Running, 0, packets.len() * ROUNDS.len());
    // Whether an object loads is judged by the object as it is.
    let mut session = Session::load(plan, packets.len(), Code::AsGiven)?;
    let mut code = Code::AsGiven;
    if plan.needs_stubs()
        && let Ok(stubbed) = Session::load(plan, packets.len(), Code::WithStubs)
    {
        (session, code) = (stubbed, Code::WithStubs);
    }
    let script = Script { plan, code, packets, fields: Fields::of(packets), options };
    let mut lockstep = script.begin(session);
    let found = lockstep.search()?;
    if lockstep.verdicts.is_empty() {
        return Err(Error::in_input(0)("the kernel would not run it on any of the packets"));
    }

    let Lockstep { session, verdicts, refused, .. } = lockstep;
    let (helpers, mut not_compared) = (plan.varying_helpers(), session.into_not_compared());
    if helpers.contains(TIMER_START) {
        not_compared.push("timers".to_owned());
    }
    Ok(Comparison {
        name: plan.name().to_owned(),
        outcome: match found {
            None => Outcome::Same,
            Some((steps, _)) if script.original_repeats_itself(steps)? => Outcome::Different,
            Some(_) => Outcome::Nondeterministic,
        },
        runs: verdicts.values().sum(),
        refused_packets: refused,
        verdicts,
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
        nondeterministic_helpers: helpers.iter().map(|name| format!("bpf_{name}")).collect(),
        not_compared,
        time: None,
    })
}

impl<'a> Script<'a> {
    fn begin(&'a self, session: Session<'a>) -> Lockstep<'a> {
        let world = World::new(self.options.seed);
        Lockstep { script: self, session, world, steps: 0, verdicts: BTreeMap::new(), refused: 0 }
    }

    fn replay(&'a self) -> Result<Lockstep<'a>> {
        Ok(self.begin(Session::load(self.plan, self.packets.len(), self.code)?))
    }

    /// Narrows down, on fresh loads, after which step a map or variable stops agreeing.
    fn bisect(&'a self, store: usize, mut agreed: usize, mut differed: Found) -> Result<Found> {
        let replays_left = |gap: usize| gap.next_power_of_two().ilog2() as usize;
        let total = replays_left(differed.0 - agreed);
        while differed.0 - agreed > 1 {
            let done = total - replays_left(differed.0 - agreed);
            self.options.tell(self.plan.name(), Stage::Locating, done, total);
            let middle = agreed.midpoint(differed.0);
            let mut replay = self.replay()?;
            while replay.steps < middle {
                replay.step()?;
            }
            match replay.session.compare_store(store)?.0 {
                Some(mismatch) => differed = (middle, mismatch),
                None => agreed = middle,
            }
        }
        Ok(differed)
    }

    /// Whether two fresh loads of the original agree for so many steps. If they do not, it reads
    /// something that is not held still, and a difference proves nothing.
    fn original_repeats_itself(&'a self, steps: usize) -> Result<bool> {
        let (mut first, mut second) = (self.replay()?, self.replay()?);
        for _ in 0..steps {
            let (packet, _) = (first.prepare()?, second.prepare()?);
            if let (Ok(one), Ok(other)) =
                (first.session.run_old(packet), second.session.run_old(packet))
                && compare_effects(&one, &other)
                    .or(first.session.compare_events(Some(&second.session))?)
                    .is_some()
            {
                return Ok(false);
            }
        }
        first.session.originals_agree(&second.session)
    }
}

impl<'a> Lockstep<'a> {
    /// Runs every round, or up to the first difference.
    fn search(&mut self) -> Result<Option<Found>> {
        let script = self.script;
        let total = script.packets.len() * ROUNDS.len();
        // For each map and variable, the last step at which it agreed and the next at which to look.
        let mut schedule = vec![(0, 1); self.session.stores()];
        let mut found = None;
        while found.is_none() && self.steps < total {
            let mismatch = self.step()?;
            let now = self.steps;
            script.options.tell(script.plan.name(), Stage::Running, now, total);
            found = mismatch.map(|mismatch| (now, mismatch));
            for (store, (agreed, next_look)) in schedule.iter_mut().enumerate() {
                // Filling would cover up what a round left behind. And a wrong verdict may only
                // follow from an earlier wrong update.
                if now < *next_look && !now.is_multiple_of(script.packets.len()) && found.is_none()
                {
                    continue;
                }
                match self.session.compare_store(store)? {
                    (Some(mismatch), _) => {
                        let earliest = script.bisect(store, *agreed, (now, mismatch))?;
                        found = found.filter(|(steps, _)| *steps <= earliest.0).or(Some(earliest));
                    }
                    (None, entries) => {
                        (*agreed, *next_look) = (now, now + entries / ENTRIES_READ_PER_RUN)
                    }
                }
            }
        }
        Ok(found)
    }

    /// Sets the scene for the next step, and gives its packet.
    fn prepare(&mut self) -> Result<&'a [u8]> {
        let Script { packets, fields, options, code, .. } = self.script;
        let (round, index) = (self.steps / packets.len(), self.steps % packets.len());
        if let (Some(filling), 0) = (ROUNDS[round], index) {
            self.session.fill(fields, filling, options.seed);
        }
        if *code == Code::WithStubs {
            self.session.set_world(&self.world.advance())?;
        }
        self.steps += 1;
        Ok(&packets[index])
    }

    fn step(&mut self) -> Result<Option<Mismatch>> {
        let packet = self.prepare()?;
        let (old, new) = (self.session.run_old(packet), self.session.run_new(packet));
        let events = self.session.compare_events(None)?;
        let Ok(old) = old else {
            self.refused += usize::from(self.steps <= self.script.packets.len());
            return Ok(None);
        };
        *self.verdicts.entry(old.verdict as i32).or_default() += 1;
        Ok(match new {
            Ok(new) => compare_effects(&old, &new).or(events),
            Err(error) => {
                Some(Mismatch("the run".to_owned(), "succeeds".to_owned(), error.to_string()))
            }
        })
    }
}

fn compare_effects(old: &Effect, new: &Effect) -> Option<Mismatch> {
    let verdict = |effect: &Effect| (effect.verdict as i32).to_string();
    (old.verdict != new.verdict)
        .then(|| Mismatch("the verdict".to_owned(), verdict(old), verdict(new)))
        .or_else(|| compare_bytes("the packet", &old.packet, &new.packet))
        .or_else(|| compare_bytes("the context", &old.context, &new.context))
}
