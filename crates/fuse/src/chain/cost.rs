//! Keeps Linux 6.1 from walking an earlier member many times over for a later one's sake.
//!
//! When that verifier cannot trace a number back through a call, it wants every number exact on the
//! whole path so far, which now includes earlier members. One of those that keeps a number during a call
//! then does the same on each of its paths, and none are merged. A global function is verified apart.

use ebpf_ir::series::Ability;
use ebpf_ir::{FuncId, Object, ProgramType};
use ebpf_opt_walk::{Conditions, MAX_PROCESSED, Program, Surroundings};

use super::build::Builder;
use super::member::{Link, calls_functions};
use crate::Result;

/// As [`Builder::build`], with later members made global functions if that spares the verifier much.
/// Those that are marked in `keeps_depth` stay where they are. Whether the result fits is judged once it is optimized.
pub(super) fn build(
    builder: Builder,
    keeps_depth: &[bool],
    (object, fused): (&mut Object, FuncId),
) -> Result<Vec<Option<String>>> {
    let (links, target) = (builder.links, builder.settings.target);
    let callers =
        Vec::from_iter((0..links.len()).filter(|&at| calls_functions(object, &links[at])));
    if callers.len() < 2 || target.has(Ability::PrecisionAcrossCalls) || builder.settings.is_outline
    {
        return builder.build(object, fused);
    }
    let (mut separated, program_type) = (links.to_vec(), builder.attachment.program_type());
    let mut has_choice = false;
    for &at in callers[1..].iter().filter(|&&at| !keeps_depth[at]) {
        separated[at].is_global = declares_context(object, links[at].function, program_type);
        has_choice |= separated[at].is_global != links[at].is_global;
    }
    if !has_choice {
        return builder.build(object, fused);
    }
    let cost = |object: &Object, surroundings: &Surroundings, root, budget| {
        let conditions = Conditions { keeps_going: true, budget, ..Conditions::new(target.kernel) };
        Program::link(object, surroundings, root).walk(conditions).processed
    };
    let attempt = |links: &[Link], budget| -> Result<_> {
        let mut object = object.clone();
        let placements = Builder { links, ..builder }.build(&mut object, fused)?;
        Ok((cost(&object, &Surroundings::new(&object), fused, budget), object, placements))
    };
    let surroundings = Surroundings::new(object);
    let apart: u64 =
        links.iter().map(|link| cost(object, &surroundings, link.function, MAX_PROCESSED)).sum();
    let affordable = MAX_PROCESSED.min(apart * 3 / 2 + 200);
    let mut best = attempt(links, affordable)?;
    if best.0 > affordable
        && let Ok(other) = attempt(&separated, MAX_PROCESSED)
        && (other.0 <= affordable || attempt(links, other.0)?.0 > other.0)
    {
        best = other;
    }
    *object = best.1;
    Ok(best.2)
}

/// Whether a global function with the program's prototype would be given the context.
fn declares_context(object: &Object, program: FuncId, program_type: Option<ProgramType>) -> bool {
    let declared = || {
        let btf = object.btf.as_ref()?;
        let [context] = btf.signature(object.functions[program].btf?)?.1 else { return None };
        ProgramType::with_context(&btf.name(btf.resolve(btf.pointee(context.ty)?)))
    };
    declared().zip(program_type).is_some_and(|(declared, actual)| match actual {
        // The name of a probe's context depends on the CPU, and netfilter checks the last verdict.
        ProgramType::Kprobe | ProgramType::Netfilter => false,
        _ => declared == actual || declared.has_skb_context() && actual.has_skb_context(),
    })
}
