//! Reports go to standard output; errors, warnings and progress to standard error.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anstyle::{AnsiColor, Style};
use ebpf_opt::verify::Progress;
use ebpf_opt::{Warning, printable};
use serde::Serialize;

use crate::failure::Failure;
use crate::hints;
use crate::paths::shown;

pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// From now on only warnings and errors are shown.
pub fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Prints `text` as it is, without its colours where they are unwanted. Names in it must be
/// [`printable`] already.
///
/// A reader that has gone away is no failure, so the exit status still tells of the work.
pub fn print(text: impl Display) -> Result<(), Failure> {
    if is_quiet() {
        return Ok(());
    }
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::usage(format_args!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints one line of a report, which may hold names from a file.
pub fn line(text: impl Display) -> Result<(), Failure> {
    print(printable(&text.to_string()) + "\n")
}

/// Begins the report on the file at `position` among several.
pub fn heading(position: usize, path: &Path) -> Result<(), Failure> {
    let gap = if position == 0 { "" } else { "\n" };
    print(format_args!("{gap}{BOLD}{}{BOLD:#}\n", shown(path)))
}

pub fn json(report: &impl Serialize) -> Result<(), Failure> {
    let json = serde_json::to_string_pretty(report).map_err(Failure::usage)?;
    // JSON may hold these bare, but a terminal would obey or drop them.
    let escape = |c: char| match printable(c.encode_utf8(&mut [0; 4])) {
        text if c >= '\x7f' && text.starts_with('\\') => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    print(json.chars().map(escape).collect::<String>() + "\n")
}

/// Prints a report on each of several files.
pub fn json_by_file<'a, R: Serialize>(
    reports: impl IntoIterator<Item = (&'a Path, R)>,
) -> Result<(), Failure> {
    #[derive(Serialize)]
    struct Named<'a, R> {
        file: Cow<'a, str>,
        #[serde(flatten)]
        report: R,
    }
    let named = |(path, report): (&'a Path, R)| Named { file: path.to_string_lossy(), report };
    json(&BTreeMap::from([("objects", Vec::from_iter(reports.into_iter().map(named)))]))
}

pub fn error(message: impl Display) {
    diagnose("error", BAD.bold(), message);
}

pub fn warn(message: impl Display) {
    diagnose("warning", DOUBTFUL.bold(), message);
}

pub fn warn_with_hint(warning: &Warning) {
    warn(hints::added(warning, warning.remedy.as_ref()));
}

pub fn note(message: impl Display) {
    if !is_quiet() {
        diagnose("note", BOLD, message);
    }
}

fn diagnose(label: &str, style: Style, message: impl Display) {
    let message = message.to_string();
    let lines: Vec<_> = message.lines().map(printable).collect();
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", lines.join("\n    "));
}

/// Counts in place on a terminal. In a log, gives a line at each tenth.
pub fn progress(Progress { image, done, total, .. }: Progress<'_>) {
    let (image, mut stderr) = (shown(image), io::stderr());
    let _ = match done {
        _ if is_quiet() => Ok(()),
        None => writeln!(stderr, "{image}: booting"),
        Some(done) if stderr.is_terminal() && done < total => {
            write!(stderr, "{image}: verified {done} of {total}\r")
        }
        Some(done) if done == total || done > 0 && done % (total / 10).max(10) == 0 => {
            writeln!(stderr, "{image}: verified {done} of {total}")
        }
        Some(_) => Ok(()),
    };
}
