//! Rewrites every instance, callees first, and makes one function of each distinct result.

use std::collections::{BTreeSet, HashMap, HashSet};

use ebpf_ir::btf::{Kind, STATIC};
use ebpf_ir::{Binding, Cfg, Code, FuncId, Object, Section, Warning, WarningKind};

use crate::allocator::Allocator;
use crate::bodies::{Bodies, name_of};
use crate::cancel::{HeapEntry, Table, gates, give_clocks};
use crate::error::position;
use crate::guards::HeapMap;
use crate::heap::Heap;
use crate::kinds::{Analysis, Fact, InstanceId, Role};
use crate::loops::Clock;
use crate::report::{CancellationPoint, GuardedProgram, Guarding, HeapReport};
use crate::rewrite::{Plan, line_of};
use crate::settings::Settings;
use crate::variables::Variables;
use crate::{Error, hooks, loops, sections};

/// What tells `bpf_loop` and its like to stop.
const STOP: i32 = 1;

pub(crate) fn assemble(
    object: &mut Object,
    bodies: &Bodies,
    analysis: &Analysis,
    heap: Option<(&Heap, &Variables)>,
    (dear, is_strained): (&[FuncId], bool),
    settings: &Settings,
) -> Result<Guarding, Error> {
    let supplied = bodies.supplied.iter().map(|&id| object.function_name(id).into_owned());
    let mut report =
        Guarding { fuel: settings.fuel, supplied: supplied.collect(), ..Guarding::default() };
    let reaches_heap = |fact: &Fact| !fact.heap.is_empty() || fact.moves_top;
    let prepares_heap = analysis.reaching(|it| reaches_heap(it) || !it.addresses.is_empty());
    let (uses_heap, uses_stack) =
        (analysis.reaching(reaches_heap), analysis.reaching(|it| it.moves_top));
    let in_heap_run = |id| analysis.callers(id).any(|caller| uses_heap[caller]);
    let mut choices = loops::choose(object, bodies, analysis, in_heap_run, is_strained);
    give_clocks(bodies, analysis, &mut choices, dear);
    let allocator = Allocator::find(object, analysis);
    allocator.adjust_loops(&mut choices);
    let bounded = (settings.unroll && heap.is_some())
        .then(|| loops::wanted_everywhere(object, bodies, analysis, false));
    let gates = gates(bodies, analysis);
    let table = Table::new(object, analysis, &choices, &gates)?;
    let uses_record = users_of_record(analysis, &table);
    let counted: HashSet<_> = analysis.instances.iter().map(|instance| instance.function).collect();
    let left_alone = left_alone(object, bodies, &counted, &mut report.warnings);
    report.bounded_loops = counted.iter().map(|&function| bodies[function].loops.0.len()).sum();
    if heap.is_none() && !uses_record.contains(&true) {
        return Ok(report);
    }

    let control = sections::add_control(object, settings.fuel, heap.map(|heap| heap.0));
    let heap = heap.map(|(heap, variables)| {
        let map = HeapMap {
            window: heap.window,
            offset: heap.offset,
            checks_all: settings.check_pointers,
            symbol: sections::add_heap(object, heap, variables),
        };
        (HeapEntry { heap, map, control }, variables)
    });
    let target = settings.target;
    let plan = Plan {
        bodies,
        analysis,
        allocator,
        choices,
        gates,
        table,
        target,
        bounded,
        control,
        heap,
        uses_heap,
        uses_stack,
        prepares_heap,
        uses_record,
    };
    report_loops(object, &plan, &mut report);
    let mut assembler = Assembler { left_alone, variants: HashMap::new(), report };
    let mut functions = Vec::from_iter(analysis.instances.iter().map(|instance| instance.function));
    for id in (0..functions.len()).rev() {
        let verdict = match analysis.instances[id].role {
            Role::Program if !plan.uses_heap[id] && !plan.uses_record[id] => 0,
            Role::Program => assembler.describe_program(object, &plan, id, settings)?,
            Role::Callback(_) => STOP,
            Role::Called | Role::Detached => 0,
        };
        functions[id] = assembler.add(object, &plan, id, &functions, verdict)?;
    }
    plan.allocator.verify_once(object, bodies, analysis, &functions, &plan.uses_record)?;
    let mut report = assembler.report;
    report.programs.reverse();
    if let Some((entry, variables)) = &plan.heap {
        let moved = bodies.functions().into_iter().filter(|&id| bodies[id].has_heap_frame);
        let frames = moved.map(|id| object.function_name(id).into_owned()).collect();
        sections::move_variables(
            object,
            entry.map.symbol,
            entry.heap,
            variables,
            &functions.into_iter().collect(),
        );
        report.heap = Some(HeapReport { frames, ..entry.heap.report(variables) });
    }
    Ok(report)
}

