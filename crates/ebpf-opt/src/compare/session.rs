//! Both sides of a comparison, loaded.

use std::time::Duration;

use ebpf_opt_verify::{self as kernel, Loaded, Map, Program, ProgramType};

use super::buffers::Buffers;
use super::fill::{Fields, Filling};
use super::plan::{Code, Given, Plan};
use super::stores::{Finding, Mismatch, compare_maps, compare_variables};
use super::world;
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

pub(super) struct Session<'a> {
    plan: &'a Plan<'a>,
    loads: Vec<Loaded>,
    new: Loaded,
    links: Vec<Link>,
    buffers: Vec<Buffers>,
    not_compared: Vec<String>,
}

impl<'a> Session<'a> {
    pub(super) fn load(plan: &'a Plan<'a>, packets: usize, code: Code) -> Result<Session<'a>> {
        let loads = load_old(plan, packets, code)?;
        let mut session = Session::of(plan, loads, load_new(plan, packets, code)?)?;
        session.open_buffers();
        Ok(session)
    }

    /// One that cannot be opened stays among the maps that are not compared.
    fn open_buffers(&mut self) {
        let mut opened = Vec::new();
        for (load, loaded) in self.loads.iter().enumerate() {
            for old in loaded.maps().iter().filter(|map| map.shape().map_type.holds_events()) {
                let name = self.plan.new_name(load, old.name());
                if !opened.contains(&name)
                    && let Ok(buffers) = self.new.map(name).and_then(|new| Buffers::open(old, new))
                {
                    opened.push(name);
                    self.buffers.push(buffers);
                    self.not_compared.retain(|other| other != old.name());
                }
            }
        }
    }

    /// The first difference in the events since the last call. With `other`, between the two originals.
    pub(super) fn compare_events(&self, other: Option<&Session<'_>>) -> Result<Option<Mismatch>> {
        let mut first = None;
        for (index, buffers) in self.buffers.iter().enumerate() {
            let other = other.and_then(|other| other.buffers.get(index));
            first = first.or(buffers.compare(other).map_err(|cause| kernel_error(cause, None))?);
        }
        Ok(first)
    }

    fn given(&self, link: &Link) -> Option<&'a Given> {
        self.plan.given.iter().find(|given| !link.is_variable && given.map == link.old)
    }

    fn add_given_entries(&self) -> Result<()> {
        for (link, given) in self.links.iter().filter_map(|link| Some((link, self.given(link)?))) {
            let add = |side: &Loaded, name| {
                let map = side.map(name)?;
                given.entries.iter().try_for_each(|(key, value)| map.update(key, value))
            };
            let added =
                add(&self.loads[link.load], &link.old).and_then(|()| add(&self.new, &link.new));
            added.map_err(|cause| Error::new(ErrorKind::Usage, cause).at(given.position))?;
        }
        Ok(())
    }

    pub(super) fn of(plan: &'a Plan<'a>, loads: Vec<Loaded>, new: Loaded) -> Result<Session<'a>> {
        let mut session = Session {
            plan,
            loads,
            new,
            links: Vec::new(),
            buffers: Vec::new(),
            not_compared: Vec::new(),
        };
        (0..session.loads.len()).for_each(|load| session.link(load));
        session.check_types()?;
        session.add_given_entries()?;
        Ok(session)
    }

    fn link(&mut self, load: usize) {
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
                || map.name() == world::SECTION
        };
        let maps =
            loaded.maps().iter().filter(|map| !is_covered(map)).map(|map| (map.name(), false));
        for (old, is_variable) in maps.chain(variables) {
            let new = self.plan.new_name(load, old);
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
        self.loads[self.plan.old[member].load]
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
                .map_or(Some(effect.verdict), |chain| chain.semantics.result(&verdicts));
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
        for (link, salt) in self
            .links
            .iter()
            .zip(0..)
            .filter(|(link, _)| !link.is_variable && self.given(link).is_none())
        {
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

    /// Gives both sides what their stubs read.
    pub(super) fn set_world(&self, contents: &[u8]) -> Result<()> {
        let sides = self.loads.iter().chain([&self.new]);
        let mut maps = sides.flat_map(|side| side.map(world::SECTION));
        maps.try_for_each(|map| map.update(&[0; 4], contents))
            .map_err(|cause| kernel_error(cause, None))
    }

    /// How many bytes the new object's maps of data can hold.
    pub(super) fn map_bytes(&self) -> usize {
        let maps = self.new.maps().iter().filter(|map| map.shape().map_type.holds_data());
        maps.map(|map| map.value_size().unwrap_or(0).max(8) * map.shape().max_entries as usize)
            .sum()
    }

    pub(super) fn into_not_compared(self) -> Vec<String> {
        self.not_compared
    }

    /// How many maps and variables are compared.
    pub(super) fn stores(&self) -> usize {
        self.links.len()
    }

    /// Compares one of them between the two sides.
    pub(super) fn compare_store(&self, store: usize) -> Result<Finding> {
        let link = &self.links[store];
        link.compare(&self.loads[link.load], &self.new, &link.new)
    }

    /// Whether the originals hold the same here as in another load.
    pub(super) fn originals_agree(&self, other: &Session<'_>) -> Result<bool> {
        for link in &self.links {
            if link.compare(&self.loads[link.load], &other.loads[link.load], &link.old)?.0.is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Link {
    fn compare(&self, old: &Loaded, other: &Loaded, name_in_other: &str) -> Result<Finding> {
        let compare = if self.is_variable { compare_variables } else { compare_maps };
        compare((old, &self.old), (other, name_in_other)).map_err(|cause| kernel_error(cause, None))
    }
}

pub(super) fn load_old(plan: &Plan<'_>, packets: usize, code: Code) -> Result<Vec<Loaded>> {
    let mut loads: Vec<Loaded> = Vec::new();
    for load in 0..plan.loads() {
        // Maps that became one in the new object were one in the chain: pinned, or shared. And
        // a member draws the random numbers that follow those of the member before.
        let is_joined = |earlier: usize, map: &Map| {
            map.name() == world::SECTION
                || !map.name().starts_with('.')
                    && plan.new_name(earlier, map.name()) == plan.new_name(load, map.name())
        };
        let earlier = loads.iter().enumerate();
        let shared = earlier.flat_map(|(earlier, loaded)| {
            loaded.maps().iter().filter(move |map| is_joined(earlier, map))
        });
        let subjects: Vec<_> = plan.old.iter().filter(|subject| subject.load == load).collect();
        let input = subjects[0].input;
        let loaded = kernel::load_sharing(
            input.bytes(code),
            &plan.load_options(&subjects, packets)?,
            &shared.collect::<Vec<_>>(),
        );
        loads.push(loaded.map_err(|cause| kernel_error(cause, Some(input.position)))?);
    }
    Ok(loads)
}

/// If the original loads and this does not, that is a finding and not an unusable input.
pub(super) fn load_new(plan: &Plan<'_>, packets: usize, code: Code) -> Result<Loaded> {
    let input = plan.new.input;
    kernel::load(input.bytes(code), &plan.load_options(&[&plan.new], packets)?)
        .map_err(|cause| Error::new(ErrorKind::Rejected, cause).at(input.position))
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
