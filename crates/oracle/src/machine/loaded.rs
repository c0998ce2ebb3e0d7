//! A loaded image, with the state that lasts from run to run.

use std::collections::BTreeMap;

use super::fault::Fault;
use super::maps::{Contents, Map};
use super::memory::Memory;
use super::surroundings::Circumstances;
use super::trace::Trace;
use crate::image::Image;

/// A loaded image. Maps keep their contents from run to run.
pub struct Machine<'a> {
    /// What the next run meets.
    pub circumstances: Circumstances,
    pub(super) image: &'a Image,
    pub(super) memory: Memory,
    pub(super) maps: Vec<Map>,
    /// Feeds the clock and the random numbers, so that a dropped or repeated call shows.
    pub(super) ticks: u64,
    pub(super) trace: Trace,
}

impl<'a> Machine<'a> {
    /// Creates the image's maps.
    pub fn new(image: &'a Image) -> Self {
        let mut memory = Memory::default();
        let maps = image.maps.iter().map(|spec| Map::new(spec, image.order, &mut memory)).collect();
        Self {
            circumstances: Circumstances::default(),
            image,
            memory,
            maps,
            ticks: 0,
            trace: Trace::default(),
        }
    }

    /// Sets an entry of the map called `name`, as user space would.
    pub fn update(&mut self, name: &str, key: &[u8], value: &[u8]) -> Result<(), Fault> {
        let index = self.image.maps.iter().position(|spec| spec.name == name);
        let map = &mut self.maps[index.ok_or_else(|| Fault::UnknownName(name.into()))?];
        match map.update(&mut self.memory, key, value, 0) {
            0 => Ok(()),
            _ => Err(Fault::Forbidden("the entry does not fit the map")),
        }
    }

    /// What the last run did to shared memory.
    pub fn into_trace(self) -> Trace {
        self.trace
    }

    /// The contents of every map, by name.
    pub fn maps(&self) -> BTreeMap<String, Contents> {
        let named = self.image.maps.iter().zip(&self.maps);
        named.map(|(spec, map)| (spec.name.clone(), map.contents(&self.memory))).collect()
    }
}
