//! Decides which tail calls of an object become jumps, and keeps the account of it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ebpf_ir::analysis::{Environment, Globals};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Code, FuncId, Object, Reg, RegSet, SymbolId};

use super::graph::{Caller, Graph, MAX_CALLS, Region};
use super::sites::{self, Arrays, Site};
use super::splice::{COUNT, splice};
use crate::body::Body;
use crate::error::list;
use crate::limits::Gauge;
use crate::report::{FrozenSlot, InlinedFunction, KeptCall, TailCalls};
use crate::survey::{Maps, Survey, has_may_goto};
use crate::{Result, Settings, seams};

/// What was inlined.
#[derive(Default)]
pub(crate) struct Outcome {
    pub report: TailCalls,
    /// For each program, itself and the programs whose code it now runs.
    parts: HashMap<FuncId, Vec<FuncId>>,
}

impl Outcome {
    pub fn parts(&self, program: FuncId) -> Vec<FuncId> {
        self.parts.get(&program).cloned().unwrap_or(vec![program])
    }
}

struct Inliner<'a> {
    object: &'a mut Object,
    settings: &'a Settings,
    callers: &'a BTreeMap<FuncId, Caller>,
    graph: &'a Graph,
    gauge: Gauge<'a>,
    /// The functions that can be part of another.
    bodies: HashMap<FuncId, Body>,
    /// Why the others cannot.
    obstacles: HashMap<FuncId, String>,
    regions: HashMap<FuncId, Vec<FuncId>>,
    frozen: BTreeMap<(SymbolId, u32), Option<FuncId>>,
    kept: BTreeSet<KeptCall>,
    inlined: Vec<InlinedFunction>,
    /// The functions in which a cycle of calls became a loop.
    looping: Vec<FuncId>,
}

/// Inlines from every program and subprogram.
pub(super) fn run(
    object: &mut Object,
    arrays: &Arrays,
    settings: &Settings,
    warnings: &mut Vec<String>,
) -> Result<Outcome> {
    let (globals, maps) = (Globals::new(object), Maps::new(object));
    let (mut callers, mut bodies, mut obstacles) =
        (BTreeMap::new(), HashMap::new(), HashMap::new());
    let targets: HashSet<FuncId> = arrays.values().flat_map(BTreeMap::values).copied().collect();
    let mut kept = BTreeSet::new();
    for (id, function) in object.functions.iter() {
        let (env, tail_calls) = (
            Environment::new(object, &globals, id, settings.target),
            function.code.calls_helper(TAIL_CALL),
        );
        let name = object.function_name(id);
        match function.lift() {
            Ok(mut cfg) => {
                cfg.remove_unreachable();
                let sites = if tail_calls {
                    sites::find(&mut cfg, &env, &maps, arrays)
                } else {
                    Vec::new()
                };
                if tail_calls || targets.contains(&id) {
                    bodies.insert(id, Body::new(cfg.clone(), &env));
                }
                callers.insert(id, Caller { cfg, sites });
            }
            Err(why) => {
                kept.extend(tail_calls.then(|| KeptCall {
                    function: name.to_string(),
                    map: None,
                    reason: why.to_string(),
                }));
                obstacles.insert(id, format!("{name} cannot be moved: {why}"));
            }
        }
        if targets.contains(&id)
            && object.symbol_named("bpf_throw").is_some()
            && Survey::new(object, &maps, id).calls("bpf_throw")
        {
            obstacles.insert(id, format!("{name} may call bpf_throw"));
        }
        if has_may_goto(&function.code) {
            obstacles.insert(id, format!("{name} uses may_goto, whose budget belongs to a frame"));
        }
    }
    let graph = Graph::new(object, &callers);
    let uncountable = object.programs().filter(|&id| !graph.can_count(id));
    let uncountable: HashSet<FuncId> = uncountable.flat_map(|id| graph.closure(id)).collect();
    let mut entries: Vec<FuncId> =
        callers.iter().filter(|(_, caller)| !caller.sites.is_empty()).map(|(&id, _)| id).collect();
    // A program's needs include those of its subprograms as they will be.
    entries.sort_by_key(|&id| object.is_program(id));
    let mut inliner = Inliner {
        gauge: Gauge::new(&globals, settings.target),
        object,
        settings,
        callers: &callers,
        graph: &graph,
        bodies,
        obstacles,
        regions: HashMap::new(),
        frozen: BTreeMap::new(),
        kept,
        inlined: Vec::new(),
        looping: Vec::new(),
    };
    for entry in entries {
        if uncountable.contains(&entry) {
            let reason = format!(
                "subprograms share a budget of {MAX_CALLS} calls that can run out, and only the kernel can count across frames"
            );
            callers[&entry].sites.iter().for_each(|site| inliner.keep(entry, site, &reason));
        } else {
            inliner.inline_into(entry)?;
        }
    }
    Ok(inliner.finish(warnings))
}

