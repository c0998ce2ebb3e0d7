//! Which members stand in line, and which are called.
//!
//! The verifier adds a function's whole frame to that of its deepest callee. So one member's large
//! frame and another's deep calls can pass the limit together, unless the first is called too.

use ebpf_ir::analysis::{Environment, Globals, STACK_BYTES, Stack, Stacks, TAIL_CALLER_BYTES};
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Binding, FuncId, Object, Target};

use super::glue::{CONTEXT, Glue};
use super::member::Link;
use super::placement::Placement;
use crate::body::Body;
use crate::describe;
use crate::survey::{has_may_goto, is_packet_load};

pub(super) fn place(
    object: &Object,
    glue: &Glue,
    (all_stacks, globals, target): (&mut Stacks, &Globals, Target),
) -> Vec<Placement> {
    // A last member whose verdict needs no handling may end the program in any way.
    let (links, may_leave) = (glue.links, glue.ends_with_member());
    let first_with_budget =
        links.iter().position(|link| has_may_goto(&object.functions[link.function].code));
    let place = |(index, link): (usize, &Link)| {
        let function = &object.functions[link.function];
        if link.is_global {
            return Err(
                "in line, it would multiply the verifier's work on earlier members".to_owned()
            );
        }
        if !(may_leave && index + 1 == links.len()) {
            if function.code.calls_helper(TAIL_CALL) {
                return Err("it makes a tail call".to_owned());
            }
            if function.code.slots.iter().any(|slot| is_packet_load(slot.raw)) {
                return Err("it uses LD_ABS or LD_IND".to_owned());
            }
        }
        if has_may_goto(&function.code) && first_with_budget != Some(index) {
            return Err("it uses may_goto, whose budget belongs to a frame".to_owned());
        }
        let cfg = function.lift().map_err(|why| why.to_string())?;
        let body = Body::new(cfg, &Environment::new(object, globals, link.function, target));
        body.carrying(glue.carried(index), Some(CONTEXT))
            .and_then(|body| if glue.agrees_in_frame { body.below_top_word() } else { Some(body) })
            .ok_or_else(|| "its frame cannot be moved".to_owned())
    };
    let placements = links.iter().enumerate().map(place);
    let mut placements: Vec<_> =
        placements.map(|body| body.map_or_else(Placement::Called, Placement::Flat)).collect();

    let stacks: Vec<Stack> =
        links.iter().map(|link| all_stacks.of(object, link.function)).collect();
    let mut frames: Vec<usize> =
        placements.iter().map(|placement| all_stacks.round(placement.depth())).collect();
    frames.push(all_stacks.round(0));
    frames.sort_unstable_by(|a, b| b.cmp(a));
    frames.dedup();
    let fits = |&frame: &usize| {
        placements.iter().zip(&stacks).all(|(placement, stack)| {
            let (below, above_tail_call) = match placement {
                Placement::Flat(body) if body.depth <= frame => {
                    (stack.callees, stack.before_tail_call)
                }
                _ => (stack.frame + stack.callees, stack.above_tail_call()),
            };
            frame + below <= STACK_BYTES
                && above_tail_call.is_none_or(|bytes| frame + bytes <= TAIL_CALLER_BYTES)
        })
    };
    if let Some(frame) = frames.into_iter().find(fits) {
        for placement in placements.iter_mut().filter(|placement| placement.depth() > frame) {
            *placement = Placement::Called("its frame is too large to share".to_owned());
        }
    }
    placements
}

/// A copy of a member, for the fused one to call.
pub(super) fn subprogram(object: &mut Object, link: &Link, name: &str) -> FuncId {
    let program = link.function;
    let own_prototype = describe::prototype_of(object, program).filter(|_| link.is_global);
    let name = describe::unused_name(object, &format!("{name}_member"));
    let section = describe::text_section(object);
    let copy = object.copy_function(program, &name, section);
    if let Some(symbol) = object.functions[copy].symbol.filter(|_| link.is_global) {
        object.symbols[symbol].binding = Binding::Global;
    }
    // Tail calls and packet loads need BTF here, and one that promises nothing of the context.
    let prototype = own_prototype
        .unwrap_or_else(|| describe::prototype(object.btf.get_or_insert_default(), None));
    describe::set_type(object, copy, prototype, link.is_global);
    copy
}

/// A global function that returns its argument.
///
/// Linux 6.1 and 6.12 do not see that a tail call or a packet load makes a subprogram return some
/// other verdict. They would take a test of that verdict for decided, and delete it. Of a global
/// function's result they assume nothing.
pub(super) fn opaque_identity(object: &mut Object, fused: &str) -> ebpf_ir::Result<FuncId> {
    use ebpf_ir::{AluOp, Builder, Cfg, Op, Reg};
    let mut cfg = Cfg::default();
    Builder::new(&mut cfg, Target::default()).ops([Op::alu32(AluOp::Mov, Reg::R0, Reg::R1)]);
    let name = describe::unused_name(object, &format!("{fused}_verdict"));
    let section = describe::text_section(object);
    let function = object.add_function(&name, Binding::Global, section, cfg.lower()?);
    let btf = object.btf.get_or_insert_default();
    let int = describe::integer(btf, "int", 4);
    let prototype = describe::prototype(btf, Some(int));
    describe::set_type(object, function, prototype, true);
    Ok(function)
}
