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
mod target;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ebpf_ir::setting::Setting;

pub(crate) use self::kernel::Guests;
#[cfg(feature = "verify")]
pub(crate) use self::kernel::error as kernel_error;
pub use self::report::{Cost, Failure, ProgramVerdict, Retry, Verdict, Verification};
use crate::{KernelVersion, ProgramType, Result, Value, input, settings};

/// Which kernels to ask, and what a loader would tell them.
#[derive(Clone, Debug, Default)]
#[must_use]
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "there is no kernel to tell"))]
pub struct Verifier {
    images: Vec<PathBuf>,
    target: KernelVersion,
    kvm: bool,
    timeout: Option<Duration>,
    low_capabilities: bool,
    values: Vec<Setting>,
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
    /// The input that the bytes were made from, if they are an output.
    pub output_of: Option<usize>,
    /// The type of bare bytecode.
    pub raw: Option<ProgramType>,
    /// The programs to ask about; all if empty.
    pub only: &'a [String],
    /// Whether to count where the verifier's work goes.
    pub counts_visits: bool,
}

impl<'a> Question<'a> {
    /// About every program of the ELF object that is the input at `position`.
    pub(crate) fn about(bytes: &'a [u8], position: usize) -> Question<'a> {
        Question {
            bytes,
            input: Some(position),
            output_of: None,
            raw: None,
            only: &[],
            counts_visits: false,
        }
    }
}

/// What to do when a guest hangs or dies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnHang {
    Fail,
    GoOn,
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

    /// The oldest kernel that the objects are meant for: 6.1 by default, and in a rewrite its own. If
    /// only newer ones are asked, a verdict says when this one [would reject](ProgramVerdict::rejected_on_target).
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

    /// What each kernel makes of an ELF object. A rejected program is a [`Verdict`], not an error.
    pub fn verify(&self, object: &[u8]) -> Result<Vec<Verification>> {
        Ok(self.verify_all(&[object])?.remove(0))
    }

    /// As [`verify`](Self::verify) for each object, with one boot of each image for all of them.
    pub fn verify_all(&self, objects: &[&[u8]]) -> Result<Vec<Vec<Verification>>> {
        self.verify_objects(objects, OnHang::Fail)
    }

    /// As [`verify_all`](Self::verify_all), but a guest that hangs or dies loses no verdict. The
    /// object that it was at is [unfinished](Verification::unfinished), and a new guest takes the rest.
    pub fn verify_each(&self, objects: &[&[u8]]) -> Result<Vec<Vec<Verification>>> {
        self.verify_objects(objects, OnHang::GoOn)
    }

    fn verify_objects(&self, objects: &[&[u8]], on_hang: OnHang) -> Result<Vec<Vec<Verification>>> {
        let mut unknown = Vec::from_iter(&self.values);
        let (mut questions, mut unread) = (Vec::new(), Vec::new());
        for (position, &bytes) in objects.iter().enumerate() {
            let object = input::read(bytes, position)?;
            unknown.retain(|setting| setting.variable(&object).is_none());
            unread.push(settings::unread(&object, &self.values));
            questions.push(Question::about(bytes, position));
        }
        if let Some(setting) = unknown.first() {
            return Err(settings::no_variable(setting));
        }
        let mut all = kernel::ask(self, &questions, on_hang, None)?;
        for (position, (answers, unread)) in all.iter_mut().zip(unread).enumerate() {
            let object = input::read(objects[position], position)?;
            self.doubt(&object, answers).map_err(|error| error.at(position))?;
            answers.iter_mut().for_each(|answer| answer.unread_variables.clone_from(&unread));
        }
        Ok(all)
    }

    /// As [`verify`](Self::verify), for bare bytecode. Code that uses maps or callbacks is
    /// unverifiable, as it does not describe them.
    pub fn verify_raw(&self, code: &[u8], program_type: ProgramType) -> Result<Vec<Verification>> {
        let object = input::read_raw(code, program_type)?;
        if let Some(setting) = self.values.first() {
            return Err(settings::no_variable(setting));
        }
        let question = Question { raw: Some(program_type), ..Question::about(code, 0) };
        let mut answers = self.ask(&[question], None)?.remove(0);
        self.doubt(&object, &mut answers).map(|()| answers)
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

    /// For each question, the answer of each kernel. All are about ELF, or all about bytecode.
    /// With `guests`, what is booted stays up there for the next questions.
    pub(crate) fn ask(
        &self,
        questions: &[Question<'_>],
        guests: Option<&Guests>,
    ) -> Result<Vec<Vec<Verification>>> {
        kernel::ask(self, questions, OnHang::Fail, guests)
    }
}

/// In a guest that a [`Verifier`] booted, does its work and exits. Elsewhere, returns at once.
pub fn serve_guest() {
    #[cfg(feature = "verify")]
    ebpf_opt_verify::serve_guest();
}
