//! Where the fused program attaches, as its members' sections say.

use std::ops::RangeInclusive;

use ebpf_ir::hooks::{self, Results, is_void_lsm_hook};
use ebpf_ir::{ProgramType, Remedy};

use super::member::Selected;
use crate::Result;
use crate::error::{list, refuse};
use crate::hook::{Hook, Rule, chaining};

/// One place that all members can attach to.
pub(super) struct Attachment {
    pub hook: Hook,
    pub section: String,
    /// The place within the hook, as a path. A shorter one leaves more to the loader.
    pub point: String,
    /// The members that take fragments, if others do not.
    pub lose_fragments: Vec<usize>,
    /// The members whose attach type is not the fused program's.
    pub change_type: Vec<usize>,
}

/// What one section says.
struct Claim<'a> {
    member: &'a Selected<'a>,
    hook: Hook,
    point: String,
    /// Whether libbpf knows the name. Older loaders go by its beginning.
    is_standard: bool,
}

/// Hooks whose programs can stand in for each other.
fn family(hook: Hook) -> Hook {
    match hook {
        Hook::Tcx | Hook::Netkit => Hook::Tc,
        Hook::Kprobe | Hook::Uprobe | Hook::PerfEvent => Hook::Tracepoint,
        _ => hook,
    }
}

fn classify(section: &str) -> Option<(Hook, String)> {
    let (head, target) = section.split_once('/').unwrap_or((section, ""));
    let path =
        |head: &str| if target.is_empty() { head.to_owned() } else { format!("{head}/{target}") };
    let hook = Hook::all().find(|&hook| hooks::row(hook).sections.contains(&head));
    Some(match (hook, head, target) {
        (Some(Hook::Xdp), _, "devmap" | "cpumap") => (Hook::Xdp, target.to_owned()),
        // cilium/ebpf and libbpf 0.x have these spellings too.
        (_, "xdp_devmap" | "xdp.frags_devmap", _) if head != section => {
            (Hook::Xdp, "devmap".to_owned())
        }
        (_, "xdp_cpumap" | "xdp.frags_cpumap", _) if head != section => {
            (Hook::Xdp, "cpumap".to_owned())
        }
        _ if head.starts_with("xdp") => (Hook::Xdp, "device".to_owned()),
        (_, "tc" | "tcx", "ingress" | "egress") => (Hook::Tcx, target.to_owned()),
        (Some(Hook::Netkit), ..) => (Hook::Netkit, target.to_owned()),
        (Some(hook @ (Hook::Tc | Hook::Tcx)), ..) => (hook, String::new()),
        _ if head.starts_with("classifier") => (Hook::Tc, String::new()),
        (_, "cgroup", "sock") => (Hook::Cgroup, "sock_create".to_owned()),
        (_, "cgroup", _) => (Hook::Cgroup, target.to_owned()),
        (_, "cgroup_skb", _) => (Hook::Cgroup, path("skb")),
        (Some(hook @ (Hook::SkLookup | Hook::Lirc)), ..) => (hook, String::new()),
        (Some(hook), ..) => (hook, path(&head.replace("tracepoint", "tp"))),
        (None, ..) => return None,
    })
}

fn is_within(point: &str, wider: &str) -> bool {
    wider.is_empty()
        || point.strip_prefix(wider).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl<'a> Claim<'a> {
    fn of(member: &'a Selected<'a>) -> Result<Option<Claim<'a>>> {
        let section = member.section().trim_start_matches('?');
        match (classify(section), ProgramType::of_section(section)) {
            (Some((hook, point)), known) => {
                Ok(Some(Claim { member, hook, point, is_standard: known.is_some() }))
            }
            (None, None) => Ok(None),
            (None, Some(kind)) => Err(refuse!(
                member.input,
                "{} is a {kind} program in section {section:?}, and such programs form no chain that can be fused; the hooks are {}",
                member.program,
                list(Hook::all()),
            )),
        }
    }

    /// Its section, by a name that every loader knows if there is one.
    fn standard_section(&self, takes_fragments: bool) -> String {
        let own = self.member.section();
        let optional = if own.starts_with('?') { "?" } else { "" };
        let head = if takes_fragments { "xdp.frags" } else { hooks::row(self.hook).sections[0] };
        match self.hook {
            Hook::Xdp if self.point != "device" => format!("{optional}{head}/{}", self.point),
            Hook::Tc | Hook::SkLookup | Hook::Lirc if self.is_standard => own.to_owned(),
            Hook::Xdp | Hook::Tc | Hook::SkLookup | Hook::Lirc => format!("{optional}{head}"),
            _ => own.to_owned(),
        }
    }

    /// Its point without the mark of a sleepable program, and whether it had that.
    fn awake(&self) -> (String, bool) {
        let (head, target) = self.point.split_at(self.point.find('/').unwrap_or(self.point.len()));
        (format!("{}{target}", head.trim_end_matches(".s")), head.ends_with(".s"))
    }

    fn check_against(&self, other: &Claim, hook_is_given: bool) -> Result<()> {
        let (here, there) = (self.member, other.member);
        let ((point, sleeps), (other_point, other_sleeps)) = (self.awake(), other.awake());
        let mut needs_hook = false;
        let way_out = if family(self.hook) != family(other.hook)
            || self.hook != other.hook && family(self.hook) != Hook::Tc
        {
            "they are of different types; fuse only programs for one hook"
        } else if self.hook != other.hook && !hook_is_given {
            needs_hook = true;
            "those follow different chain rules; choose one"
        } else if !is_within(&point, &other_point) && !is_within(&other_point, &point) {
            "they have different attach targets; fuse only programs for one target"
        } else if sleeps != other_sleeps {
            "only one is sleepable, and a program either is or is not; give both the same section"
        } else {
            return Ok(());
        };
        let error = refuse!(
            here.input,
            "{} is for {} (section {:?}) and {} of {} is for {} (section {:?}): {way_out}",
            here.program,
            self.hook,
            here.section(),
            there.program,
            there.file_name,
            other.hook,
            there.section(),
        );
        Err(if needs_hook { error.with(Remedy::ChooseHook) } else { error })
    }
}

