//! Fuses a chain of programs into one that gives the chain's verdict.

mod attachment;
mod budget;
mod build;
mod continues;
mod controls;
mod cost;
mod glue;
mod hazards;
mod layout;
mod member;
mod placement;
mod rules;
mod select;
mod sockets;
mod warnings;

use std::collections::HashSet;

use ebpf_ir::index::Maps;
use ebpf_ir::{FuncId, Object, Remedy, Warning};

use self::attachment::Attachment;
use self::build::Builder;
use self::controls::Controls;
use self::member::{Link, Selected};
use self::rules::Mark;
pub use self::rules::Semantics;
pub use self::select::MAX_MEMBERS;
use self::select::select;
use self::warnings::{warn_of_dropped_targets, warn_of_refusion, warn_of_unreachable};
use crate::error::usage;
use crate::hook::{Hook, XDP_PASS, chaining, describe};
use crate::link::{self, Linked, Root};
use crate::panel::Panel;
use crate::report::{Layout, MemberReport, Merge, TailCalls};
use crate::survey::Survey;
use crate::{Inputs, MAX_NAME_BYTES, Result, Settings, describe, inline};

/// How the members are to be chained.
#[derive(Clone, Debug, Default)]
pub struct ChainOptions {
    /// Whose rule the chain follows. By default the members' sections say.
    pub hook: Option<Hook>,
    /// The fused program's name.
    pub name: Option<String>,
    /// A member's name, with the verdicts after which the next member runs.
    pub continue_on: Vec<(String, Vec<String>)>,
    /// Whether members are sorted as libxdp sorts them.
    pub by_priority: bool,
    /// Whether the members' tail calls are inlined first.
    pub inline_tail_calls: bool,
    /// Whether the members may share one budget of tail calls that can run out.
    pub share_tail_calls: bool,
    /// Whether each member's verdicts are counted.
    pub counters: bool,
    /// Whether each member can be turned off while the program is loaded.
    pub switches: bool,
}

/// A fused object, and an account of it.
#[derive(Clone, Debug)]
pub struct Fused {
    /// The object.
    pub object: Object,
    /// The fused program's name.
    pub program: String,
    /// Its section.
    pub section: String,
    /// The hook whose rule it follows.
    pub hook: Hook,
    /// That rule, in words.
    pub rule: &'static str,
    /// That rule, with each member's own continue actions.
    pub semantics: Semantics,
    /// The members, in the order in which they run.
    pub members: Vec<MemberReport>,
    /// How the inputs were joined.
    pub merge: Merge,
    /// What became of tail calls, if they were to be inlined.
    pub tail_calls: Option<TailCalls>,
    /// Each program of the object, with the inputs and programs whose code it holds.
    pub made_of: Vec<(String, Vec<(usize, String)>)>,
    /// What may not be as the user expects.
    pub warnings: Vec<Warning>,
}

