//! Takes a large frame away from above a call, by making functions of the code before and after it.
//!
//! ```text
//! prog: use a buffer            prog: call prog_part       the buffer lies in this one's frame
//!       call next         ->          call next
//!       go on                         call prog_part_2
//! ```
//!
//! What is live across the call waits in the small frame that is left. That must be little, and hold
//! no pointer into a frame.

use ebpf_ir::{
    Address, Block, Builder, Callee, Cfg, Code, FuncId, Op, Reg, RegSet, Relation, Size, Terminator,
};

use super::outline::is_bound_to_frame;
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::restate::hide;
use crate::truth::{FrameUse, Location, Meaning, Point, Truth};

/// Each call can mean one more copy of the function.
const MAX_CALLS: usize = 4;
const MAX_LIVE_WORDS: usize = 12;

/// A call at which the function is cut.
struct Cut {
    point: Point,
    op: Op,
    /// The callee-saved registers and the stack words that are read after it.
    regs: RegSet,
    words: Vec<i16>,
}

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let (object, chain) = (&case.attempt.object, &case.trouble.deepest_chain);
    let mut frames = Vec::from_iter(chain.windows(2).map(|pair| (pair[0], pair[1].0)));
    if case.fault() == ebpf_opt_walk::Fault::StackAboveTailCall {
        let above = object
            .reachable_functions(case.judge.program)
            .into_iter()
            .filter(|&id| id != case.trouble.site.function);
        frames = above.map(|id| ((id, 0), case.trouble.site.function)).collect();
    }
    frames.sort_by_key(|it| std::cmp::Reverse(it.0.1));
    frames.into_iter().filter_map(|((id, _), below)| split(case, id, below)).take(2).collect()
}

/// Cuts a function at each call that leads to `below`.
fn split(case: &Case, id: FuncId, below: FuncId) -> Option<Attempt> {
    let (truth, object) = (case.truth(id)?, &case.attempt.object);
    let (frame, mut cuts) = (FrameUse::new(truth), Vec::new());
    for (block, own) in truth.cfg.blocks() {
        (!matches!(own.terminator, Terminator::MayGoto { .. })).then_some(())?;
        for (index, insn) in own.insns.iter().enumerate() {
            match insn.op {
                Op::Call { callee: Callee::Function(callee), .. }
                    if object.reachable_functions(callee).contains(&below) =>
                {
                    cuts.push(cut(truth, &frame, Point { block, index })?);
                }
                Op::Call { callee, .. } if is_bound_to_frame(object, callee) => return None,
                Op::PacketLoad { .. } => return None,
                _ => {}
            }
        }
    }
    cuts.sort_by_key(|cut| (truth.order.position(cut.point.block), cut.point.index));
    ((1..=MAX_CALLS).contains(&cuts.len()) && !truth.has_escapes()).then_some(())?;

    let (mut attempt, start) = (case.attempt.clone(), Point::start(truth.cfg.entry()));
    let arguments = set_registers(truth, start, RegSet::ARGUMENTS)?;
    let mut parts = Vec::new();
    for from in [None].into_iter().chain(cuts.iter().map(Some)) {
        let name = attempt.fresh_name(&format!("{}_part", object.function_name(id)));
        parts.push(attempt.add_callback(&name, part(truth, &cuts, from, arguments)?));
    }
    attempt.object.functions[id].code = dispatcher(case, truth, &cuts, &parts, arguments)?;
    let what = format!(
        "the code of `{}` around its call of `{}` moves into functions, with the frame",
        object.function_name(id),
        object.function_name(below)
    );
    let added = cuts.iter().map(|cut| 4 * (cut.regs.len() + cut.words.len() + 3)).max()?;
    attempt.steps.push(Step::new(truth.line(cuts[0].point), what, Cost::Calls(2, added)));
    Some(attempt)
}

/// Those of `among` that are set and read later. Fails if one points into a frame.
fn set_registers(truth: &Truth, point: Point, among: RegSet) -> Option<RegSet> {
    let state = truth.at(point)?;
    let regs = RegSet::from_iter(
        (truth.live(point) & among).iter().filter(|&reg| state.reg(reg).is_some()),
    );
    let is_local =
        |atom| matches!(*truth.atoms.meaning(atom), Meaning::Frame | Meaning::Argument(_));
    regs.iter()
        .filter_map(|reg| state.reg(reg))
        .all(|value| !value.atoms().any(is_local))
        .then_some(regs)
}

fn cut(truth: &Truth, frame: &FrameUse, point: Point) -> Option<Cut> {
    let (op, state) = (truth.op(point)?, truth.at(point)?);
    set_registers(truth, point, RegSet::ARGUMENTS).filter(|_| !truth.order.in_loop(point.block))?;
    let words = Vec::from_iter(
        frame
            .live_at(truth, point)
            .and(&frame.written_before(point))
            .words()
            .map(|word| -8 - 8 * word as i16),
    );
    let holds_local = |&offset: &i16| {
        state.get(Location::Stack(offset, Size::B8)).is_some_and(|it| {
            state.pointer(it).is_some_and(|it| {
                matches!(*truth.atoms.meaning(it.0), Meaning::Frame | Meaning::Argument(_))
            })
        })
    };
    (words.len() <= MAX_LIVE_WORDS && !words.iter().any(holds_local)).then_some(())?;
    Some(Cut { point, op, regs: set_registers(truth, point.next(), RegSet::CALLEE_SAVED)?, words })
}

