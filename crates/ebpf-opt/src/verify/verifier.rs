//! Which kernels to ask, and how.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ebpf_ir::setting::Setting;

use crate::{KernelVersion, Value, settings};

/// Which kernels to ask, and what a loader would tell them.
#[derive(Clone, Debug, Default)]
#[must_use]
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no kernel to tell"))]
pub struct Verifier {
    pub(super) images: Vec<PathBuf>,
    pub(super) target: KernelVersion,
    pub(super) kvm: bool,
    pub(super) timeout: Option<Duration>,
    pub(super) low_capabilities: bool,
    pub(super) values: Vec<Setting>,
    pub(super) listener: Option<Listener>,
}

/// How far a guest has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// Its kernel.
    pub image: &'a Path,
    /// The objects that it has judged, or `None` while it boots.
    pub done: Option<usize>,
    /// The objects that it was given.
    pub total: usize,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no guest to hear"))]
pub(super) struct Listener(pub(super) Arc<dyn Fn(Progress<'_>) + Send + Sync>);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}

impl Verifier {
    /// Asks the running kernel, which takes root or `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn new() -> Verifier {
        Verifier::default()
    }

    /// Asks this x86-64 kernel image, booted in QEMU, and not the running kernel. That needs no
    /// privilege. Call it again for each further image.
    ///
    /// The guest runs a copy of the current executable, whose `main` must begin with
    /// [`serve_guest`](super::serve_guest).
    ///
    /// ```no_run
    /// use ebpf_opt::verify::{Verifier, serve_guest};
    ///
    /// serve_guest();
    /// let verifier = Verifier::new().image("vmlinuz-6.1").image("vmlinuz-6.12");
    /// for answer in verifier.verify(&std::fs::read("filter.o")?)? {
    ///     println!("{}: {}", answer.kernel, answer.programs[0].verdict);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn image(mut self, image: impl Into<PathBuf>) -> Verifier {
        self.images.push(image.into());
        self
    }

    /// The oldest kernel that the objects are meant for: 6.1 by default, and in a rewrite its own. If
    /// only newer ones are asked, a verdict says when this one
    /// [would reject](super::ProgramVerdict::rejected_on_target).
    pub fn target(self, target: KernelVersion) -> Verifier {
        Verifier { target, ..self }
    }

    /// Boots images with KVM, and not under software emulation.
    pub fn kvm(self, kvm: bool) -> Verifier {
        Verifier { kvm, ..self }
    }

    /// How long a guest may be silent before it counts as hung. The default is five minutes.
    pub fn timeout(self, timeout: Duration) -> Verifier {
        Verifier { timeout: Some(timeout), ..self }
    }

    /// Loads with only `CAP_BPF` and `CAP_NET_ADMIN`, which makes the verifier stricter.
    pub fn low_capabilities(self, low_capabilities: bool) -> Verifier {
        Verifier { low_capabilities, ..self }
    }

    /// Gives a global variable, or an element or field of one, its load-time [`Value`]. The object
    /// is not changed.
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<Value>) -> Verifier {
        self.values.push(settings::new(variable, value));
        self
    }

    /// Calls `listener` as a guest boots and works.
    pub fn on_progress(self, listener: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Verifier {
        Verifier { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    pub(crate) fn values(&self) -> &[Setting] {
        &self.values
    }

    pub(crate) fn has_low_capabilities(&self) -> bool {
        self.low_capabilities
    }

    /// Adds values that were checked elsewhere.
    pub(crate) fn assuming(mut self, values: &[Setting]) -> Verifier {
        self.values.extend_from_slice(values);
        self
    }
}
