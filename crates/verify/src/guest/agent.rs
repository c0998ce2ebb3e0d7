//! Verifying in a guest: a copy of the current executable runs there and reports back.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::{convert, env, fs, process};

use serde::{Deserialize, Serialize};

use super::mailbox::{self, Inbox, Mailbox};
use super::{Guest, GuestCommand, Running, last_words, watch};
use crate::verify::verify_telling;
use crate::{Error, Options, ProgramReport, ProgramType, Report, kernel_release, verify_raw};

/// Set in the guest, to the file that holds the first jobs.
const JOBS_VARIABLE: &str = "EBPF_OPT_GUEST_JOBS";
const JOBS_FILE: &str = "/jobs";
const ANSWER_LABEL: &str = "answer: ";

/// What to do with one input. A batch is a line of these in JSON, and then their bytes end to end.
#[derive(Serialize, Deserialize)]
struct Job {
    options: Options,
    raw: Option<ProgramType>,
    size: usize,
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
    /// The batch is done, and the guest looks for another in its mailbox.
    Waiting,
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
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        self.session(false).verify(objects, None, |done| done.into_iter().for_each(&mut progress))
    }

    /// As [`verify`](Self::verify), for bare bytecode.
    pub fn verify_raw(
        &self,
        programs: &[(&[u8], &Options)],
        program_type: ProgramType,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        let progress = |done: Option<usize>| done.into_iter().for_each(&mut progress);
        self.session(false).verify(programs, Some(program_type), progress)
    }

    /// A series of questions. If the guest `stays_up`, they share one boot.
    pub fn session(&self, stays_up: bool) -> Session {
        Session { guest: self.clone(), stays_up, waiting: None }
    }
}

/// A guest that may stay up between questions. It ends when this is dropped.
#[derive(Debug)]
pub struct Session {
    guest: Guest,
    stays_up: bool,
    waiting: Option<Running>,
}

impl Session {
    /// As [`Guest::verify`], or with a type as [`Guest::verify_raw`]. `progress` hears `None` if the
    /// guest has to boot.
    pub fn verify(
        &mut self,
        inputs: &[(&[u8], &Options)],
        raw: Option<ProgramType>,
        mut progress: impl FnMut(Option<usize>),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        match self.ask(inputs, raw, &mut progress) {
            // Not every QEMU is built with the device.
            Err(Error::NoBoot { cause, .. })
                if self.stays_up && cause.to_string().contains(mailbox::DEVICE) =>
            {
                self.stays_up = false;
                self.ask(inputs, raw, &mut progress)
            }
            answers => answers,
        }
    }

    /// Gives the jobs to the guest that is waiting, or else to a new one.
    fn hand_over(
        &mut self,
        inputs: &[(&[u8], &Options)],
        raw: Option<ProgramType>,
        on_boot: impl FnOnce(),
    ) -> Result<Running, Error> {
        let job = |&(bytes, options): &(&[u8], &Options)| Job {
            options: options.clone(),
            raw,
            size: bytes.len(),
        };
        let mut batch = serde_json::to_vec(&Vec::from_iter(inputs.iter().map(job)))
            .map_err(|error| Error::during("list the objects")(error.into()))?;
        batch.push(b'\n');
        inputs.iter().for_each(|(bytes, _)| batch.extend_from_slice(bytes));
        let files = Vec::from_iter(inputs.iter().flat_map(|(_, options)| &options.target_btf));
        if let Some(running) = self.waiting.take().filter(|_| files.is_empty())
            && running.mailbox.as_ref().is_some_and(|mailbox| mailbox.post(&batch).is_ok())
        {
            return Ok(running);
        }
        on_boot();
        let executable = env::current_exe().map_err(Error::during("find this executable"))?;
        let command = GuestCommand::new(executable).env(JOBS_VARIABLE, JOBS_FILE);
        let mut command = files.into_iter().fold(command, GuestCommand::share);
        command.files.push((JOBS_FILE.into(), batch));
        self.guest.boot(&command, self.stays_up.then(Mailbox::new).and_then(Result::ok))
    }

    fn ask(
        &mut self,
        inputs: &[(&[u8], &Options)],
        raw: Option<ProgramType>,
        progress: &mut dyn FnMut(Option<usize>),
    ) -> Result<Vec<Result<Report, Error>>, Error> {
        let mut running = self.hand_over(inputs, raw, || progress(None))?;
        let (mut kernel, mut judged, mut results) = (None, Vec::new(), Vec::new());
        let mut refusal = None;
        let heard = running.listen(&mut |line| {
            let answer = line.strip_prefix(ANSWER_LABEL).map(serde_json::from_str);
            let done = results.len();
            match answer.and_then(Result::ok) {
                Some(Answer::Waiting) => return ControlFlow::Break(()),
                Some(Answer::Started(release)) => {
                    kernel = Some(release);
                    progress(Some(0));
                }
                Some(Answer::Program(program)) => judged.push(program),
                Some(Answer::Report(report)) => results.push(Ok(report)),
                Some(Answer::BadObject(message)) => results.push(Err(Error::Object(message))),
                Some(Answer::NoKernel(message)) => refusal = Some(message),
                None => {}
            }
            if results.len() > done {
                judged.clear();
                progress(Some(results.len()));
            }
            ControlFlow::Continue(())
        });
        if matches!(heard, Ok(ControlFlow::Break(()))) && results.len() == inputs.len() {
            self.waiting = Some(running);
            return Ok(results);
        }
        let ended = running.end(heard);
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
            return Err(Error::NoBoot { path: self.guest.image.clone(), cause });
        };
        results.push(Err(Error::Unfinished { kernel, judged, cause }));
        Ok(results)
    }
}

/// Inside a guest that [`Guest::verify`] or [`Guest::watch`] booted, does its work and exits. Elsewhere, returns.
pub fn serve_guest() {
    if let Some(folder) = env::var_os(watch::FOLDER_VARIABLE) {
        let served = watch::serve(Path::new(&folder));
        process::exit(
            served.map_or_else(|error| writeln!(io::stderr(), "{error}").map_or(2, |()| 1), |()| 0),
        );
    }
    if let Some(file) = env::var_os(JOBS_VARIABLE) {
        let served = serve(Path::new(&file));
        process::exit(served.map_or_else(|error| error.raw_os_error().unwrap_or(1), |()| 0));
    }
}

fn serve(first_batch: &Path) -> io::Result<()> {
    serve_batch(&fs::read(first_batch)?)?;
    let Some(inbox) = Inbox::find() else { return Ok(()) };
    loop {
        send(&Answer::Waiting)?;
        serve_batch(&inbox.receive())?;
    }
}

fn serve_batch(batch: &[u8]) -> io::Result<()> {
    let mut parts = batch.splitn(2, |&byte| byte == b'\n');
    let jobs: Vec<Job> = serde_json::from_slice(parts.next().unwrap_or_default())?;
    let mut rest = parts.next().unwrap_or_default();
    send(&Answer::Started(kernel_release()))?;
    for Job { options, raw, size } in jobs {
        let bytes = rest.split_off(..size).ok_or(io::ErrorKind::UnexpectedEof)?;
        let result = match raw {
            Some(program_type) => verify_raw(bytes, program_type, &options),
            // If the line is broken, sending the report fails too.
            None => {
                let tell = |one: &ProgramReport| {
                    _ = send(&Answer::Program(ProgramReport { work: None, ..one.clone() }));
                };
                verify_telling(bytes, &options, &tell)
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
