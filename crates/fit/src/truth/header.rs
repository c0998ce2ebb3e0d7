//! What holds at the start of every round of a loop.
//!
//! Each location that the loop changes gets an atom. Bounds are then guessed for those atoms, and for
//! the sums that the loop tests, until one round keeps them all. A bound also holds if the loop has a
//! counter, and the sum cannot move far enough in that many rounds to pass it.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::{BlockId, RegSet};

use super::range::Range;
use super::state::State;
use super::sum::{Atom, Location, Meaning, Sum};

/// Where a bound goes that neither a test nor the number of rounds holds back.
const FAR_BOUNDS: [i64; 4] = [1 << 30, u32::MAX as i64, 1 << 59, i64::MAX];
/// A bound first grows this often by just what one round needs.
const SMALL_STEPS: u32 = 2;
/// After growing this often, a bound is given up.
const MAX_STEPS: u32 = 14;
const MAX_TESTED: usize = 24;

/// What a location holds that the loop changes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Number,
    /// The low half of a number that starts out negative.
    Wrapped,
    Pointer(Atom),
    Unknown,
    /// Stack that is no longer one value.
    Gone,
}

/// The guess for one sum.
struct Bound {
    /// Before the first round.
    first: Range,
    range: Range,
    /// The values at which the loop's tests of it turn.
    turns: BTreeSet<i64>,
    steps: u32,
    small_steps: u32,
}

/// What one round makes of a sum.
#[derive(Clone, Copy)]
struct Round {
    next: Range,
    step: Range,
}

pub(super) struct Header {
    block: BlockId,
    shapes: BTreeMap<Location, Shape>,
    has_escaped: bool,
    bounds: BTreeMap<Sum, Bound>,
    /// How often the header can run each time that the loop is entered.
    pub rounds: Option<u64>,
    /// The atoms that take the same step in each round.
    pub counters: Vec<Atom>,
}

impl Header {
    pub fn new(block: BlockId) -> Header {
        Header {
            block,
            shapes: BTreeMap::new(),
            has_escaped: false,
            bounds: BTreeMap::new(),
            rounds: None,
            counters: Vec::new(),
        }
    }

    fn atom(&self, state: &State, location: Location, shape: Shape) -> Atom {
        state.atoms.get(Meaning::Joined {
            block: self.block,
            location,
            is_number: shape != Shape::Unknown,
        })
    }

    /// The atoms of the numbers and offsets that change.
    pub fn atoms(&self, state: &State) -> Vec<Atom> {
        let numbers = self
            .shapes
            .iter()
            .filter(|it| matches!(it.1, Shape::Number | Shape::Wrapped | Shape::Pointer(_)));
        numbers.map(|(&location, &shape)| self.atom(state, location, shape)).collect()
    }

    /// A sum of the header's atoms, for the values that `state` brings there.
    fn brought(&self, sum: &Sum, state: &State) -> Sum {
        sum.replacing(|atom| match *state.atoms.meaning(atom) {
            Meaning::Joined { block, location, .. } if block == self.block => {
                match self.shapes[&location] {
                    Shape::Pointer(base) => Some(state.get(location)?.minus(base)),
                    Shape::Wrapped => state.unwrapped(state.get(location)?),
                    _ => state.get(location).cloned(),
                }
            }
            _ => None,
        })
    }

    /// Starts the guesses afresh.
    pub fn restart(&mut self, entry: &State) {
        for (location, shape) in self.shapes.clone() {
            self.reshape(location, shape, entry);
        }
        self.bounds.clear();
        for atom in self.atoms(entry) {
            self.guess(&atom.into(), entry);
            // The distance from the first value is what an outer loop needs.
            let first = self.brought(&atom.into(), entry);
            if first.as_constant().is_none() {
                self.guess(&Sum::from(atom).minus(first).key().0, entry);
            }
        }
    }

    fn guess(&mut self, key: &Sum, entry: &State) -> &mut Bound {
        let first = entry.range(&self.brought(key, entry));
        self.bounds.entry(key.clone()).or_insert(Bound {
            first,
            range: first,
            turns: BTreeSet::new(),
            steps: 0,
            small_steps: 0,
        })
    }

    /// Makes a shape stand for what `state` has in the location too.
    fn reshape(&mut self, location: Location, shape: Shape, state: &State) {
        let own = shape_of(state, location);
        let (shape, own) = match (shape, own) {
            (Shape::Wrapped, Shape::Number)
                if state.get(location).and_then(|it| state.unwrapped(it)).is_some() =>
            {
                (shape, shape)
            }
            (Shape::Wrapped, Shape::Number) => (own, own),
            _ => (shape, own),
        };
        let joined = if own == shape || shape == Shape::Gone {
            shape
        } else if own == Shape::Gone {
            own
        } else {
            Shape::Unknown
        };
        self.shapes.insert(location, joined);
    }

