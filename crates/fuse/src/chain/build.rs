//! Writes the fused program: places the members, joins them, and checks the verifier's limits.

use std::sync::Arc;

use ebpf_ir::analysis::{Globals, STACK_BYTES, Stacks};
use ebpf_ir::series::Ability;
use ebpf_ir::{FuncId, Object, Seams};

use super::attachment::Attachment;
use super::controls::Controls;
use super::glue::{CONTEXT, Glue, Piece};
use super::hazards::Mends;
use super::layout;
use super::member::{Link, Selected, calls_functions};
use super::placement::Placement;
use crate::hook::{Hook, Rule};
use crate::limits::{FRAME_NEEDS, needs};
use crate::{Error, Result, Settings, describe, timestamps};

#[derive(Clone, Copy)]
pub(super) struct Builder<'a> {
    pub attachment: &'a Attachment,
    pub members: &'a [Selected<'a>],
    pub links: &'a [Link],
    pub mends: &'a Mends,
    pub controls: Controls,
    pub settings: &'a Settings,
}

impl Builder<'_> {
    /// Gives `fused` its code. Returns, for each member that is not flat, the reason.
    pub fn build(&self, object: &mut Object, fused: FuncId) -> Result<Vec<Option<String>>> {
        let Builder { attachment, members, links, mends, controls, settings } = *self;
        let (target, globals) = (settings.target, Globals::new(object));
        let mut stacks = Stacks::new(&globals, target);
        let (mask, hides) = accumulator(attachment, links);
        let (hook, rule) = (attachment.hook, attachment.rule());
        let agrees_in_frame = rule == Rule::All
            && (mask == 1 || attachment.has_flag().is_some())
            && !target.has(Ability::PrecisionAcrossCalls)
            && links.iter().any(|link| calls_functions(object, link));
        let mut glue = Glue { hook, rule, links, mends, controls, mask, hides, agrees_in_frame };
        let placements = layout::place(object, &glue, (&mut stacks, &globals, target));
        // Hiding takes a slot, which an otherwise empty frame may have no room for.
        let smallest_frame = stacks.round(8);
        glue.hides &= placements.iter().any(|placement| placement.depth() > 0)
            || links
                .iter()
                .map(|link| stacks.of(object, link.function))
                .all(|s| smallest_frame + s.frame + s.callees <= STACK_BYTES);

        let pieces = placements.iter().zip(members).zip(links);
        let pieces = pieces.map(|((placement, member), link)| {
            Piece::new(placement, || layout::subprogram(object, link, &member.program))
        });
        let pieces: Vec<Piece> = pieces.collect();
        let judged = &links[..links.len() - usize::from(glue.ends_with_member())];
        let needs_identity =
            rule != Rule::Ignored && judged.iter().any(|link| link.misleads_verifier);
        let name = object.function_name(fused).into_owned();
        let identity =
            needs_identity.then(|| layout::opaque_identity(object, &name)).transpose()?;
        let (cfg, starts) = glue.emit(&pieces, identity, target);
        object.functions[fused].code = cfg.lower()?;
        // The seams take the frame for dead between members, and a read of the type for one that may go.
        let reads_type = |link: &Link| timestamps::may_read_type(object, link.function);
        if let Some(program_type) = attachment.program_type()
            && !agrees_in_frame
            && !links.iter().any(reads_type)
        {
            let speculates = |piece: &Piece| match piece {
                Piece::Flat(body) => body.speculates,
                Piece::Call(_) => false,
            };
            let speculating = pieces.iter().zip(&starts).filter(|(piece, _)| speculates(piece));
            object.functions[fused].seams = Some(Arc::new(Seams {
                speculating: speculating.map(|(_, &start)| start).collect(),
                cfg,
                starts,
                context: CONTEXT,
                program_type,
                arrays: Vec::new(),
            }));
        }
        if let Some(prototype) =
            links.iter().find_map(|link| describe::prototype_of(object, link.function))
        {
            describe::set_type(object, fused, prototype, true);
        }
        self.check_limits(object, fused, &mut stacks)?;
        let reason =
            |placement| if let Placement::Called(reason) = placement { Some(reason) } else { None };
        Ok(placements.into_iter().map(reason).collect())
    }

    fn check_limits(&self, object: &Object, fused: FuncId, stacks: &mut Stacks) -> Result<()> {
        let alone =
            Vec::from_iter(self.links.iter().map(|link| needs(stacks, object, link.function)));
        let deferred = if self.settings.defers_frames { FRAME_NEEDS } else { 0 };
        for (kind, need) in needs(stacks, object, fused).into_iter().enumerate().skip(deferred) {
            let shares = || alone.iter().map(|needs| needs[kind].amount);
            // A member that is past a limit by itself must be meant for a kernel that allows more.
            if need.amount > shares().fold(need.limit, usize::max) {
                let names = self.members.iter().map(|member| member.program.clone());
                return Err(Error::Limit {
                    what: need.what,
                    needed: need.amount,
                    limit: need.limit,
                    shares: names.zip(shares()).collect(),
                });
            }
        }
        Ok(())
    }
}

/// The bits of a verdict that count when all members run, and whether to hide their combination.
fn accumulator(attachment: &Attachment, links: &[Link]) -> (i32, bool) {
    let objects = |link: &&Link| link.verdicts.as_deref() != Some(&[1]);
    let is_worth_hiding =
        attachment.rule() == Rule::All && links.iter().filter(objects).count() > 1;
    // Only hooks that check the verdict's range make the verifier tell its values apart.
    let hides = is_worth_hiding && matches!(attachment.hook, Hook::Cgroup | Hook::SkLookup);
    let sets_flag = || {
        links.iter().flat_map(|link| link.verdicts.iter().flatten()).any(|verdict| verdict & 2 != 0)
    };
    let is_unknown = |link: &Link| link.verdicts.is_none();
    match attachment.has_flag().or(sets_flag().then_some(true)) {
        Some(true) => (3, hides),
        // Whether the flag is allowed is the loader's choice, so the verifier must see that it is unset.
        None if links.iter().any(is_unknown)
            && !links.iter().any(|link| link.misleads_verifier || link.is_global) =>
        {
            (3, false)
        }
        _ => (1, hides),
    }
}
