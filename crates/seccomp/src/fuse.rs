//! One filter for a stack.

use std::fmt;

use serde::Serialize;

use crate::Encoding;
use crate::abi::{Abi, TABLE_END};
use crate::call::{Call, Word};
use crate::emit::{self, General};
use crate::equiv::{self, Equivalence};
use crate::error::Error;
use crate::filter::{Filter, check_stack, total_size};
use crate::insn::Insn;
use crate::limits::FILTER_INSTRUCTIONS;
use crate::symbolic::{Id, Model, Precision, Variable};
use crate::verdict::{ACTION, USER_NOTIF, Verdict};

/// How many times larger a search may be than the code that it saves running.
const GROWTH: usize = 3;

/// A single filter whose longest path is this short gains nothing from the general path.
const SHORT_PATH: usize = 32;

/// What fusing a stack gave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// How many filters the stack has.
    pub filters: usize,
    /// The instructions of all of them.
    pub instructions_before: usize,
    /// Those of the fused filter.
    pub instructions_after: usize,
    /// No call runs more of its instructions than this.
    pub longest_path: usize,
    /// How it is built.
    pub method: Method,
    /// Whether it was proved to agree with the stack on every call. If not, it was tested.
    pub proved: bool,
    /// What the user should know before installing it.
    pub warnings: Vec<Warning>,
}

/// How a fused filter is built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// It searches for each call's verdict.
    Search,
    /// For some calls it runs the code of the filters, one after another.
    General,
    /// It is the one filter that was given, which could not be improved.
    Unchanged,
}

/// Something about a fused filter that is not an error. Filters are counted from 0, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Warning {
    /// A proof was out of reach.
    NotProved {
        /// On how many calls it was tested instead.
        samples: usize,
    },
    /// One filter can return `USER_NOTIF`.
    NeedsListener {
        /// Its position.
        filter: usize,
    },
    /// No process can have had this stack.
    BlocksInstalling {
        /// The position of the filter after which no other can be installed.
        filter: usize,
    },
}

impl Warning {
    /// The position of the filter that it is about, if it is about one.
    pub fn filter(&self) -> Option<usize> {
        match *self {
            Warning::NotProved { .. } => None,
            Warning::NeedsListener { filter } | Warning::BlocksInstalling { filter } => {
                Some(filter)
            }
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Warning::NotProved { samples } => write!(
                f,
                "a proof is out of reach for this stack. The fused filter runs the filters' own \
                 code, and agrees with them on {samples} sample calls"
            ),
            Warning::NeedsListener { .. } => f.write_str(
                "it may return USER_NOTIF. Ask for its listener when you install the fused filter, \
                 or those calls will fail with ENOSYS",
            ),
            Warning::BlocksInstalling { .. } => f.write_str(
                "after it, neither seccomp nor prctl can install a filter, yet the fused filter \
                 applies the later ones too. Is the oldest filter first?",
            ),
        }
    }
}

/// Makes one filter that gives each call the verdict of `stack`, which is given oldest first.
pub fn fuse(stack: &[Filter]) -> Result<(Filter, Report), Error> {
    check_stack(stack)?;
    let mut lifted = Lifted::new(stack, Precision::Bits);
    let notifier = lifted.notifier()?;
    if lifted.whole == Id::UNKNOWN {
        lifted = Lifted::new(stack, Precision::Dispatch);
    }
    let mut built = lifted.build();
    // Tailoring must cost neither the proof nor the fit.
    if lifted.has_tailored
        && matches!(built, Ok(Built { samples: Some(_), .. }) | Err(Error::TooLong(_)))
    {
        drop(lifted);
        let mut plain = Lifted { may_tailor: false, ..Lifted::new(stack, Precision::Bits) };
        built = match plain.build() {
            Err(Error::TooLong(_)) => built,
            other => other,
        };
    }
    let Built { fused, method, samples } = built?;
    let mut warnings = Vec::from_iter(samples.map(|samples| Warning::NotProved { samples }));
    let proved = warnings.is_empty();
    warnings.extend(notifier.map(|filter| Warning::NeedsListener { filter }));
    warnings.extend(blocks_installing(stack).map(|filter| Warning::BlocksInstalling { filter }));
    let report = Report {
        filters: stack.len(),
        instructions_before: total_size(stack),
        instructions_after: fused.size(),
        longest_path: fused.longest_path(),
        method,
        proved,
        warnings,
    };
    Ok((fused, report))
}

