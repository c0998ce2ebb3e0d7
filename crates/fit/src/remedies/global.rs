//! Makes a static function global, so that it is verified once and not for each call.
//!
//! Its new prototype says what its callers truly pass: numbers, the context, or so many bytes. The
//! bounds of the numbers are restated as it starts.

use ebpf_ir::btf::{self, Kind};
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::{
    Binding, Callee, FuncId, KernelVersion, Op, ProgramType, Reg, RegSet, Relation, TypeId,
};
use rustc_hash::FxHashMap as HashMap;

use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::restate::{Detail, restate};
use crate::truth::{Meaning, Passed, Point};

const GLOBAL_FUNCTIONS: KernelVersion = KernelVersion::new(5, 6);
const POINTER_ARGUMENTS: KernelVersion = KernelVersion::new(5, 12);
/// How many functions are tried, each of which must take at least this fraction of the work.
const CANDIDATES: usize = 3;
const LEAST_SHARE: u64 = 5;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let (mut work, mut calls, mut total) =
        (HashMap::<FuncId, u64>::default(), HashMap::<FuncId, u64>::default(), 0);
    for count in &case.profile().counts {
        total += count.processed;
        for site in count.calls.iter().chain([&count.site]).skip(1) {
            *work.entry(site.function).or_default() += count.processed;
        }
        *calls.entry(count.site.function).or_default() +=
            if count.site.slot == 0 { count.processed } else { 0 };
    }
    let mut hot = Vec::from_iter(
        work.into_iter()
            .filter(|(id, work)| work * LEAST_SHARE >= total && calls.get(id) > Some(&1)),
    );
    hot.sort_unstable_by_key(|&(id, work)| (std::cmp::Reverse(work), id));
    hot.into_iter().filter_map(|(id, _)| make_global(case, id)).take(CANDIDATES).collect()
}

fn make_global(case: &Case, id: FuncId) -> Option<Attempt> {
    let (object, kernel, truth) =
        (&case.attempt.object, case.settings.target.kernel, case.truth(id)?);
    let slots = || object.functions.values().flat_map(|function| &function.code.slots);
    let is_callback =
        slots().any(|slot| slot.raw.is_wide() && slot.reloc == Some(ebpf_ir::Reloc::Function(id)));
    // Old verifiers let a caller keep its pointers into a packet that a global function has moved.
    let moves_packet = truth.cfg.insns().any(|insn| truth.moves_packet(&insn.op));
    let (effects, symbol) = (truth.effects(), object.functions[id].symbol?);
    let is_plain = matches!(effects.result?, Passed::Number(_) | Passed::Unset)
        || effects.result? == Passed::Unknown
            && truth.live(Point::start(truth.cfg.entry())).contains(Reg::R0);
    (kernel >= GLOBAL_FUNCTIONS
        && object.is_static(id)
        && !case.settings.keep.contains(&id)
        && !is_callback
        && !moves_packet
        && is_plain)
        .then_some(())?;

    let (mut attempt, mut edit, start) =
        (case.attempt.clone(), Edit::new(truth), Point::start(truth.cfg.entry()));
    let read = LiveRegisters::new(&truth.cfg, &truth.order)[start.block];
    let count = (read & RegSet::ARGUMENTS).iter().last().map_or(0, Reg::index);
    let entry = edit.cfg.add_block(ebpf_ir::Block::new(Vec::new(), ebpf_ir::Terminator::Exit));
    edit.cfg.layout.insert(0, entry);
    let (mut parameters, dead_end) = (Vec::new(), edit.dead_end(start));
    let mut code = ebpf_ir::Builder::at(&mut edit.cfg, entry);
    code.line = truth.line(start);
    for (reg, passed) in RegSet::arguments(count).iter().zip(truth.arguments) {
        parameters.push(match passed {
            Passed::Context => context_type(case)?,
            Passed::Pointer if kernel >= POINTER_ARGUMENTS && !effects.leaks => {
                let touched = effects.touches.iter().filter(|it| it.0 == reg).map(|it| it.1);
                let (first, end) =
                    touched.fold((0, 1), |all, one| (all.0.min(one.0), all.1.max(one.1)));
                if is_never_null(case, id, reg)? {
                    code.branch(reg, Relation::Eq, 0, dead_end?);
                }
                bytes_type(&mut attempt, u32::try_from(end).ok().filter(|_| first == 0)?)
            }
            Passed::Number(range) => {
                restate(&mut code, reg, range, Detail::Bounds, dead_end);
                attempt.number_type()
            }
            Passed::Unknown if !read.contains(reg) => attempt.number_type(),
            _ => return None,
        });
    }
    code.ops(read.contains(Reg::R0).then(|| Op::mov(Reg::R0, 0)));
    code.end(ebpf_ir::Terminator::Jump(start.block));
    let what = format!("`{}` is global, so that it is verified once", object.function_name(id));
    let added = edit.cfg.slots().saturating_sub(truth.cfg.slots() + 2);
    attempt.apply(edit, [Step::new(truth.line(start), what, Cost::Instructions(added))])?;
    // Two static functions may share a name, and two global ones may not.
    let name = object.function_name(id);
    (object.symbols.values().filter(|it| it.name == name).count() == 1).then_some(())?;
    attempt.describe(id, &parameters, btf::GLOBAL);
    let symbol = &mut attempt.object.symbols[symbol];
    (symbol.binding, symbol.visibility) = (Binding::Global, 0);
    attempt.private.insert(id);
    Some(attempt)
}

/// Whether no call passes null in `reg`. Fails if one passes memory that the kernel would not take.
fn is_never_null(case: &Case, id: FuncId, reg: Reg) -> Option<bool> {
    let mut verdict = Some(true);
    for &caller in case.analysis.calls.callers(id) {
        case.truth(caller)?.visit(|_, op, state| {
            if matches!(op, Some(&Op::Call { callee: Callee::Function(callee), .. }) if callee == id) {
                let base = state.reg(reg).and_then(|value| state.atoms.split(value)).map(|it| it.0);
                let base = base.filter(|&base| !matches!(*state.atoms.meaning(base), Meaning::Variable { is_read_only: true, .. }));
                verdict = verdict.zip(base).map(|(so_far, base)| so_far && state.is_non_null(base));
            }
        });
    }
    verdict
}

/// The type that the program gives its context, if the kernel knows it for one.
fn context_type(case: &Case) -> Option<TypeId> {
    let (object, btf) = (&case.attempt.object, case.attempt.object.btf.as_ref()?);
    let ty = btf.signature(object.functions[case.judge.program].btf?)?.1.first()?.ty;
    ProgramType::with_context(&btf.name(btf.resolve(btf.pointee(ty)?))).map(|_| ty)
}

fn bytes_type(attempt: &mut Attempt, length: u32) -> TypeId {
    let index = attempt.number_type();
    let btf = attempt.object.btf.get_or_insert_default();
    let element = btf.add_type("unsigned char", Kind::Int { size: 1, encoding: 8 });
    let array = btf.add_type("", Kind::Array { element, index, length });
    btf.add_type("", Kind::Pointer(array))
}
