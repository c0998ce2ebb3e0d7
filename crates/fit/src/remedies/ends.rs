//! Gives an `exit` to a function that ends in a call which never returns.
//!
//! ```text
//! call panic        call panic
//!              ->   r0 = 0
//!                   exit
//! ```

use ebpf_ir::{Cfg, Control, FuncId, Op, Opaque, Reg, Slot};

use crate::attempt::{Attempt, Cost, Step};
use crate::case::Settings;
use crate::truth::Analysis;

pub(super) fn run(
    attempt: &Attempt,
    _: &Analysis,
    _: &Settings,
    program: FuncId,
) -> Option<Attempt> {
    let is_open = |reason| matches!(reason, Some(Opaque::NoEnd | Opaque::Jump(_)));
    let is_mendable = |reason| is_open(reason) || reason == Some(Opaque::Entangled);
    let functions = &attempt.object.functions;
    attempt
        .object
        .reachable_functions(program)
        .iter()
        .any(|&id| is_open(functions[id].lift().err()))
        .then_some(())?;
    let (mut mended, mut ends) = (attempt.clone(), Vec::new());
    // The functions of a section are pinned together.
    for (id, function) in
        mended.object.functions.iter_mut().filter(|it| is_mendable(it.1.lift().err()))
    {
        if is_open(function.lift().err()) {
            let (slots, line) = (&mut function.code.slots, functions[id].code.slots.last()?.line);
            ends.push((id, slots.len()));
            let tail = [Op::mov(Reg::R0, 0).encode().0, Control::Exit.encode(0).into()];
            slots.extend(tail.map(|slot| Slot { line, ..slot }));
            Cfg::lift(&function.code).ok()?;
            mended.steps.push(Step::new(
                line,
                "an `exit` follows what never returns",
                Cost::Instructions(0),
            ));
        }
        (function.kept, function.pinned) = (None, false);
    }
    let analysis = Analysis::new(&mended.object, program, &mended.private);
    let is_unreached = |&(id, slot): &(FuncId, usize)| {
        analysis
            .truth(id)
            .is_some_and(|truth| truth.point(slot).is_some_and(|point| truth.at(point).is_none()))
    };
    ends.iter().all(is_unreached).then_some(())?;
    Some(mended)
}
