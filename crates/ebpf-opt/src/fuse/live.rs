//! The counters and switches of a chain that is loaded.

use std::collections::BTreeMap;

use ebpf_opt_fuse::panel::{COUNTS_MAP, COUNTS_PER_MEMBER, Panel};
use ebpf_opt_verify::{Map, MapType};
use serde::Serialize;

use crate::found::{failure, open};
use crate::location::Location;
use crate::{Error, ErrorKind, Result, input};

const KEY: [u8; 4] = [0; 4];

/// A chain in the running kernel that was fused with counters or switches.
#[derive(Debug)]
pub struct Live {
    panel: Map,
    counts: Option<Map>,
}

/// One member of a loaded chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemberState {
    /// Its program's name.
    pub name: String,
    /// Whether it runs.
    pub on: bool,
    /// How often it has run, on all CPUs together, if the chain counts.
    pub runs: Option<u64>,
    /// How often it gave each verdict that it has given.
    pub verdicts: BTreeMap<String, u64>,
}

fn read(map: &Map) -> Option<Panel> {
    let shape = map.shape();
    let is_section = shape.map_type == MapType::ARRAY && shape.max_entries == 1;
    Panel::parse(&is_section.then(|| map.lookup(&KEY))?.ok()??)
}

impl Live {
    /// Finds the chain's maps at `location`, which names its program or a folder of its pins.
    pub fn find(location: &Location) -> Result<Live> {
        let refuse = |cause: &str| Err(Error::new(ErrorKind::Input, cause.to_owned()));
        let with_id = |map: Map| Ok((map.id().map_err(failure)?, map));
        let maps: BTreeMap<_, _> =
            open(location)?.into_iter().map(with_id).collect::<Result<_>>()?;
        let (mut panels, others): (Vec<_>, Vec<_>) =
            maps.into_values().partition(|map| read(map).is_some());
        let panel = match panels.len() {
            0 => return refuse("no chain that was fused with counters or switches is there"),
            1 => panels.remove(0),
            _ => return refuse("several chains are there; name the program of one"),
        };
        let is_counts = |map: &Map| map.kernel_name().is_ok_and(|name| name == COUNTS_MAP);
        Ok(Live { panel, counts: others.into_iter().find(is_counts) })
    }

    fn panel(&self) -> Result<Panel> {
        read(&self.panel)
            .ok_or_else(|| Error::new(ErrorKind::Input, "the chain's panel was overwritten"))
    }

    /// The members, in the order in which they run.
    pub fn members(&self) -> Result<Vec<MemberState>> {
        let panel = self.panel()?;
        let mut totals = vec![0u64; panel.members.len() * COUNTS_PER_MEMBER];
        if let Some(counts) = &self.counts {
            let all_cpus = counts.lookup(&KEY).map_err(failure)?.unwrap_or_default();
            for (word, position) in all_cpus.as_chunks().0.iter().zip((0..totals.len()).cycle()) {
                totals[position] = totals[position].wrapping_add(u64::from_ne_bytes(*word));
            }
        }
        let state = |((name, on), counts): (&(String, bool), &[u64])| MemberState {
            name: name.clone(),
            on: *on,
            runs: self
                .counts
                .is_some()
                .then(|| counts.iter().fold(0u64, |sum, &n| sum.wrapping_add(n))),
            verdicts: panel.verdicts().zip(counts.iter().copied()).filter(|it| it.1 > 0).collect(),
        };
        Ok(panel.members.iter().zip(totals.chunks(COUNTS_PER_MEMBER)).map(state).collect())
    }

    /// Turns a member on or off, for the runs that reach it from now on. `member` is its name, or
    /// its position from 1.
    pub fn switch(&self, member: &str, on: bool) -> Result<()> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::Usage, cause));
        let mut panel = self.panel()?;
        if !self.panel.is_writable() {
            return refuse("the chain was fused without switches".to_owned());
        }
        let is_meant = |&at: &usize| {
            panel.members[at].0 == Panel::shortened(member) || member.parse() == Ok(at + 1)
        };
        match Vec::from_iter((0..panel.members.len()).filter(is_meant))[..] {
            [position] => panel.members[position].1 = on,
            [] => {
                let names = input::list(panel.members.iter().map(|it| it.0.clone()));
                return refuse(format!("there is no member {member:?}; there are {names}"));
            }
            _ => {
                return refuse(format!(
                    "several members are called {member:?}; give a position from 1"
                ));
            }
        }
        self.panel.update(&KEY, &panel.to_bytes()).map_err(failure)
    }
}
