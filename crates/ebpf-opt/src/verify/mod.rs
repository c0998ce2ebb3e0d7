//! Asking a kernel's verifier, the running one or others in QEMU.
//!
//! Nothing is attached or pinned. Without the crate's `verify` feature, every question fails with
//! [`ErrorKind::NoKernel`](crate::ErrorKind::NoKernel).
//!
//! ```
//! use ebpf_opt::verify::{Verdict, Verifier};
//!
//! # let object = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/xdp_ports.o"))?;
//! match Verifier::new().set("closed_port", 53).verify(&object) {
//!     Ok(kernels) => assert_eq!(kernels[0].programs[0].verdict, Verdict::Accepted),
//!     Err(error) => assert_eq!(error.kind(), ebpf_opt::ErrorKind::NoKernel),
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg_attr(not(feature = "verify"), path = "absent.rs")]
mod kernel;
mod report;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "verify")]
pub(crate) use self::kernel::error as kernel_error;
pub use self::report::{Cost, Failure, ProgramVerdict, Retry, Verdict, Verification};
use crate::{ProgramType, Result, input};

/// Which kernels to ask, and what a loader would tell them.
#[derive(Clone, Debug, Default)]
#[must_use]
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no kernel to tell"))]
pub struct Verifier {
    images: Vec<PathBuf>,
    kvm: bool,
    timeout: Option<Duration>,
    low_capabilities: bool,
    values: Vec<(String, i128)>,
    listener: Option<Listener>,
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
struct Listener(Arc<dyn Fn(Progress<'_>) + Send + Sync>);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Listener")
    }
}

/// One object to show to the kernels.
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no kernel to ask"))]
pub(crate) struct Question<'a> {
    pub bytes: &'a [u8],
    /// The input to blame if the bytes cannot be read.
    pub input: Option<usize>,
    /// The type of bare bytecode.
    pub raw: Option<ProgramType>,
    /// The programs to ask about; all if empty.
    pub only: &'a [String],
}

impl Verifier {
    /// Asks the running kernel, which takes root or `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn new() -> Verifier {
        Verifier::default()
    }

    /// Asks this x86-64 kernel image, booted in QEMU, and not the running kernel. That needs no
    /// privilege. Call it again for each further image.
    ///
    /// The guest runs a copy of the current executable, whose `main` must begin with [`serve_guest`].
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

    /// Gives a global variable its load-time value. The object is not changed.
    pub fn set(mut self, variable: impl Into<String>, value: impl Into<i128>) -> Verifier {
        self.values.push((variable.into(), value.into()));
        self
    }

    /// Calls `listener` as a guest boots and works.
    pub fn on_progress(self, listener: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Verifier {
        Verifier { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    /// What each kernel makes of an ELF object. A rejected program is a [`Verdict`], not an error.
    pub fn verify(&self, object: &[u8]) -> Result<Vec<Verification>> {
        Ok(self.verify_all(&[object])?.remove(0))
    }

    /// As [`verify`](Self::verify) for each object, with one boot of each image for all of them.
    pub fn verify_all(&self, objects: &[&[u8]]) -> Result<Vec<Vec<Verification>>> {
        let mut unknown: Vec<_> = self.values.iter().map(|(name, _)| name).collect();
        let mut questions = Vec::new();
        for (position, &bytes) in objects.iter().enumerate() {
            let object = input::read(bytes, position)?;
            unknown.retain(|name| !input::has_variable(&object, name));
            questions.push(Question { bytes, input: Some(position), raw: None, only: &[] });
        }
        unknown.first().map_or_else(|| self.ask(&questions), |name| Err(input::no_variable(name)))
    }

    /// As [`verify`](Self::verify), for bare bytecode. Code that uses maps or callbacks is
    /// unverifiable, as it does not describe them.
    pub fn verify_raw(&self, code: &[u8], program_type: ProgramType) -> Result<Vec<Verification>> {
        input::read_raw(code, program_type)?;
        if let Some((name, _)) = self.values.first() {
            return Err(input::no_variable(name));
        }
        let question = Question { bytes: code, input: Some(0), raw: Some(program_type), only: &[] };
        Ok(self.ask(&[question])?.remove(0))
    }

    /// Adds values that were checked elsewhere.
    pub(crate) fn assuming(mut self, values: &[(String, i128)]) -> Verifier {
        self.values.extend_from_slice(values);
        self
    }

    /// For each question, the answer of each kernel. All are about ELF, or all about bytecode.
    pub(crate) fn ask(&self, questions: &[Question<'_>]) -> Result<Vec<Vec<Verification>>> {
        kernel::ask(self, questions)
    }
}

/// In a guest that a [`Verifier`] booted, does its work and exits. Elsewhere, returns at once.
pub fn serve_guest() {
    #[cfg(feature = "verify")]
    ebpf_opt_verify::serve_guest();
}
