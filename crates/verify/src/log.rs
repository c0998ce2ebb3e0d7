//! Offering a program to the verifier, and reading its log.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libbpf_sys as sys;

use crate::libbpf::{check, own, quietly};
use crate::trace::Log;
use crate::{Cost, Failure, Verdict};

/// Errors and totals only, which costs the verifier nothing.
const TOTALS: u32 = 4;
/// Also each instruction on the path that failed.
const TRACE: u32 = 1;
/// Each instruction on every path.
const EVERYTHING: u32 = 2;
/// From 6.4 on: keep the start of a log that overflows.
const KEEP_START: u32 = 8;
/// Kernels before 6.4 keep the start of a log that overflows, so the buffer must hold all of it.
/// Its pages are only touched as they are written.
const TRACE_BYTES: usize = 256 << 20;
const TOTALS_BYTES: usize = 1 << 20;
const TAIL_LINES: usize = 20;
const LINE_CHARACTERS: usize = 400;

/// libbpf replaces an instruction that it cannot relocate by a call of one of these "helpers".
const POISONED_BY_CO_RE: u32 = 0xbad_2310;
const POISONED_BY_MAP: std::ops::Range<u32> = 2_001_000_000..2_002_000_000;
const POISONED_BY_KFUNC: std::ops::Range<u32> = 2_002_000_000..2_003_000_000;

/// Ours, in the same manner, for a call that is left for a linker to resolve.
pub(crate) const POISONED_BY_LINKER: u32 = 2_003_000_000;

/// The outcome of offering one program.
pub(crate) struct Answer {
    pub(crate) verdict: Verdict,
    pub(crate) fd: Option<OwnedFd>,
    /// The position among the object's maps of one that the program needs and does not have.
    pub(crate) missing_map: Option<usize>,
}

impl From<Verdict> for Answer {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, fd: None, missing_map: None }
    }
}

/// What a load gave, its log, and libbpf's warnings.
///
/// # Safety
/// As for [`ask`].
unsafe fn offer(
    load: &impl Fn(&mut sys::bpf_prog_load_opts) -> c_int,
    level: u32,
    size: usize,
) -> (io::Result<OwnedFd>, String, Vec<String>) {
    let mut log = vec![0u8; size];
    let mut options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as _,
        log_level: level,
        log_size: size as u32,
        log_buf: log.as_mut_ptr().cast(),
        ..Default::default()
    };
    let (status, warnings) = quietly(|| load(&mut options));
    log.truncate(CStr::from_bytes_until_nul(&log).map_or(size, CStr::count_bytes));
    let log = String::from_utf8(log)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    // SAFETY: the caller promises that the descriptor is new.
    (unsafe { own(status) }, log, warnings)
}

/// The first `limit` bytes of the full log of the program that `load` offers.
///
/// # Safety
/// As for [`ask`].
pub(crate) unsafe fn trace(
    load: impl Fn(&mut sys::bpf_prog_load_opts) -> c_int,
    limit: usize,
) -> Log {
    // SAFETY: as the caller promises.
    let at = |level| unsafe { offer(&load, level, limit) }.1;
    // An older kernel refuses the flag, and logs nothing.
    let text = Some(at(EVERYTHING | KEEP_START)).filter(|text| !text.is_empty());
    let text = text.unwrap_or_else(|| at(EVERYTHING));
    Log { is_whole: text.len() + 1 < limit, text }
}

/// Judges the program that `load` offers with the options it is given.
///
/// # Safety
/// `load` returns an error or a new descriptor.
pub(crate) unsafe fn ask(load: impl Fn(&mut sys::bpf_prog_load_opts) -> c_int) -> Answer {
    // SAFETY: as the caller promises.
    let offer = |level, size| unsafe { offer(&load, level, size) };
    let (result, totals, warnings) = offer(TOTALS, TOTALS_BYTES);
    let error = match result {
        Ok(fd) => {
            let verdict = Verdict::Accepted(cost(&totals, &fd));
            return Answer { fd: Some(fd), ..verdict.into() };
        }
        Err(error) => error,
    };
    if let Some(warning) = warnings.into_iter().next() {
        return Verdict::unverifiable(warning).into();
    }
    if messages(&totals).next().is_none() && processed(&totals) == 0 {
        return refused_unread(&error).into();
    }

    let poison = number_after(&totals, "invalid func unknown#");
    if poison == Some(POISONED_BY_LINKER) {
        return Verdict::unverifiable("it calls a function that the object does not define").into();
    }
    let (_, trace, _) = offer(TRACE, TRACE_BYTES);
    let log = if trace.len() + 1 < TRACE_BYTES { &trace } else { &totals };
    let reason = match poison {
        Some(POISONED_BY_CO_RE) => "a CO-RE access has no match in this kernel's types".to_owned(),
        Some(call) if POISONED_BY_KFUNC.contains(&call) => {
            "it calls a kfunc that this kernel does not have".to_owned()
        }
        _ => reason(&totals).unwrap_or_else(|| error.to_string()),
    };
    let stopped_at = last_instruction(log).or_else(|| number_after(&reason, "insn "));
    let missing_map = poison
        .filter(|call| POISONED_BY_MAP.contains(call))
        .map(|call| (call - POISONED_BY_MAP.start) as usize);
    let error_number = error.raw_os_error().filter(|_| processed(&totals) > 0);
    let failure = Failure { reason, log: tail(log), source: None, error_number, stopped_at };
    let verdict = if is_about_attachment(&totals) {
        Verdict::Unverifiable(failure)
    } else {
        Verdict::Rejected(failure)
    };
    Answer { verdict, fd: None, missing_map }
}

