//! What a walk is told, and what it finds.

use ebpf_ir::{FuncId, KernelVersion};

use crate::{Fault, Profile, Site};

/// The most instructions that a verifier processes.
pub const MAX_PROCESSED: u64 = 1_000_000;

/// How a program is loaded, and how far to follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conditions {
    /// The kernel.
    pub kernel: KernelVersion,
    /// Whether the loader has `CAP_PERFMON`.
    pub privileged: bool,
    /// Whether read-only variables, and the answers to CO-RE's questions, may have any value. The walk
    /// then enters code that the object's own values switch off.
    pub any_settings: bool,
    /// Whether it goes on past a failure that may be the model's own. A kernel stops at the first.
    pub keeps_going: bool,
    /// The instructions after which it gives up with [`Fault::TooMuchWork`].
    pub budget: u64,
    /// Whether to record where the work goes.
    pub profiles: bool,
    /// Whether an output may cost up to twice what its original does.
    pub may_grow: bool,
}

impl Conditions {
    /// As root loads the object on `kernel`, unchanged.
    pub fn new(kernel: KernelVersion) -> Conditions {
        Conditions {
            kernel,
            privileged: true,
            any_settings: false,
            keeps_going: false,
            budget: MAX_PROCESSED,
            profiles: false,
            may_grow: false,
        }
    }

    /// Whether root loads the object with its own settings.
    pub(crate) fn is_plain(self) -> bool {
        self.privileged && !self.any_settings
    }
}

/// A fault, and where it was met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// What is wrong.
    pub fault: Fault,
    /// The instruction that was being processed.
    pub site: Site,
    /// Whether the path there passed a test of something that only the loader knows.
    pub is_doubtful: bool,
}

/// What a verifier would make of a program.
#[derive(Clone, Debug, Default)]
pub struct Walk {
    /// The instructions processed, as in the verifier's log.
    pub processed: u64,
    /// How many different instructions those were.
    pub reached: u64,
    /// In the order in which they were met, and each once.
    pub failures: Vec<Failure>,
    /// The first instruction that is not modelled. No path was followed past one.
    pub unknown: Option<Site>,
    /// The chain of calls that needs the most stack, from the program, with the bytes that count for each frame.
    pub deepest_chain: Vec<(FuncId, u32)>,
    /// Whether it read anything that [`Conditions::any_settings`] makes unknown.
    pub reads_settings: bool,
    /// Whether one path tested a setting again and again at the same place, as a loop that it bounds does.
    pub repeats_setting_test: bool,
    /// Where the work went, if that was asked for.
    pub profile: Option<Profile>,
}

impl Walk {
    /// The failure at which the kernel would stop, as far as that is sure.
    pub fn rejection(&self) -> Option<Failure> {
        self.failures.iter().copied().find(|failure| !failure.is_doubtful)
    }
}