/// By instance, whether it is given the record of the run, or keeps it.
fn users_of_record(analysis: &Analysis, table: &Table) -> Vec<bool> {
    let mut users = analysis
        .reaching(|fact| !table.resources(fact.acquires.iter().chain(&fact.releases)).is_empty());
    users.iter_mut().enumerate().for_each(|(id, uses)| *uses |= table.can_cancel(id));
    // With the record, a callback's argument goes in a box on the stack.
    let facts = analysis.instances.iter().flat_map(|instance| instance.facts.values());
    for &callback in facts.clone().filter(|it| it.boxes_argument).flat_map(|it| &it.callees) {
        analysis.callers(callback).for_each(|id| users[id] = true);
    }
    // The callbacks of one call get the same argument, so all of them take the record or none.
    let shared =
        Vec::from_iter(facts.map(|fact| &fact.callees).filter(|callees| callees.len() > 1));
    let disagree = |users: &[bool], callees: &BTreeSet<InstanceId>| {
        [true, false].iter().all(|&uses| callees.iter().any(|&id| users[id] == uses))
    };
    while let Some(callees) = shared.iter().find(|it| disagree(&users, it)) {
        callees.iter().for_each(|&id| users[id] = true);
    }
    users
}

/// The functions that code which is not rewritten may call, and that must therefore stay as they are.
fn left_alone(
    object: &Object,
    bodies: &Bodies,
    analysed: &HashSet<FuncId>,
    warnings: &mut Vec<Warning>,
) -> HashSet<FuncId> {
    let mut roots = Vec::from_iter(object.programs().filter(|id| !analysed.contains(id)));
    for &(id, why) in &bodies.opaque {
        warnings.push(
            WarningKind::Unguarded
                .saying(format!("{} was not guarded: {why}", object.function_name(id))),
        );
        roots.push(id);
    }
    let reached: HashSet<_> =
        object.programs().flat_map(|id| object.reachable_functions(id)).collect();
    for (id, _) in
        object.functions.iter().filter(|&(id, _)| !reached.contains(&id) && !object.is_static(id))
    {
        let name = object.function_name(id);
        warnings.push(WarningKind::Unguarded.saying(format!(
            "{name} was not guarded, as no program calls it; link first, then guard"
        )));
        roots.push(id);
    }
    let pointers = object.sections.values().flat_map(Section::relocs);
    let pointed_to = pointers.filter_map(|pointer| object.pointed_function(pointer.target));
    roots.extend(pointed_to.filter(|&id| !object.is_program(id)));
    roots.into_iter().flat_map(|id| object.reachable_functions(id)).collect()
}

fn report_loops(object: &Object, plan: &Plan, report: &mut Guarding) {
    let mut seen = BTreeSet::new();
    for (instance, choice) in plan.analysis.instances.iter().zip(&plan.choices) {
        for target in
            choice.cancellable.iter().filter(|it| seen.insert((instance.function, it.shape.header)))
        {
            let line = line_of(object, &plan.bodies[instance.function].cfg, target.shape);
            let function = object.function_name(instance.function).into_owned();
            let source = position(object, line);
            if target.must_walk {
                report.warnings.push(WarningKind::WalkedLoop.saying(format!("{}: this loop steps through the stack, the packet or a map, so the \
                     verifier must follow it to its end; if it is rejected, give it a constant bound", source.as_ref().unwrap_or(&function))));
            }
            if target.clock == Clock::Barred {
                report.warnings.push(WarningKind::UntimedLoop.saying(format!(
                    "{}: this loop cannot look at the clock, under a bpf_spin_lock or with the \
                     stack nearly full; keep the fuel low enough to run out within 250 ms",
                    source.as_ref().unwrap_or(&function)
                )));
            }
            report.cancellation_points.push(CancellationPoint { function, source });
        }
    }
    report.bounded_loops -= seen.len();
}

