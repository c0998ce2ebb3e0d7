//! What comparing found.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

/// The result of [`compare`](super::compare).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The programs that were run.
    pub programs: Vec<Comparison>,
    /// Those that could not be.
    pub skipped: Vec<Skipped>,
    /// The variables that were given a value, although no code of the originals reads them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread_variables: Vec<String>,
}

impl Report {
    /// Whether each program that was run is the [same](Outcome::Same), and none is missing.
    pub fn passed(&self) -> bool {
        self.programs.iter().all(|program| program.outcome == Outcome::Same)
            && !self.skipped.iter().any(|skipped| skipped.missing)
    }
}

/// One new program, against its original or its chain.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The new program's name.
    pub name: String,
    /// Whether the two behaved alike.
    pub outcome: Outcome,
    /// How many times both were run, up to the first difference.
    pub runs: usize,
    /// How many packets the kernel would not run the original on, for being too short or too long.
    pub refused_packets: usize,
    /// How often the original gave each verdict. With only one, little of it may have been reached.
    pub verdicts: BTreeMap<i32, usize>,
    /// The first difference.
    pub difference: Option<Difference>,
    /// The helpers through which the original reads clocks or random numbers. Both sides get the
    /// same answers from them.
    pub nondeterministic_helpers: Vec<String>,
    /// The original's maps and variables that were not compared, because they hold sockets
    /// or programs, or because the new object lacks them.
    pub not_compared: Vec<String>,
    /// The time that each takes, if it was measured.
    pub time: Option<Timing>,
}

/// Whether two programs behaved alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// No run told them apart.
    Same,
    /// One did.
    Different,
    /// One did, but two loads of the original disagree as well, so that proves nothing either way.
    Nondeterministic,
}

/// The packet that told two programs apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// Its number, from 1.
    pub number: usize,
    /// Its bytes, as an Ethernet frame. JSON has them in hexadecimal.
    #[serde(serialize_with = "as_hex")]
    pub packet: Vec<u8>,
    /// Whether the maps had been filled by then.
    pub maps_filled: bool,
    /// What differs, such as `the verdict` or `map counters, key 02000000`.
    pub subject: String,
    /// What the original made of it.
    pub old: String,
    /// What the new program made of it.
    pub new: String,
}

/// Nanoseconds per packet, with filled maps, less what an empty program takes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The original; for a chain, its members without the cost of going from one to the next.
    pub old_ns: f64,
    /// The new program.
    pub new_ns: f64,
}

/// A program that was not run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Skipped {
    /// Its name.
    pub name: String,
    /// Why not.
    pub reason: String,
    /// Whether that is because the new object should have it, and does not.
    pub missing: bool,
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn as_hex<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&hex(bytes))
}