/// Fuses the first `members` inputs. Any others are there for slots to name.
///
/// Members that have taken in their tail calls lose their own seams in the chain, so `before_joining`
/// is given them first.
pub fn fuse(
    inputs: &Inputs,
    members: usize,
    chain: &ChainOptions,
    settings: &Settings,
    before_joining: impl FnOnce(&mut Object, &[FuncId]),
) -> Result<Fused> {
    let name = chain.name.as_deref().unwrap_or("fused");
    if name != describe::identifier(name) || name.len() > MAX_NAME_BYTES {
        return Err(usage!(
            "the program cannot be called {name:?}; give a C identifier of at most {MAX_NAME_BYTES} bytes"
        ).with(Remedy::ChooseName));
    }
    let members = select(inputs, members, chain.by_priority)?;
    let attachment = Attachment::new(&members, chain.hook)?;
    let (hook, rule) = (attachment.hook, attachment.rule());
    if chain.by_priority && hook != Hook::Xdp {
        return Err(usage!(
            "priorities are libxdp's order, and {hook} programs have none; give them in order"
        )
        .with(Remedy::LeaveOutPriority));
    }
    let continues = rules::continuing(&members, hook, rule, &chain.continue_on)?;
    let mut linked = merge(inputs, &members, (name, &attachment.section), settings)?;
    let functions = linked.roots[..members.len()].to_vec();
    let mut warnings = Vec::new();
    let arrays = inline::Arrays::new(&linked, members.len(), settings)?;
    let inlined = chain.inline_tail_calls.then(|| {
        let world = inline::World { arrays: &arrays, members: &functions, settings };
        inline::run(&mut linked.object, world, &mut warnings)
    });
    let inlined = inlined.transpose()?;
    before_joining(&mut linked.object, &functions);
    let Linked { mut object, new_program, origins, report: merge, .. } = linked;
    let fused = new_program.expect("the linker was asked for it");

    let panel = Panel {
        hook,
        members: members.iter().map(|member| (member.program.clone(), true)).collect(),
    };
    let controls = Controls::add(&mut object, &panel, chain.counters, chain.switches)?;
    let maps = Maps::new(&object);
    let surveys: Vec<Survey> =
        functions.iter().map(|&id| Survey::new(&object, &maps, id)).collect();
    let links: Vec<Link> = (functions.iter().zip(continues).zip(&surveys))
        .map(|((&function, continues), survey)| Link::new(&object, function, continues, survey))
        .collect();
    let hazards = hazards::Chain {
        object: &object,
        attachment: &attachment,
        members: &members,
        links: &links,
        surveys: &surveys,
    };
    let mends = hazards.mends(settings.target, &mut warnings)?;
    let world = inline::World { arrays: &arrays, members: &functions, settings };
    budget::check(&hazards, world, chain.share_tail_calls, &mut warnings)?;
    let tracers = hazards.takers_of_stack_traces();
    if !chain.switches {
        warn_of_unreachable(&members, &links, hook, &mut warnings);
    }
    warn_of_refusion(&members, &links, &attachment, chain.by_priority, &mut warnings);
    warn_of_dropped_targets(&members, &surveys, &merge, &mut warnings);

    let builder = Builder {
        attachment: &attachment,
        members: &members,
        links: &links,
        mends: &mends,
        controls,
        settings,
    };
    let placements = cost::build(builder, &tracers, (&mut object, fused))?;
    hazards::check_depth(&members, &tracers, &placements)?;
    annotate(&mut object, name, hook, &members, &links);
    let kept =
        |id: &FuncId| origins.get(id).is_some_and(|origin| settings.keep.contains(&origin.1));
    let spent = functions.iter().copied().filter(|id| !kept(id));
    describe::remove_unused(&mut object, &spent.collect::<HashSet<_>>());
    describe::complete(&mut object);

    let parts = |id: FuncId| inlined.as_ref().map_or(vec![id], |inlined| inlined.parts(id));
    let made_of = object.programs().map(|id| {
        let roots = if id == fused { &functions[..] } else { &[id] };
        let parts = roots.iter().flat_map(|&root| parts(root)).map(|part| origins[&part].clone());
        (object.function_name(id).into_owned(), parts.collect())
    });
    let made_of = made_of.collect();
    let reports =
        members.iter().zip(&links).zip(placements).map(|((member, link), reason)| MemberReport {
            input: member.input,
            file: member.file_name.to_owned(),
            program: member.program.clone(),
            slots: member.slots(),
            continues_on: describe(hook, link.continues.verdicts()),
            layout: if reason.is_some() { Layout::Subprogram } else { Layout::Flat },
            reason,
        });
    Ok(Fused {
        members: reports.collect(),
        object,
        program: name.to_owned(),
        section: attachment.section,
        hook,
        rule: chaining(hook).1,
        semantics: Semantics {
            hook,
            rule,
            continues: links.into_iter().map(|link| link.continues).collect(),
        },
        merge,
        tail_calls: inlined.map(|inlined| inlined.report),
        made_of,
        warnings,
    })
}

/// Records what libxdp, and a later fusion, must know of the fused program.
fn annotate(object: &mut Object, name: &str, hook: Hook, members: &[Selected], links: &[Link]) {
    let stated = members.iter().map(rules::priority);
    let priorities = stated.clone().map(|priority| priority.unwrap_or(rules::DEFAULT_PRIORITY));
    if let (Hook::Xdp, Some(_), Some(lowest)) = (hook, stated.flatten().next(), priorities.min()) {
        rules::add_run_config(object, name, lowest);
    }
    let stops_early = hook == Hook::Xdp && links.iter().any(|link| link.may_stop_on(XDP_PASS));
    let inherits = members.iter().filter_map(Mark::read).any(|mark| mark.stops_early);
    Mark { hook, stops_early: stops_early || inherits }.write(object, name);
}

/// The roots are the members, then the programs of slots, then what is to be kept.
fn merge(
    inputs: &Inputs,
    members: &[Selected],
    new_program: (&str, &str),
    settings: &Settings,
) -> Result<Linked> {
    let root =
        |m: &Selected| Root { input: m.input, file: m.file, function: m.function, is_member: true };
    let mut roots: Vec<Root> = members.iter().map(root).collect();
    roots.extend(inline::slot_roots(inputs, members.len(), &settings.slots)?);
    for member in members {
        let kept = settings.keep.iter().filter_map(|name| member.object.function_named(name));
        roots.extend(kept.map(|function| Root { function, is_member: false, ..root(member) }));
    }
    link::link(&inputs.files, &roots, Some(new_program), settings)
}
