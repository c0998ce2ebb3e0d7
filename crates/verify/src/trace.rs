//! The verifier's log at level 2, which tells of every instruction on every path.
//!
//! Instructions are numbered as the kernel got them: the program, and then the functions that
//! libbpf has appended.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// One program's log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Log {
    /// All of it, or its start.
    pub text: String,
    /// Whether it fitted.
    pub is_whole: bool,
}

/// Something that a log tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants show their fields")]
pub enum Event<'a> {
    /// `12: (15) if r1 == 0x0 goto pc+3`: an instruction is processed.
    Instruction { index: u32, opcode: u8, target: Option<u32> },
    /// `12: safe`: the path ends here. This counts as a processed instruction too.
    Pruned { index: u32 },
    /// `from 12 to 16`: a waiting branch is taken up, or a function returns.
    Resumed { from: u32, to: u32 },
    /// `R1=ctx() fp-8=0`: some of what is known before the instruction that is processed next,
    /// unless another path is [resumed](Event::Resumed) first.
    State(&'a str),
    /// `Validating f() func#1...`: a global function is verified on its own.
    Root,
}

/// How often one instruction was processed under one chain of calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visits {
    /// The calls that led to its function, from the outermost.
    pub calls: Vec<u32>,
    /// Instructions, each with its count.
    pub counts: Vec<(u32, u32)>,
}

impl Log {
    /// What it tells, in order.
    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        // The last line of a log that overflowed is cut.
        let whole_lines = self.text.rsplit_once('\n').map_or("", |(lines, _)| lines);
        whole_lines.lines().filter_map(events_of_line).flatten().flatten()
    }

    /// The counts by instruction are the log's own. It does not name callers, so those are worked out
    /// from the calls, returns and branches that it shows.
    pub(crate) fn visits(&self) -> Vec<Visits> {
        let mut counter = Counter { chains: vec![Vec::new()], ..Counter::default() };
        self.events().for_each(|event| counter.hear(event));
        let mut by_chain = BTreeMap::<_, Vec<_>>::new();
        for (&(chain, index), &count) in &counter.counts {
            by_chain.entry(&counter.chains[chain]).or_default().push((index, count));
        }
        let visits = |(calls, mut counts): (&Vec<u32>, Vec<_>)| {
            counts.sort_unstable();
            Visits { calls: calls.clone(), counts }
        };
        by_chain.into_iter().map(visits).collect()
    }
}

fn events_of_line(line: &str) -> Option<[Option<Event<'_>>; 2]> {
    fn state(text: &str) -> Option<Event<'_>> {
        let text = text.trim();
        ["R", "f"].iter().any(|start| text.starts_with(start)).then_some(Event::State(text))
    }
    if line.starts_with("Validating ") {
        return Some([Some(Event::Root), None]);
    }
    let (head, rest) = line.split_once(": ")?;
    let at = |index| if rest == "safe" { Some(Event::Pruned { index }) } else { state(rest) };
    if let Some(edge) = head.strip_prefix("from ") {
        let (from, to) = edge.split_once(" to ")?;
        let (from, to) = (from.parse().ok()?, to.split(' ').next()?.parse().ok()?);
        return Some([Some(Event::Resumed { from, to }), Some(at(to)?)]);
    }
    let index: u32 = head.parse().ok()?;
    let Some(rest) = rest.strip_prefix('(') else { return Some([at(index), None]) };
    let opcode = u8::from_str_radix(rest.get(..2)?, 16).ok()?;
    let (text, after) = rest.split_once(';').unwrap_or((rest, ""));
    let distance = text.rsplit_once(" pc").and_then(|(_, distance)| distance.trim().parse().ok());
    let target = distance.and_then(|distance| (index + 1).checked_add_signed(distance));
    Some([Some(Event::Instruction { index, opcode, target }), state(after)])
}

/// An instruction at which a branch may have been left waiting.
#[derive(Clone, Copy)]
struct Step {
    index: u32,
    opcode: u8,
    target: Option<u32>,
    chain: usize,
}

