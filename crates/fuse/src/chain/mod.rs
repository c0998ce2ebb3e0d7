//! Fuses a chain of programs into one that gives the chain's verdict.

mod attachment;
mod glue;
mod hazards;
mod layout;
mod rules;

use std::collections::HashSet;

use ebpf_ir::analysis::Globals;
use ebpf_ir::{FuncId, Object, map_type};

use self::attachment::Attachment;
use self::glue::{Glue, Piece};
use self::layout::Placement;
pub use self::rules::Semantics;
use self::rules::{Continues, Mark};
use crate::error::{list, refuse, usage};
use crate::hook::{Hook, Rule, XDP_PASS};
use crate::limits::{Gauge, STACK_BYTES};
use crate::link::{self, Linked, Root};
use crate::report::{Layout, MemberReport, Merge, TailCalls};
use crate::survey::{Maps, Survey};
use crate::{Error, Inputs, Result, Settings, constants, describe, inline, seams};

/// The most members that one chain can have.
pub const MAX_MEMBERS: usize = 4096;
/// The longest name that every kernel takes for a function.
const MAX_NAME_BYTES: usize = 120;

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
    pub warnings: Vec<String>,
}

/// A member in its own file.
struct Selected<'a> {
    input: usize,
    file: usize,
    file_name: &'a str,
    object: &'a Object,
    function: FuncId,
    program: String,
}

/// A member in the merged object.
struct Link {
    function: FuncId,
    continues: Continues,
    /// Every verdict that it can return, if they are known.
    verdicts: Option<Vec<i32>>,
    /// Whether the verifier can be wrong about its verdict.
    misleads_verifier: bool,
}

impl Selected<'_> {
    fn section(&self) -> &str {
        &self.object.sections[self.object.functions[self.function].section].name
    }

    fn slots(&self) -> usize {
        let functions = self.object.reachable_functions(self.function);
        functions.iter().map(|&id| self.object.functions[id].code.slots.len()).sum()
    }

    /// Whether `name` is its program, its file, both, or its position from 1.
    fn answers_to(&self, name: &str) -> bool {
        let base_name = self.file_name.rsplit(['/', '\\']).next().unwrap_or_default();
        let is_file = |name: &str| {
            [self.file_name, base_name, base_name.trim_end_matches(".o")].contains(&name)
        };
        name == self.program
            || is_file(name)
            || name.parse() == Ok(self.input + 1)
            || name
                .rsplit_once(':')
                .is_some_and(|(file, program)| is_file(file) && program == self.program)
    }
}

/// Fuses the first `members` inputs. Any others are there for slots to name.
pub fn fuse(
    inputs: &Inputs,
    members: usize,
    chain: &ChainOptions,
    settings: &Settings,
) -> Result<Fused> {
    let name = chain.name.as_deref().unwrap_or("fused");
    if name != describe::identifier(name) || name.len() > MAX_NAME_BYTES {
        return Err(usage!(
            "--name {name:?}: give a C identifier of at most {MAX_NAME_BYTES} bytes"
        ));
    }
    let members = select(inputs, members, chain.by_priority)?;
    let attachment = Attachment::new(&members, chain.hook)?;
    let (hook, rule) = (attachment.hook, attachment.rule());
    if chain.by_priority && hook != Hook::Xdp {
        return Err(usage!(
            "--by-priority is libxdp's order, and {hook} programs have none; give them in order"
        ));
    }
    let continues = rules::continuing(&members, hook, rule, &chain.continue_on)?;
    let mut linked = merge(inputs, &members, (name, &attachment.section), settings)?;
    let functions = linked.roots[..members.len()].to_vec();
    let mut warnings = Vec::new();
    let inlined = match chain.inline_tail_calls {
        true => Some(inline::inline_linked(&mut linked, members.len(), settings, &mut warnings)?),
        false => None,
    };
    let Linked { mut object, new_program, origins, report: merge, .. } = linked;
    let fused = new_program.expect("the linker was asked for it");

    let maps = Maps::new(&object);
    let surveys: Vec<Survey> =
        functions.iter().map(|&id| Survey::new(&object, &maps, id)).collect();
    let links =
        functions.iter().zip(continues).zip(&surveys).map(|((&function, continues), survey)| {
            let misleads_verifier = survey.tail_calls || survey.loads_packet;
            let cfg = object.functions[function].lift().ok().filter(|_| !misleads_verifier);
            Link {
                function,
                continues,
                verdicts: cfg.as_ref().and_then(constants::verdicts),
                misleads_verifier,
            }
        });
    let links: Vec<Link> = links.collect();
    let mends = hazards::Chain {
        object: &object,
        attachment: &attachment,
        members: &members,
        links: &links,
        surveys: &surveys,
    }
    .mends(&mut warnings)?;
    warn_of_unreachable(&members, &links, hook, &mut warnings);
    warn_of_refusion(&members, &links, &attachment, chain.by_priority, &mut warnings);
    warn_of_dropped_targets(&members, &surveys, &merge, &mut warnings);

    let (mask, hides) = accumulator(&attachment, &links);
    let glue = Glue {
        hook,
        rule,
        links: &links,
        mends: &mends,
        mask,
        hides: hides && settings.across_seams,
    };
    let placements = build(&mut object, fused, glue, (&members, &attachment), settings)?;

    let priority = members.iter().filter_map(rules::priority).min().filter(|_| hook == Hook::Xdp);
    priority.into_iter().for_each(|priority| rules::add_run_config(&mut object, name, priority));
    let stops_early = hook == Hook::Xdp && links.iter().any(|link| link.may_stop_on(XDP_PASS));
    let inherits = members.iter().filter_map(Mark::read).any(|mark| mark.stops_early);
    Mark { hook, stops_early: stops_early || inherits }.write(&mut object, name);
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
            continues_on: hook.describe(link.continues.verdicts()),
            layout: if reason.is_some() { Layout::Subprogram } else { Layout::Flat },
            reason,
        });
    Ok(Fused {
        members: reports.collect(),
        object,
        program: name.to_owned(),
        section: attachment.section,
        hook,
        rule: hook.row().description,
        semantics: Semantics {
            rule,
            continues: links.into_iter().map(|link| link.continues).collect(),
        },
        merge,
        tail_calls: inlined.map(|inlined| inlined.report),
        made_of,
        warnings,
    })
}

