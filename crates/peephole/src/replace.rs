//! Replaces the calls of helpers in an object that the passes are done with, and tidies up after that.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::analysis::{Environment, Globals};
use ebpf_ir::series::Ability;
use ebpf_ir::{Binding, Code, FuncId, Function, Object, Place, Symbol, SymbolKind};

use crate::fast::{Import, Imports, Plan, Price, Rewrite, Survey, expand};
use crate::function::Optimizer;
use crate::landmarks::Landmarks;
use crate::passes::{Body, PASSES};
use crate::pipeline::{PassSet, Pipeline};
use crate::rounds::Restrictions;
use crate::signatures::Signatures;
use crate::tally::Tally;
use crate::unit::{Change, Context, Unit};
use crate::watch::{Observer, Watch};
use crate::{Error, Level, Options, parallel};

/// The passes that would undo the order of the paths, which is chosen for the verifier.
const REORDERING: [&str; 5] =
    ["block-layout", "thread-jumps", "merge-tails", "share-edges", "hoist"];

/// Starts the name of a label on each function with fallbacks, so that a second run does not replace those.
/// cilium/ebpf takes any label for the start of a function, unless its name starts with `LBB`.
const MARK: &str = "LBB.ebpf_opt.fast.";

/// A function, and the index of a plan in its survey.
pub(crate) type Site = (FuncId, usize);
pub(crate) type Surveys = BTreeMap<FuncId, Survey>;

pub(crate) fn is_marked(object: &Object, id: FuncId) -> bool {
    let mut labels = object.functions[id].code.labels.iter();
    labels.any(|&(_, label)| object.symbols[label].name.starts_with(MARK))
}

impl Optimizer<'_> {
    /// Surveys each function that calls a helper for which `-O fast` has a rewrite.
    pub fn survey(&self, object: &Object, restrictions: &Restrictions) -> Result<Surveys, Error> {
        let enabled = PassSet::enabled_by(&Options { level: Level::Fast, ..self.options.clone() })?;
        let rewrites = |id| -> Vec<(usize, Rewrite)> {
            let rows = PassSet(enabled.0 & !restrictions.of(id).0).passes();
            let rewrite =
                |body| if let Body::Replaces(rewrite) = body { Some(rewrite) } else { None };
            rows.filter_map(|(row, pass)| Some((row, rewrite(pass.body)?))).collect()
        };
        let has_calls = |&(id, function): &(FuncId, &Function)| {
            let mut helpers = rewrites(id).into_iter().flat_map(|(_, rewrite)| rewrite.helpers);
            helpers.any(|&helper| function.code.calls_helper(helper)) && !is_marked(object, id)
        };
        let ids = Vec::from_iter(object.functions.iter().filter(has_calls).map(|(id, _)| id));
        let signatures = Signatures::new(object);
        let survey = |id| {
            let mut cfg = signatures.lift(object, id).ok()?;
            cfg.remove_unreachable();
            let env = Environment::new(object, &self.globals, id, self.options.target);
            Landmarks::freeze(&mut cfg, &self.conventions, &env, object.is_program(id));
            Some(Survey::new(object, self.options.target, env, cfg, &rewrites(id)))
        };
        let surveys =
            parallel::by_size(ids, |id| object.functions[id].code.slots.len(), true, survey);
        Ok(surveys.into_iter().filter_map(|(id, survey)| Some((id, survey?))).collect())
    }
}

/// An object that declares all that some plans import, and in which no call is replaced yet.
pub(crate) struct Replacer<'a> {
    pub object: Object,
    pub optimizer: &'a Optimizer<'a>,
    pub surveys: &'a Surveys,
    pub wanted: BTreeSet<Import>,
    restrictions: &'a Restrictions,
    imports: Imports,
    globals: Globals,
}

impl<'a> Replacer<'a> {
    pub fn imports_of(surveys: &Surveys, sites: &BTreeSet<Site>) -> BTreeSet<Import> {
        sites.iter().flat_map(|(id, plan)| &surveys[id].plans[*plan].1.imports).copied().collect()
    }

