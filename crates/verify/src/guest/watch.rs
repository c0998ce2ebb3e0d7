//! Attaching tracers in a guest while a command runs there, and bringing back what each saw.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use serde::{Deserialize, Serialize};

use super::{Guest, GuestCommand, last_words};
use crate::{Attached, Error, Map, Options, Received};

/// Set in the guest, to the folder that holds the job and the objects.
pub(super) const FOLDER_VARIABLE: &str = "EBPF_OPT_GUEST_WATCH";
const FOLDER: &str = "/watch";
const ANSWER_LABEL: &str = "seen: ";
const POLL: Duration = Duration::from_millis(20);

/// What is to be run, and under which tracers.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    /// The command, with its arguments.
    pub command: Vec<OsString>,
    /// How to load each object.
    pub options: Vec<Options>,
    /// A section of eight bytes that all objects share. It is zero but while the command runs.
    pub gate: String,
}

/// A key and its value.
type Entry = (Vec<u8>, Vec<u8>);

/// What one object holds at the end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    /// The programs that were attached.
    pub programs: Vec<String>,
    /// The others, each with the reason.
    pub skipped: Vec<(String, String)>,
    /// What came through each buffer.
    pub events: BTreeMap<String, Received>,
    /// The keys and values of each writable map of data, without an array's zeros.
    pub entries: BTreeMap<String, Vec<Entry>>,
    /// Each variable of a writable section.
    pub variables: BTreeMap<String, Vec<u8>>,
    /// The maps that hold neither data nor events.
    pub other_maps: Vec<String>,
}

/// How a watched command went.
#[derive(Debug, Serialize, Deserialize)]
pub struct Watched {
    /// Its exit status, unless a signal ended it.
    pub status: Option<i32>,
    /// The end of what it wrote.
    pub output: String,
    /// What each object saw. The list ends at one that does not load, with the reason.
    pub seen: Vec<Result<Seen, String>>,
}

impl Guest {
    /// Attaches `objects` and runs the command, with the programs and files that `prepare` adds.
    ///
    /// The guest runs the current executable, whose `main` must begin with [`serve_guest`](super::serve_guest).
    pub fn watch(
        &self,
        watch: &Watch,
        objects: &[&[u8]],
        prepare: impl FnOnce(GuestCommand) -> GuestCommand,
    ) -> Result<Watched, Error> {
        let executable = env::current_exe().map_err(Error::during("find this executable"))?;
        let command = GuestCommand::new(executable).env(FOLDER_VARIABLE, FOLDER);
        let mut command =
            prepare(watch.command.first().into_iter().fold(command, GuestCommand::tool));
        let job = serde_json::to_vec(watch)
            .map_err(|error| Error::during("list the objects")(error.into()))?;
        command.files.push((Path::new(FOLDER).join("job"), job));
        let file = |(bytes, index): (&&[u8], usize)| {
            (Path::new(FOLDER).join(index.to_string()), bytes.to_vec())
        };
        command.files.extend(objects.iter().zip(0..).map(file));
        let ended = self.run(&command, |_| {})?;
        let answer = ended.output.lines().find_map(|line| line.strip_prefix(ANSWER_LABEL));
        let watched = answer.and_then(|answer| serde_json::from_str(answer).ok());
        watched.ok_or_else(|| Error::GuestStopped(last_words(&ended.output)))
    }
}

pub(super) fn serve(folder: &Path) -> io::Result<()> {
    let watch: Watch = serde_json::from_slice(&fs::read(folder.join("job"))?)?;
    let watched = run(&watch, folder).map_err(io::Error::other)?;
    io::Write::write_all(
        &mut io::stdout(),
        format!("{ANSWER_LABEL}{}\n", serde_json::to_string(&watched)?).as_bytes(),
    )
}

fn run(watch: &Watch, folder: &Path) -> Result<Watched, Error> {
    let mut sides: Vec<Attached> = Vec::new();
    for (index, options) in watch.options.iter().enumerate() {
        let bytes =
            fs::read(folder.join(index.to_string())).map_err(Error::during("read an object"))?;
        let gate = sides.first().map(|side| side.loaded.map(&watch.gate)).transpose()?;
        match Attached::new(&bytes, options, gate.as_slice()) {
            Ok(side) => sides.push(side),
            Err(error) => {
                let loaded = sides.iter().map(|_| Ok(Seen::default()));
                let seen = loaded.chain([Err(error.to_string())]).collect();
                return Ok(Watched { status: None, output: String::new(), seen });
            }
        }
    }
    let (gate, log) = (sides[0].loaded.map(&watch.gate)?, folder.join("output"));
    let start = || {
        let output = fs::File::create(&log)?;
        let mut command = Command::new(&watch.command[0]);
        command.args(&watch.command[1..]).env_remove(FOLDER_VARIABLE).stdin(Stdio::null());
        command.stderr(output.try_clone()?).stdout(output).spawn()
    };
    gate.update(&[0; 4], &1u64.to_ne_bytes())?;
    let mut child = start().map_err(Error::during("start the command"))?;
    let status = loop {
        match child.try_wait().map_err(Error::during("wait for the command"))? {
            Some(status) => break status.code(),
            None => thread::sleep(POLL),
        }
        sides.iter().try_for_each(|side| side.events.collect())?;
    };
    gate.update(&[0; 4], &[0; 8])?;
    let output = last_words(&String::from_utf8_lossy(&fs::read(log).unwrap_or_default()));
    let seen = sides.iter().map(|side| seen(side).map(Ok)).collect::<Result<_, _>>()?;
    Ok(Watched { status, output, seen })
}

fn seen(Attached { loaded, events, programs, skipped, .. }: &Attached) -> Result<Seen, Error> {
    let (programs, skipped) = (programs.clone(), skipped.clone());
    let mut seen = Seen { programs, skipped, events: events.take()?, ..Seen::default() };
    for (name, section) in loaded.variables() {
        if loaded.map(section).is_ok_and(Map::is_writable) {
            seen.variables.insert(name.to_owned(), loaded.variable(name)?);
        }
    }
    let is_covered = |map: &Map| loaded.variables().any(|(_, section)| section == map.name());
    for map in loaded.maps().iter().filter(|map| map.is_writable() && !is_covered(map)) {
        let kind = map.shape().map_type;
        if kind.holds_data() {
            let is_set =
                |entry: &(_, Vec<u8>)| !kind.is_array() || entry.1.iter().any(|&byte| byte != 0);
            seen.entries
                .insert(map.name().to_owned(), map.entries()?.into_iter().filter(is_set).collect());
        } else if !kind.holds_events() {
            seen.other_maps.push(map.name().to_owned());
        }
    }
    Ok(seen)
}
