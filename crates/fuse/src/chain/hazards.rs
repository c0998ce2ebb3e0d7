//! What the kernel does between programs, and what one program cannot do as several could. Each is
//! mended or refused here.

use std::collections::{BTreeSet, HashMap};

use ebpf_ir::analysis::Globals;
use ebpf_ir::context::SOCKOPT_RETVAL;
use ebpf_ir::context::skb::{CB, TC_CLASSID};
use ebpf_ir::helpers::{
    Effect, GET_ATTACH_COOKIE, GET_RETVAL, Helper, OVERRIDE_RETURN, Parameter, SET_RETVAL,
    SK_ASSIGN,
};
use ebpf_ir::{Object, ProgramType, Remedy, Target, Warning, WarningKind, map_type};

use super::attachment::Attachment;
use super::member::{Link, Selected};
use super::sockets;
use crate::Result;
use crate::error::{list, refuse};
use crate::hook::Hook;
use crate::survey::Survey;
use crate::timestamps::{self, Timestamps};

/// What the fused program does in the kernel's stead.
#[derive(Default)]
pub(super) struct Mends {
    /// For each member, the words of the context to zero before it runs.
    pub cleared: Vec<Vec<i16>>,
    /// Whether a denial must be written to the shared retval at once.
    pub keeps_retval: bool,
    /// Whether the verdict must be a plain 1.
    pub cannot_deny: bool,
    /// Whether a chosen socket overrules a drop.
    pub chooses_socket: bool,
    /// The member whose choice of a socket must be undone if it drops.
    pub undoes_choice: Option<usize>,
}

pub(super) struct Chain<'a> {
    pub object: &'a Object,
    pub attachment: &'a Attachment,
    pub members: &'a [Selected<'a>],
    pub links: &'a [Link],
    pub surveys: &'a [Survey],
}

/// A member that is called has one frame more above it. `called` has the reason for each that is.
pub(super) fn check_depth(
    members: &[Selected],
    takes_trace: &[bool],
    called: &[Option<String>],
) -> Result<()> {
    let mut tracers = members.iter().zip(called).zip(takes_trace).filter(|(_, takes)| **takes);
    match tracers.find_map(|((member, reason), _)| Some((member, reason.as_ref()?))) {
        Some((member, reason)) => Err(refuse!(
            member.input,
            "{} takes a stack trace, and would be one frame deeper as a subprogram, which it must be because {reason}; attach it on its own",
            member.program,
        )),
        None => Ok(()),
    }
}

