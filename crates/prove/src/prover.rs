//! Proves each function of an object that has changed.
//!
//! A call counts as the same on both sides if its callee is, so the object behaves the same once all are proved.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use ebpf_ir::{Entity, FuncId, Object, SectionId};

use crate::flatten::{self, Callees};
use crate::function::{Environment, Function, Patch, Series};
use crate::history::{Record, Step};
use crate::isa::listing;
use crate::liveness::used_results;
use crate::smt::{Solver, Verdict};
use crate::validate::{Doubt, Manner, validate};

/// The questions that an attempt at several steps may ask, before each half is tried instead.
const QUESTIONS_FOR_A_LEAP: usize = 16;
const QUESTIONS_FOR_A_STEP: usize = 2000;

/// What may be taken for granted.
#[derive(Clone, Debug)]
pub struct Premises {
    /// The oldest kernel that runs the code.
    pub oldest: Series,
    /// The read-only bytes whose values are final, by section and offset.
    pub frozen: BTreeMap<(SectionId, u64), u8>,
}

/// Why a function was not proved.
#[derive(Clone, Debug)]
pub struct Unproved {
    /// Whether the validator's model has an input on which the versions differ.
    pub is_refuted: bool,
    /// The passes of the step, if any is known.
    pub passes: String,
    /// What was not shown to be the same.
    pub subject: &'static str,
    /// The function before and after the step, each with the index of the instruction in question.
    pub listings: [(String, usize); 2],
}

impl fmt::Display for Unproved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict =
            if self.is_refuted { "found a possible difference in" } else { "could not decide" };
        write!(f, "the validator {verdict} {}", self.subject)?;
        if self.passes.is_empty() { Ok(()) } else { write!(f, ", after {}", self.passes) }
    }
}

/// The first and the last version of each function of an object.
pub struct Versions<'a> {
    record: &'a Record<'a>,
    premises: &'a Premises,
    /// Nothing for one with an instruction that is not modelled.
    changed: BTreeMap<FuncId, Option<[Arc<Function>; 2]>>,
    /// The last versions of those that no loader replaces.
    bodies: Callees,
    arguments: BTreeMap<u32, String>,
    /// The keys of those whose result no version of a caller reads.
    unused_results: BTreeSet<i32>,
}

impl<'a> Versions<'a> {
    /// For a function that `output` no longer has, the last version is the one that callers have inlined.
    pub fn new(record: &'a Record<'a>, output: &Object, premises: &'a Premises) -> Self {
        let (translator, original) = (&record.translator, record.translator.original);
        let (mut changed, mut bodies) = (BTreeMap::new(), Callees::new());
        let mut callers = Vec::new();
        for (id, function) in original.functions.iter() {
            let first = translator.function(original, &function.code).map(Arc::new);
            let new = output.functions.get(id);
            let last = match new {
                Some(new) => translator.function(output, &new.code).map(Arc::new),
                None => record.last(id).or(first.clone()),
            };
            if let Some(last) =
                last.clone().filter(|_| original.is_static(id) && !original.is_program(id))
            {
                bodies.insert(id.index() as i32, last);
            }
            callers.extend([first.clone(), last.clone()]);
            let instructions =
                |code: &'_ ebpf_ir::Code| Vec::from_iter(code.slots.iter().map(|slot| slot.raw));
            let is_same =
                |new: &ebpf_ir::Function| instructions(&new.code) == instructions(&function.code);
            if first != last || first.is_none() && !new.is_none_or(is_same) {
                changed.insert(id, first.zip(last).map(Into::into));
            }
        }
        let arguments = translator.arguments(&bodies);
        let used =
            |caller: &Option<Arc<Function>>| Some(used_results(&caller.as_ref()?.code, &arguments));
        let used: Option<Vec<_>> = callers.iter().map(used).collect();
        let is_unused = |key: &i32| {
            used.as_ref().is_some_and(|used| used.iter().all(|keys| !keys.contains(key)))
        };
        let unused_results = bodies.keys().copied().filter(is_unused).collect();
        Self { record, premises, changed, bodies, arguments, unused_results }
    }

    /// The functions that need a proof.
    pub fn changed(&self) -> impl Iterator<Item = FuncId> {
        self.changed.keys().copied()
    }

    /// All that the proof of a function rests on and that another attempt at the object may change.
    fn grounds(&self, id: FuncId) -> Grounds {
        let functions = self.record.translator.original.reachable_functions(id).into_iter();
        let is_unused = |id: FuncId| self.unused_results.contains(&(id.index() as i32));
        Vec::from_iter(
            functions.map(|id| (id, is_unused(id), self.changed.get(&id).cloned().flatten())),
        )
    }
}