/// A fused filter that has passed its check.
struct Built {
    fused: Filter,
    method: Method,
    /// On how many calls it was tested, if it was not proved.
    samples: Option<usize>,
}

struct Lifted<'a> {
    stack: &'a [Filter],
    model: Model,
    each: Vec<Id>,
    whole: Id,
    /// Whether the general path may differ from the filters' own code. Only a diagram of bits can
    /// prove such a change.
    may_tailor: bool,
    has_tailored: bool,
}

impl<'a> Lifted<'a> {
    fn new(stack: &'a [Filter], precision: Precision) -> Lifted<'a> {
        let mut model = Model::new(precision);
        let each = model.lift_all(stack);
        let whole = model.stack(&each);
        let may_tailor = precision == Precision::Bits;
        Lifted { stack, model, each, whole, may_tailor, has_tailored: false }
    }

    fn build(&mut self) -> Result<Built, Error> {
        let (insns, method) = self.emit()?;
        if insns.len() > FILTER_INSTRUCTIONS {
            return Err(Error::TooLong(insns.len()));
        }
        // What is checked is what the bytes say, not what they were meant to say.
        let fused = Filter::read(&Filter { insns }.write(Encoding::Raw))
            .map_err(|error| Error::SelfCheck(error.to_string()))?;
        let as_stack = std::slice::from_ref(&fused);
        let samples = match equiv::decide(&mut self.model, (self.stack, self.whole), as_stack) {
            Equivalence::Equivalent => None,
            Equivalence::Undecided { samples } => Some(samples),
            Equivalence::Different(found) => return Err(Error::SelfCheck(found.to_string())),
        };
        Ok(Built { fused, method, samples })
    }

    /// The one filter that can return `USER_NOTIF`. Where that cannot be told, it counts as one.
    fn notifier(&mut self) -> Result<Option<usize>, Error> {
        let might = |insn: &Insn| match *insn {
            Insn::Return(value) => value & ACTION == USER_NOTIF,
            other => other == Insn::ReturnA,
        };
        self.model.begin_stage();
        let mut notifiers = (0..self.stack.len()).filter(|&position| {
            self.stack[position].insns.iter().any(might)
                && self.model.notifies(self.each[position]) != Id::FALSE
        });
        match (notifiers.next(), notifiers.next()) {
            (Some(older), Some(newer)) => Err(Error::SeveralNotifiers { older, newer }),
            (only, _) => Ok(only),
        }
    }

    /// The best code, which may be too long.
    fn emit(&mut self) -> Result<(Vec<Insn>, Method), Error> {
        self.model.begin_stage();
        let search = emit::exact(&mut self.model, self.whole).map(|insns| Filter { insns });
        if let [only] = self.stack
            && only.size() <= FILTER_INSTRUCTIONS
        {
            let is_better = |new: &Filter| {
                let (sizes, paths) =
                    ((new.size(), only.size()), (new.longest_path(), only.longest_path()));
                // A search is worth its size only if it shortens the path in proportion.
                sizes.0 <= FILTER_INSTRUCTIONS && sizes.0 * paths.0 <= sizes.1 * paths.1
            };
            let candidate = match search {
                Some(search) => Some((search, Method::Search)),
                None if self.may_tailor && only.longest_path() > SHORT_PATH => {
                    self.general().ok().map(|insns| (Filter { insns }, Method::General))
                }
                None => None,
            };
            return Ok(match candidate.filter(|(new, _)| is_better(new)) {
                Some((better, method)) => (better.insns, method),
                None => (only.insns.clone(), Method::Unchanged),
            });
        }
        let modest = (GROWTH * total_size(self.stack)).min(FILTER_INSTRUCTIONS);
        let Some(Filter { insns: search }) = search else {
            return Ok((self.general()?, Method::General));
        };
        if search.len() > modest
            && let Ok(general) = self.general()
            && general.len() < search.len()
        {
            return Ok((general, Method::General));
        }
        Ok((search, Method::Search))
    }

    /// The general path, behind the most thorough dispatch that is not much larger than it.
    fn general(&mut self) -> Result<Vec<Insn>, Error> {
        self.model.begin_stage();
        let members = self.members();
        let filters: Vec<_> = members.iter().map(|(_, filter)| filter).collect();
        let general = General::new(&filters)
            .map_err(|member| Error::NoScratch { filter: members[member].0 })?;
        let alone = general.size;
        self.has_tailored = self.may_tailor;
        let modest = (GROWTH * alone).min(FILTER_INSTRUCTIONS);

        let mut smallest: Option<Vec<Insn>> = None;
        for limit in [Some(Variable::OPAQUE), Some(Variable::ARGUMENTS), None] {
            self.model.begin_stage();
            let dispatch = match limit {
                Some(_) if self.whole == Id::UNKNOWN => continue,
                Some(limit) => self.model.cut(self.whole, limit),
                None => cached_calls(&mut self.model, self.stack),
            };
            match general.behind(&mut self.model, dispatch, self.may_tailor) {
                Some(code) if code.len() <= modest => return Ok(code),
                code => smallest = smallest.into_iter().chain(code).min_by_key(Vec::len),
            }
        }
        smallest.ok_or(Error::TooLong(alone))
    }

    /// The filters for the general path to run, each with its position. Neighbours that have exact
    /// diagrams become one, where that is smaller.
    fn members(&mut self) -> Vec<(usize, Filter)> {
        let model = &mut self.model;
        let exact = |&diagram| model.cut(diagram, Variable::OPAQUE) == diagram;
        let is_exact: Vec<_> = self.each.iter().map(exact).collect();
        let (mut members, mut start) = (Vec::new(), 0);
        for run in is_exact.chunk_by(|&one, &next| one && next) {
            let positions = start..start + run.len();
            start = positions.end;
            let verdicts = self.model.stack(&self.each[positions.clone()]);
            match emit::exact(&mut self.model, verdicts) {
                Some(insns) if insns.len() <= total_size(&self.stack[positions.clone()]) => {
                    members.push((positions.start, Filter { insns }));
                }
                _ => members
                    .extend(positions.map(|position| (position, self.stack[position].clone()))),
            }
        }
        members
    }
}

/// The `AUDIT_ARCH_` values of the little-endian machines whose kernels have the cache: x86, Arm,
/// RISC-V, PowerPC, LoongArch, C-SKY, SuperH and Xtensa.
const CACHING_ARCHES: [u32; 13] = [
    0x0000_005e,
    0x4000_0003,
    0x4000_0014,
    0x4000_0028,
    0x4000_002a,
    0x4000_00f3,
    0x4000_00fc,
    0x4000_0102,
    0xc000_0015,
    0xc000_003e,
    0xc000_00b7,
    0xc000_00f3,
    0xc000_0102,
];

/// The dispatch of last resort: it allows what a kernel would cache for the stack, and no more.
fn cached_calls(model: &mut Model, stack: &[Filter]) -> Id {
    let allowed = model.leaf(Verdict::ALLOW);
    let mut arches = vec![(0, Id::GENERAL)];
    for arch in CACHING_ARCHES {
        let outcome = |number| {
            let is_cached =
                number < TABLE_END && stack.iter().all(|filter| filter.is_cached(arch, number));
            (number, if is_cached { allowed } else { Id::GENERAL })
        };
        let numbers: Vec<_> = (0..=TABLE_END).map(outcome).collect();
        arches.extend([
            (arch, model.diagrams.ranges(Word::NUMBER, &numbers)),
            (arch + 1, Id::GENERAL),
        ]);
    }
    model.diagrams.ranges(Word::ARCH, &arches)
}

/// The first filter after which no ABI has a call left to install the next one with.
fn blocks_installing(stack: &[Filter]) -> Option<usize> {
    const SECCOMP_SET_MODE_FILTER: [u64; 2] = [1, 0];
    const PR_SET_SECCOMP_FILTER: [u64; 2] = [22, 2];
    let (_, older) = stack.split_last().filter(|(_, older)| !older.is_empty())?;
    let known = Abi::all().flat_map(|abi| {
        [("seccomp", SECCOMP_SET_MODE_FILTER), ("prctl", PR_SET_SECCOMP_FILTER)].map(
            |(name, [what, how])| {
                Some(Call {
                    args: [what, how, Call::SOME_ADDRESS, 0, 0, 0],
                    ..Call::named(abi, name)?
                })
            },
        )
    });
    let mut ways: Vec<_> = known.flatten().collect();
    older.iter().position(|filter| {
        ways.retain(|call| filter.run(call).0.may_proceed());
        ways.is_empty()
    })
}
