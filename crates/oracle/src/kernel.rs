//! Loads and runs generated programs in the running kernel.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};

use ebpf_opt_verify::{self as verify, Cost, Error, Map, MapShape, MapType, Options, ProgramType};

use crate::behaviour::Behaviour;
use crate::generate::{Input, JUMPS, maps};
use crate::image::{Context, MapKind, Program};
use crate::isa::{Op, Order, encode};
use crate::machine::{Outcome, helper};

/// One set of the generator's maps, which all programs share.
pub struct Kernel {
    maps: Vec<Map>,
}

/// A loaded program with its cost, or the end of the verifier's log.
pub type Answer = Result<(verify::Program, Cost), String>;

/// Filled slots of a program array.
pub struct Slots<'a> {
    array: &'a Map,
    count: u32,
}

impl Drop for Slots<'_> {
    fn drop(&mut self) {
        (0..self.count).for_each(|index| _ = self.array.delete(&index.to_ne_bytes()));
    }
}

impl Kernel {
    /// Creates the maps.
    pub fn new() -> Result<Self, Error> {
        verify::check_kernel()?;
        let maps = maps().into_iter().map(|map| {
            let map_type = match map.kind {
                MapKind::Array => MapType::ARRAY,
                MapKind::Hash => MapType::HASH,
                MapKind::Programs => MapType::PROG_ARRAY,
                MapKind::Stream => MapType(ebpf_ir::map_type::BPF_MAP_TYPE_RINGBUF as u32),
            };
            let [key, value, entries] =
                [map.key_size, map.value_size, map.max_entries].map(|n| n as u32);
            Map::create(&map.name, MapShape::new(map_type, key, value, entries))
        });
        Ok(Self { maps: maps.collect::<Result<_, _>>()? })
    }

    /// Offers a little-endian program to the verifier.
    pub fn load(&self, program: &Program, low_capabilities: bool) -> Result<Answer, Error> {
        let kind =
            if program.context == Context::Xdp { ProgramType::XDP } else { ProgramType::SCHED_CLS };
        let (code, maps) = (encode(&program.code, Order::Little), Vec::from_iter(&self.maps));
        let options = Options::new().low_capabilities(low_capabilities);
        match verify::Program::load_raw(&code, kind, &maps, &options) {
            Ok(loaded) => Ok(Ok(loaded)),
            Err(Error::NotLoaded { failure, .. }) => {
                Ok(Err(format!("{}\n{}", failure.reason, failure.log)))
            }
            Err(error) => Err(error),
        }
    }

    /// Puts programs into the first slots of the program array, until the result is dropped.
    pub fn fill_slots(&self, programs: &[verify::Program]) -> Result<Slots<'_>, Error> {
        let slots = Slots { array: &self.maps[JUMPS as usize], count: programs.len() as u32 };
        for (index, program) in (0u32..).zip(programs) {
            slots.array.update(&index.to_ne_bytes(), &program.as_fd().as_raw_fd().to_ne_bytes())?;
        }
        Ok(slots)
    }

    /// Runs a program that [`Kernel::load`] gave.
    pub fn run(&self, program: &verify::Program, input: &Input) -> Result<Behaviour, Error> {
        run(program, &self.maps, input)
    }
}

/// Runs a program on maps that hold the input alone. Neither context nor events are reported.
pub fn run(program: &verify::Program, maps: &[Map], input: &Input) -> Result<Behaviour, Error> {
    let holds_data = |map: &&Map| [MapType::ARRAY, MapType::HASH].contains(&map.shape().map_type);
    let maps: Vec<&Map> = maps.iter().filter(holds_data).filter(|map| map.is_writable()).collect();
    for map in &maps {
        if map.shape().map_type == MapType::HASH {
            map.entries()?.keys().try_for_each(|key| map.delete(key).map(drop))?;
        }
        let mut entries = input.entries.iter().filter(|entry| entry.0 == map.name());
        entries.try_for_each(|(_, key, value)| map.update(key, value))?;
    }
    let is_tracer = ![ProgramType::XDP, ProgramType::SCHED_CLS].contains(&program.program_type());
    let run = program.run(if is_tracer { &[] } else { &input.packet })?;
    let mut contents = BTreeMap::new();
    for map in maps {
        let mut entries = map.entries()?;
        entries.retain(|_, value| {
            map.shape().map_type == MapType::HASH || value.iter().any(|&b| b != 0)
        });
        contents.insert(map.name().to_owned(), entries);
    }
    let outcome = Outcome {
        result: run.verdict.into(),
        packet: run.packet,
        context: Vec::new(),
        events: Vec::new(),
    };
    Ok(Behaviour { outcome, maps: contents })
}

/// Whether two runs in a kernel must give the same.
pub fn is_repeatable(program: &Program) -> bool {
    let varies = [helper::KTIME, helper::RANDOM, helper::PROCESSOR_ID].map(Op::Helper);
    !program.code.iter().any(|op| varies.contains(op))
}

impl Behaviour {
    /// Leaves out what a run in the kernel does not report, going by one such run.
    pub fn as_seen_by(mut self, kernel: &Self) -> Self {
        self.outcome.context.clear();
        self.outcome.events.clear();
        self.maps.retain(|name, _| kernel.maps.contains_key(name));
        self
    }
}
