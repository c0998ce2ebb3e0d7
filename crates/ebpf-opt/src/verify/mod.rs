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
mod question;
mod report;
mod target;
mod verifier;

pub(crate) use self::kernel::Guests;
#[cfg(feature = "verify")]
pub(crate) use self::kernel::error as kernel_error;
use self::question::OnHang;
pub(crate) use self::question::Question;
pub use self::report::{Cost, Failure, ProgramVerdict, Retry, Verdict, Verification};
pub use self::verifier::{Progress, Verifier};
use crate::{ProgramType, Result, input, settings};

impl Verifier {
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
