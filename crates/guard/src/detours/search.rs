//! Adds detours where the walk shows that paths pile up, until it is cheap.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use ebpf_ir::{Block, Cfg, Code, Entity, FuncId, Insn, Object, SymbolId, Target, Terminator};
use ebpf_opt_walk::{
    Arrivals, Conditions, Fault, Holder, MAX_PROCESSED, Program, Site, Surroundings, Walk, kernels,
};

use super::detour::Detour;
use super::junctions::{JunctionId, Junctions};
use crate::Error;
use crate::judge::{AFFORDABLE, failure, rejection};

/// A program gets detours if it is not [`AFFORDABLE`], and more of them until it costs no more than this.
const COMFORTABLE: u64 = 20_000;
/// The walks of a search stop here at first, and four times further each time that they show nothing new.
const FIRST_LIMIT: u64 = 30_000;
/// The instructions that all walks for one program and kernel may process together.
const FUEL: u64 = 6 * MAX_PROCESSED;
/// A loop that converges is entered no more often than this. Other places are chosen from twice as many.
const FEW_PATHS: u64 = 4;

type Plan = BTreeMap<JunctionId, Detour>;

/// Adds detours to the programs of a guarded object that need them.
pub(crate) fn add_detours(object: &mut Object, target: Target) -> Result<(), Error> {
    let (original, surroundings) = (object.clone(), Surroundings::new(object));
    let (mut junctions, mut knowledge) = (None, Knowledge::default());
    for program in original.programs() {
        let mut loads = VecDeque::from_iter(kernels(target).into_iter().map(Conditions::new));
        let mut is_searched = false;
        while let Some(conditions) = loads.pop_front() {
            let linked = Program::link(object, &surroundings, program);
            // What was found for one kernel mostly serves the next.
            let budget = if is_searched { MAX_PROCESSED / 2 } else { AFFORDABLE };
            let walk = linked.walk(Conditions { budget, ..conditions });
            if walk.processed < COMFORTABLE && !walk.reads_settings {
                break;
            }
            // A loader may switch on loops that the object's own settings leave out.
            if walk.reads_settings && !conditions.any_settings {
                loads.push_back(Conditions { any_settings: true, ..conditions });
            }
            if End::of(&walk) != End::Unfinished {
                continue;
            }
            let junctions = match &junctions {
                Some(junctions) => junctions,
                None => junctions.insert(Junctions::find(&original, target)?),
            };
            let (original, surroundings) = (&original, &surroundings);
            let fuel = if conditions.any_settings { FUEL / 8 } else { FUEL };
            let search = Search { original, surroundings, junctions, program, conditions, fuel };
            if !search.improve(&mut knowledge)? && !conditions.any_settings {
                break;
            }
            is_searched = true;
            *object = apply(original, junctions, &knowledge.plan)?.0;
        }
    }
    // Programs share functions, so what serves one could harm another.
    let is_harmed = |program| {
        rejection(object, program, target).is_some()
            && rejection(&original, program, target).is_none()
    };
    if !knowledge.plan.is_empty() && original.programs().any(is_harmed) {
        *object = original;
    }
    Ok(())
}

/// What lasts from one program's search to the next.
#[derive(Clone, Default)]
struct Knowledge {
    plan: Plan,
    seen: BTreeMap<JunctionId, Arrivals>,
    /// What the verifier turned out to need.
    needed: BTreeSet<(JunctionId, Holder)>,
}

struct Search<'a> {
    original: &'a Object,
    surroundings: &'a Surroundings,
    junctions: &'a Junctions,
    program: FuncId,
    conditions: Conditions,
    fuel: u64,
}

/// How one walk ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Accepted(u64),
    Unfinished,
    Faulty,
}

impl End {
    fn of(walk: &Walk) -> End {
        match failure(walk).map(|it| it.fault) {
            None | Some(Fault::StackTooDeep) => End::Accepted(walk.processed),
            Some(fault) if fault.ends_walk() => End::Unfinished,
            Some(_) => End::Faulty,
        }
    }
}