impl Inliner<'_> {
    /// Takes in as many targets as stay within the kernel's limits.
    fn inline_into(&mut self, entry: FuncId) -> Result<()> {
        let name = self.object.function_name(entry).into_owned();
        let allowed = self.settings.target_limits.get(&name).copied();
        let mut reason = "the verifier rejects more of it inlined".to_owned();
        let mut region = self.region(entry, allowed.unwrap_or(usize::MAX).saturating_sub(1));
        if allowed != Some(0) {
            let Some(excess) = self.attempt(&region)? else {
                self.record(&region, &reason);
                return Ok(());
            };
            reason = format!("{name} would need {excess}");
            // The most functions that are known to fit, and the fewest that are known not to.
            let (mut fitting, mut failing) = (0, region.functions.len());
            while fitting + 1 < failing {
                let count = fitting.midpoint(failing);
                let candidate = self.region(entry, count - 1);
                match self.attempt(&candidate)? {
                    None => (fitting, region) = (count, candidate),
                    Some(_) => failing = count,
                }
            }
            if fitting > 0 {
                self.record(&region, &reason);
                return Ok(());
            }
        }
        self.callers[&entry].sites.iter().for_each(|site| self.keep(entry, site, &reason));
        Ok(())
    }

    fn region(&self, entry: FuncId, targets: usize) -> Region {
        self.graph.region(entry, targets, |id| self.obstacle(entry, id).is_none())
    }

    fn obstacle(&self, entry: FuncId, target: FuncId) -> Option<String> {
        let section = |id| &self.object.sections[self.object.functions[id].section].name;
        let differs = match (self.object.program_type(entry), self.object.program_type(target)) {
            (Some(here), Some(there)) => {
                here != there
                    || section(entry).contains(".frags") != section(target).contains(".frags")
            }
            _ => false,
        };
        let mismatch =
            || format!("{} is another type of program", self.object.function_name(target));
        self.obstacles.get(&target).cloned().or(differs.then(mismatch))
    }

    /// Gives the region's first function the code of all, or leaves it and says what it would exceed.
    fn attempt(&mut self, region: &Region) -> Result<Option<String>> {
        let entry = region.functions[0];
        let Some(code) = self.build(region)? else {
            return Ok(Some("a frame that cannot be moved".to_owned()));
        };
        if self.object.slots() + code.slots.len() > ebpf_ir::limits::SLOTS {
            return Ok(Some(format!("an object of more than {} slots", ebpf_ir::limits::SLOTS)));
        }
        let mut affected = vec![entry];
        if !self.object.is_program(entry) {
            affected = self.object.functions.iter().map(|(id, _)| id).collect();
            affected.retain(|&id| self.object.reachable_functions(id).contains(&entry));
        }
        let measure = |inliner: &mut Inliner| -> Vec<_> {
            affected.iter().for_each(|&id| inliner.gauge.forget(id));
            affected.iter().flat_map(|&id| inliner.gauge.needs(inliner.object, id)).collect()
        };
        let before = measure(self);
        let old = std::mem::replace(&mut self.object.functions[entry].code, code);
        let excess = measure(self)
            .into_iter()
            .zip(before)
            .find(|(now, before)| now.amount > now.limit.max(before.amount));
        let Some((need, _)) = excess else { return Ok(None) };
        self.object.functions[entry].code = old;
        affected.iter().for_each(|&id| self.gauge.forget(id));
        Ok(Some(format!("{} {}, and the limit is {}", need.amount, need.what, need.limit)))
    }

    fn build(&self, region: &Region) -> Result<Option<Code>> {
        let body = |id: &FuncId| {
            let sites = &self.callers[id].sites[..];
            let carried = RegSet::from((region.counts && !sites.is_empty()).then_some(COUNT));
            Some((self.bodies[id].clone().carrying(carried, None)?, sites))
        };
        let Some(bodies) = region.functions.iter().map(body).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let (mut cfg, starts) = splice(region, &bodies, self.settings.target);
        if self.settings.across_seams {
            let program_type = self.object.program_type(region.functions[0]);
            let arrays: Vec<_> =
                bodies.iter().flat_map(|body| body.1).filter_map(|site| site.array).collect();
            let wary = bodies.iter().zip(&starts).filter(|((body, _), _)| body.is_wary);
            let seams = seams::Seams {
                starts: &starts[1..],
                wary: &Vec::from_iter(wary.map(|(_, &start)| start)),
                context: Reg::R1,
                program_type,
                arrays: &arrays,
                target: self.settings.target,
            };
            seams::optimize(&mut cfg, &seams);
        }
        Ok(Some(cfg.lower()?))
    }

    fn keep(&mut self, function: FuncId, site: &Site, reason: &str) {
        let reason = match (site.array, &site.hits) {
            (None, _) => "it is not always the same array",
            (_, None) => "the array has no known contents; give them with --slot MAP:INDEX=PROG",
            _ => reason,
        };
        self.kept.insert(KeptCall {
            function: self.object.function_name(function).into_owned(),
            map: site.array.map(|array| self.object.symbol_name(array).to_owned()),
            reason: reason.to_owned(),
        });
    }

    fn record(&mut self, region: &Region, reason: &str) {
        let (entry, callers, mut calls) = (region.functions[0], self.callers, 0);
        let within = &region.targets;
        for &function in &region.functions {
            for site in &callers[&function].sites {
                if region.exhausted.contains(&function) {
                    calls += 1;
                    continue;
                }
                let (Some(array), Some(hits)) = (site.array, &site.hits) else {
                    self.keep(function, site, reason);
                    continue;
                };
                let inlined = hits.iter().filter(|hit| within.contains(&hit.1));
                self.frozen.extend(inlined.map(|&(index, target)| ((array, index), Some(target))));
                self.frozen.extend(
                    site.index.filter(|_| hits.is_empty()).map(|index| ((array, index), None)),
                );
                match hits.iter().find(|hit| !within.contains(&hit.1)) {
                    Some(hit) => self.keep(
                        function,
                        site,
                        &self.obstacle(entry, hit.1).unwrap_or(reason.to_owned()),
                    ),
                    None => calls += 1,
                }
            }
        }
        if calls > 0 || region.functions.len() > 1 {
            let mut names =
                region.functions.iter().map(|&id| self.object.function_name(id).into_owned());
            let name = names.next().unwrap_or_default();
            self.inlined.push(InlinedFunction {
                name,
                targets: names.collect(),
                calls,
                counts_calls: region.counts,
            });
            self.looping.extend(region.has_cycle.then_some(entry));
            self.regions.insert(entry, region.functions.clone());
        }
    }

    fn finish(self, warnings: &mut Vec<String>) -> Outcome {
        let object = &*self.object;
        let slot = |(&(array, index), target): (&(SymbolId, u32), &Option<FuncId>)| FrozenSlot {
            map: object.symbol_name(array).to_owned(),
            index,
            program: target.map(|id| object.function_name(id).into_owned()),
        };
        let frozen_slots: Vec<FrozenSlot> = self.frozen.iter().map(slot).collect();
        let empty: Vec<_> = frozen_slots
            .iter()
            .filter(|slot| slot.program.is_none())
            .map(|slot| format!("{}:{}", slot.map, slot.index))
            .collect();
        if !empty.is_empty() {
            warnings.push(format!(
                "calls to these empty slots now always fall through: {}; if your loader fills them, say so with --slot MAP:INDEX=PROG",
                list(empty)
            ));
        }
        if !self.inlined.is_empty() && !self.kept.is_empty() {
            warnings.push(format!(
                "real tail calls remain in {}. The kernel does not count inlined calls, so a run that makes both kinds can exceed the budget of {MAX_CALLS}",
                list(self.kept.iter().map(|call| &call.function).collect::<BTreeSet<_>>()),
            ));
        }
        if !self.looping.is_empty() {
            warnings.push(format!(
                "a cycle of tail calls became a loop in {}. The verifier walks it up to {MAX_CALLS} times, and takes no loop from a loader without CAP_PERFMON; --verify, with --low-capabilities for such a loader, keeps the calls that must stay",
                list(self.looping.iter().map(|&id| object.function_name(id))),
            ));
        }
        let parts = |program: FuncId| {
            let regions = object
                .reachable_functions(program)
                .into_iter()
                .filter_map(|id| self.regions.get(&id));
            let targets = regions.flat_map(|region| &region[1..]).copied();
            (program, [program].into_iter().chain(targets).collect())
        };
        let parts = object.programs().map(parts).collect();
        Outcome {
            parts,
            report: TailCalls {
                inlined: self.inlined,
                frozen_slots,
                kept: self.kept.into_iter().collect(),
            },
        }
    }
}