fn select<'a>(inputs: &Inputs<'a>, count: usize, by_priority: bool) -> Result<Vec<Selected<'a>>> {
    if !(1..=MAX_MEMBERS).contains(&count) {
        return Err(usage!("a chain has 1 to {MAX_MEMBERS} members, and this one has {count}"));
    }
    let member = |input: usize| {
        let (file, function) = (inputs.selections[input].file, inputs.program(input)?);
        let crate::Source { name: file_name, object } = inputs.files[file];
        Ok(Selected {
            input,
            file,
            file_name,
            object,
            function,
            program: object.function_name(function).into_owned(),
        })
    };
    let mut members = (0..count).map(member).collect::<Result<Vec<_>>>()?;
    let mut slots = 0;
    for member in &members {
        slots += member.object.slots();
        if slots > 4 * ebpf_ir::limits::SLOTS {
            return Err(refuse!(
                member.input,
                "the chain's files have more than {} slots, which is the limit; split the chain",
                4 * ebpf_ir::limits::SLOTS
            ));
        }
    }
    if by_priority {
        members.sort_by_cached_key(|m| {
            (rules::priority(m).unwrap_or(rules::DEFAULT_PRIORITY), m.program.clone(), m.slots())
        });
    }
    Ok(members)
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
    let (share, license) = (&settings.share[..], settings.license.as_deref());
    link::link(
        &inputs.files,
        &roots,
        link::Settings { share, license, new_program: Some(new_program) },
    )
}

impl Link {
    fn may_stop_on(&self, verdict: i32) -> bool {
        !self.continues.verdicts().contains(verdict)
            && self.verdicts.as_ref().is_none_or(|all| all.contains(&verdict))
    }
}

/// The bits of a verdict that count when all members run, and whether to hide their combination.
fn accumulator(attachment: &Attachment, links: &[Link]) -> (i32, bool) {
    let objects = |link: &&Link| link.verdicts.as_deref() != Some(&[1]);
    let is_worth_hiding =
        attachment.rule() == Rule::All && links.iter().filter(objects).count() > 1;
    // Only hooks that check the verdict's range make the verifier tell its values apart.
    let hides = is_worth_hiding && matches!(attachment.hook, Hook::Cgroup | Hook::SkLookup);
    let sets_flag = || {
        links.iter().flat_map(|link| link.verdicts.iter().flatten()).any(|verdict| verdict & 2 != 0)
    };
    let is_unknown = |link: &Link| link.verdicts.is_none();
    match attachment.has_flag().or(sets_flag().then_some(true)) {
        Some(true) => (3, hides),
        // Whether the flag is allowed is the loader's choice, so the verifier must see that it is unset.
        None if links.iter().any(is_unknown)
            && !links.iter().any(|link| link.misleads_verifier) =>
        {
            (3, false)
        }
        _ => (1, hides),
    }
}