impl Search<'_> {
    /// Says whether the walk then comes to an end.
    fn improve(mut self, known: &mut Knowledge) -> Result<bool, Error> {
        let functions = self.original.reachable_functions(self.program);
        let mut own = self.junctions.all.iter().filter(|it| functions.contains(&it.0.0));
        if own.any(|it| it.1.holds) && self.end(&known.plan, MAX_PROCESSED)? != End::Unfinished {
            return Ok(true);
        }
        let (mut plan, mut limit) = (known.plan.clone(), FIRST_LIMIT);
        let (start, mut least) = (plan.clone(), None);
        while self.fuel > 0 {
            let (end, arrivals) = self.watch(&plan, limit)?;
            arrivals.iter().for_each(|(&id, it)| known.seen.entry(id).or_default().join(it));
            match end {
                End::Faulty if self.spare_culprit(&mut plan, limit, known)? => continue,
                End::Faulty => break,
                End::Accepted(cost) => {
                    // A detour costs a run a jump, so more of them must save the verifier a good deal.
                    if least.is_some_and(|least| cost > least - least / 4) {
                        break;
                    }
                    (known.plan, least) = (plan.clone(), Some(cost));
                    if cost <= COMFORTABLE {
                        break;
                    }
                }
                End::Unfinished if least.is_some() => break,
                End::Unfinished => {}
            }
            match self.extended(&plan, &arrivals, known) {
                Some(next) => plan = next,
                None if end != End::Unfinished || limit == MAX_PROCESSED => break,
                None => limit = (4 * limit).min(MAX_PROCESSED),
            }
        }
        // What a program costs with none is only known as far as the first walk went.
        match least.filter(|_| known.plan != start) {
            Some(least) if matches!(self.end(&start, least)?, End::Accepted(_)) => {
                known.plan = start
            }
            _ => {}
        }
        Ok(least.is_some())
    }

    /// The plan with what it has missed, and with the loops where paths pile up, or else the other such places.
    fn extended(
        &self,
        plan: &Plan,
        arrivals: &BTreeMap<JunctionId, Arrivals>,
        known: &Knowledge,
    ) -> Option<Plan> {
        let detour = |&id: &JunctionId| {
            let is_left = |holder| known.needed.contains(&(id, holder));
            let detour = Detour::covering(&self.junctions.all[&id], known.seen.get(&id)?, is_left);
            let is_idle = detour.holders().next().is_none();
            (!is_idle).then_some((id, detour))
        };
        let with = |is_loop: bool, paths: u64| {
            let crowded = arrivals.iter().filter(|(id, arrivals)| {
                let junction = &self.junctions.all[id];
                junction.is_loop == is_loop
                    && (is_loop || !junction.holds)
                    && arrivals.paths > paths
            });
            let next =
                Plan::from_iter(plan.keys().chain(crowded.map(|it| it.0)).filter_map(detour));
            (next != *plan).then_some(next)
        };
        let most = arrivals.values().map(|it| it.paths).max().unwrap_or(0);
        with(true, FEW_PATHS)
            .or_else(|| with(false, (most / 8).max(2 * FEW_PATHS)))
            .or_else(|| with(false, 2 * FEW_PATHS))
    }

    /// Finds a step of the plan with which the verifier loses what it needs, and drops that for good.
    fn spare_culprit(
        &mut self,
        plan: &mut Plan,
        limit: u64,
        known: &mut Knowledge,
    ) -> Result<bool, Error> {
        let steps = plan.iter().flat_map(|(&id, detour)| detour.holders().map(move |it| (id, it)));
        let steps = Vec::from_iter(steps);
        let only = |is_kept: &dyn Fn(&(JunctionId, Holder)) -> bool| {
            let mut plan = plan.clone();
            plan.iter_mut().for_each(|(&id, it)| it.retain(|holder| is_kept(&(id, holder))));
            plan
        };
        let (mut innocent, mut guilty) = (0, steps.len() + 1);
        while innocent + 1 < guilty && self.fuel > 0 {
            let middle = (innocent + guilty) / 2;
            let first = only(&|step| steps[..middle - 1].contains(step));
            *(if self.end(&first, limit)? == End::Faulty { &mut guilty } else { &mut innocent }) =
                middle;
        }
        // Counted from one, `guilty` is the first step that is not wanted for the fault.
        let Some(&culprit) = guilty.checked_sub(2).and_then(|it| steps.get(it)) else {
            return Ok(false);
        };
        *plan = only(&|step| *step != culprit);
        Ok(known.needed.insert(culprit))
    }

    fn end(&mut self, plan: &Plan, limit: u64) -> Result<End, Error> {
        let (object, _) = apply(self.original, self.junctions, plan)?;
        let program = Program::link(&object, self.surroundings, self.program);
        Ok(self.charge(&program.walk(Conditions { budget: limit, ..self.conditions })))
    }

    fn watch(
        &mut self,
        plan: &Plan,
        limit: u64,
    ) -> Result<(End, BTreeMap<JunctionId, Arrivals>), Error> {
        let (object, sites) = apply(self.original, self.junctions, plan)?;
        let program = Program::link(&object, self.surroundings, self.program);
        let conditions = Conditions { budget: limit, ..self.conditions };
        let (walk, arrivals) = program.watch(conditions, |site| sites.contains_key(&site));
        Ok((self.charge(&walk), arrivals.into_iter().map(|(at, it)| (sites[&at], it)).collect()))
    }

    fn charge(&mut self, walk: &Walk) -> End {
        self.fuel = self.fuel.saturating_sub(walk.processed + 4 * walk.reached);
        End::of(walk)
    }
}

