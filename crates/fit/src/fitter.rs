//! Makes each program of an object fit, and keeps those that do from being broken for others.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::features::{self, FeatureKind, Need};
use ebpf_ir::{Code, FuncId, Object, Opaque};
use ebpf_opt_walk::{Conditions, Fault, MAX_PROCESSED, Site};

use crate::attempt::{Attempt, Cost};
use crate::case::{Case, Settings};
use crate::judge::{Judge, Trouble};
use crate::origins::Origins;
use crate::refusal::{Refusal, explain};
use crate::search::{Outcome, Search};
use crate::truth::Analysis;

/// Programs that share a function are gone over again when it changes, this often at most.
const MAX_SWEEPS: usize = 4;

/// One rewrite.
#[derive(Clone, Debug)]
pub struct Change {
    /// The program that needed it.
    pub program: FuncId,
    /// The name of its remedy.
    pub remedy: &'static str,
    /// The instruction of the input at which it was made.
    pub site: Option<Site>,
    /// What was done, in words.
    pub what: String,
    /// What that costs at run time.
    pub cost: Cost,
}

/// What the walk says of a program.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// Why the input was not taken, if it was not.
    pub obstacle: Option<String>,
    /// The most instructions that a kernel processes for the input, if all come to its end.
    pub processed_before: Option<u64>,
    /// The same for the output. It is not known if only the loader's settings decide whether that fits.
    pub processed_after: Option<u64>,
    /// Whether it was rewritten, and loads only with `CAP_PERFMON` although the target does not grant that.
    pub needs_privilege: bool,
}

/// An object that is being made to fit.
pub struct Fitter {
    settings: Settings,
    origins: Origins,
    attempt: Attempt,
    /// The program of each step.
    owners: Vec<FuncId>,
    standings: BTreeMap<FuncId, Standing>,
    /// The code with which each program was last found to fit.
    settled: BTreeMap<FuncId, Vec<Code>>,
    /// Budgets that a kernel has shown to be needed.
    budgets: BTreeMap<FuncId, u64>,
    /// What has been tried against each fault that only a kernel saw.
    steered: BTreeMap<(Option<ebpf_ir::LineId>, Fault), usize>,
}

impl Fitter {
    /// Begins with `object` as it is.
    pub fn new(mut object: Object, settings: Settings) -> Fitter {
        let origins = Origins::mark(&mut object);
        let attempt = Attempt { object, private: BTreeSet::new(), steps: Vec::new() };
        let (standings, settled, budgets, steered) = Default::default();
        Fitter {
            settings,
            origins,
            attempt,
            owners: Vec::new(),
            standings,
            settled,
            budgets,
            steered,
        }
    }

    fn code(&self, program: FuncId) -> Vec<Code> {
        let object = &self.attempt.object;
        object
            .reachable_functions(program)
            .into_iter()
            .map(|id| object.functions[id].code.clone())
            .collect()
    }

    fn judge(&self, program: FuncId) -> Judge {
        let budget = self.budgets.get(&program).copied().or(self.settings.budget);
        Judge::new(
            program,
            self.settings.target,
            budget.unwrap_or(MAX_PROCESSED).min(MAX_PROCESSED),
        )
    }

    fn adopt(&mut self, attempt: Attempt, program: FuncId) {
        self.owners.resize(attempt.steps.len(), program);
        self.attempt = attempt;
    }

    /// Makes these programs fit.
    pub fn fit(&mut self, programs: &[FuncId]) -> Result<(), Refusal> {
        for sweep in 0.. {
            let due = Vec::from_iter(
                programs
                    .iter()
                    .copied()
                    .filter(|&id| self.settled.get(&id) != Some(&self.code(id))),
            );
            match due[..] {
                [] => break,
                [program, ..] if sweep == MAX_SWEEPS => {
                    let reason = "it shares a function with another program, and each needs that function otherwise".to_owned();
                    return Err(Refusal {
                        program,
                        site: None,
                        reason,
                        advice: "mark the function `__always_inline`".to_owned(),
                        way_out: None,
                    });
                }
                _ => due.into_iter().try_for_each(|program| self.fit_program(program))?,
            }
        }
        self.check_features(programs)
    }

