//! Verifying in a guest: a copy of the current executable runs there and reports back.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{convert, env, fs, process};

use serde::{Deserialize, Serialize};

use super::{Guest, GuestCommand, last_words};
use crate::verify::verify_telling;
use crate::{Error, Options, ProgramReport, ProgramType, Report, kernel_release, verify_raw};

/// Set in the guest, to the folder that holds the jobs.
const JOBS_VARIABLE: &str = "EBPF_OPT_GUEST_JOBS";
const JOBS_FOLDER: &str = "/jobs";
const JOB_LIST: &str = "list.json";
const ANSWER_LABEL: &str = "answer: ";

/// What to do with the file named by the job's position.
#[derive(Serialize, Deserialize)]
struct Job {
    options: Options,
    raw: Option<ProgramType>,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// The guest is up, and has this release.
    Started(String),
    /// One verdict, ahead of the report that it is part of.
    Program(ProgramReport),
    Report(Report),
    BadObject(String),
    NoKernel(String),
}

impl Guest {
    /// As [`verify`], for many objects in one boot. The results are in the order given, and
    /// `progress` hears how many are done, starting with 0 once the guest is up.
    ///
    /// If the guest hangs or dies over an object, the results end there, with [`Error::Unfinished`].
    ///
    /// The guest runs the current executable, whose `main` must begin with [`serve_guest`].
    pub fn verify(
        &self,
        objects: &[(&[u8], &Options)],
        progress: impl FnMut(usize),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        self.ask(objects, None, progress)
    }

    /// As [`verify`](Self::verify), for bare bytecode.
    pub fn verify_raw(
        &self,
        programs: &[(&[u8], &Options)],
        program_type: ProgramType,
        progress: impl FnMut(usize),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        self.ask(programs, Some(program_type), progress)
    }

    fn ask(
        &self,
        inputs: &[(&[u8], &Options)],
        raw: Option<ProgramType>,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        let executable = env::current_exe().map_err(Error::during("find this executable"))?;
        let mut command = GuestCommand::new(executable).env(JOBS_VARIABLE, JOBS_FOLDER);
        let folder = Path::new(JOBS_FOLDER);
        let mut jobs = Vec::new();
        for (position, &(bytes, options)) in inputs.iter().enumerate() {
            command.files.push((folder.join(position.to_string()), bytes.to_vec()));
            if let Some(path) = &options.target_btf {
                command = command.share(path);
            }
            jobs.push(Job { options: options.clone(), raw });
        }
        let list = serde_json::to_vec(&jobs)
            .map_err(|error| Error::during("list the objects")(error.into()))?;
        command.files.push((folder.join(JOB_LIST), list));

        let (mut kernel, mut judged, mut results) = (None, Vec::new(), Vec::new());
        let mut refusal = None;
        let ended = self.run(&command, |line| {
            let Some(Ok(answer)) = line.strip_prefix(ANSWER_LABEL).map(serde_json::from_str) else {
                return;
            };
            match answer {
                Answer::Started(release) => kernel = Some(release),
                Answer::Program(program) => return judged.push(program),
                Answer::Report(report) => results.push(Ok(report)),
                Answer::BadObject(message) => results.push(Err(Error::Object(message))),
                Answer::NoKernel(message) => return refusal = Some(message),
            }
            judged.clear();
            progress(results.len());
        });
        if let Some(message) = refusal {
            return Err(Error::GuestStopped(message));
        } else if kernel.is_some() && results.len() == inputs.len() {
            return Ok(results);
        }
        let cause = ended.map_or_else(convert::identity, |ended| {
            let other: Vec<_> =
                ended.output.lines().filter(|line| !line.starts_with(ANSWER_LABEL)).collect();
            let words = last_words(&other.join("\n"));
            Error::GuestStopped(format!("{words}\n(exit status {})", ended.status))
        });
        if !matches!(cause, Error::GuestStopped(_) | Error::GuestTimeout { .. }) {
            return Err(cause);
        }
        let cause = Box::new(cause);
        let Some(kernel) = kernel else {
            return Err(Error::NoBoot { path: self.image.clone(), cause });
        };
        results.push(Err(Error::Unfinished { kernel, judged, cause }));
        Ok(results)
    }
}

/// Inside a guest that [`Guest::verify`] booted, does its work and exits. Elsewhere, returns.
pub fn serve_guest() {
    if let Some(folder) = env::var_os(JOBS_VARIABLE) {
        let served = serve(&PathBuf::from(folder));
        process::exit(served.map_or_else(|error| error.raw_os_error().unwrap_or(1), |()| 0));
    }
}

fn serve(folder: &Path) -> io::Result<()> {
    let jobs: Vec<Job> = serde_json::from_slice(&fs::read(folder.join(JOB_LIST))?)?;
    send(&Answer::Started(kernel_release()))?;
    for (position, Job { options, raw }) in jobs.into_iter().enumerate() {
        let bytes = fs::read(folder.join(position.to_string()))?;
        let result = match raw {
            Some(program_type) => verify_raw(&bytes, program_type, &options),
            // If the line is broken, sending the report fails too.
            None => {
                verify_telling(&bytes, &options, &|one| _ = send(&Answer::Program(one.clone())))
            }
        };
        let answer = match result {
            Ok(report) => Answer::Report(report),
            Err(error) if error.is_no_kernel() => Answer::NoKernel(error.to_string()),
            Err(error) => Answer::BadObject(error.to_string()),
        };
        send(&answer)?;
    }
    Ok(())
}

fn send(answer: &Answer) -> io::Result<()> {
    writeln!(io::stdout(), "{ANSWER_LABEL}{}", serde_json::to_string(answer)?)
}