#[derive(Clone, Copy, Default)]
enum Last {
    /// A path has ended, and the log has not said where the next comes from. Linux 5.10 never does.
    #[default]
    Ended,
    Returned,
    /// The next instruction is the one after this, unless a function is entered.
    Called(u32),
    Other,
}

#[derive(Default)]
struct Counter {
    chains: Vec<Vec<u32>>,
    chain_numbers: HashMap<Vec<u32>, usize>,
    chain: usize,
    steps: Vec<Step>,
    last: Last,
    counts: HashMap<(usize, u32), u32>,
}

impl Counter {
    fn hear(&mut self, event: Event<'_>) {
        match event {
            Event::Root => (self.chain, self.steps, self.last) = (0, Vec::new(), Last::Other),
            // A state gives the depth of its frame, which is 0 for a timer's callback too.
            Event::State(state) => {
                let frame = state.strip_prefix("frame").and_then(|rest| rest.split_once(':'));
                let depth = frame.and_then(|(depth, _)| depth.parse().ok()).unwrap_or(0);
                if depth < self.chains[self.chain].len() {
                    self.change_chain(|calls| calls.truncate(depth));
                }
            }
            Event::Resumed { .. } if matches!(self.last, Last::Returned) => self.last = Last::Other,
            Event::Resumed { from, .. } => self.resume(|step| step.index == from),
            Event::Pruned { index } => {
                self.count(index);
                self.last = Last::Ended;
            }
            Event::Instruction { index, opcode, target } => {
                self.count(index);
                self.steps.push(Step { index, opcode, target, chain: self.chain });
                self.last = match opcode {
                    CALL => Last::Called(index),
                    EXIT if self.chain == 0 => Last::Ended,
                    EXIT => {
                        self.change_chain(|calls| _ = calls.pop());
                        Last::Returned
                    }
                    _ => Last::Other,
                };
            }
        }
    }

    fn count(&mut self, index: u32) {
        if let Last::Ended = self.last {
            self.resume(|step| step.target == Some(index));
        }
        if let Last::Called(call) = self.last
            && index != call + 1
        {
            self.change_chain(|calls| calls.push(call));
        }
        *self.counts.entry((self.chain, index)).or_default() += 1;
    }

    /// Goes back to the latest step that fits.
    fn resume(&mut self, fits: impl Fn(&Step) -> bool) {
        self.last = Last::Other;
        let Some(position) = self.steps.iter().rposition(fits) else { return };
        let step = self.steps[position];
        self.steps.truncate(position);
        self.chain = step.chain;
        if step.opcode == CALL {
            self.last = Last::Called(step.index);
        }
    }

    fn change_chain(&mut self, change: impl FnOnce(&mut Vec<u32>)) {
        let mut calls = self.chains[self.chain].clone();
        change(&mut calls);
        self.chain = match calls.is_empty() {
            true => 0,
            false => *self.chain_numbers.entry(calls).or_insert_with_key(|calls| {
                self.chains.push(calls.clone());
                self.chains.len() - 1
            }),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_that_waits_in_a_callee_is_counted_under_its_call() {
        let text = "func#0 @0\n0: R1=ctx() R10=fp0\n; 7: (b7) a quoted line\n\
            0: (85) call pc+1\ncaller:\n R10=fp0\n2: frame1: R10=fp0\n\
            2: (15) if r1 == 0x0 goto pc+1     ; frame1: R1=scalar(umin=1)\n\
            3: (b7) r0 = 0\nregs=1 stack=0 before 3: (b7) r0 = 0\n4: (95) exit\n\
            \nfrom 4 to 1: R0=0\n1: (95) exit\nfrom 2 to 4: safe\n1: (95) ex";
        let visits = Log { text: text.to_owned(), is_whole: false }.visits();
        let main = Visits { calls: vec![], counts: vec![(0, 1), (1, 1)] };
        assert_eq!(visits, [main, Visits { calls: vec![0], counts: vec![(2, 1), (3, 1), (4, 2)] }]);
    }
}
