//! Chains that can be fused, but may not do what their user expects.

use ebpf_ir::{Remedy, Warning, WarningKind, map_type};

use super::attachment::Attachment;
use super::member::{Link, Selected};
use super::rules::Mark;
use crate::error::list;
use crate::hook::{Hook, Rule, XDP_PASS, chaining, describe};
use crate::report::Merge;
use crate::survey::Survey;

pub(super) fn warn_of_unreachable(
    members: &[Selected],
    links: &[Link],
    hook: Hook,
    warnings: &mut Vec<Warning>,
) {
    let never_continues = |link: &Link| match &link.verdicts {
        Some(all) => !all.iter().any(|&verdict| link.continues.verdicts().contains(verdict)),
        None => describe(hook, link.continues.verdicts()) == "nothing",
    };
    if let Some(last) = links[..links.len() - 1].iter().position(never_continues) {
        let (member, rest) = (&members[last].program, &members[last + 1..]);
        warnings.push(WarningKind::UnreachableMember.saying(format!(
            "{} {} unreachable: {member} never returns a verdict that continues the chain ({}); give it more",
            list(rest.iter().map(|member| &member.program)),
            if rest.len() == 1 { "is" } else { "are" },
            describe(hook, links[last].continues.verdicts()),
        )).with(Remedy::ContinueAfter(member.clone())));
    }
}

pub(super) fn warn_of_refusion(
    members: &[Selected],
    links: &[Link],
    attachment: &Attachment,
    by_priority: bool,
    warnings: &mut Vec<Warning>,
) {
    for (index, (member, link)) in members.iter().zip(links).enumerate() {
        let Some(mark) = Mark::read(member) else { continue };
        let is_overridden = matches!(attachment.rule(), Rule::UntilVerdict { continues, .. } if continues != link.continues.verdicts());
        let difference = if chaining(mark.hook).0 != chaining(attachment.hook).0 {
            format!("its members still follow the rule of {}, not {}", mark.hook, attachment.hook)
        } else if mark.stops_early && index + 1 < members.len() && !link.may_stop_on(XDP_PASS) {
            "one of its members ends the chain on XDP_PASS, and the members after it now run all the same".to_owned()
        } else if is_overridden {
            "the verdicts to continue on are its own, not those of each of its members".to_owned()
        } else if by_priority && members.len() > 1 {
            "its members stay together, at the lowest of their priorities".to_owned()
        } else {
            continue;
        };
        warnings.push(WarningKind::FusedBefore.saying(format!(
            "{} of {} was fused before and counts as one member, which differs from fusing all at once: {difference}",
            member.program, member.file_name,
        )));
    }
}

pub(super) fn warn_of_dropped_targets(
    members: &[Selected],
    surveys: &[Survey],
    merge: &Merge,
    warnings: &mut Vec<Warning>,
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
            warnings.push(WarningKind::DroppedTargets.saying(format!(
                "{} makes tail calls, and these programs of its file were dropped: {}; if your loader puts them in a program array, keep them",
                member.program, list(dropped),
            )).with(Remedy::KeepFunctions));
        }
    }
}
