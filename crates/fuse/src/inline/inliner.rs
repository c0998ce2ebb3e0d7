//! Decides which tail calls of an object become jumps.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ebpf_ir::analysis::{Environment, Globals, Stacks};
use ebpf_ir::{FuncId, Function, Object, Reg, RegSet, Seams, Warning};

use super::graph::{self, Callers, Graph, Region};
use super::limit::MAX_CALLS;
use super::obstacles::Obstacles;
use super::record::{Outcome, Record};
use super::runs;
use super::sites::Site;
use super::splice::{COUNT, splice};
use super::world::World;
use crate::body::Body;
use crate::limits::needs;
use crate::{Result, Settings, timestamps};

const REJECTED: &str = "the verifier rejects more of it inlined";

/// What holds for every attempt at an object.
#[derive(Clone, Copy)]
struct Facts<'a> {
    original: &'a Object,
    globals: &'a Globals,
    settings: &'a Settings,
    callers: &'a Callers,
    graph: &'a Graph,
    obstacles: &'a Obstacles,
    /// The functions that make tail calls, and their targets.
    bodies: &'a HashMap<FuncId, Body>,
}

struct Inliner<'a> {
    facts: Facts<'a>,
    /// The functions of runs that the kernel must go on counting, each with the reason.
    at_limit: &'a HashMap<FuncId, String>,
    object: Object,
    stacks: Stacks<'a>,
    record: Record,
}

/// Inlines from every program and subprogram.
pub(crate) fn run(
    object: &mut Object,
    world: World,
    warnings: &mut Vec<Warning>,
) -> Result<Outcome> {
    let (globals, settings) = (&Globals::new(object), world.settings);
    let callers = &graph::callers(object, globals, world);
    let targets: HashSet<FuncId> = world.arrays.programs().collect();
    let bodies = callers.iter().filter(|(id, own)| !own.sites.is_empty() || targets.contains(id));
    let bodies = bodies.map(|(&id, caller)| {
        (id, Body::new(caller.cfg.clone(), &Environment::new(object, globals, id, settings.target)))
    });
    let facts = Facts {
        original: object,
        globals,
        settings,
        callers,
        graph: &Graph::new(object, callers, world),
        obstacles: &Obstacles::new(object, globals, callers, settings.target),
        bodies: &bodies.collect(),
    };
    let mut entries: Vec<FuncId> =
        callers.iter().filter(|(_, caller)| !caller.sites.is_empty()).map(|(&id, _)| id).collect();
    // A program's needs include those of its subprograms as they will be.
    entries.sort_by_key(|&id| object.is_program(id));

    // A run that can reach the limit is inlined whole, or else left to the kernel.
    let mut overlong = runs::overlong(object, facts.graph);
    let (mut at_limit, mut too_large) = (HashMap::new(), BTreeMap::new());
    loop {
        let obstacle = |(position, (root, _)): (usize, &(FuncId, _))| {
            Some((position, facts.why_uncountable(*root, &at_limit, &too_large)?))
        };
        if let Some((position, reason)) = overlong.iter().enumerate().find_map(obstacle) {
            let reason = format!("a run can use all {MAX_CALLS} calls, and {reason}");
            for id in overlong.remove(position).1.at_limit {
                at_limit.entry(id).or_insert_with(|| reason.clone());
            }
            continue;
        }
        let counting: HashSet<FuncId> =
            overlong.iter().filter_map(|(root, _)| facts.graph.only_frame(*root)).collect();
        let mut inliner = Inliner {
            facts,
            at_limit: &at_limit,
            object: object.clone(),
            stacks: Stacks::new(globals, settings.target),
            record: Record::new(object, callers),
        };
        too_large.clear();
        for &entry in &entries {
            let shortfall = inliner.inline_into(entry, counting.contains(&entry))?;
            too_large
                .extend(shortfall.filter(|_| counting.contains(&entry)).map(|why| (entry, why)));
        }
        if too_large.is_empty() {
            let Inliner { object: inlined, record, .. } = inliner;
            *object = inlined;
            return Ok(record.finish(object, warnings));
        }
    }
}

impl Facts<'_> {
    /// Why the runs of `root` cannot be made of jumps alone that stop where the kernel would.
    fn why_uncountable(
        &self,
        root: FuncId,
        at_limit: &HashMap<FuncId, String>,
        too_large: &BTreeMap<FuncId, String>,
    ) -> Option<String> {
        let Some(frame) = self.graph.only_frame(root).filter(|id| self.callers.contains_key(id))
        else {
            return Some("only the kernel can count across frames".to_owned());
        };
        if let Some(reason) = too_large.get(&frame).or(self.obstacles.of_entry(frame)) {
            return Some(reason.clone());
        }
        let obstacle = |target| self.obstacles.between(self.original, frame, target);
        let region = self.graph.region(frame, usize::MAX, |id| obstacle(id).is_none());
        let functions = region.functions.iter().filter(|id| !region.exhausted.contains(id));
        for site in functions.flat_map(|id| &self.callers[id].sites) {
            if let Some(reason) = site.hits.iter().find_map(|hit| obstacle(hit.1)) {
                return Some(reason);
            } else if site.is_open {
                return Some("some go to unknown slots".to_owned());
            } else if site.calls > 1 && !site.hits.is_empty() {
                return Some("kernels differ on whether one that misses counts".to_owned());
            }
        }
        // Without that capability the verifier also walks on where the count has run out.
        let env = Environment::new(self.original, self.globals, frame, self.settings.target);
        if region.has_cycle && env.may_speculate() {
            return Some("a cycle would become a loop, which needs CAP_PERFMON".to_owned());
        }
        at_limit.contains_key(&frame).then(|| "real calls lead here".to_owned())
    }
}

