//! Newer kernels take more, so their consent says little about the oldest that an object is meant for.

use std::collections::HashSet;

use ebpf_ir::Object;

use super::{Verdict, Verification, Verifier};
use crate::calls;
use crate::estimate::Model;
use crate::{KernelVersion, Result};

impl Verifier {
    /// `object` with the values and capabilities that a kernel would get.
    pub(crate) fn model<'a>(&self, object: &'a Object) -> Result<Model<'a>> {
        Model::new(object, &self.values, self.low_capabilities)
    }

    /// Notes which accepted programs the target would reject, unless a kernel that old was asked.
    pub(crate) fn doubt(&self, object: &Object, answers: &mut [Verification]) -> Result<()> {
        let is_newer = |answer: &Verification| {
            answer.kernel.parse::<KernelVersion>().is_ok_and(|kernel| kernel > self.target)
        };
        if answers.is_empty() || !answers.iter().all(is_newer) {
            return Ok(());
        }
        let verdicts = answers.iter().flat_map(|answer| &answer.programs);
        let accepted = verdicts.filter(|program| program.verdict == Verdict::Accepted);
        let accepted: HashSet<_> = accepted.map(|program| program.name.clone()).collect();
        // Bare bytecode has no name of its own.
        let is_raw = object.symbols.id_bound() == 0;
        let name = |id| if is_raw { "raw".into() } else { object.function_name(id) };
        let programs = calls::programs(object)?.into_iter().map(|program| program.id);
        let programs = Vec::from_iter(programs.filter(|&id| accepted.contains(&*name(id))));
        let estimates = self.model(object)?.estimates(&programs, self.target);
        for (id, estimate) in programs.into_iter().zip(estimates) {
            if estimate.rejection.is_some() {
                let verdicts = answers.iter_mut().flat_map(|answer| &mut answer.programs);
                for verdict in verdicts.filter(|verdict| verdict.name == name(id)) {
                    verdict.rejected_on_target = Some(estimate.clone());
                }
            }
        }
        Ok(())
    }
}