/// Where a register waits in the frame that is left. The stack words of a cut follow.
fn home(frame: Reg, index: usize) -> Address {
    Address::new(frame, -8 - 8 * index as i16)
}

/// The code from the start, or from after a cut. It gets its caller's frame, and returns the number of
/// the cut that it comes to, from 1, or else 0.
fn part(truth: &Truth, cuts: &[Cut], from: Option<&Cut>, arguments: RegSet) -> Option<Code> {
    let mut edit = Edit::new(truth);
    let kept = edit.word();
    let first = from.map_or(truth.cfg.entry(), |cut| edit.open(cut.point.next()).1);
    for block in truth.cfg.blocks().filter(|it| it.1.terminator == Terminator::Exit).map(|it| it.0)
    {
        let (last, is_set) = (
            edit.last(block),
            truth.at(truth.end(block)).is_some_and(|it| it.reg(Reg::R0).is_some()),
        );
        let saving =
            [Op::load(Size::B8, Reg::R1, kept), Op::store(Size::B8, home(Reg::R1, 0), Reg::R0)];
        Builder::at(&mut edit.cfg, last)
            .ops(saving.into_iter().filter(|_| is_set).chain([Op::mov(Reg::R0, 0)]));
    }
    for (cut, number) in cuts.iter().zip(1..) {
        let (block, _) = edit.open(cut.point);
        let mut code = Builder::at(&mut edit.cfg, block);
        code.line = truth.line(cut.point);
        code.ops([Op::load(Size::B8, Reg::R0, kept)]);
        let regs = cut.regs | set_registers(truth, cut.point, RegSet::ARGUMENTS)?;
        code.ops(regs.iter().map(|reg| Op::store(Size::B8, home(Reg::R0, reg.index()), reg)));
        for (&offset, index) in cut.words.iter().zip(Reg::R10.index()..) {
            code.ops([
                Op::load(Size::B8, Reg::R1, Address::new(Reg::R10, offset)),
                Op::store(Size::B8, home(Reg::R0, index), Reg::R1),
            ]);
        }
        code.ops([Op::mov(Reg::R0, number)]);
        code.end(Terminator::Exit);
    }

    let entry = edit.cfg.add_block(Block::new(Vec::new(), Terminator::Jump(first)));
    edit.cfg.layout.insert(0, entry);
    let mut code = Builder::at(&mut edit.cfg, entry);
    code.line = truth.line(from.map_or(Point::start(truth.cfg.entry()), |cut| cut.point));
    code.ops([Op::store(Size::B8, kept, Reg::R1)]);
    for (&offset, index) in from.iter().flat_map(|cut| &cut.words).zip(Reg::R10.index()..) {
        code.ops([
            Op::load(Size::B8, Reg::R0, home(Reg::R1, index)),
            Op::store(Size::B8, Address::new(Reg::R10, offset), Reg::R0),
        ]);
    }
    let regs = from.map_or(Some(arguments), |cut| {
        Some(cut.regs | set_registers(truth, cut.point.next(), Reg::R0.into())?)
    })?;
    let last = regs & Reg::R1.into();
    code.ops(
        (regs - last)
            .iter()
            .chain(last.iter())
            .map(|reg| Op::load(Size::B8, reg, home(Reg::R1, reg.index()))),
    );
    Some(Code { labels: Vec::new(), ..edit.finish()? })
}

/// What is left of the function: it calls each part, and between them makes the calls that were cut out.
fn dispatcher(
    case: &Case,
    truth: &Truth,
    cuts: &[Cut],
    parts: &[FuncId],
    arguments: RegSet,
) -> Option<Code> {
    let mut cfg = Cfg::default();
    let mut code = Builder::new(&mut cfg, case.settings.target);
    code.line = truth.line(Point::start(truth.cfg.entry()));
    code.ops([Op::mov(Reg::R0, 0)]);
    code.ops(
        (arguments | Reg::R0)
            .iter()
            .map(|reg| Op::store(Size::B8, home(Reg::R10, reg.index()), reg)),
    );
    let (labels, done) = (Vec::from_iter(cuts.iter().map(|_| code.label())), code.label());
    for (position, &part) in parts.iter().enumerate() {
        code.ops([Op::mov(Reg::R1, Reg::R10), Op::call(Callee::Function(part))]);
        (position..cuts.len())
            .for_each(|later| code.branch(Reg::R0, Relation::Eq, later as i32 + 1, labels[later]));
        code.end(Terminator::Jump(done));
        let Some(cut) = cuts.get(position) else { break };
        code.begin(labels[position]);
        code.line = truth.line(cut.point);
        let passed = set_registers(truth, cut.point, RegSet::ARGUMENTS)?;
        code.ops(
            passed
                .iter()
                .map(|reg| Op::load(Size::B8, reg, home(Reg::R10, reg.index())))
                .chain([cut.op]),
        );
        let result = set_registers(truth, cut.point.next(), Reg::R0.into())?;
        // Old verifiers do not see that a tail call gives a function another result.
        let may_leave = matches!(cut.op, Op::Call { callee, .. } if is_bound_to_frame(&case.attempt.object, callee));
        code.ops(result.iter().filter(|_| may_leave).flat_map(hide));
        code.ops(result.iter().map(|reg| Op::store(Size::B8, home(Reg::R10, 0), reg)));
    }
    code.begin(done);
    code.ops([Op::load(Size::B8, Reg::R0, home(Reg::R10, 0))]);
    cfg.lower().ok()
}