/// The object with the plan's detours, and where its junctions then are.
fn apply(
    original: &Object,
    junctions: &Junctions,
    plan: &Plan,
) -> Result<(Object, HashMap<Site, JunctionId>), Error> {
    let (mut object, mut sites) = (original.clone(), HashMap::new());
    let ids = Vec::from_iter(junctions.all.keys().copied());
    for own in ids.chunk_by(|a, b| a.0 == b.0) {
        let function = own[0].0;
        let mut cfg = junctions.bodies[function].cfg.clone();
        let detours = own.iter().filter_map(|id| Some((id.1, plan.get(id)?)));
        detours.clone().for_each(|(block, detour)| detour.write(&mut cfg, block));
        let (mut seen, entry) = (HashSet::new(), cfg.entry());
        let first = detours.clone().flat_map(|it| it.1.preparation()).filter(|&op| seen.insert(op));
        let first =
            cfg.add_block(Block::new(first.map(Insn::from).collect(), Terminator::Jump(entry)));
        cfg.layout.insert(0, first);
        let (code, starts) = lower(cfg)?;
        sites.extend(own.iter().map(|&id| (Site { function, slot: starts[id.1.index()] }, id)));
        if detours.count() > 0 || code.slots.len() != original.functions[function].code.slots.len()
        {
            object.functions[function].code = code;
        }
    }
    Ok((object, sites))
}

/// The code, and the slot at which each block starts.
fn lower(mut cfg: Cfg) -> Result<(Code, Vec<usize>), Error> {
    let mut labels = vec![None; cfg.block_bound()];
    cfg.for_each_block(|id, block| {
        labels[id.index()] = block.label.replace(SymbolId::new(id.index()))
    });
    let (mut code, mut starts) = (cfg.lower()?, vec![0; labels.len()]);
    code.labels.iter().for_each(|&(slot, block)| starts[block.index()] = slot);
    code.labels =
        code.labels.iter().filter_map(|&(slot, it)| Some((slot, labels[it.index()]?))).collect();
    Ok((code, starts))
}
