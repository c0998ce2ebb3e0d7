//! The passes across the seams that inlining leaves within the members of a chain.

use ebpf_ir::{FuncId, Object};
use ebpf_opt_peephole as peephole;

use super::attempt::{add_passes, back_off, settings};
use super::proving;
use crate::{BackOff, Level, Options, Proof, Report, Result};

/// What the passes did to members before they were joined.
#[derive(Default)]
pub(crate) struct MemberWork {
    done: peephole::Report,
    back_offs: Vec<BackOff>,
    proof: Option<Proof>,
}

impl MemberWork {
    pub fn run(object: &mut Object, members: &[FuncId], options: &Options) -> Result<MemberWork> {
        let has_seams = |&id: &FuncId| object.functions[id].seams.is_some();
        if options.level == Level::Off || !members.iter().any(has_seams) {
            return Ok(MemberWork::default());
        }
        let mut settings = peephole::Options { set: Vec::new(), ..settings(object, options) };
        let later = peephole::passes().filter(|pass| !pass.crosses_seams());
        settings.skip.extend(later.map(|pass| pass.name.to_owned()));
        let others = object.functions.iter().filter(|(id, _)| !members.contains(id));
        settings.leave = others.map(|(id, _)| object.function_name(id).into_owned()).collect();
        let mut proof = None;
        let done = proving::optimize(object, settings, options, &mut proof)?;
        let back_offs = done.back_offs.iter().map(|it| back_off(it, object)).collect();
        Ok(MemberWork { done, back_offs, proof })
    }

    pub fn rewrites(&self) -> usize {
        self.done.passes.iter().map(|pass| pass.rewrites).sum()
    }

    /// Counts it in the report on the object in which the members became `program`.
    pub fn add_to(self, report: &mut Report, program: &str) {
        add_passes(&mut report.passes, &self.done);
        report.passes.sort_by_key(|it| peephole::passes().position(|pass| pass.name == it.name));
        report.back_offs.splice(..0, self.back_offs);
        if let (Some(own), Some(all)) = (self.proof, &mut report.proof) {
            all.proved.splice(..0, own.proved);
            all.unproved.splice(..0, own.unproved);
        }
        let saved = self.done.passes.iter().map(|pass| pass.slots_saved).sum();
        let own = report.programs.iter_mut().filter(|it| it.name == program);
        for slots in own.map(|it| &mut it.slots_before).chain([&mut report.slots_before]) {
            *slots = slots.saturating_add_signed(saved);
        }
    }
}