    /// The state at the header, as far as it is guessed.
    pub fn state(&self, entry: &State) -> State {
        let mut state = entry.clone();
        state.has_escaped |= self.has_escaped;
        for (&location, &shape) in &self.shapes {
            let atom = Sum::from(self.atom(entry, location, shape));
            let is_lost = matches!(shape, Shape::Unknown | Shape::Gone);
            state.has_escaped |=
                is_lost && entry.get(location).is_some_and(|it| entry.atoms.is_local(it));
            match shape {
                Shape::Gone if state.values().all(|it| it.0 != location) => {}
                Shape::Gone => state.put(location, None),
                Shape::Pointer(base) => state.put(location, Some(atom.plus(base))),
                _ => state.put(location, Some(atom)),
            }
        }
        self.bounds.iter().for_each(|(key, bound)| state.note(key, bound.range));
        for (&location, &shape) in self.shapes.iter().filter(|it| *it.1 == Shape::Wrapped) {
            let value = state.low(&self.atom(entry, location, shape).into(), 32, false);
            state.put(location, Some(value));
        }
        state
    }

    /// Finds the locations that a round has changed, and says whether there is news.
    pub fn find_changes(&mut self, entry: &State, latches: &[&State], live: RegSet) -> bool {
        let before = (self.shapes.clone(), self.has_escaped);
        let header = self.state(entry);
        for latch in latches {
            let regs = live.iter().map(Location::Reg).filter(|&reg| latch.get(reg).is_some());
            let parts = latch
                .values()
                .map(|it| it.0)
                .filter(|&it| matches!(it, Location::Stack(..)) && header.get(it).is_some());
            for location in header.values().map(|it| it.0).chain(regs).chain(parts) {
                match self.shapes.get(&location) {
                    Some(&shape) => self.reshape(location, shape, latch),
                    None if latch.get(location) == header.get(location) => {}
                    None if matches!(location, Location::Reg(reg) if !live.contains(reg)) => {
                        _ = self.shapes.insert(location, Shape::Gone)
                    }
                    None if entry.get(location).is_some_and(|it| {
                        entry.unwrapped(it).is_some_and(|it| entry.range(&it).min < 0)
                    }) =>
                    {
                        self.reshape(location, Shape::Wrapped, latch)
                    }
                    None => self.reshape(location, shape_of(entry, location), latch),
                }
            }
            let is_kept = |location: Location| match location {
                Location::Reg(reg) if !live.contains(reg) => true,
                _ => {
                    header.get(location).is_some()
                        && self.shapes.get(&location) != Some(&Shape::Unknown)
                }
            };
            self.has_escaped |= latch.has_escaped
                || latch
                    .values()
                    .any(|(location, value)| !is_kept(location) && latch.atoms.is_local(value));
        }
        (&self.shapes, self.has_escaped) != (&before.0, before.1)
    }

    /// Takes note of a test in the loop, whose sides are equal where `difference` is zero. Says whether it is of a new sum.
    pub fn note_test(&mut self, difference: &Sum, entry: &State) -> bool {
        let (key, sign) = difference.key();
        let is_new = !self.bounds.contains_key(&key);
        if is_new && self.bounds.len() >= MAX_TESTED + 2 * self.shapes.len() {
            return false;
        }
        let own = self.atoms(entry);
        let mut keys = vec![(key, Range::constant(difference.constant).times(-sign))];
        // A counter that is compared with a variable turns at that one's bounds.
        if let [&(atom, factor @ (1 | -1))] =
            *Vec::from_iter(difference.terms().iter().filter(|term| own.contains(&term.0)))
        {
            keys.push((
                atom.into(),
                entry.range(&difference.plus_times(&atom.into(), -factor)).times(-factor),
            ));
        }
        for (key, turn) in keys.into_iter().filter(|it| it.1.is_modest()) {
            let bound = self.guess(&key, entry);
            bound.turns.extend([turn.min, turn.max].iter().flat_map(|turn| turn - 1..=turn + 1));
        }
        is_new && self.bounds.contains_key(&difference.key().0)
    }

    fn round(&self, key: &Sum, latches: &[&State]) -> Option<Round> {
        let of_latch = |latch: &&State| {
            let next = self.brought(key, latch);
            Round { next: latch.range(&next), step: latch.range(&next.minus(key)) }
        };
        latches
            .iter()
            .map(of_latch)
            .reduce(|a, b| Round { next: a.next.hull(b.next), step: a.step.hull(b.step) })
    }

    /// Widens the bounds that a round does not keep, and says whether there were any.
    pub fn widen(&mut self, latches: &[&State]) -> bool {
        let rounds = Vec::from_iter(self.bounds.keys().filter_map(|key| self.round(key, latches)));
        let counts =
            self.bounds.values().zip(&rounds).filter_map(|(bound, round)| bound.count(*round));
        self.rounds = if latches.is_empty() { Some(1) } else { counts.min() };
        let counters = self
            .bounds
            .keys()
            .zip(&rounds)
            .filter(|it| it.1.is_monotone() && it.1.step.stride == 0);
        self.counters = counters.filter_map(|it| it.0.as_atom()).collect();
        let count = self.rounds;
        let mut broken = Vec::from_iter(
            self.bounds
                .values_mut()
                .zip(rounds)
                .filter(|(bound, round)| !bound.is_kept(*round, count)),
        );
        // Other sums wait while a counter is looked for.
        let awaits_counter = count.is_none() && broken.iter().any(|it| it.1.is_monotone());
        let awaits_turn =
            count.is_none() && broken.iter().any(|(bound, round)| bound.turn(*round).is_some());
        for (bound, round) in &mut broken {
            let waits = awaits_turn || awaits_counter && !round.is_monotone();
            bound.widen(*round, count, waits);
        }
        !broken.is_empty()
    }

