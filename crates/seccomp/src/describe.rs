//! What a stack does to each system call.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::abi::Abi;
use crate::call::{Call, Word, Words};
use crate::error::Error;
use crate::filter::{Filter, check_stack, evaluate};
use crate::listing::{Line, listing};
use crate::symbolic::{Id, Model, Precision};
use crate::verdict::Verdict;

/// A stack, for people to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The instructions of each filter, oldest first.
    pub listings: Vec<Vec<Line>>,
    /// What the whole stack does under each ABI.
    pub abis: Vec<AbiTable>,
}

/// What a stack does to the calls of one ABI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AbiTable {
    /// The ABI.
    pub abi: Abi,
    /// Each call that has a name, in the order of the numbers.
    pub calls: Vec<CallRule>,
    /// What the numbers without a name can get, up to 2³⁰ from the ABI's first.
    pub unnamed: Outcome,
}

/// What a stack does to one system call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CallRule {
    /// Its name.
    pub name: &'static str,
    /// Its number.
    pub number: u32,
    /// Whether Linux 5.11 and later skip the filters for it.
    pub cached: bool,
    /// What it can get.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// The verdicts that a call can get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The constant ones, weakest first.
    pub verdicts: Vec<Verdict>,
    /// Whether there are others, which are computed from the call or could not be worked out.
    pub others: bool,
    /// What chooses among them: any of `arg0` to `arg5`, and `ip`.
    pub depends_on: Vec<&'static str>,
    /// If not, some of them may never occur.
    pub exact: bool,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LISTED: usize = 4;
        let mut verdicts: Vec<_> =
            self.verdicts.iter().take(LISTED).map(Verdict::to_string).collect();
        if self.verdicts.len() > LISTED {
            verdicts.push(format!("{} more", self.verdicts.len() - LISTED));
        }
        verdicts.extend(self.others.then(|| "computed".to_owned()));
        f.write_str(&verdicts.join(" or "))?;
        if !self.depends_on.is_empty() {
            write!(f, " by {}", self.depends_on.join(", "))?;
        }
        f.write_str(if self.exact { "" } else { " (at most)" })
    }
}

/// Describes a stack, which is given oldest filter first.
pub fn describe(stack: &[Filter]) -> Result<Description, Error> {
    check_stack(stack)?;
    let mut model = Model::new(Precision::Bits);
    let mut whole = model.lift_stack(stack);
    if whole == Id::UNKNOWN {
        model = Model::new(Precision::Dispatch);
        whole = model.lift_stack(stack);
    }
    let allowed = model.leaf(Verdict::ALLOW);
    let mut outcomes = FxHashMap::default();
    let table = |abi: Abi| {
        model.begin_stage();
        let of_arch = model.diagrams.given(whole, Word::ARCH, abi.arch());
        let rule = |(number, name)| {
            let always_allowed = stack.iter().all(|filter| filter.is_cached(abi.arch(), number));
            let rest = if always_allowed {
                allowed
            } else {
                model.diagrams.given(of_arch, Word::NUMBER, number)
            };
            let mut outcome =
                outcomes.entry(rest).or_insert_with(|| outcome(&mut model, rest)).clone();
            if outcome.depends_on.is_empty() {
                // However hard the arithmetic on the number is, running it gives the answer.
                let call = Call { arch: abi.arch(), number, ..Call::default() };
                outcome = Outcome {
                    verdicts: vec![evaluate(stack, &call)],
                    others: false,
                    exact: true,
                    ..outcome
                };
            }
            CallRule { name, number, cached: always_allowed && abi != Abi::X32, outcome }
        };
        let calls = abi.calls().map(rule).collect();
        let unnamed = unnamed(&mut model, abi, of_arch);
        AbiTable { abi, calls, unnamed }
    };
    Ok(Description {
        listings: stack.iter().map(listing).collect(),
        abis: Abi::all().map(table).collect(),
    })
}

fn unnamed(model: &mut Model, abi: Abi, verdicts: Id) -> Outcome {
    let mut starts = BTreeMap::from([(0, Id::FALSE), (abi.first_number(), Id::TRUE)]);
    for (number, _) in abi.calls() {
        starts.extend([(number, Id::FALSE), (number + 1, Id::TRUE)]);
    }
    starts.insert(abi.first_number() + (1 << 30), Id::FALSE);
    model.begin_stage();
    let is_unnamed = model.diagrams.ranges(Word::NUMBER, &Vec::from_iter(starts));
    let kept = model.diagrams.select(is_unnamed, verdicts, Id::FALSE);
    outcome(model, kept)
}

/// `FALSE` stands for the calls that are not asked about.
fn outcome(model: &mut Model, diagram: Id) -> Outcome {
    let diagram = if diagram.is_leaf() || model.diagrams.spend(0) { diagram } else { Id::UNKNOWN };
    let mut parts = model.diagrams.parts(diagram);
    model.diagrams.steps_left = model.diagrams.steps_left.saturating_sub(parts.len());
    parts.retain(|&part| part != Id::FALSE);
    let mut verdicts: Vec<_> = parts.iter().filter_map(|&part| model.verdict(part)).collect();
    verdicts.sort_by_key(|verdict| (std::cmp::Reverse(verdict.rank()), verdict.data()));
    let words = parts.iter().fold(Words::default(), |words, &part| words.union(model.words(part)));
    let is_read = |word| diagram == Id::UNKNOWN || words.contains(word);
    let chooses = |&word: &Word| is_read(word) && !Words::of(word).only_dispatch();
    let mut depends_on: Vec<_> = Word::all().filter(chooses).map(Word::field).collect();
    depends_on.dedup();
    Outcome {
        verdicts,
        others: parts.iter().any(|&part| part.is_leaf() && model.verdict(part).is_none()),
        depends_on,
        exact: diagram != Id::UNKNOWN
            && parts
                .iter()
                .all(|&part| part.is_leaf() || model.diagrams.top(part).word().is_some()),
    }
}
