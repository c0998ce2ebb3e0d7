//! What a check allows.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::{Error, ErrorKind, input};

/// A figure of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Metric {
    /// Slots of code.
    Slots,
    /// Bytes of stack on the deepest chain of calls.
    StackDepth,
    /// Maps referred to.
    Maps,
    /// Places that make a tail call.
    TailCalls,
    /// Instructions that a verifier walked.
    Processed,
    /// Bytes of machine code that a kernel made.
    JitBytes,
    /// Instructions that a model of the verifier walked.
    Estimate,
}

const NAMES: [(Metric, &str); 7] = [
    (Metric::Slots, "slots"),
    (Metric::StackDepth, "stack_depth"),
    (Metric::Maps, "maps"),
    (Metric::TailCalls, "tail_calls"),
    (Metric::Processed, "processed"),
    (Metric::JitBytes, "jit_bytes"),
    (Metric::Estimate, "estimate"),
];

impl Metric {
    /// Whether it takes a kernel to tell.
    pub fn needs_kernel(self) -> bool {
        matches!(self, Metric::Processed | Metric::JitBytes)
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl FromStr for Metric {
    type Err = Error;

    /// Takes the name that a baseline uses, as in `stack_depth`, also with hyphens.
    fn from_str(text: &str) -> Result<Metric, Error> {
        let name = text.trim().to_ascii_lowercase().replace('-', "_");
        NAMES.iter().find(|row| row.1 == name).map(|row| row.0).ok_or_else(|| {
            let names = input::list(NAMES.map(|row| row.1));
            Error::new(ErrorKind::Usage, format!("no figure is called {text:?}; there are {names}"))
        })
    }
}

/// How much a figure may grow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Growth {
    /// By this many.
    By(u64),
    /// By this percentage of the baseline's figure.
    Percent(f64),
    /// Without limit.
    Any,
}

impl Growth {
    pub(super) fn allows(self, before: u64, after: u64) -> bool {
        let grown = after.saturating_sub(before);
        match self {
            Growth::By(allowed) => grown <= allowed,
            // Dividing last makes a growth of exactly the percentage compare as equal to it.
            Growth::Percent(allowed) => {
                grown == 0 || grown as f64 * 100.0 / before as f64 <= allowed
            }
            Growth::Any => true,
        }
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Growth::By(count) => write!(f, "{count}"),
            Growth::Percent(percent) => write!(f, "{percent}%"),
            Growth::Any => f.write_str("any"),
        }
    }
}

impl FromStr for Growth {
    type Err = Error;

    /// Takes `12`, `2.5%` or `any`.
    fn from_str(text: &str) -> Result<Growth, Error> {
        let growth = match text.trim().strip_suffix('%') {
            Some(percent) => (percent.trim().parse().ok())
                .filter(|percent| (0.0..f64::INFINITY).contains(percent))
                .map(Growth::Percent),
            None if text.trim().eq_ignore_ascii_case("any") => Some(Growth::Any),
            None => text.trim().parse().ok().map(Growth::By),
        };
        let message = || format!("{text:?} is no growth; write it as in 12, 2.5% or any");
        growth.ok_or_else(|| Error::new(ErrorKind::Usage, message()))
    }
}

/// What a check allows each program.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Limits {
    growth: Option<Growth>,
    growth_of: BTreeMap<Metric, Growth>,
    budgets: BTreeMap<Metric, u64>,
    pub(super) allow_rejections: bool,
    pub(super) allow_new_needs: bool,
}

impl Limits {
    /// Allows no growth, and sets no budget.
    pub fn new() -> Limits {
        Limits::default()
    }

    /// Allows this much growth of each figure that has no allowance of its own.
    pub fn max_growth(self, growth: Growth) -> Limits {
        Limits { growth: Some(growth), ..self }
    }

    /// Allows this much growth of one figure.
    pub fn max_growth_of(mut self, metric: Metric, growth: Growth) -> Limits {
        self.growth_of.insert(metric, growth);
        self
    }

    /// The most that a figure may be, whatever the baseline says. It holds for new programs too.
    pub fn budget(mut self, metric: Metric, most: u64) -> Limits {
        self.budgets.insert(metric, most);
        self
    }

    /// Lets a newly rejected program pass.
    pub fn allow_rejections(self, allow_rejections: bool) -> Limits {
        Limits { allow_rejections, ..self }
    }

    /// Lets a build pass that needs a newer kernel, or cannot reuse a pinned map.
    pub fn allow_new_needs(self, allow_new_needs: bool) -> Limits {
        Limits { allow_new_needs, ..self }
    }

    pub(super) fn growth(&self, metric: Metric) -> Growth {
        self.growth_of.get(&metric).copied().or(self.growth).unwrap_or(Growth::By(0))
    }

    pub(super) fn most(&self, metric: Metric) -> Option<u64> {
        self.budgets.get(&metric).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_of_exactly_the_allowance_passes() {
        for (allowance, before, most) in [
            ("0", 7, 7),
            ("3", 7, 10),
            ("10%", 50, 55),
            ("0.7%", 1000, 1007),
            ("29%", 100, 129),
            ("50%", 0, 0),
        ] {
            let growth: Growth = allowance.parse().unwrap();
            assert!(growth.allows(before, most), "{allowance}");
            assert!(!growth.allows(before, most + 1), "{allowance}");
        }
    }

    #[test]
    fn nonsense_is_no_growth() {
        for text in ["", "%", "-1", "-1%", "1.5", "NaN%", "inf%", "1,5%"] {
            assert!(text.parse::<Growth>().is_err(), "{text}");
        }
    }

    #[test]
    fn metrics_are_spelled_as_in_json() {
        for (metric, name) in NAMES {
            assert_eq!(metric.to_string(), name);
            assert_eq!(serde_json::to_value(metric).unwrap(), name);
        }
    }
}