struct Assembler {
    left_alone: HashSet<FuncId>,
    /// What each function has become so far, and whether that may be global.
    variants: HashMap<FuncId, Vec<(Cfg, bool, FuncId)>>,
    report: Guarding,
}

impl Assembler {
    fn describe_program(
        &mut self,
        object: &Object,
        plan: &Plan,
        id: InstanceId,
        settings: &Settings,
    ) -> Result<i32, Error> {
        let function = plan.analysis.instances[id].function;
        let (on_cancel, fails_open) =
            hooks::verdict(object, function, plan.uses_heap[id], settings)?;
        let releases: BTreeSet<_> =
            plan.table.at_risk(id).iter().map(|it| name_of(object, it.release)).collect();
        self.report.programs.push(GuardedProgram {
            name: object.function_name(function).into_owned(),
            on_cancel,
            fails_open,
            stays_disabled: plan.uses_heap[id],
            releases: releases.into_iter().collect(),
        });
        Ok(on_cancel)
    }

    /// The function that stands for an instance.
    fn add(
        &mut self,
        object: &mut Object,
        plan: &Plan,
        id: InstanceId,
        functions: &[FuncId],
        verdict: i32,
    ) -> Result<FuncId, Error> {
        let instance = &plan.analysis.instances[id];
        let original = instance.function;
        let (cfg, guards) = plan.rewrite(object, id, functions, verdict)?;
        // The verifier checks a global function on its own, against its prototype.
        let keeps_linkage = object.is_static(original)
            || instance.role == Role::Program
            || !plan.uses_record[id] && !instance.defies_prototype;
        let variants = self.variants.entry(original).or_default();
        if let Some(known) = variants.iter().find(|it| it.0 == cfg && (keeps_linkage || !it.1))
            && instance.role != Role::Program
        {
            return Ok(known.2);
        }
        if !plan.allocator.has(id) {
            self.report.guards += guards;
        }
        let name = object.function_name(original).into_owned();
        let is_unchanged = cfg.insns().eq(plan.bodies[original].cfg.insns());
        let takes_place = match instance.role {
            Role::Program => true,
            _ => {
                variants.is_empty()
                    && !object.is_program(original)
                    && !self.left_alone.contains(&original)
            }
        };
        let function = if takes_place {
            if !is_unchanged {
                object.functions[original].code = cfg.lower()?;
            }
            original
        } else {
            let clone = add_clone(object, original, Code { labels: Vec::new(), ..cfg.lower()? });
            self.report.clones.push(object.function_name(clone).into_owned());
            clone
        };
        if !keeps_linkage {
            make_static(object, function);
            self.report.warnings.push(WarningKind::MadeStatic.saying(format!(
                "{name} is now static, as it takes heap pointers or can end the run; freplace cannot replace it"
            )));
        }
        variants.push((cfg, !object.is_static(function), function));
        Ok(function)
    }
}

fn add_clone(object: &mut Object, original: FuncId, code: Code) -> FuncId {
    let stem = object.function_name(original).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let mut names = (2..).map(|number| format!("{stem}_{number}"));
    let name =
        names.find(|name| object.symbol_named(name).is_none()).expect("there is no last number");
    let text = object.section_named(Section::TEXT);
    let text = text.unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)));
    let clone = object.add_function(&name, Binding::Local, text, code);
    if let Some((btf, ty)) = object.btf.as_mut().zip(object.functions[original].btf)
        && let Kind::Function { prototype, .. } = btf[ty].kind
    {
        object.functions[clone].btf =
            Some(btf.add_type(&name, Kind::Function { prototype, linkage: STATIC }));
    }
    clone
}

fn make_static(object: &mut Object, id: FuncId) {
    let function = &object.functions[id];
    if let Some(symbol) = function.symbol {
        object.symbols[symbol].binding = Binding::Local;
    }
    if let Some((btf, ty)) = object.btf.as_mut().zip(function.btf)
        && let Kind::Function { linkage, .. } = &mut btf[ty].kind
    {
        *linkage = STATIC;
    }
}
