//! Two builds side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::baseline::{Entry, KernelEntry};
use super::{Baseline, Growth, Limits, Metric, NeedChange, needs};
use crate::verify::Verdict;

/// How a build compares with a baseline.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether no program has a [`Violation`], and no change of needs breaks a deployment unallowed.
    pub passed: bool,
    /// The programs of both, sorted by object and name.
    pub programs: Vec<ProgramComparison>,
    /// What the objects of both need otherwise than before.
    pub needs: Vec<NeedChange>,
    /// The kernel series that were asked now and of which the baseline has no figures.
    pub new_kernels: Vec<String>,
    /// The kernel series of which the baseline has figures and that were not asked now.
    pub unchecked_kernels: Vec<String>,
}

/// One program, before and after.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ProgramComparison {
    /// The name of its object.
    pub object: String,
    /// Its name.
    pub name: String,
    /// Whether both builds have it, and whether it differs.
    pub status: Presence,
    /// Each figure, changed or not.
    pub figures: Vec<Figure>,
    /// Each kernel's verdict, changed or not.
    pub verdicts: Vec<VerdictChange>,
    /// Why it fails the check.
    pub violations: Vec<Violation>,
}

/// What became of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Presence {
    /// What can be compared is the same.
    Unchanged,
    /// A figure or a verdict differs.
    Changed,
    /// The baseline lacks it.
    Added,
    /// Only the baseline has it.
    Removed,
}

/// One figure, before and after.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Figure {
    /// What is counted.
    pub metric: Metric,
    /// The kernel series that counted it, if it takes one.
    pub kernel: Option<String>,
    /// The baseline's figure.
    pub before: Option<u64>,
    /// The build's.
    pub after: Option<u64>,
}

/// One kernel's verdict, before and after.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VerdictChange {
    /// The kernel's series.
    pub kernel: String,
    /// The baseline's verdict.
    pub before: Option<Verdict>,
    /// The build's.
    pub after: Verdict,
}

/// A reason to fail the check.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Violation {
    /// A figure grew too much.
    #[non_exhaustive]
    Grew {
        /// The figure.
        figure: Figure,
        /// What was allowed.
        allowed: Growth,
    },
    /// A figure is above its budget.
    #[non_exhaustive]
    OverBudget {
        /// The figure.
        figure: Figure,
        /// The budget.
        budget: u64,
    },
    /// The program loaded and no longer does, or is rejected and was not known to be.
    #[non_exhaustive]
    NewlyRejected {
        /// The kernel's series.
        kernel: String,
        /// What the kernel said.
        reason: Option<String>,
    },
}

impl Figure {
    /// Whether both sides have the figure, and disagree.
    pub fn differs(&self) -> bool {
        self.before.zip(self.after).is_some_and(|(before, after)| before != after)
    }

    fn label(&self) -> String {
        let on = self.kernel.as_ref().map(|kernel| format!(" on {kernel}"));
        format!("{}{}", self.metric, on.unwrap_or_default())
    }

    fn violations(&self, limits: &Limits) -> impl Iterator<Item = Violation> + use<> {
        let (allowed, figure) = (limits.growth(self.metric), || self.clone());
        let grew = (self.before.zip(self.after))
            .filter(|&(before, after)| !allowed.allows(before, after))
            .map(|_| Violation::Grew { figure: figure(), allowed });
        let over = (limits.most(self.metric))
            .filter(|&budget| self.after > Some(budget))
            .map(|budget| Violation::OverBudget { figure: figure(), budget });
        grew.into_iter().chain(over)
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Violation::Grew { figure, allowed } => {
                let (before, after) = (figure.before.unwrap_or(0), figure.after.unwrap_or(0));
                write!(
                    f,
                    "{} grew from {before} to {after}; allowed growth is {allowed}",
                    figure.label()
                )
            }
            Violation::OverBudget { figure, budget } => {
                write!(
                    f,
                    "{} is {}, over the budget of {budget}",
                    figure.label(),
                    figure.after.unwrap_or(0)
                )
            }
            Violation::NewlyRejected { kernel, reason } => {
                write!(f, "newly rejected on {kernel}")?;
                reason.as_ref().map_or(Ok(()), |reason| write!(f, ": {reason}"))
            }
        }
    }
}