    /// Takes back what widening gave away, and says whether there was any.
    pub fn narrow(&mut self, latches: &[&State]) -> bool {
        let rounds = Vec::from_iter(self.bounds.keys().filter_map(|key| self.round(key, latches)));
        let mut has_changed = false;
        for (bound, round) in self.bounds.values_mut().zip(rounds) {
            let others = [Some(bound.first.hull(round.next)), bound.reach(round, self.rounds)];
            let range = others
                .into_iter()
                .flatten()
                .fold(bound.range, |range, other| range.meet(other).unwrap_or(range));
            has_changed |= std::mem::replace(&mut bound.range, range) != range;
        }
        has_changed
    }
}

fn shape_of(state: &State, location: Location) -> Shape {
    match state.get(location) {
        None if matches!(location, Location::Stack(..)) => Shape::Gone,
        Some(value) if state.atoms.is_number(value) => Shape::Number,
        Some(value)
            if let Some((base, offset)) = state.atoms.split_any(value)
                && state.atoms.is_number(&offset) =>
        {
            Shape::Pointer(base)
        }
        _ => Shape::Unknown,
    }
}

impl Round {
    fn is_monotone(self) -> bool {
        self.step.is_modest() && (self.step.min > 0 || self.step.max < 0)
    }
}

impl Bound {
    /// The rounds that there can be, if this is a counter whose bounds every round keeps.
    fn count(&self, round: Round) -> Option<u64> {
        let range = self.first.hull(round.next);
        let least_step = round.step.min.unsigned_abs().min(round.step.max.unsigned_abs());
        (round.is_monotone()
            && range.is_modest()
            && self.range.is_modest()
            && self.range.contains(round.next))
        .then(|| range.min.abs_diff(range.max) / least_step + 1)
    }

    /// Where the sum can get to in so many rounds.
    fn reach(&self, round: Round, rounds: Option<u64>) -> Option<Range> {
        let far = round.step.hull(Range::constant(0)).times((rounds? - 1).try_into().ok()?);
        let reach = self.first.plus(Range::between(far.min, far.max));
        (round.step.is_modest() && reach.is_modest()).then_some(reach)
    }

    fn is_kept(&self, round: Round, rounds: Option<u64>) -> bool {
        let (range, next) = (self.range, round.next);
        let reach = self.reach(round, rounds).unwrap_or(Range::ANY);
        range.hull(next).stride == range.stride
            && next.min.max(reach.min) >= range.min
            && next.max.min(reach.max) <= range.max
    }

    /// The bounds up to the nearest values at which a test turns, if there are such wherever the sum has grown.
    fn turn(&self, round: Round) -> Option<Range> {
        let grown = self.range.hull(round.next);
        let min = if grown.min < self.range.min {
            *self.turns.range(..=grown.min).next_back()?
        } else {
            grown.min
        };
        let max = if grown.max > self.range.max {
            *self.turns.range(grown.max..).next()?
        } else {
            grown.max
        };
        grown.respaced(min, max).filter(|_| self.steps < MAX_STEPS / 2)
    }

    fn widen(&mut self, round: Round, rounds: Option<u64>, waits: bool) {
        let grown = self.range.hull(round.next);
        let (falls, rises) = (grown.min < self.range.min, grown.max > self.range.max);
        let reach = self.reach(round, rounds).and_then(|it| {
            let it = it.hull(grown);
            grown.respaced(
                if falls { it.min } else { grown.min },
                if rises { it.max } else { grown.max },
            )
        });
        self.range = match self.turn(round) {
            _ if self.steps >= MAX_STEPS => Range::ANY,
            Some(turn) => reach.and_then(|reach| reach.meet(turn)).unwrap_or(turn),
            None if waits => return self.range = grown,
            None if let Some(reach) = reach => reach,
            None if self.small_steps < SMALL_STEPS => {
                self.small_steps += 1;
                grown
            }
            None => {
                let far = |bound: i64| {
                    FAR_BOUNDS.into_iter().find(|&far| far >= bound).unwrap_or(i64::MAX)
                };
                let min = if !falls {
                    grown.min
                } else if grown.min >= 0 {
                    0
                } else {
                    !far(!grown.min)
                };
                let max = if rises { far(grown.max) } else { grown.max };
                grown.respaced(min, max).unwrap_or(Range::ANY)
            }
        };
        self.steps += 1;
    }
}
