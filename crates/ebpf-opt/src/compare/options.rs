//! What a comparison can be told, and how it tells of its progress.

use std::fmt;
use std::sync::Arc;

use ebpf_ir::setting::Setting;

use crate::{Value, settings};

/// What to run the programs on.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) packets: usize,
    pub(super) seed: u64,
    pub(super) capture: Option<Vec<u8>>,
    pub(super) values: Vec<Setting>,
    pub(super) dumps: Vec<(String, Vec<u8>)>,
    pub(super) timed_loads: usize,
    listener: Option<Listener>,
}

/// How far the comparison of one program has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The new program's name.
    pub program: &'a str,
    /// What is being done.
    pub stage: Stage,
    /// The steps of that which are done.
    pub done: usize,
    /// The steps that it takes at most.
    pub total: usize,
}

/// A part of a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Running the packets.
    Running,
    /// Looking, on fresh loads, for the packet that made a map differ.
    Locating,
    /// Timing fresh loads.
    Timing,
}

#[derive(Clone)]
struct Listener(Arc<dyn Fn(Progress<'_>) + Send + Sync>);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}

impl Default for Options {
    fn default() -> Options {
        Options {
            packets: 1000,
            seed: 0,
            capture: None,
            values: Vec::new(),
            dumps: Vec::new(),
            timed_loads: 10,
            listener: None,
        }
    }
}

impl Options {
    /// A thousand generated packets, timed over ten loads.
    pub fn new() -> Options {
        Options::default()
    }

    /// How many packets to generate, at most a million.
    pub fn packets(self, packets: usize) -> Options {
        Options { packets, ..self }
    }

    /// Chooses other packets, times and random numbers, and other contents for the maps.
    pub fn seed(self, seed: u64) -> Options {
        Options { seed, ..self }
    }

    /// Takes the packets from the contents of a pcap or pcapng file. An error in it is about the
    /// input after the new object.
    pub fn capture(self, file: impl Into<Vec<u8>>) -> Options {
        Options { capture: Some(file.into()), ..self }
    }

    /// Gives a global variable, or an element or field of one, its load-time [`Value`], in each
    /// object that has it.
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<Value>) -> Options {
        self.values.push(settings::new(variable, value));
        self
    }

    /// Gives the original's map of this name, and its counterpart, the entries in the contents of a
    /// file from `bpftool --json map dump`. It then gets no made-up ones. Errors count these files as
    /// the inputs after the new object and any capture.
    pub fn map(mut self, name: impl Into<String>, dump: impl Into<Vec<u8>>) -> Options {
        self.dumps.push((name.into(), dump.into()));
        self
    }

    /// The number of fresh loads whose median time is reported. With 0, nothing is timed. With
    /// very large maps, at most three are made.
    pub fn timed_loads(self, timed_loads: usize) -> Options {
        Options { timed_loads, ..self }
    }

    /// Calls `listener` after every step, which may be a million times a second.
    pub fn on_progress(self, listener: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Options {
        Options { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    pub(super) fn tell(&self, program: &str, stage: Stage, done: usize, total: usize) {
        if let Some(listener) = &self.listener {
            listener.0(Progress { program, stage, done, total });
        }
    }
}
