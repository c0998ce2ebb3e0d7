//! Asking the running kernel.

use std::io;

use libbpf_sys as sys;

use crate::adapt::{Entry, adapt};
use crate::capabilities::Lowered;
use crate::libbpf::{own, quietly, text};
use crate::map_sizes::Purpose;
use crate::prepare::Prepared;
use crate::{Error, Options, ProgramReport, ProgramType, Report, Verdict, program};

/// Asks the running kernel's verifier about each program of an ELF object.
///
/// A program that fails does not hide the others, and is not an error: see [`Verdict`].
pub fn verify(object: &[u8], options: &Options) -> Result<Report, Error> {
    let adapted = adapt(object, options, Purpose::Verifying, &[])?;
    check_kernel()?;
    let mut prepared =
        adapted.elf.and_then(|elf| Prepared::new(&elf, options, Purpose::Verifying, &[]));
    let mut programs = Vec::new();
    for Entry { name, section } in adapted.programs {
        let (program_type, verdict) = match &mut prepared {
            Ok(prepared) => prepared.judge(&name, options)?,
            Err(reason) => (None, Verdict::unverifiable(&*reason)),
        };
        programs.push(ProgramReport { name, section, program_type, verdict });
    }
    let mut assumptions = adapted.assumptions;
    assumptions.extend(prepared.map(|prepared| prepared.assumptions).unwrap_or_default());
    Ok(Report {
        kernel: kernel_release(),
        programs,
        assumptions,
        unknown_variables: adapted.unset.unknown,
    })
}

/// Asks the running kernel's verifier about bare bytecode, reported as one program called `raw`.
///
/// Bytecode that uses maps or callbacks is unverifiable, because it does not describe them.
pub fn verify_raw(
    code: &[u8],
    program_type: ProgramType,
    options: &Options,
) -> Result<Report, Error> {
    check_kernel()?;
    let _lowered = Lowered::when(options.low_capabilities)?;
    let program = ProgramReport {
        name: "raw".to_owned(),
        section: String::new(),
        program_type: Some(program_type),
        verdict: program::offer_raw(code, program_type, &[])?.verdict,
    };
    Ok(Report {
        kernel: kernel_release(),
        programs: vec![program],
        assumptions: vec!["the loader declares the GPL".to_owned()],
        unknown_variables: options.values.iter().map(|(name, _)| name.clone()).collect(),
    })
}

/// Succeeds if this process can load networking or tracing programs into the running kernel.
pub fn check_kernel() -> Result<(), Error> {
    const MOVE: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let code = [MOVE, EXIT].map(|code| sys::bpf_insn { code, ..Default::default() });
    let load = |kind: ProgramType| {
        // SAFETY: the name and options may be null, the count is the code's, the descriptor is new.
        unsafe {
            own(sys::bpf_prog_load(
                kind.0,
                std::ptr::null(),
                c"GPL".as_ptr(),
                code.as_ptr(),
                2,
                std::ptr::null_mut(),
            ))
        }
    };
    match quietly(|| {
        load(ProgramType::SCHED_CLS).or_else(|error| load(ProgramType::KPROBE).or(Err(error)))
    })
    .0
    {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Error::NoPrivilege),
        Err(error) => Err(Error::NoKernel(error)),
    }
}

/// The running kernel's release, as `uname -r` prints it.
pub fn kernel_release() -> String {
    // SAFETY: zeros are a valid `utsname`, which the kernel fills with terminated strings.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        text(names.release.as_ptr()).unwrap_or_default()
    }
}
