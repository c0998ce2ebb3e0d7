//! Both sides of a comparison, loaded.

use std::collections::BTreeMap;
use std::time::Duration;

use ebpf_opt_verify::{self as kernel, Loaded, Map, Program, ProgramType};

use super::fill::{Fields, Filling};
use super::plan::{Plan, Subject};
use crate::verify::kernel_error;
use crate::{Error, ErrorKind, Result};

/// The fields of `__sk_buff` that outlast a program and that a test run gives back.
const SKB_BYTES: usize = 68;
const MARK: std::ops::Range<usize> = 8..12;
const PRIORITY: std::ops::Range<usize> = 32..36;
const CONTROL_BLOCK: std::ops::Range<usize> = 48..68;

/// What became of a packet.
#[derive(Default)]
pub(super) struct Effect {
    pub verdict: u32,
    /// With XDP metadata, if any, in front.
    pub packet: Vec<u8>,
    /// The context, but for the fields that do not outlast the program.
    pub context: Vec<u8>,
    pub duration: Duration,
    pub programs_run: u32,
}

/// A map or variable of an original, and its name in the new object.
struct Link {
    load: usize,
    old: String,
    new: String,
    is_variable: bool,
}

pub(super) type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

pub(super) struct Session<'a> {
    plan: &'a Plan<'a>,
    loads: Vec<Loaded>,
    /// For each member, its position in `loads`.
    load_of: Vec<usize>,
    new: Loaded,
    links: Vec<Link>,
    pub not_compared: Vec<String>,
}

impl<'a> Session<'a> {
    /// `pause` is called after the originals are loaded, and before the new object is.
    pub(super) fn load(
        plan: &'a Plan<'a>,
        packets: usize,
        pause: impl FnOnce(),
    ) -> Result<Session<'a>> {
        let groups = group_by_load(&plan.old);
        let mut loads: Vec<Loaded> = Vec::new();
        let mut load_of = vec![0; plan.old.len()];
        for members in &groups {
            // Maps that became one in the new object were one in the chain: pinned, or shared.
            let is_joined = |earlier: usize, map: &Map| {
                !map.name().starts_with('.')
                    && plan.new_name(earlier, map.name()) == plan.new_name(members[0], map.name())
            };
            let earlier = loads.iter().zip(&groups);
            let shared = earlier.flat_map(|(load, group)| {
                load.maps().iter().filter(|map| is_joined(group[0], map))
            });
            let subjects: Vec<_> = members.iter().map(|&member| &plan.old[member]).collect();
            let input = subjects[0].input;
            let loaded = kernel::load_sharing(
                input.member.bytes,
                &plan.load_options(&subjects, packets),
                &shared.collect::<Vec<_>>(),
            );
            members.iter().for_each(|&member| load_of[member] = loads.len());
            loads.push(loaded.map_err(|cause| kernel_error(cause, Some(input.position)))?);
        }
        pause();
        let input = plan.new.input;
        // The original loads, so this is a finding and not an unusable input.
        let new = kernel::load(input.member.bytes, &plan.load_options(&[&plan.new], packets))
            .map_err(|cause| Error::new(ErrorKind::Rejected, cause).at(input.position))?;