impl Baseline {
    /// Holds the build `now` to this baseline. A kernel's figures are compared only with those of
    /// the same series. Added and removed programs fail no check for that alone.
    pub fn compare(&self, now: &Baseline, limits: &Limits) -> Comparison {
        let mut pairs = BTreeMap::<_, [Option<&Entry>; 2]>::new();
        let mut kernels = [BTreeSet::new(), BTreeSet::new()];
        for (side, build) in [self, now].into_iter().enumerate() {
            for (object, programs) in &build.objects {
                for (name, entry) in programs {
                    pairs.entry((object, name)).or_default()[side] = Some(entry);
                    kernels[side].extend(entry.kernels.keys().cloned());
                }
            }
        }
        let programs: Vec<_> = (pairs.into_iter())
            .map(|((object, name), [before, after])| program(object, name, before, after, limits))
            .collect();
        let of_object = |(object, new): (&String, _)| {
            Some(needs::changes(object, self.needs.get(object)?, new))
        };
        let needs = Vec::from_iter(now.needs.iter().filter_map(of_object).flatten());
        Comparison {
            passed: programs.iter().all(|program| program.violations.is_empty())
                && (limits.allow_new_needs || needs.iter().all(|change| change.breaks.is_none())),
            programs,
            needs,
            new_kernels: kernels[1].difference(&kernels[0]).cloned().collect(),
            unchecked_kernels: kernels[0].difference(&kernels[1]).cloned().collect(),
        }
    }
}

fn program(
    object: &str,
    name: &str,
    before: Option<&Entry>,
    after: Option<&Entry>,
    limits: &Limits,
) -> ProgramComparison {
    let mut figures = side_by_side(None, before.map(Entry::figures), after.map(Entry::figures));
    let (mut verdicts, mut violations) = (Vec::new(), Vec::new());
    for (kernel, new) in after.into_iter().flat_map(|entry| &entry.kernels) {
        let old = before.and_then(|entry| entry.kernels.get(kernel));
        figures.extend(side_by_side(
            Some(kernel),
            old.map(KernelEntry::figures),
            Some(new.figures()),
        ));
        let change = VerdictChange {
            kernel: kernel.clone(),
            before: old.map(|old| old.verdict),
            after: new.verdict,
        };
        let is_newly_rejected = match (change.before, change.after) {
            (Some(Verdict::Accepted), after) => after != Verdict::Accepted,
            (before, after) => after == Verdict::Rejected && before != Some(Verdict::Rejected),
        };
        if is_newly_rejected && !limits.allow_rejections {
            violations.push(Violation::NewlyRejected {
                kernel: kernel.clone(),
                reason: new.reason.clone(),
            });
        }
        verdicts.push(change);
    }
    for (kernel, &estimate) in after.into_iter().flat_map(|entry| &entry.estimates) {
        figures.push(Figure {
            metric: Metric::Estimate,
            kernel: Some(kernel.clone()),
            before: before.and_then(|entry| entry.estimates.get(kernel).copied()),
            after: Some(estimate),
        });
    }
    violations.extend(figures.iter().flat_map(|figure| figure.violations(limits)));
    let flipped =
        |change: &VerdictChange| change.before.is_some_and(|before| before != change.after);
    let status = match (before, after) {
        (None, _) => Presence::Added,
        (_, None) => Presence::Removed,
        _ if figures.iter().any(Figure::differs) || verdicts.iter().any(flipped) => {
            Presence::Changed
        }
        _ => Presence::Unchanged,
    };
    ProgramComparison {
        object: object.to_owned(),
        name: name.to_owned(),
        status,
        figures,
        verdicts,
        violations,
    }
}

fn side_by_side<const N: usize>(
    kernel: Option<&String>,
    before: Option<[(Metric, Option<u64>); N]>,
    after: Option<[(Metric, Option<u64>); N]>,
) -> Vec<Figure> {
    let figure = |(index, (metric, _)): (usize, (Metric, _))| Figure {
        metric,
        kernel: kernel.cloned(),
        before: before.and_then(|figures| figures[index].1),
        after: after.and_then(|figures| figures[index].1),
    };
    after.or(before).into_iter().flatten().enumerate().map(figure).collect()
}
