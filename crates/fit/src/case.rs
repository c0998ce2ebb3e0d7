//! What a remedy is given.

use std::cell::OnceCell;

use ebpf_ir::{FuncId, Op, Target};
use ebpf_opt_walk::{Fault, Profile};

use crate::attempt::{Attempt, Cost, Step};
use crate::edit::Edit;
use crate::judge::{Judge, Trouble};
use crate::truth::{Analysis, Point, State, Truth};
use crate::writer::Writer;

/// What `fit` is asked for.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where the output must load.
    pub target: Target,
    /// The most instructions that the verifier may process for one program, if not as many as it will.
    pub budget: Option<u64>,
    /// Whether buffers may move from the stack into a map.
    pub scratch_map: bool,
    /// The functions that others may attach to. They are not inlined, and keep their prototypes.
    pub keep: Vec<FuncId>,
}

/// A program, and the first thing that stands in its way.
pub(crate) struct Case<'a> {
    pub attempt: &'a Attempt,
    pub trouble: &'a Trouble,
    pub settings: &'a Settings,
    pub judge: &'a Judge,
    pub analysis: &'a Analysis<'a>,
    truths: Vec<OnceCell<Option<Truth<'a>>>>,
    profile: OnceCell<Profile>,
}

/// The instruction at which the verifier stops.
pub(crate) struct Spot<'a> {
    pub truth: &'a Truth<'a>,
    pub point: Point,
    /// A terminator has none.
    pub op: Option<Op>,
    pub state: State,
}

impl<'a> Case<'a> {
    pub fn new(
        attempt: &'a Attempt,
        trouble: &'a Trouble,
        settings: &'a Settings,
        judge: &'a Judge,
        analysis: &'a Analysis<'a>,
    ) -> Case<'a> {
        let truths = (0..attempt.object.functions.id_bound()).map(|_| OnceCell::new()).collect();
        Case { attempt, trouble, settings, judge, analysis, truths, profile: OnceCell::new() }
    }

    pub fn fault(&self) -> Fault {
        self.trouble.fault
    }

    pub fn truth(&self, id: FuncId) -> Option<&Truth<'a>> {
        self.truths[id.0 as usize].get_or_init(|| self.analysis.truth(id)).as_ref()
    }

    pub fn profile(&self) -> &Profile {
        self.profile
            .get_or_init(|| self.judge.profile(&self.attempt.object, self.trouble.conditions))
    }

    /// The functions whose frames may count against a limit of the stack, from the deepest of the deepest chain.
    pub fn frames(&self) -> Vec<FuncId> {
        let (object, stuck) = (&self.attempt.object, self.trouble.site.function);
        let mut frames = Vec::from_iter(self.trouble.deepest_chain.iter().rev().map(|it| it.0));
        for id in object.reachable_functions(self.judge.program).into_iter().rev() {
            if !frames.contains(&id) && object.reachable_functions(id).contains(&stuck) {
                frames.push(id);
            }
        }
        frames
    }

    /// There is none if no run gets there.
    pub fn spot(&self) -> Option<Spot<'_>> {
        let truth = self.truth(self.trouble.site.function)?;
        let point = truth.point(self.trouble.site.slot)?;
        Some(Spot { truth, point, op: truth.op(point), state: truth.at(point)? })
    }

    /// An attempt with code before the instruction of a point.
    pub fn inserting<'t>(
        &self,
        truth: &'t Truth<'t>,
        point: Point,
        what: impl Into<String>,
        write: impl FnOnce(&mut Writer<'_, 't>) -> Option<()>,
    ) -> Option<Attempt> {
        let mut edit = Edit::new(truth);
        let added = edit.insert(point, write).filter(|&added| added > 0)?;
        self.attempt.with(edit, [Step::new(truth.line(point), what, Cost::Instructions(added))])
    }

    /// An attempt with code in the place of the instruction at which the verifier stops.
    pub fn replacing<'t>(
        &self,
        spot: &Spot<'t>,
        what: impl Into<String>,
        write: impl FnOnce(&mut Writer<'_, 't>) -> Option<()>,
    ) -> Option<Attempt> {
        let mut edit = Edit::new(spot.truth);
        let added = edit.replace(spot.point, write)?;
        self.attempt
            .with(edit, [Step::new(spot.truth.line(spot.point), what, Cost::Instructions(added))])
    }
}
