//! The reference interpreter.
//!
//! It is stricter than a processor: much that a verifier would refuse on the path taken, such as
//! reading an unset register or stack byte, or a misaligned stack access, is a [`Fault`]. A
//! division by an immediate zero and a shift by too large an immediate run as RFC 9669 defines
//! them, although Linux takes neither.

mod context;
mod execute;
mod helpers;
mod iterators;
mod maps;
mod memory;
mod trace;

use std::collections::BTreeMap;

use crate::image::Image;
pub use helpers::number as helper;
pub use iterators::KFUNCS;
use maps::Map;
use memory::Memory;
pub use trace::Trace;

/// The contents of a map. An array's all-zero values are left out.
pub type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

/// Something that a program may not do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fault {
    #[error("r{0} is read before it is set")]
    UnsetRegister(u8),
    #[error("a stack byte is read before it is set")]
    UnsetStack,
    #[error("{size} bytes at {address:#x} are out of bounds")]
    OutOfBounds { address: u64, size: usize },
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("helper {0} is not modelled")]
    UnknownHelper(i32),
    #[error("the program does not end")]
    Endless,
    #[error("no program or map is called {0}")]
    UnknownName(String),
    #[error("instruction {0}: {1}")]
    At(usize, Box<Fault>),
}

/// A helper call that the outside world sees.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Event {
    pub helper: i32,
    pub numbers: Vec<u64>,
    pub bytes: Vec<u8>,
}

/// What one run leaves behind, apart from maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// `r0`, of which the kernel takes the low half from a packet program.
    pub result: u64,
    /// The input as the program left it.
    pub packet: Vec<u8>,
    /// The plain fields of a packet program's context.
    pub context: Vec<u8>,
    /// In order of occurrence.
    pub events: Vec<Event>,
}

/// A loaded image. Maps keep their contents from run to run.
pub struct Machine<'a> {
    image: &'a Image,
    memory: Memory,
    maps: Vec<Map>,
    /// Feeds the clock and the random numbers, so that a dropped or repeated call shows.
    ticks: u64,
    trace: Trace,
}

impl<'a> Machine<'a> {
    /// Creates the image's maps.
    pub fn new(image: &'a Image) -> Self {
        let mut memory = Memory::default();
        let maps = image.maps.iter().map(|spec| Map::new(spec, image.order, &mut memory)).collect();
        Self { image, memory, maps, ticks: 0, trace: Trace::default() }
    }

    /// Runs the program called `name` on a packet, or on the bytes of its context.
    pub fn run(&mut self, name: &str, input: &[u8]) -> Result<Outcome, Fault> {
        self.trace.0.clear();
        let program = self.image.programs.iter().find(|program| program.name == name);
        execute::run(self, program.ok_or_else(|| Fault::UnknownName(name.into()))?, input)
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
