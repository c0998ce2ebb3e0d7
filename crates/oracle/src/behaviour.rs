//! Everything that can be seen of a run, and how two runs differ.

use std::collections::BTreeMap;

use crate::generate::Input;
use crate::image::Image;
use crate::machine::{Contents, Fault, Machine, Outcome, Trace};

/// The outcome of a run and the maps after it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Behaviour {
    pub outcome: Outcome,
    pub maps: BTreeMap<String, Contents>,
}

impl Behaviour {
    /// Interprets a program on freshly made maps.
    pub fn interpreted(image: &Image, program: &str, input: &Input) -> Result<Self, Fault> {
        Ok(Self::traced(image, program, input)?.0)
    }

    /// The same, with what another processor could see meanwhile.
    pub fn traced(image: &Image, program: &str, input: &Input) -> Result<(Self, Trace), Fault> {
        let mut machine = Machine::new(image);
        machine.circumstances = input.circumstances;
        for (map, key, value) in &input.entries {
            machine.update(map, key, value)?;
        }
        let behaviour =
            Self { outcome: machine.run(program, &input.packet)?, maps: machine.maps() };
        Ok((behaviour, machine.into_trace()))
    }

    /// The first thing in which `other` differs, in words.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let (a, b) = (&self.outcome, &other.outcome);
        if a.result != b.result {
            return Some(format!("result {:#x} became {:#x}", a.result, b.result));
        }
        if a.events != b.events {
            return Some(format!("events {:x?} became {:x?}", a.events, b.events));
        }
        let in_maps = || {
            let mut names = self.maps.keys().chain(other.maps.keys());
            let name = names.find(|&name| self.maps.get(name) != other.maps.get(name))?;
            let (Some(ours), Some(theirs)) = (self.maps.get(name), other.maps.get(name)) else {
                return Some(format!("{name} is on one side only"));
            };
            let in_value = ours.iter().find_map(|(key, value)| {
                bytes_difference(&format!("{name}{key:x?}"), value, theirs.get(key)?)
            });
            in_value.or_else(|| Some(format!("{name} has other keys")))
        };
        bytes_difference("packet", &a.packet, &b.packet)
            .or_else(|| bytes_difference("context", &a.context, &b.context))
            .or_else(in_maps)
    }
}

fn bytes_difference(name: &str, a: &[u8], b: &[u8]) -> Option<String> {
    let at = (0..a.len().max(b.len())).find(|&at| a.get(at) != b.get(at))? / 8 * 8;
    let word = |bytes: &[u8]| bytes.iter().skip(at).take(8).copied().collect::<Vec<_>>();
    Some(format!("{name} at {at}: {:02x?} became {:02x?}", word(a), word(b)))
}
