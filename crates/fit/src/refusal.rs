//! Says why a program cannot be made to fit, and what its author can do.

use ebpf_ir::Op;
use ebpf_opt_walk::{Fault, Site};

use crate::case::Case;
use crate::remedies::{MAX_CALLBACK_ROUNDS, hot_loops};
use crate::restate::is_statable;
use crate::truth::{Point, Sum};

/// A program that does not fit.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// The program.
    pub program: ebpf_ir::FuncId,
    /// The instruction of the input that stands in the way.
    pub site: Option<Site>,
    /// What is wrong there.
    pub reason: String,
    /// What the author can do.
    pub advice: String,
    /// Another job or setting that may help.
    pub way_out: Option<WayOut>,
}

/// What may help where `fit` cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayOut {
    /// Guard the program, which cancels loops that do not end.
    Guard,
    /// Allow buffers to move into a map.
    ScratchMap,
}

/// The position of what is to blame, the reason, the advice, and the way out.
pub(crate) type Explanation = (Option<ebpf_ir::LineId>, String, String, Option<WayOut>);

pub(crate) fn explain(case: &Case) -> Explanation {
    let (trouble, object) = (case.trouble, &case.attempt.object);
    let says = |reason: &str, advice: &str| {
        (trouble.line(object), reason.to_owned(), advice.to_owned(), None)
    };
    let fault = trouble.fault.to_string();
    match trouble.fault {
        Fault::TooMuchWork | Fault::TooManyBranches | Fault::EndlessLoop => explain_work(case),
        Fault::StackTooDeep | Fault::StackAboveTailCall => {
            let frames = trouble
                .deepest_chain
                .iter()
                .map(|&(id, bytes)| format!("{} {bytes}", object.function_name(id)));
            let chain = if trouble.deepest_chain.len() > 1 {
                format!(" ({})", Vec::from_iter(frames).join(" + "))
            } else {
                String::new()
            };
            let advice = "too much of it is in use at once; make a buffer smaller, or keep it in a per-CPU map".to_owned();
            let largest = trouble
                .deepest_chain
                .iter()
                .max_by_key(|it| it.1)
                .filter(|_| trouble.is_complete && trouble.site.slot == 0);
            let line = largest
                .map_or(trouble.line(object), |it| object.functions[it.0].code.slots[0].line);
            (
                line,
                format!("{fault}{chain}"),
                advice,
                (!case.settings.scratch_map).then_some(WayOut::ScratchMap),
            )
        }
        Fault::UnboundedIndex | Fault::OutOfBounds | Fault::UnboundedSize => {
            let known = bounds(case).unwrap_or_else(|| "nothing bounds it".to_owned());
            says(
                &format!("{fault}, and that may truly be so: {known}"),
                "test the index or the size against the end of its memory before this line",
            )
        }
        Fault::UncheckedPacket => says(
            &format!("{fault}, and no earlier check is proven to cover it"),
            "compare the end of what is read with `data_end` before this line, and bound the offset below 65,536",
        ),
        Fault::UncheckedNull => {
            says(&format!("{fault}, and it may truly be NULL"), "test it for NULL before this line")
        }
        Fault::NotAPointer => says(
            "what is used as a pointer may truly be NULL, a number, or a pointer that is no longer valid",
            "test it for NULL, or get it anew, before this line",
        ),
        Fault::EmptyBuffer => says(
            &format!("{fault}, and it may truly be so"),
            "test the size for zero before this line",
        ),
        Fault::EscapingStack => says(
            &fault,
            "let the function that owns the memory keep the pointer, or pass an offset",
        ),
        Fault::CallsTooDeep => says(&fault, "mark some of the functions `__always_inline`"),
        _ => says(&fault, "no exact rewrite is known for this; change the line"),
    }
}

/// What is proven of the offsets that the instruction touches, or of the index that it adds.
fn bounds(case: &Case) -> Option<String> {
    let spot = case.spot()?;
    let op = spot.op?;
    if let Op::Alu { .. } = op {
        let ranges =
            op.uses().iter().filter_map(|reg| spot.state.reg(reg)).map(|it| spot.state.range(it));
        return ranges
            .into_iter()
            .find(|&it| is_statable(it))
            .map(|range| format!("it can be {range}"));
    }
    if let Some((at, _)) = op.access()
        && let Some((_, offset)) = spot.state.any_pointer(spot.state.reg(at.base)?).filter(|_| {
            spot.state.pointer(spot.state.reg(at.base).unwrap_or(&Sum::default())).is_none()
        })
    {
        return is_statable(offset).then(|| format!("the index can be {offset}"));
    }
    let widest = spot
        .truth
        .touches(&op, &spot.state)
        .into_iter()
        .filter(|it| it.base.is_some())
        .max_by_key(|it| it.bytes.1.saturating_sub(it.bytes.0))?;
    (widest.bytes.1 < i64::MAX && widest.bytes.0 > i64::MIN)
        .then(|| format!("it can reach from offset {} to {}", widest.bytes.0, widest.bytes.1 - 1))
}

fn explain_work(case: &Case) -> Explanation {
    let (trouble, loops) = (case.trouble, hot_loops(case));
    let reason = match trouble.is_complete && trouble.fault == Fault::TooMuchWork {
        true => format!(
            "the least work found is about {} instructions, and the budget is {}",
            trouble.processed, case.judge.budget
        ),
        false => trouble.fault.to_string(),
    };
    let line = |(truth, own): &(&crate::truth::Truth, &ebpf_ir::Loop)| {
        truth.line(Point::start(own.header))
    };
    let is_endless = |(truth, own): &&(&crate::truth::Truth, &ebpf_ir::Loop)| {
        truth.rounds(own.header).is_none_or(|it| it > MAX_CALLBACK_ROUNDS)
    };
    if let Some(endless) = loops
        .iter()
        .find(is_endless)
        .filter(|_| !trouble.is_complete || trouble.fault == Fault::EndlessLoop)
    {
        let doubt = match endless.0.rounds(endless.1.header) {
            Some(rounds) => format!(
                "this loop may run {rounds} rounds, and `bpf_loop` runs {MAX_CALLBACK_ROUNDS} at most"
            ),
            None => "this loop may never end, as far as can be proven".to_owned(),
        };
        let reason =
            if trouble.fault == Fault::EndlessLoop { doubt } else { format!("{reason}: {doubt}") };
        return (
            line(endless),
            reason,
            "give it a counter with a constant limit, or have the program guarded".to_owned(),
            Some(WayOut::Guard),
        );
    }
    let busiest = case.profile().counts.iter().max_by_key(|it| it.processed).map(|it| it.site);
    let busiest = busiest.and_then(|site| {
        case.attempt.object.functions[site.function].code.slots.get(site.slot)?.line
    });
    match loops.first() {
        Some(own) => (line(own), reason, "most of it is in this loop, which cannot be verified once as it stands; give it fewer rounds, or less to carry from one to the next".to_owned(), None),
        None => (busiest, reason, "this line is walked most often; move the code around it into a global function, or behind a tail call".to_owned(), None),
    }
}
