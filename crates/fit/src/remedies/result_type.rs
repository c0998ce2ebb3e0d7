//! Gives a result to a `void` function that makes a tail call or a packet load, as the kernel demands.
//! Only its type changes.

use ebpf_ir::btf::Kind;
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{FuncId, Op};

use crate::attempt::{Attempt, Cost, Step};
use crate::case::Settings;
use crate::truth::Analysis;

pub(super) fn run(
    attempt: &Attempt,
    _: &Analysis,
    _: &Settings,
    program: FuncId,
) -> Option<Attempt> {
    let (object, mut mended) = (&attempt.object, None::<Attempt>);
    let btf = object.btf.as_ref()?;
    for id in object
        .reachable_functions(program)
        .into_iter()
        .filter(|&id| id != program && object.is_static(id))
    {
        let (code, own) = (&object.functions[id].code, object.functions[id].btf?);
        let (result, parameters) = btf.signature(own)?;
        let loads_packet = code
            .slots
            .iter()
            .any(|slot| matches!(Op::decode(&[*slot]), Some(Op::PacketLoad { .. })));
        if btf[btf.resolve(result)].kind == Kind::Void
            && (loads_packet || code.calls_helper(TAIL_CALL))
        {
            let mended = mended.get_or_insert_with(|| attempt.clone());
            mended.describe(
                id,
                &Vec::from_iter(parameters.iter().map(|it| it.ty)),
                ebpf_ir::btf::STATIC,
            );
            let what =
                format!("the type of `{}` says that it returns a number", object.function_name(id));
            mended.steps.push(Step::new(code.slots[0].line, what, Cost::Instructions(0)));
        }
    }
    mended
}
