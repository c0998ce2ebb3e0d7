//! On which verdicts each member lets the next one run.

use ebpf_ir::btf::Member;
use ebpf_ir::{Object, Remedy, Symbol, SymbolKind};

use super::continues::Continues;
use super::member::Selected;
use crate::Result;
use crate::describe::integer;
use crate::error::{list, usage};
use crate::hook::{Hook, Rule, Verdicts, XDP_DISPATCHER, parse_verdict, verdict_names};
use crate::link::RUN_CONFIG;

pub(super) const DEFAULT_PRIORITY: u32 = 50;

/// A chain's rule, for running its members one by one.
#[derive(Clone, Debug)]
pub struct Semantics {
    pub(super) hook: Hook,
    pub(super) rule: Rule,
    pub(super) continues: Vec<Continues>,
}

impl Semantics {
    /// The chain's verdict once its first members have given these, or none if the next one runs.
    pub fn result(&self, verdicts: &[u32]) -> Option<u32> {
        let (&last, is_last) = (verdicts.last()?, verdicts.len() == self.continues.len());
        let continues = self.continues.get(verdicts.len() - 1)?;
        match self.rule {
            _ if is_last && continues.can_end_chain(self.hook, self.rule) => Some(last),
            Rule::UntilVerdict { .. } if !continues.verdicts().contains(last as i32) => Some(last),
            Rule::UntilVerdict { end, .. } => is_last.then_some(end as u32),
            Rule::All => {
                is_last.then(|| verdicts.iter().fold(1, |all, v| all & v & 1 | (all | v) & 2))
            }
            Rule::Ignored => None,
        }
    }
}

/// The fields of the member's entry in `.xdp_run_config`.
fn run_config(member: &Selected) -> Vec<(String, u64)> {
    let fields = || {
        let (btf, name) = (member.object.btf.as_ref()?, format!("_{}", member.program));
        let entry = btf
            .section_variables(RUN_CONFIG)
            .iter()
            .find(|entry| btf.name(entry.variable) == name)?;
        let field = |field: &Member| {
            Some((btf.string(field.name).into_owned(), btf.encoded_number(field.ty)?))
        };
        Some(btf.variable_members(entry.variable)?.iter().filter_map(field).collect())
    };
    fields().unwrap_or_default()
}

pub(super) fn priority(member: &Selected) -> Option<u32> {
    run_config(member).iter().find(|field| field.0 == "priority").map(|field| field.1 as u32)
}

/// Each member's verdicts that continue the chain. Under a rule that runs all members, that is any.
pub(super) fn continuing(
    members: &[Selected],
    hook: Hook,
    rule: Rule,
    overrides: &[(String, Vec<String>)],
) -> Result<Vec<Continues>> {
    let Rule::UntilVerdict { continues: default, .. } = rule else {
        return match overrides {
            [] => Ok(vec![Continues::new(Verdicts::AllBut(&[])); members.len()]),
            _ => Err(usage!(
                "verdicts to continue on do not apply: at this {hook} hook every member runs; leave them out"
            ).with(Remedy::CorrectVerdicts)),
        };
    };
    let mut sets = vec![Continues::new(default); members.len()];
    for (member, set) in members.iter().zip(&mut sets).filter(|_| hook == Hook::Xdp) {
        // As in libxdp, an action that the entry does not mention keeps its default.
        for (name, value) in run_config(member) {
            verdict_names(hook)
                .filter(|named| named.0 == name)
                .for_each(|named| set.set(named.1, value != 0));
        }
    }
    let mut overridden = vec![false; members.len()];
    for (name, verdicts) in overrides {
        let chosen: Vec<usize> =
            (0..members.len()).filter(|&index| members[index].answers_to(name)).collect();
        if chosen.is_empty() {
            let programs = list(members.iter().map(|member| &member.program));
            return Err(usage!(
                "{name:?} is no member; give a file, a position from 1, or one of {programs}"
            )
            .with(Remedy::CorrectVerdicts));
        }
        for index in chosen {
            // Elsewhere the default verdicts mean "no opinion", and stopping on them would mean nothing.
            if hook == Hook::Xdp && !std::mem::replace(&mut overridden[index], true) {
                sets[index] = Continues::new(Verdicts::Only(&[XDP_DISPATCHER]));
            }
            for text in verdicts {
                let verdict = parse_verdict(hook, text).ok_or_else(|| {
                    let names = list(verdict_names(hook).map(|named| named.0));
                    usage!("{text:?} is no verdict of {hook}; give a number, or one of {names}")
                        .with(Remedy::CorrectVerdicts)
                })?;
                sets[index].set(verdict, true);
            }
        }
    }
    Ok(sets)
}

/// Gives the fused program a priority in libxdp's chains, and the default action.
pub(super) fn add_run_config(object: &mut Object, program: &str, priority: u32) {
    let Some(int) = object.btf.as_mut().map(|btf| integer(btf, "int", 4)) else { return };
    let numbers = [("priority", priority), ("XDP_PASS", 1)];
    object.add_definition(RUN_CONFIG, &format!("_{program}"), int, &numbers);
}

/// What a fused program remembers of its making, in a symbol that loaders ignore.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub hook: Hook,
    /// Whether a member can end the chain with a verdict on which the hook's default rule goes on.
    pub stops_early: bool,
}

impl Mark {
    fn symbol_name(hook: Hook, program: &str) -> String {
        format!("{program}.fused_as.{hook}")
    }

    pub fn write(self, object: &mut Object, program: &str) {
        let name = Mark::symbol_name(self.hook, program);
        object.symbols.push(Symbol::absolute(name, SymbolKind::NoType, self.stops_early.into()));
    }

    pub fn read(member: &Selected) -> Option<Mark> {
        member.object.symbols.values().find_map(|symbol| {
            let value = symbol.absolute_value()?;
            let hook = Hook::from_name(symbol.name.rsplit('.').next()?)?;
            (symbol.name == Mark::symbol_name(hook, &member.program))
                .then_some(Mark { hook, stops_early: value != 0 })
        })
    }
}
