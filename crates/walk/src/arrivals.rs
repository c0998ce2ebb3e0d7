//! What the paths that come to a place have in each register and stack word, and in what they differ.

use std::collections::BTreeMap;

use ebpf_ir::{Reg, RegSet, Size};
use rustc_hash::FxHashMap as HashMap;

use crate::program::Program;
use crate::site::Site;
use crate::state::{Entry, Holder, MAX_FRAMES, StackWord, State};
use crate::value::{Kind, Pc, Value};

/// What one register or stack word held on all paths.
#[derive(Clone, Copy, Debug)]
pub struct Sightings {
    first: Value,
    /// Which bytes were written, zero and spilled on the first path.
    bytes: (u8, u8, u8),
    /// Whether the paths differ in more than the bounds of a number.
    pub has_several_forms: bool,
    /// Whether they differ at all, or agree on more than one number.
    pub varies: bool,
    /// Whether any had a pointer there.
    pub may_point: bool,
    /// Whether any had an iterator, a dynptr or a resource there.
    pub is_kernels: bool,
    /// Whether the verifier knew it to equal a stack word, or to be the sum of a number that it knows.
    pub is_linked: bool,
    /// The registers that the verifier knew it to equal.
    pub equal_to: RegSet,
}

impl Sightings {
    fn of(value: &Value, bytes: (u8, u8, u8)) -> Sightings {
        Sightings {
            first: *value,
            bytes,
            has_several_forms: false,
            varies: value.is_scalar() && value.as_constant().is_none(),
            may_point: value.may_point || !matches!(value.kind, Kind::Unset | Kind::Scalar),
            is_kernels: value.resource != 0
                || matches!(value.kind, Kind::Iterator(_) | Kind::Dynptr),
            is_linked: value.is_sum,
            equal_to: RegSet::EMPTY,
        }
    }

    fn of_word(word: &StackWord, index: usize, state: &State) -> Sightings {
        let value = word.spill.as_deref().unwrap_or(&Value::UNSET);
        let mut seen = Sightings::of(value, (word.written, word.zero, word.spilled));
        if !value.is_scalar() || value.id == 0 {
            return seen;
        }
        for (depth, frame) in state.frames.iter().enumerate() {
            for (holder, _) in frame.values().filter(|it| it.1.id == value.id) {
                match (holder, depth == state.depth()) {
                    (Holder::Reg(reg), true) => seen.equal_to.insert(reg),
                    (Holder::StackWord(own), true) if usize::from(own) == index => {}
                    _ => seen.is_linked = true,
                }
            }
        }
        seen
    }

    /// The size of the number that it held, if it always held one and of that size.
    pub fn number(&self) -> Option<Size> {
        let is_number = self.first.is_scalar() && !self.may_point && !self.has_several_forms;
        Size::from_bytes(self.bytes.2.count_ones() as usize).filter(|_| is_number)
    }

    fn join(&mut self, other: &Sightings) {
        let is_same = self.first.is_like(&other.first);
        let are_numbers = self.first.is_scalar() && other.first.is_scalar();
        self.has_several_forms |=
            other.has_several_forms || self.bytes != other.bytes || !is_same && !are_numbers;
        self.varies |= other.varies || self.has_several_forms || !is_same;
        self.may_point |= other.may_point;
        self.is_kernels |= other.is_kernels;
        self.is_linked |= other.is_linked;
        self.equal_to |= other.equal_to;
    }
}

/// The paths that came to one place, as far as its own function's frame goes.
#[derive(Clone, Debug, Default)]
pub struct Arrivals {
    /// The most that came under any one chain of calls.
    pub paths: u64,
    regs: Vec<Sightings>,
    words: Vec<Sightings>,
}

impl Arrivals {
    fn of(state: &State) -> Arrivals {
        let Some(frame) = state.frames.last() else { return Arrivals::default() };
        let regs = frame.regs[..Reg::R10.index()].iter();
        let words = frame.stack.iter().enumerate();
        Arrivals {
            paths: 1,
            regs: regs.map(|value| Sightings::of(value, (u8::MAX, 0, u8::MAX))).collect(),
            words: words.map(|(index, word)| Sightings::of_word(word, index, state)).collect(),
        }
    }

    /// Adds what other paths had.
    pub fn join(&mut self, other: &Arrivals) {
        if self.paths == 0 {
            return self.clone_from(other);
        }
        let unset = Sightings::of(&Value::UNSET, (0, 0, 0));
        self.paths = self.paths.max(other.paths);
        self.regs.iter_mut().zip(&other.regs).for_each(|(mine, theirs)| mine.join(theirs));
        self.words.resize(self.words.len().max(other.words.len()), unset);
        let theirs = other.words.iter().chain(std::iter::repeat(&unset));
        self.words.iter_mut().zip(theirs).for_each(|(mine, theirs)| mine.join(theirs));
    }

    /// The registers, then the stack words that any path has used.
    pub fn holders(&self) -> impl Iterator<Item = (Holder, &Sightings)> {
        let regs = Reg::ALL.into_iter().map(Holder::Reg).zip(&self.regs);
        regs.chain((0..).map(Holder::StackWord).zip(&self.words))
    }
}

/// Notes the arrivals at some places.
pub(crate) struct Watcher {
    by_place: Vec<Option<Arrivals>>,
    paths: HashMap<([Option<Entry>; MAX_FRAMES], Pc), u64>,
}

impl Watcher {
    pub fn new(program: &Program, is_watched: impl Fn(Site) -> bool) -> Watcher {
        let watch = |pc| is_watched(program.site(pc)).then(Arrivals::default);
        let by_place = (0..program.nodes.len() as Pc).map(watch).collect();
        Watcher { by_place, paths: HashMap::default() }
    }

    pub fn note(&mut self, pc: Pc, state: &State) {
        let Some(arrivals) = &mut self.by_place[pc as usize] else { return };
        let calls = std::array::from_fn(|depth| Some(state.frames.get(depth)?.entry));
        let paths = self.paths.entry((calls, pc)).or_default();
        *paths += 1;
        arrivals.join(&Arrivals { paths: *paths, ..Arrivals::of(state) });
    }

    pub fn finish(self, program: &Program) -> BTreeMap<Site, Arrivals> {
        let reached = |(arrivals, pc): (Option<Arrivals>, Pc)| {
            Some((program.site(pc), arrivals.filter(|it| it.paths > 0)?))
        };
        self.by_place.into_iter().zip(0..).filter_map(reached).collect()
    }
}