impl Inliner<'_> {
    /// Takes in as many targets as stay within the kernel's limits, or all or none if it `is_whole`.
    /// Says why that is not all.
    fn inline_into(&mut self, entry: FuncId, is_whole: bool) -> Result<Option<String>> {
        let Facts { original, settings, obstacles, callers, .. } = self.facts;
        if let Some(obstacle) = obstacles.of_entry(entry) {
            self.record.keep_all(original, entry, &callers[&entry], obstacle);
            return Ok(None);
        }
        let name = original.function_name(entry);
        let all = self.region(entry, usize::MAX).functions.len();
        let allowed = settings.target_limits.get(&*name).map_or(all, |&limit| limit.min(all));
        let mut shortfall = (allowed < all).then(|| REJECTED.to_owned());
        // The most functions that are known to fit, and the fewest that are known not to.
        let (mut fitting, mut failing, mut count) = (0, allowed + 1, allowed);
        let mut best = None;
        while fitting + 1 < failing && !(is_whole && count < all) {
            let region = self.region(entry, count - 1);
            match self.attempt(&region)? {
                None => (fitting, best) = (count, Some(region)),
                Some(excess) => {
                    shortfall.get_or_insert(format!("{name} would need {excess}"));
                    failing = count;
                }
            }
            count = fitting.midpoint(failing);
        }
        let reason = shortfall.as_deref().unwrap_or(REJECTED);
        match best {
            Some(region) => {
                let (facts, at_limit) = (self.facts, self.at_limit);
                let why = |target: Option<FuncId>| {
                    let obstacle = obstacle(facts, at_limit, entry, target.unwrap_or(entry));
                    obstacle.unwrap_or_else(|| reason.to_owned())
                };
                self.record.add(original, &region, callers, why)
            }
            None => self.record.keep_all(original, entry, &callers[&entry], reason),
        }
        Ok(shortfall)
    }

    fn region(&self, entry: FuncId, targets: usize) -> Region {
        let admits = |id| obstacle(self.facts, self.at_limit, entry, id).is_none();
        let keeps_misses = self.at_limit.contains_key(&entry);
        Region { keeps_misses, ..self.facts.graph.region(entry, targets, admits) }
    }

    /// Gives the region's first function the code of all, or leaves it and says what it would exceed.
    fn attempt(&mut self, region: &Region) -> Result<Option<String>> {
        let entry = region.functions[0];
        let changes = |site: &Site| {
            !region.keeps(site) || site.hits.iter().any(|hit| region.targets.contains(&hit.1))
        };
        if !self.facts.callers[&entry].sites.iter().any(changes) {
            return Ok(None);
        }
        let Some(joined) = self.build(region)? else {
            return Ok(Some("a frame that cannot be moved".to_owned()));
        };
        if self.object.slots() + joined.code.slots.len() > ebpf_ir::limits::SLOTS {
            return Ok(Some(format!("an object of more than {} slots", ebpf_ir::limits::SLOTS)));
        }
        let mut affected = vec![entry];
        if !self.object.is_program(entry) {
            affected = self.object.functions.iter().map(|(id, _)| id).collect();
            affected.retain(|&id| self.object.reachable_functions(id).contains(&entry));
        }
        let measure = |inliner: &mut Inliner| -> Vec<_> {
            affected.iter().for_each(|&id| inliner.stacks.forget(id));
            affected
                .iter()
                .flat_map(|&id| needs(&mut inliner.stacks, &inliner.object, id))
                .collect()
        };
        let before = measure(self);
        let old = std::mem::replace(&mut self.object.functions[entry], joined);
        let excess = measure(self)
            .into_iter()
            .zip(before)
            .find(|(now, before)| now.amount > now.limit.max(before.amount));
        let Some((need, _)) = excess else { return Ok(None) };
        self.object.functions[entry] = old;
        affected.iter().for_each(|&id| self.stacks.forget(id));
        Ok(Some(format!("{} {}, and the limit is {}", need.amount, need.what, need.limit)))
    }

    fn build(&self, region: &Region) -> Result<Option<Function>> {
        let Facts { original, settings, callers, bodies, .. } = self.facts;
        let body = |id: &FuncId| {
            let sites = &callers[id].sites[..];
            let carried = RegSet::from((region.counts && !sites.is_empty()).then_some(COUNT));
            Some((bodies[id].clone().carrying(carried, None)?, sites))
        };
        let Some(bodies) = region.functions.iter().map(body).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let (cfg, starts) = splice(region, &bodies, settings.target);
        let mut joined =
            Function { code: cfg.lower()?, ..original.functions[region.functions[0]].clone() };
        // The verifier must go on meeting a read of the type, although nothing may need its value.
        if let Some(program_type) = self.object.program_type(region.functions[0])
            && !region.functions.iter().any(|&id| timestamps::may_read_type(original, id))
        {
            let sites = bodies.iter().flat_map(|body| body.1);
            let speculating = bodies.iter().zip(&starts).filter(|((body, _), _)| body.speculates);
            joined.seams = Some(Arc::new(Seams {
                cfg,
                starts: starts[1..].to_vec(),
                speculating: speculating.map(|(_, &start)| start).collect(),
                context: Reg::R1,
                program_type,
                arrays: sites.filter_map(|site| site.array).collect(),
            }));
        }
        Ok(Some(joined))
    }
}

/// Why `entry` cannot take in `target`.
fn obstacle(
    facts: Facts,
    at_limit: &HashMap<FuncId, String>,
    entry: FuncId,
    target: FuncId,
) -> Option<String> {
    let counted = at_limit.get(&target).filter(|_| at_limit.contains_key(&entry));
    facts.obstacles.between(facts.original, entry, target).or(counted.cloned())
}
