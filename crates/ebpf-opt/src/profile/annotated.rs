//! A profile as a listing, with the work beside each line.

use std::collections::{BTreeMap, HashMap};

use super::{Profile, ProgramProfile};
use crate::estimate::Location;
use crate::printable;

/// How many reasons for keeping states apart are given under one line.
const SPLITS_PER_LINE: usize = 3;

/// A line of a file, or an instruction of a function.
type Key<'a> = (&'a str, usize);

impl Profile {
    /// The lines of source that the object itself records, each with its count, and with what keeps
    /// states apart there. A program without line information is listed by instruction.
    pub fn annotated_source(&self) -> String {
        Vec::from_iter(self.programs.iter().map(listing)).join("\n")
    }
}

fn listing(program: &ProgramProfile) -> String {
    let (rows, remarks) = (rows(program), remarks(program));
    let mut lines = vec![format!("{}: {}", program.name, program.summary())];
    lines.extend(program.verdict());
    let mut last: Option<Key<'_>> = None;
    for (key @ (heading, number), text, processed) in rows {
        match last.replace(key) {
            Some((same, before)) if same == heading => {
                let has_gap = !program.lines.is_empty() && number > before + 1;
                lines.extend(has_gap.then(|| format!("{:>22}", ":")));
            }
            _ => lines.extend([String::new(), format!("{heading}:")]),
        }
        let figures = match processed {
            0 => "-".to_owned(),
            _ => {
                let share = processed as f64 * 100.0 / program.processed.max(1) as f64;
                format!("{processed} {share:5.1}%")
            }
        };
        lines.push(format!("{figures:>15} {number:6}  {}", text.replace('\t', "    ")));
        let remarks = remarks.get(&key).into_iter().flatten();
        lines.extend(remarks.map(|remark| format!("{:24}^ {remark}", "")));
    }
    lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

fn rows(program: &ProgramProfile) -> Vec<(Key<'_>, &str, u64)> {
    if program.lines.is_empty() {
        let instructions = program.instructions.iter();
        return instructions
            .map(|it| ((&*it.function, it.instruction), &*it.text, it.processed))
            .collect();
    }
    let lines = program.lines.iter();
    let mut rows =
        Vec::from_iter(lines.map(|it| ((&*it.file, it.line as usize), &*it.text, it.processed)));
    rows.sort_unstable();
    rows
}

fn key(at: &Location) -> Key<'_> {
    match &at.source {
        Some(source) => (&source.file, source.line as usize),
        None => (&at.function, at.instruction),
    }
}

fn remarks(program: &ProgramProfile) -> HashMap<Key<'_>, Vec<String>> {
    let mut splits = HashMap::<_, BTreeMap<_, u64>>::new();
    for split in &program.splits {
        let cause = (&split.differs_in, split.set_at.as_ref().map(Location::place));
        *splits.entry(key(&split.at)).or_default().entry(cause).or_default() += split.paths;
    }
    let mut remarks = HashMap::<_, Vec<_>>::new();
    for work in &program.loops {
        let remark = format!("a loop: {} rounds, {} processed", work.rounds, work.processed);
        remarks.entry(key(&work.at)).or_default().push(remark);
    }
    for (key, causes) in splits {
        let mut causes = Vec::from_iter(causes);
        causes.sort_by_key(|&(_, paths)| std::cmp::Reverse(paths));
        for ((holder, set_at), paths) in causes.into_iter().take(SPLITS_PER_LINE) {
            let set_at = set_at.map(|place| format!(", set at {place}")).unwrap_or_default();
            remarks
                .entry(key)
                .or_default()
                .push(format!("~{paths} kept apart by {holder}{set_at}"));
        }
    }
    if let Some(rejection) = &program.rejection
        && let Some(at) = &rejection.at
    {
        remarks.entry(key(at)).or_default().push(format!("rejected: {}", rejection.reason));
    }
    remarks
}