    pub fn new(
        optimizer: &'a Optimizer<'a>,
        mut object: Object,
        surveys: &'a Surveys,
        wanted: BTreeSet<Import>,
        restrictions: &'a Restrictions,
    ) -> Replacer<'a> {
        let imports = Imports::declare(&mut object, &wanted, optimizer.options.target.kernel);
        let globals = Globals::new(&object);
        Replacer { object, optimizer, surveys, wanted, restrictions, imports, globals }
    }

    pub fn plan(&self, (id, plan): Site) -> &'a Plan {
        &self.surveys[&id].plans[plan].1
    }

    /// The function with those of `sites` that are in it, unless it cannot be written so.
    pub fn rewrite(
        &self,
        id: FuncId,
        sites: &BTreeSet<Site>,
        observer: Option<Observer>,
    ) -> Result<Option<(Code, Tally)>, Error> {
        let Optimizer { options, conventions, fuel, .. } = self.optimizer;
        let sites = Vec::from_iter(sites.range((id, 0)..=(id, usize::MAX)).copied());
        let (object, survey) = (&self.object, &self.surveys[&id]);
        let plans = Vec::from_iter(sites.iter().map(|&site| self.plan(site)));
        let Some(price) = plans.iter().map(|plan| plan.price).max() else { return Ok(None) };
        let env = Environment::new(object, &self.globals, id, options.target);
        let freeze = |cfg: &mut _| Landmarks::freeze(cfg, conventions, &env, object.is_program(id));
        let keeps_one_exit = freeze(&mut survey.cfg.clone()).ends_in_only_exit;
        let (mut cfg, added) = expand(&survey.cfg, &plans, &self.imports, keeps_one_exit);
        cfg.long_jumps |= options.target.has(Ability::IsaV4);
        let mut landmarks = freeze(&mut cfg);
        landmarks.ends_in_only_exit = keeps_one_exit;

        let mut tally = Tally::default();
        for ((&(_, index), plan), added) in sites.iter().zip(&plans).zip(added) {
            tally.record(survey.plans[index].0, plan.edits.len(), 0, added);
        }
        let fired = PassSet::of(|row| tally.0[row].rewrites > 0);
        let mut watch = Watch::new(object, id, &survey.cfg, options.check, observer);
        let mut unit = Unit::new(cfg, Context { env, level: options.level, fuel, keeps_one_exit });
        watch.step(&Vec::from_iter(fired.passes().map(|(_, pass)| pass.name)), unit.cfg())?;
        let held =
            PassSet::of(|row| price == Price::Paths && REORDERING.contains(&PASSES[row].name));
        let passes = PassSet(self.optimizer.enabled.0 & !self.restrictions.of(id).0 & !held.0);
        Pipeline::new(passes)
            .run(&mut unit, &mut tally, &mut |passes, after| watch.step(passes, after))?;
        watch.check(&["a replaced call"], unit.cfg())?;
        let mut is_recognised = true;
        unit.edit(|cfg, _| {
            is_recognised = landmarks.restore(cfg, conventions);
            Change::Edges
        });
        let is_fit = |code: &Code| {
            is_recognised
                && code.slots_holding(&options.placeholders).is_empty()
                && (options.level == Level::Fast
                    || code.slots.len() <= object.functions[id].code.slots.len())
        };
        Ok(unit.cfg().lower().ok().filter(is_fit).map(|code| (code, tally)))
    }

    /// Puts a function that `rewrite` made into `object`.
    pub fn install(&self, object: &mut Object, id: FuncId, mut code: Code, sites: &BTreeSet<Site>) {
        let keeps_calls = |plan: &Plan| plan.price == Price::Paths || plan.tests().next().is_some();
        if sites.range((id, 0)..=(id, usize::MAX)).any(|&site| keeps_calls(self.plan(site))) {
            let mark = object.symbols.push(Symbol {
                name: format!("{MARK}{}", object.function_name(id)),
                kind: SymbolKind::NoType,
                binding: Binding::Local,
                visibility: 0,
                place: Place::Label,
                size: 0,
            });
            // At the start it would pass for another name of the function.
            code.labels.push((code.slots.len() - 1, mark));
        }
        object.functions[id].code = code;
    }
}