/// Writes the fused program's code. Returns, for each member that is not flat, the reason.
fn build(
    object: &mut Object,
    fused: FuncId,
    mut glue: Glue,
    (members, attachment): (&[Selected], &Attachment),
    settings: &Settings,
) -> Result<Vec<Option<String>>> {
    let (links, target, globals) = (glue.links, settings.target, Globals::new(object));
    let mut gauge = Gauge::new(&globals, target);
    let placements = layout::place(
        object,
        links,
        |index| glue.carried(index),
        glue.ends_with_member(),
        (&mut gauge, &globals, target),
    );
    // Hiding takes a slot, which an otherwise empty frame may have no room for.
    let smallest_frame = gauge.round(8);
    glue.hides &= placements.iter().any(|placement| placement.depth() > 0)
        || links
            .iter()
            .map(|link| gauge.stack(object, link.function))
            .all(|s| smallest_frame + s.frame + s.callees <= STACK_BYTES);

    let pieces = placements.iter().zip(members).zip(links);
    let pieces = pieces.map(|((placement, member), link)| {
        Piece::new(placement, || layout::subprogram(object, link.function, &member.program))
    });
    let pieces: Vec<Piece> = pieces.collect();
    let judged = &links[..links.len() - usize::from(glue.ends_with_member())];
    let needs_identity =
        glue.rule != Rule::Ignored && judged.iter().any(|link| link.misleads_verifier);
    let name = object.function_name(fused).into_owned();
    let identity = needs_identity.then(|| layout::opaque_identity(object, &name)).transpose()?;
    let (mut cfg, starts) = glue.emit(&pieces, identity, target);
    if settings.across_seams {
        let layout = seams::Seams {
            starts: &starts,
            context: glue::CONTEXT,
            program_type: attachment.program_type(),
            arrays: &[],
            target,
        };
        seams::optimize(&mut cfg, &layout);
    }
    object.functions[fused].code = cfg.lower()?;
    if let Some(prototype) =
        links.iter().find_map(|link| describe::prototype_of(object, link.function))
    {
        describe::set_type(object, fused, prototype, true);
    }

    let shares: Vec<_> = links.iter().map(|link| gauge.needs(object, link.function)).collect();
    for (kind, need) in gauge.needs(object, fused).into_iter().enumerate() {
        // A member that is past a limit by itself must be meant for a kernel that allows more.
        if need.amount > shares.iter().map(|needs| needs[kind].amount).fold(need.limit, usize::max)
        {
            let shares = members
                .iter()
                .zip(&shares)
                .map(|(member, needs)| (member.program.clone(), needs[kind].amount));
            return Err(Error::Limit {
                what: need.what,
                needed: need.amount,
                limit: need.limit,
                shares: shares.collect(),
            });
        }
    }
    let reason =
        |placement| if let Placement::Called(reason) = placement { Some(reason) } else { None };
    Ok(placements.into_iter().map(reason).collect())
}

fn warn_of_unreachable(
    members: &[Selected],
    links: &[Link],
    hook: Hook,
    warnings: &mut Vec<String>,
) {
    let never_continues = |link: &Link| match &link.verdicts {
        Some(all) => !all.iter().any(|&verdict| link.continues.verdicts().contains(verdict)),
        None => hook.describe(link.continues.verdicts()) == "nothing",
    };
    if let Some(last) = links[..links.len() - 1].iter().position(never_continues) {
        let (member, rest) = (&members[last].program, &members[last + 1..]);
        warnings.push(format!(
            "{} {} unreachable: {member} never returns a verdict that continues the chain ({}); give it more with --continue-on {member}=VERDICT",
            list(rest.iter().map(|member| &member.program)),
            if rest.len() == 1 { "is" } else { "are" },
            hook.describe(links[last].continues.verdicts()),
        ));
    }
}

fn warn_of_refusion(
    members: &[Selected],
    links: &[Link],
    attachment: &Attachment,
    by_priority: bool,
    warnings: &mut Vec<String>,
) {
    for (index, (member, link)) in members.iter().zip(links).enumerate() {
        let Some(mark) = Mark::read(member) else { continue };
        let is_overridden = matches!(attachment.rule(), Rule::UntilVerdict { continues, .. } if continues != link.continues.verdicts());
        let difference = if mark.hook.row().rule != attachment.hook.row().rule {
            format!("its members still follow the rule of {}, not {}", mark.hook, attachment.hook)
        } else if mark.stops_early && index + 1 < members.len() && !link.may_stop_on(XDP_PASS) {
            "one of its members ends the chain on XDP_PASS, and the members after it now run all the same".to_owned()
        } else if is_overridden {
            "--continue-on applies to its verdict, not to each of its members".to_owned()
        } else if by_priority && members.len() > 1 {
            "its members stay together, at the lowest of their priorities".to_owned()
        } else {
            continue;
        };
        warnings.push(format!(
            "{} of {} was fused before and counts as one member, which differs from fusing all at once: {difference}",
            member.program, member.file_name,
        ));
    }
}

fn warn_of_dropped_targets(
    members: &[Selected],
    surveys: &[Survey],
    merge: &Merge,
    warnings: &mut Vec<String>,
) {
    let is_array = |map: &(_, u32)| map.1 == map_type::BPF_MAP_TYPE_PROG_ARRAY as u32;
    for (member, _) in members
        .iter()
        .zip(surveys)
        .filter(|(_, survey)| survey.tail_calls && survey.maps.iter().any(is_array))
    {
        let own = member.object.programs().map(|id| member.object.function_name(id));
        let dropped: Vec<_> = own
            .filter(|name| merge.dropped_programs.iter().any(|dropped| dropped == name))
            .collect();
        if !dropped.is_empty() {
            warnings.push(format!(
                "{} makes tail calls, and these programs of its file were dropped: {}; if your loader puts them in a program array, name them with --keep",
                member.program, list(dropped),
            ));
        }
    }
}