    fn fit_program(&mut self, program: FuncId) -> Result<(), Refusal> {
        let (mut judge, steps) = (self.judge(program), self.attempt.steps.len());
        let search = Search { judge: &judge, settings: &self.settings };
        let first = search.assess(search.upfront(self.attempt.clone()));
        self.check_ends(&first.attempt.object, program)?;
        let standing = self.standings.entry(program).or_insert_with(|| match &first.verdict {
            _ if first.attempt.steps.len() > steps => Standing {
                obstacle: Some("the kernel does not take its instructions as they are".to_owned()),
                ..Standing::default()
            },
            Ok(work) => Standing { processed_before: Some(*work), ..Standing::default() },
            Err(it) if it.is_complete && it.fault == Fault::TooMuchWork => Standing {
                obstacle: Some("it is over the budget".to_owned()),
                processed_before: Some(it.processed),
                ..Standing::default()
            },
            Err(trouble) => {
                Standing { obstacle: Some(trouble.fault.to_string()), ..Standing::default() }
            }
        });
        let (is_doubtful, unsearched) =
            (first.verdict.as_ref().is_err_and(|it| it.is_doubtful), first.attempt.clone());
        let may_lack_privilege = !self.settings.target.privileged
            && !self
                .attempt
                .object
                .probable_type(program)
                .is_some_and(ebpf_ir::ProgramType::needs_perfmon);
        let loaded_before = standing.processed_before.is_some();
        let mut outcome = search.solve(first);
        if may_lack_privilege && outcome.verdict.is_ok() && outcome.attempt.steps.len() > steps {
            // What loaded without `CAP_PERFMON` must still do so. What did not load at all gets a try.
            judge.is_strict = true;
            let search = Search { judge: &judge, settings: &self.settings };
            if judge.assess(&outcome.attempt.object).is_err() {
                let is_promised = loaded_before
                    && judge
                        .assess_within(&self.attempt.object, MAX_PROCESSED, MAX_PROCESSED)
                        .is_ok();
                let strict = search.solve(search.assess(unsearched.clone()));
                standing.needs_privilege = strict.verdict.is_err() && !is_promised;
                outcome = if standing.needs_privilege { outcome } else { strict };
            }
        }
        standing.processed_after = outcome.verdict.as_ref().ok().copied();
        match outcome {
            Outcome { attempt, verdict: Ok(_), .. } => self.adopt(attempt, program),
            Outcome { verdict: Err(_), .. } if is_doubtful => self.adopt(unsearched, program),
            Outcome { attempt, verdict: Err(trouble), behind } => {
                return Err(self.refusal(&attempt, &trouble, behind, &judge));
            }
        }
        self.settled.insert(program, self.code(program));
        Ok(())
    }

    fn refusal(
        &self,
        attempt: &Attempt,
        trouble: &Trouble,
        behind: Option<Fault>,
        judge: &Judge,
    ) -> Refusal {
        let analysis = Analysis::new(&attempt.object, judge.program, &attempt.private);
        let (line, reason, advice, way_out) =
            explain(&Case::new(attempt, trouble, &self.settings, judge, &analysis));
        let loader = if trouble.conditions.privileged { "" } else { " without CAP_PERFMON" };
        let first = behind
            .map(|limit| format!("{limit}. With the loop verified once for all its rounds, "))
            .unwrap_or_default();
        let reason = format!("on Linux {}{loader}, {first}{reason}", trouble.conditions.kernel);
        Refusal { program: judge.program, site: self.origins.site(line), reason, advice, way_out }
    }

    fn check_ends(&self, object: &Object, program: FuncId) -> Result<(), Refusal> {
        let is_open = |&id: &FuncId| {
            matches!(object.functions[id].lift().err(), Some(Opaque::NoEnd | Opaque::Jump(_)))
        };
        let Some(id) = object.reachable_functions(program).into_iter().find(is_open) else {
            return Ok(());
        };
        Err(Refusal {
            program,
            site: self
                .origins
                .site(object.functions[id].code.slots.last().and_then(|slot| slot.line)),
            reason: format!("a run may truly go past the end of `{}`", object.function_name(id)),
            advice: "make it return, or make what it calls never do so".to_owned(),
            way_out: None,
        })
    }

