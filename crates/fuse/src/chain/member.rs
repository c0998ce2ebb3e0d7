//! The members of a chain, before and after their files are merged.

use ebpf_ir::{FuncId, Object};

use super::continues::Continues;
use crate::constants;
use crate::survey::Survey;

/// A member in its own file.
pub(super) struct Selected<'a> {
    pub input: usize,
    pub file: usize,
    pub file_name: &'a str,
    pub object: &'a Object,
    pub function: FuncId,
    pub program: String,
}

/// A member in the merged object.
#[derive(Clone)]
pub(super) struct Link {
    pub function: FuncId,
    pub continues: Continues,
    /// Every verdict that it can return, if they are known.
    pub verdicts: Option<Vec<i32>>,
    /// Whether the verifier can be wrong about its verdict.
    pub misleads_verifier: bool,
    /// Whether a test of its verdict could make the verifier tell apart paths that it would merge.
    pub is_costly_to_test: bool,
    /// Whether it becomes a global function, of whose verdict the verifier knows nothing.
    pub is_global: bool,
}

impl Selected<'_> {
    pub fn section(&self) -> &str {
        &self.object.sections[self.object.functions[self.function].section].name
    }

    pub fn slots(&self) -> usize {
        let functions = self.object.reachable_functions(self.function);
        functions.iter().map(|&id| self.object.functions[id].code.slots.len()).sum()
    }

    /// Whether `name` is its program, its file, both, or its position from 1.
    pub fn answers_to(&self, name: &str) -> bool {
        crate::answers_to(name, self.input, self.file_name, &self.program)
    }
}

impl Link {
    pub fn new(object: &Object, function: FuncId, continues: Continues, survey: &Survey) -> Link {
        let misleads_verifier = survey.tail_calls || survey.loads_packet;
        let cfg = object.functions[function].lift().ok().filter(|_| !misleads_verifier);
        let verdicts = cfg.as_ref().and_then(constants::verdicts);
        let is_costly_to_test =
            !misleads_verifier && !cfg.as_ref().is_some_and(constants::has_plain_verdicts);
        Link {
            function,
            continues,
            verdicts,
            misleads_verifier,
            is_costly_to_test,
            is_global: false,
        }
    }

    pub fn may_stop_on(&self, verdict: i32) -> bool {
        !self.continues.verdicts().contains(verdict)
            && self.verdicts.as_ref().is_none_or(|all| all.contains(&verdict))
    }
}

pub(super) fn calls_functions(object: &Object, link: &Link) -> bool {
    object.functions[link.function].code.referenced_functions().next().is_some()
}