        let mut session =
            Session { plan, loads, load_of, new, links: Vec::new(), not_compared: Vec::new() };
        for (load, members) in groups.iter().enumerate() {
            session.link(load, members[0]);
        }
        session.check_types()?;
        Ok(session)
    }

    fn link(&mut self, load: usize, member: usize) {
        let loaded = &self.loads[load];
        let is_writable = |section| loaded.map(section).is_ok_and(Map::is_writable);
        let variables = loaded
            .variables()
            .filter(|&(_, section)| is_writable(section))
            .map(|(name, _)| (name, true));
        // Fusing lays data out anew, so it is compared by variable wherever variables have names.
        let is_covered = |map: &Map| {
            loaded.variables().any(|(_, section)| section == map.name())
                || map.name().starts_with('.') && !map.is_writable()
        };
        let maps =
            loaded.maps().iter().filter(|map| !is_covered(map)).map(|map| (map.name(), false));
        for (old, is_variable) in maps.chain(variables) {
            let new = self.plan.new_name(member, old);
            let is_taken = self.links.iter().any(|link| link.new == new);
            let holds_data = |side: &Loaded, name| {
                side.map(name).is_ok_and(|map| map.shape().map_type.holds_data())
            };
            let is_comparable = match is_variable {
                true => self.new.variable(new).is_ok(),
                false => holds_data(loaded, old) && holds_data(&self.new, new),
            };
            if is_comparable && !is_taken {
                self.links.push(Link {
                    load,
                    old: old.to_owned(),
                    new: new.to_owned(),
                    is_variable,
                });
            } else if (!is_taken || is_variable)
                && !self.not_compared.iter().any(|name| name == old)
            {
                self.not_compared.push(old.to_owned());
            }
        }
    }

    fn check_types(&self) -> Result<()> {
        let (old, new) = (self.member(0)?.program_type(), self.new_program()?.program_type());
        if !old.takes_packets() {
            Err(Error::in_input(0)(format!("{old} programs cannot be run on packets")))
        } else if old != new {
            let message = format!(
                "{} is a {new} program, and the original a {old} program",
                self.plan.name()
            );
            Err(Error::new(ErrorKind::Usage, message).at(self.plan.new.input.position))
        } else {
            Ok(())
        }
    }

    fn member(&self, member: usize) -> Result<&Program> {
        self.loads[self.load_of[member]]
            .program(&self.plan.old[member].name)
            .map_err(Error::in_input(member))
    }

    pub(super) fn new_program(&self) -> Result<&Program> {
        self.new.program(self.plan.name()).map_err(Error::in_input(self.plan.new.input.position))
    }

    pub(super) fn run_old(&self, packet: &[u8]) -> Result<Effect> {
        let mut effect = Effect::from(packet);
        let mut verdicts = Vec::new();
        loop {
            let program = self.member(verdicts.len())?;
            // These types cannot write to the packet, and their test run clears its Ethernet header.
            if [ProgramType::CGROUP_SKB, ProgramType::SOCKET_FILTER]
                .contains(&program.program_type())
            {
                effect.packet = packet.to_vec();
            }
            effect.apply(program)?;
            verdicts.push(effect.verdict);
            let result = self
                .plan
                .chain
                .as_ref()
                .map_or(Some(effect.verdict), |chain| chain.result(&verdicts));
            if let Some(verdict) = result {
                return Ok(Effect { verdict, ..effect });
            }
        }
    }

    pub(super) fn run_new(&self, packet: &[u8]) -> Result<Effect> {
        let mut effect = Effect::from(packet);
        effect.apply(self.new_program()?).map(|()| effect)
    }

    /// Gives both sides the same entries. One that a map refuses is left out.
    pub(super) fn fill(&self, fields: &Fields, filling: Filling, seed: u64) {
        for (link, salt) in self.links.iter().zip(0..).filter(|(link, _)| !link.is_variable) {
            if let (Ok(old), Ok(new)) =
                (self.loads[link.load].map(&link.old), self.new.map(&link.new))
            {
                for (key, value) in
                    fields.entries(old.shape(), filling, seed.wrapping_add(salt << 8))
                {
                    let _ = old.update(&key, &value).and_then(|()| new.update(&key, &value));
                }
            }
        }
    }

    /// What each map and variable is called, and holds on either side. A variable has one empty key.
    pub(super) fn contents(&self) -> impl Iterator<Item = Result<(String, Contents, Contents)>> {
        self.links.iter().map(|link| {
            let read = |side: &Loaded, name| {
                let contents = match link.is_variable {
                    true => side.variable(name).map(|value| Contents::from([(Vec::new(), value)])),
                    false => side.map(name).and_then(Map::entries),
                };
                contents.map_err(|cause| kernel_error(cause, None))
            };
            let subject =
                format!("{} {}", if link.is_variable { "variable" } else { "map" }, link.new);
            Ok((subject, read(&self.loads[link.load], &link.old)?, read(&self.new, &link.new)?))
        })
    }
}

/// The members that share each load: different programs of one file do, and a repeated one does not.
fn group_by_load(members: &[Subject<'_>]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (position, member) in members.iter().enumerate() {
        let admits = |group: &&mut Vec<usize>| {
            group.iter().map(|&other| &members[other]).all(|other| {
                other.input.member.bytes == member.input.member.bytes && other.name != member.name
            })
        };
        match groups.iter_mut().find(admits) {
            Some(group) => group.push(position),
            None => groups.push(vec![position]),
        }
    }
    groups
}

impl From<&[u8]> for Effect {
    fn from(packet: &[u8]) -> Effect {
        Effect { packet: packet.to_vec(), ..Effect::default() }
    }
}

impl Effect {
    /// Runs one more program on the packet.
    pub(super) fn apply(&mut self, program: &Program) -> Result<()> {
        let kind = program.program_type();
        let mut context = self.context.clone();
        if kind == ProgramType::XDP {
            // `xdp_md` starts with the offsets of the packet's start, after any metadata, and end.
            context.resize(4, 0);
            context.extend((self.packet.len() as u32).to_ne_bytes());
        } else {
            context.resize(SKB_BYTES, 0);
        }
        let run = program.run_with(kernel::Input::new(&self.packet).context(&context));
        let run = run.map_err(|cause| kernel_error(cause, None))?;

        let lasting = match kind {
            ProgramType::XDP => &[0..4, 0..0][..],
            ProgramType::SCHED_CLS => &[MARK, PRIORITY, CONTROL_BLOCK],
            _ => &[MARK, PRIORITY],
        };
        context.fill(0);
        for field in lasting {
            context[field.clone()].copy_from_slice(&run.context[field.clone()]);
        }
        *self = Effect {
            verdict: run.verdict,
            packet: run.packet,
            context,
            duration: self.duration + run.duration,
            programs_run: self.programs_run + 1,
        };
        Ok(())
    }
}