    /// Fails for what the target lacks, and no remedy has replaced.
    fn check_features(&self, programs: &[FuncId]) -> Result<(), Refusal> {
        let (object, kernel) = (&self.attempt.object, self.settings.target.kernel);
        for lack in
            features::missing(object, kernel).into_iter().filter(|it| it.need == Need::Certain)
        {
            let user = lack.users.first().and_then(|name| object.function_named(name));
            let is_user = |&program: &FuncId| {
                user.is_none_or(|user| object.reachable_functions(program).contains(&user))
            };
            if let Some(program) = programs.iter().copied().find(is_user) {
                return Err(Refusal {
                    program,
                    site: self
                        .origins
                        .site(user.and_then(|id| object.functions[id].code.slots.first()?.line)),
                    reason: format!(
                        "Linux {kernel} lacks {}, which came with {}",
                        lack.feature.name, lack.feature.since
                    ),
                    advice: match lack.feature.kind {
                        FeatureKind::Instruction => {
                            "compile with an older `-mcpu`, or aim at a newer kernel".to_owned()
                        }
                        _ => "do without that, or aim at a newer kernel".to_owned(),
                    },
                    way_out: None,
                });
            }
        }
        Ok(())
    }

    /// Acts on a real verifier having had more work than the walk: `measured`, or more than it would do.
    /// Says whether there is something new to show it.
    pub fn tighten(&mut self, program: FuncId, measured: Option<u64>) -> bool {
        let (steps, budget) =
            (self.attempt.steps.len(), self.settings.budget.unwrap_or(MAX_PROCESSED));
        let work =
            self.standings.get(&program).and_then(|it| it.processed_after).unwrap_or(MAX_PROCESSED);
        self.budgets.insert(
            program,
            measured.map_or(work / 3, |measured| work * budget / measured * 15 / 16),
        );
        self.settled.remove(&program);
        self.fit(&[program]).is_ok() && self.attempt.steps.len() > steps
    }

    /// Acts on a fault that a real verifier has found and the walk has not, at an instruction of
    /// [`Fitter::object`]. Says whether there is something new to show it.
    pub fn steer(&mut self, program: FuncId, fault: Fault, site: Site) -> bool {
        let (judge, conditions) =
            (self.judge(program), Conditions::new(self.settings.target.kernel));
        let deepest_chain = self
            .attempt
            .object
            .reachable_functions(program)
            .into_iter()
            .map(|id| (id, 0))
            .collect();
        let trouble = Trouble {
            fault,
            site,
            conditions,
            is_doubtful: false,
            processed: 0,
            is_complete: false,
            deepest_chain,
        };
        let (search, mut found) = (Search { judge: &judge, settings: &self.settings }, None);
        let tried = self.steered.entry((trouble.line(&self.attempt.object), fault)).or_default();
        let mut skipped = *tried;
        search.propose(&self.attempt, &trouble, |_, _, proposal| {
            if skipped > 0 {
                skipped -= 1;
                return false;
            }
            *tried += 1;
            found = Some(search.solve(search.assess(proposal))).filter(|it| it.verdict.is_ok());
            found.is_some()
        });
        let Some(outcome) = found else { return false };
        self.standings
            .entry(program)
            .or_default()
            .obstacle
            .get_or_insert_with(|| format!("the kernel says that {fault}"));
        self.adopt(outcome.attempt, program);
        true
    }

    /// The object as it is now.
    pub fn object(&self) -> Object {
        let mut object = self.attempt.object.clone();
        self.origins.unmark(&mut object);
        object
    }

    /// The instruction of the input that one of [`Fitter::object`] comes from.
    pub fn origin(&self, site: Site) -> Option<Site> {
        self.origins
            .site(self.attempt.object.functions.get(site.function)?.code.slots.get(site.slot)?.line)
    }

    /// What has been done to it.
    pub fn changes(&self) -> Vec<Change> {
        let steps = self.attempt.steps.iter().zip(&self.owners);
        steps
            .map(|(step, &program)| Change {
                program,
                remedy: step.remedy,
                site: self.origins.site(step.line),
                what: step.what.clone(),
                cost: step.cost,
            })
            .collect()
    }

    /// What the walk says of each program that was to fit.
    pub fn standings(&self) -> &BTreeMap<FuncId, Standing> {
        &self.standings
    }
}
