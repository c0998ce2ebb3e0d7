//! What the validator says of a rewrite.

use serde::Serialize;

/// What holds for every proof.
const NOT_COVERED: [&str; 5] = [
    "whether a verifier accepts the output",
    "what other CPUs see meanwhile",
    "the writing of the file",
    "the joining of programs, and guards",
    "placeholders that a loader replaces",
];

/// The verdict on each function that was to change. See [`Options::prove`](crate::Options::prove).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Proof {
    /// The functions that changed, and behave as before on every input.
    pub proved: Vec<String>,
    /// The others. The optimizer has left them as they were.
    pub unproved: Vec<UnprovedFunction>,
    /// What the proof says nothing about.
    pub not_covered: Vec<&'static str>,
}

impl Default for Proof {
    fn default() -> Proof {
        Proof { proved: Vec::new(), unproved: Vec::new(), not_covered: NOT_COVERED.into() }
    }
}

/// A function whose new code was not proved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct UnprovedFunction {
    /// Its name.
    pub name: String,
    /// Where the validator stopped.
    pub reason: String,
    /// Whether the two versions differ in the validator's model, which knows less than the optimizer does.
    pub refuted: bool,
}