impl Chain<'_> {
    pub fn each(&self) -> impl Iterator<Item = (&Selected<'_>, &Survey)> {
        self.members.iter().zip(self.surveys)
    }

    pub fn mends(&self, target: Target, warnings: &mut Vec<Warning>) -> Result<Mends> {
        self.check_exceptions()?;
        self.check_storage()?;
        self.check_attach_types()?;
        self.check_cookies(warnings)?;
        self.check_fragments(warnings)?;
        self.check_timestamps(target)?;
        self.check_overrides()?;
        let uses_retval = |survey: &Survey| {
            survey.calls(GET_RETVAL)
                || survey.calls(SET_RETVAL)
                || survey.tail_calls && self.attachment.has_retval()
                || self.attachment.point == "getsockopt"
                    && (survey.may_read(SOCKOPT_RETVAL) || survey.may_write(SOCKOPT_RETVAL))
        };
        let cannot_deny = self.attachment.cannot_deny();
        let keeps_retval = self.attachment.hook == Hook::Cgroup
            && !cannot_deny
            && self.surveys.iter().any(uses_retval);
        let mut mends =
            Mends { cleared: self.cleared_words(), keeps_retval, cannot_deny, ..Mends::default() };
        if self.attachment.hook == Hook::SkLookup {
            self.mend_socket_choice(&mut mends, target)?;
        }
        Ok(mends)
    }

    fn check_exceptions(&self) -> Result<()> {
        match self.each().find(|(_, survey)| survey.throws) {
            Some((member, _)) => Err(refuse!(
                member.input,
                "{} calls bpf_throw, which would end the whole fused program and not just this member; attach it on its own",
                member.program,
            )),
            None => Ok(()),
        }
    }

    fn check_timestamps(&self, target: Target) -> Result<()> {
        if !self.links.iter().any(|link| timestamps::may_read_type(self.object, link.function)) {
            return Ok(());
        }
        let globals = Globals::new(self.object);
        let of = |link: &Link| Timestamps::of(self.object, &globals, link.function, target);
        let uses: Vec<_> = self.members.iter().zip(self.links.iter().map(of)).collect();
        for (user, _) in uses.iter().filter(|(_, own)| own.minds_type()) {
            let mut others = uses.iter().filter(|(other, _)| other.input != user.input);
            if let Some((reader, _)) = others.find(|(_, theirs)| theirs.may_read_type) {
                return Err(refuse!(
                    user.input,
                    "{} uses skb->tstamp without reading skb->tstamp_type first, and {} reads it, which changes what tstamp means in a whole program; read tstamp_type in both, or attach them separately",
                    user.program,
                    reader.program,
                ));
            }
        }
        Ok(())
    }

    /// The kernel gives no program array to a program that overrides a function's result.
    fn check_overrides(&self) -> Result<()> {
        let overrider = self.each().find(|(_, survey)| survey.calls(OVERRIDE_RETURN));
        match overrider.zip(self.each().find(|(_, survey)| survey.tail_calls)) {
            Some(((overrider, _), (caller, _))) => Err(refuse!(
                overrider.input,
                "{} calls bpf_override_return and {} makes tail calls, and no program may do both; attach them separately",
                overrider.program,
                caller.program,
            )),
            None => Ok(()),
        }
    }

    /// For each member, whether it may take a stack trace that shows the program's own frames.
    pub fn takers_of_stack_traces(&self) -> Vec<bool> {
        // These hooks trace from the registers of their event.
        let traces_event = matches!(
            self.attachment.hook,
            Hook::Tracepoint | Hook::Kprobe | Hook::Uprobe | Hook::PerfEvent
        );
        let takes = |helper: &Helper| {
            helper.has(Effect::TracesStack)
                && !(traces_event && helper.register_of(Parameter::Context).is_some())
        };
        self.surveys.iter().map(|survey| survey.helpers().any(takes)).collect()
    }

    /// The kernel wants one attach type for a program array's programs and its callers.
    fn check_attach_types(&self) -> Result<()> {
        let changes_type = |member: &Selected| self.attachment.change_type.contains(&member.input);
        match self.each().find(|(member, survey)| survey.tail_calls && changes_type(member)) {
            Some((member, _)) => Err(refuse!(
                member.input,
                "{} is in section {:?} and the fused program would be in {:?}, so its tail calls could no longer reach their targets; give all one section, or inline the calls",
                member.program,
                member.section(),
                self.attachment.section,
            ).with(Remedy::InlineTailCalls)),
            None => Ok(()),
        }
    }

    fn check_storage(&self) -> Result<()> {
        let kinds = [
            map_type::BPF_MAP_TYPE_CGROUP_STORAGE_DEPRECATED as u32,
            map_type::BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE_DEPRECATED as u32,
        ];
        let mut first = HashMap::new();
        for (member, survey) in self.each() {
            for &(map, kind) in survey.maps.iter().filter(|map| kinds.contains(&map.1)) {
                let &mut (other, other_map) = first.entry(kind).or_insert((member, map));
                if other_map != map {
                    return Err(refuse!(
                        member.input,
                        "{} uses the cgroup local storage {}, and {} uses {}; a program can have only one of each kind, so attach them separately, or share one map",
                        member.program,
                        self.object.symbol_name(map),
                        other.program,
                        self.object.symbol_name(other_map),
                    ).with(Remedy::Share));
                }
            }
        }
        // A program array serves only programs with the same storage.
        for (caller, survey) in self.each().filter(|(_, survey)| survey.tail_calls) {
            let lacks = |kind: &&u32| survey.maps.iter().all(|map| map.1 != **kind);
            if let Some((owner, map)) = kinds.iter().filter(lacks).find_map(|kind| first.get(kind))
            {
                return Err(refuse!(
                    caller.input,
                    "{} makes tail calls, and their targets lack the cgroup local storage {} that {} uses; attach them separately",
                    caller.program,
                    self.object.symbol_name(*map),
                    owner.program,
                ));
            }
        }
        Ok(())
    }

    fn check_cookies(&self, warnings: &mut Vec<Warning>) -> Result<()> {
        let mut readers =
            self.each().filter(|(_, survey)| survey.calls(GET_ATTACH_COOKIE)).map(|(m, _)| m);
        match (readers.next(), readers.next()) {
            (Some(first), Some(second)) => {
                return Err(refuse!(
                    second.input,
                    "{} and {} both call bpf_get_attach_cookie, and the fused program has only one cookie; attach one of them on its own",
                    first.program, second.program,
                ));
            }
            (Some(only), None) => warnings.push(WarningKind::Cookie.saying(format!(
                "{} calls bpf_get_attach_cookie: attach the fused program with that member's cookie",
                only.program
            ))),
            _ => {}
        }
        Ok(())
    }

    fn check_fragments(&self, warnings: &mut Vec<Warning>) -> Result<()> {
        let losers = || {
            self.each().filter(|(member, _)| self.attachment.lose_fragments.contains(&member.input))
        };
        if let Some((member, _)) = losers().find(|(_, survey)| survey.tail_calls) {
            return Err(refuse!(
                member.input,
                "{} supports XDP fragments and other members do not, so its tail calls could no longer reach their targets; build all members alike",
                member.program,
            ));
        }
        if losers().next().is_some() {
            warnings.push(WarningKind::LostFragments.saying(format!(
                "the fused program does not support XDP fragments (xdp.frags), because only {} did; libxdp's chain would not either",
                list(losers().map(|(member, _)| &member.program)),
            )));
        }
        Ok(())
    }

    fn cleared_words(&self) -> Vec<Vec<i16>> {
        let words: &[i16] = match self.attachment.hook {
            Hook::Tc => &[TC_CLASSID],
            _ if self.attachment.program_type() == Some(ProgramType::CgroupSkb) => &CB,
            Hook::Cgroup if self.attachment.point.starts_with("skb") => &CB,
            _ => &[],
        };
        let mut dirty = BTreeSet::new();
        let clear = |survey: &Survey| {
            // The kernel reads the class after any member, and `cb` is only for members to read.
            let is_read = |&word: &i16| word == TC_CLASSID || survey.may_read(word);
            let cleared = dirty.extract_if(.., is_read).collect();
            dirty.extend(words.iter().copied().filter(|&word| survey.may_write(word)));
            cleared
        };
        self.surveys.iter().map(clear).collect()
    }

    /// The kernel forgets the choice of a member that drops, or that chooses no socket. The first
    /// choice can be undone by choosing none; a later one would have to bring back the one before.
    fn mend_socket_choice(&self, mends: &mut Mends, target: Target) -> Result<()> {
        let globals = Globals::new(self.object);
        for (index, ((member, survey), link)) in self.each().zip(self.links).enumerate() {
            if !survey.calls(SK_ASSIGN) && !survey.tail_calls {
                continue;
            }
            let is_first = !std::mem::replace(&mut mends.chooses_socket, true);
            let may_drop = !sockets::passes_after_choosing(self.object, link, survey);
            if is_first {
                mends.undoes_choice = may_drop.then_some(index);
                continue;
            }
            let deed = if may_drop {
                "and then drop"
            } else if sockets::may_choose_none(self.object, &globals, link.function, target) {
                "with BPF_SK_LOOKUP_F_REPLACE and a socket that it has not tested for NULL"
            } else {
                continue;
            };
            return Err(refuse!(
                member.input,
                "{} may call bpf_sk_assign {deed}, and the socket that an earlier member chose cannot be brought back; attach it on its own",
                member.program,
            ));
        }
        Ok(())
    }
}