impl Attachment {
    pub fn new(members: &[Selected], requested: Option<Hook>) -> Result<Attachment> {
        let claims = members.iter().map(Claim::of).collect::<Result<Vec<_>>>()?;
        let claims: Vec<Claim> = claims.into_iter().flatten().collect();
        let rank = |claim: &&Claim| {
            let section = claim.member.section();
            (
                claim.point.len(),
                !section.contains(".frags"),
                claim.is_standard,
                !section.starts_with('?'),
            )
        };
        let Some(best) = claims.iter().rev().max_by_key(rank) else {
            return Attachment::unstated(&members[0], requested);
        };
        for other in [&claims[0], best] {
            claims.iter().try_for_each(|claim| claim.check_against(other, requested.is_some()))?;
        }
        let hook = requested.unwrap_or(best.hook);
        if family(hook) != family(best.hook) {
            return Err(refuse!(
                best.member.input,
                "{} is for {} (section {:?}), not {hook}",
                best.member.program,
                best.hook,
                best.member.section(),
            )
            .with(Remedy::LeaveOutHook));
        }
        let takes_fragments = |member: &&Selected| member.section().contains("xdp.frags");
        let mut lose_fragments: Vec<usize> =
            members.iter().filter(takes_fragments).map(|m| m.input).collect();
        let keeps_fragments = lose_fragments.len() == members.len();
        if keeps_fragments {
            lose_fragments.clear();
        }
        let section = best.standard_section(keeps_fragments);
        // Ingress is what a cgroup's program gets that states no attach type.
        let has_own_type = matches!(best.hook, Hook::Tcx | Hook::Netkit | Hook::Cgroup)
            && best.point != "skb/ingress";
        let differing = claims.iter().filter(|claim| has_own_type && claim.point != best.point);
        let change_type = differing.map(|claim| claim.member.input).collect();
        Ok(Attachment { hook, section, point: best.point.clone(), lose_fragments, change_type })
    }

    /// For members whose loaders choose their type.
    fn unstated(first: &Selected, requested: Option<Hook>) -> Result<Attachment> {
        let hook = requested.ok_or_else(|| {
            refuse!(
                first.input,
                "section {:?} does not say which hook {} is for; choose one of {}",
                first.section(),
                first.program,
                list(Hook::all()),
            )
            .with(Remedy::ChooseHook)
        })?;
        let standard = hooks::row(hook).sections[0];
        let section =
            if ProgramType::of_section(standard).is_some() { standard } else { first.section() };
        Ok(Attachment {
            hook,
            section: section.to_owned(),
            point: String::new(),
            lose_fragments: Vec::new(),
            change_type: Vec::new(),
        })
    }

    pub fn rule(&self) -> Rule {
        let target = self.point.split_once('/').map_or("", |parts| parts.1);
        if self.hook == Hook::Lsm && is_void_lsm_hook(target) {
            Rule::Ignored
        } else {
            chaining(self.hook).0
        }
    }

    /// Whether bit 1 of a verdict is a flag that any member can set. None if the loader decides.
    pub fn has_flag(&self) -> Option<bool> {
        match (self.hook, &*self.point) {
            (Hook::Cgroup, "skb" | "") => None,
            _ => Some(self.allowed_results() == (0..=3)),
        }
    }

    /// Whether programs that can deny here can also use the retval that a cgroup's programs share.
    pub fn has_retval(&self) -> bool {
        self.hook == Hook::Cgroup
            && !self.point.is_empty()
            && !["skb", "sockops"].iter().any(|name| self.point.starts_with(name))
    }

    /// Whether the verifier takes no verdict but 1.
    pub fn cannot_deny(&self) -> bool {
        self.allowed_results() == (1..=1)
    }

    fn allowed_results(&self) -> RangeInclusive<i32> {
        Results::of_section(self.section.trim_start_matches('?')).allowed
    }

    pub fn program_type(&self) -> Option<ProgramType> {
        ProgramType::of_section(self.section.trim_start_matches('?'))
    }
}
