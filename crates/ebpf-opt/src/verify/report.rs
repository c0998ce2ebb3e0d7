//! What a kernel said.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Estimate;

/// One kernel's verdicts on one object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The kernel's release, as `uname -r` prints it.
    pub kernel: String,
    /// Whether it was asked with only `CAP_BPF` and `CAP_NET_ADMIN`.
    pub low_capabilities: bool,
    /// The programs, in the object's order.
    pub programs: Vec<ProgramVerdict>,
    /// What the object leaves to its loader, and what was chosen in that loader's stead.
    pub assumptions: Vec<String>,
    /// The variables that were given a value, although no code reads them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread_variables: Vec<String>,
    /// Why the guest did not get through the object. The programs that it had not judged are
    /// unverifiable. Only [`Verifier::verify_each`](super::Verifier::verify_each) goes on after that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unfinished: Option<String>,
}

/// One kernel's verdict on one program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProgramVerdict {
    /// The program's name.
    pub name: String,
    /// The type that it was offered as, if it got that far.
    #[serde(rename = "type")]
    pub program_type: Option<String>,
    /// Whether it loads.
    pub verdict: Verdict,
    /// What it cost, if it was accepted.
    pub cost: Option<Cost>,
    /// Why it was not accepted.
    pub failure: Option<Failure>,
    /// After a rewrite: whether the original does not load either. The verdict is then the original's.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub original_fails: bool,
    /// After optimizing: what the original cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_before: Option<Cost>,
    /// After a rewrite: what was given up, because a kernel rejected the first attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// If only kernels newer than the [target](super::Verifier::target) were asked: the estimate for
    /// that, if it ends in a rejection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected_on_target: Option<Estimate>,
    #[serde(skip)]
    pub(crate) work: Work,
}

/// The calls that led to a function, and how often each of its instructions was processed there.
pub(crate) type Visits = (Vec<u32>, Vec<(u32, u32)>);

/// What the full log shows, if that was asked for. Instructions are numbered as the kernel got them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Work {
    pub processed: u32,
    pub stopped_at: Option<u32>,
    pub visits: Vec<Visits>,
}

#[cfg(any(test, feature = "verify"))]
impl ProgramVerdict {
    pub(crate) fn new(name: &str, verdict: Verdict) -> ProgramVerdict {
        ProgramVerdict {
            name: name.to_owned(),
            program_type: None,
            verdict,
            cost: None,
            failure: None,
            original_fails: false,
            cost_before: None,
            retry: None,
            rejected_on_target: None,
            work: Work::default(),
        }
    }
}

/// Whether a program loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It loads.
    Accepted,
    /// The verifier read it and refused it.
    Rejected,
    /// Its code could not be judged here, for want of its type, its attach target, a map or the
    /// kernel's configuration.
    Unverifiable,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Verdict::Accepted => "accepted",
            Verdict::Rejected => "rejected",
            Verdict::Unverifiable => "unverifiable",
        })
    }
}

/// What an accepted program cost the kernel, with the functions that it calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// Instructions that the verifier walked, of the million that it allows.
    pub processed: u32,
    /// States that the verifier stored.
    pub total_states: u32,
    /// The most states that it held at once.
    pub peak_states: u32,
    /// Bytes of machine code; 0 if the JIT is off.
    pub jit_bytes: u32,
    /// Bytes of stack, summed over the functions.
    pub stack_depth: u32,
}

/// Why a program did not load.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The cause, on one line.
    pub reason: String,
    /// Where the verifier stopped, as `file:line: text`, if the object has line information.
    pub source: Option<String>,
    /// The end of the verifier's log, which may be empty.
    pub log: String,
}

impl Failure {
    /// Whether the verifier gave up at its limit of instructions, or of branches that wait.
    pub fn is_too_costly(&self) -> bool {
        // The kernel's log is the only place that tells these from other faults.
        ["BPF program is too large", "jumps is too complex"]
            .iter()
            .any(|words| self.reason.contains(words) || self.log.contains(words))
    }

    pub(crate) fn new(reason: &str) -> Failure {
        Failure { reason: reason.to_owned(), source: None, log: String::new() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.source.as_ref().map_or(Ok(()), |source| write!(f, " ({source})"))
    }
}

/// How a program that had regressed was brought to load again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Retry {
    /// Why the first attempt was rejected.
    pub reason: String,
    /// The passes that were left out for it.
    pub skipped: Vec<String>,
    /// Whether it was kept as it was, with no pass at all.
    pub kept: bool,
}