type Grounds = Vec<(FuncId, bool, Option<[Arc<Function>; 2]>)>;

/// Proves functions of one object under one set of premises, on any number of threads.
pub struct Prover {
    patience: Duration,
    idle: Mutex<Vec<Solver>>,
    proved: Mutex<HashSet<Grounds>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Prover {
    /// Starts `z3`, which must be on the path. A function that takes longer than `patience` is not proved.
    pub fn start(patience: Duration) -> io::Result<Self> {
        Ok(Self { patience, idle: vec![Solver::start()?].into(), proved: Mutex::default() })
    }

    /// Nothing if the function's last version behaves as its first. The error is z3's.
    pub fn judge(&self, versions: &Versions, id: FuncId) -> io::Result<Option<Unproved>> {
        let Some(ends) = versions.changed.get(&id) else { return Ok(None) };
        let Some([first, last]) = ends else {
            let (subject, listings) = ("an instruction that it does not model", Default::default());
            return Ok(Some(Unproved {
                is_refuted: false,
                passes: String::new(),
                subject,
                listings,
            }));
        };
        let grounds = versions.grounds(id);
        if locked(&self.proved).contains(&grounds) {
            return Ok(None);
        }
        let idle = locked(&self.idle).pop();
        let mut solver = idle.map_or_else(Solver::start, Ok)?;
        solver.deadline = Instant::now().checked_add(self.patience);
        let frozen = versions.premises.frozen.iter();
        let mut environment = Environment {
            arguments: versions.arguments.clone(),
            frozen: frozen
                .map(|(&(section, at), &byte)| ((section.index() as u32, at), byte))
                .collect(),
            ..versions.record.translator.environment(id)
        };
        if versions.unused_results.contains(&(id.index() as i32)) {
            environment.result_bits = 0;
        }
        let mut attempt = Attempt { solver: &mut solver, versions, environment };
        let unproved = attempt.along(&versions.record.path(id, first, last))?;
        locked(&self.idle).push(solver);
        locked(&self.proved).extend(unproved.is_none().then_some(grounds));
        Ok(unproved)
    }
}

struct Attempt<'a> {
    solver: &'a mut Solver,
    versions: &'a Versions<'a>,
    environment: Environment,
}

impl Attempt<'_> {
    /// One proof from first to last settles all the steps, and usually goes through.
    fn along(&mut self, steps: &[Step]) -> io::Result<Option<Unproved>> {
        let replacement = steps.iter().position(|step| step.replaces_calls);
        let middle = match (steps, replacement) {
            ([], _) => return Ok(None),
            ([step], _) => return self.leap(step, QUESTIONS_FOR_A_STEP),
            (_, Some(at)) => at.max(1),
            ([first, .., last], None) => {
                let whole = Step { after: last.after.clone(), ..first.clone() };
                if self.leap(&whole, QUESTIONS_FOR_A_LEAP)?.is_none() {
                    return Ok(None);
                }
                steps.len() / 2
            }
        };
        match self.along(&steps[..middle])? {
            None => self.along(&steps[middle..]),
            unproved => Ok(unproved),
        }
    }

    fn leap(&mut self, step: &Step, questions: usize) -> io::Result<Option<Unproved>> {
        let ends = [&*step.before, &*step.after];
        let flat = flatten::alike(ends, &self.versions.bodies);
        let ends = flat.as_ref().map_or(ends, |flat| flat.each_ref());
        // Calls are replaced in one of several copies, which the kernel's series chooses.
        let oldest = self.versions.premises.oldest;
        let tested = ends[1].patches.values().filter_map(|patch| match *patch {
            Patch::Since(series) => Some(series.max(oldest)),
            _ => None,
        });
        let series = tested.chain([oldest]).map(|series| step.replaces_calls.then_some(series));
        for helpers_of in BTreeSet::from_iter(series) {
            let doubt =
                validate(self.solver, &self.environment, ends, Manner { helpers_of, questions })?;
            if let Some(Doubt { verdict, subject, at }) = doubt {
                let is_refuted = verdict == Verdict::Refuted;
                let subject =
                    if !is_refuted && self.solver.is_late() { "it in time" } else { subject };
                let is_final = questions == QUESTIONS_FOR_A_STEP;
                let text =
                    |side: usize| if is_final { listing(&ends[side].code) } else { String::new() };
                let listings = [0, 1].map(|side| (text(side), at[side]));
                return Ok(Some(Unproved {
                    is_refuted,
                    passes: step.passes.clone(),
                    subject,
                    listings,
                }));
            }
        }
        Ok(None)
    }
}