/// The verdict on a program that the kernel turned away without a word from the verifier.
fn refused_unread(error: &io::Error) -> Verdict {
    match error.raw_os_error() {
        Some(libc::E2BIG) => Verdict::Rejected(Failure::new("the program is empty or too long")),
        Some(libc::EPERM | libc::EACCES) => {
            Verdict::unverifiable("the kernel does not let this process load programs of this type")
        }
        _ => {
            Verdict::unverifiable(format!("the kernel does not take this kind of program: {error}"))
        }
    }
}

/// Whether the verifier objected to where the program goes, before it looked at the code.
fn is_about_attachment(log: &str) -> bool {
    const SUBJECTS: [&str; 6] =
        ["btf_id", "attach", "Tracing programs", "not modifiable", "not sleepable", "The function"];
    let has_subject = |line: &str| SUBJECTS.iter().any(|subject| line.contains(subject));
    processed(log) == 0 && messages(log).any(has_subject)
}

fn cost(log: &str, program: &OwnedFd) -> Cost {
    let mut info = sys::bpf_prog_info::default();
    let mut size = size_of_val(&info) as u32;
    // SAFETY: `size` is the size of `info`, whose arrays are all empty.
    let found =
        check(unsafe { sys::bpf_prog_get_info_by_fd(program.as_raw_fd(), &mut info, &mut size) });
    Cost {
        processed: processed(log),
        total_states: number_after(log, "total_states ").unwrap_or(0),
        peak_states: number_after(log, "peak_states ").unwrap_or(0),
        jit_bytes: found.map_or(0, |_| info.jited_prog_len),
        stack_depth: stack_depth(log),
    }
}

/// Older kernels write `stack depth 8+16`, newer ones a line for each function.
fn stack_depth(log: &str) -> u32 {
    let functions = log.lines().filter(|line| line.starts_with("subprog "));
    let sum = functions.filter_map(|line| number_after(line, " stack ")).reduce(|a, b| a + b);
    sum.unwrap_or_else(|| {
        let frames = log.lines().rev().find_map(|line| line.strip_prefix("stack depth "));
        frames.unwrap_or_default().split('+').filter_map(leading_number).sum()
    })
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn number_after(log: &str, label: &str) -> Option<u32> {
    log.rmatch_indices(label).find_map(|(start, _)| leading_number(&log[start + label.len()..]))
}

/// The lines that say something other than totals and progress.
fn messages(log: &str) -> impl DoubleEndedIterator<Item = &str> {
    const ROUTINE: [&str; 8] = [
        "processed ",
        "verification time ",
        "stack depth ",
        "insns processed ",
        "Validating ",
        "Func#",
        "subprog ",
        "; ",
    ];
    log.lines()
        .filter(|line| !line.contains("reference type('UNKNOWN"))
        .filter(|line| !line.is_empty() && !ROUTINE.iter().any(|start| line.starts_with(start)))
}

/// The verifier's complaint, which takes at most a few lines, as one line.
fn reason(totals: &str) -> Option<String> {
    let mut lines: Vec<_> = messages(totals).rev().take(3).map(shorten).collect();
    lines.reverse();
    (!lines.is_empty()).then(|| lines.join("; "))
}

/// The number in the last line of the form `12: (b7) r0 = 0`.
fn last_instruction(log: &str) -> Option<u32> {
    log.lines().rev().find_map(|line| line.split_once(": (")?.0.parse().ok())
}

fn shorten(line: &str) -> &str {
    line[..line.floor_char_boundary(LINE_CHARACTERS)].trim_end()
}

fn tail(log: &str) -> String {
    let mut lines: Vec<_> = log.lines().rev().take(TAIL_LINES).map(shorten).collect();
    lines.reverse();
    lines.join("\n")
}

/// How many instructions the verifier had walked when it wrote `log`.
pub(crate) fn processed(log: &str) -> u32 {
    log.lines().rev().find_map(|line| leading_number(line.strip_prefix("processed ")?)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_source_line_is_not_the_verifiers_complaint() {
        assert!(is_about_attachment("Tracing programs must provide btf_id\nprocessed 0 insns"));
        let quoting = "; while (!attached)\nback-edge from insn 4 to 2\nprocessed 0 insns";
        assert!(!is_about_attachment(quoting));
    }
}
