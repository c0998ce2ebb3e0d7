//! Proves for all inputs what the passes really make of short programs.

use std::collections::{BTreeMap, HashSet};

use ebpf_opt::{KernelVersion, Level, Options};

use super::{Symptom, Tally, Trouble};
use crate::isa::{Op, Operand, Order, Wide, decode, encode, listing};
use crate::smt::{Solver, Verdict};
use crate::window::prove_equivalent;

/// A program before and after the optimizer.
pub struct Rewrite {
    /// The passes that fired, joined by `+`.
    pub passes: String,
    before: Vec<Op>,
    after: Vec<Op>,
}

/// What a rewrite removes and adds, with each constant reduced to its kind.
fn shape(before: &[Op], after: &[Op]) -> [Vec<Op>; 2] {
    let blur = |mut op: Op| {
        match &mut op {
            Op::Alu { src: Operand::Imm(imm), .. }
            | Op::Store { src: Operand::Imm(imm), .. }
            | Op::Branch { right: Operand::Imm(imm), .. } => *imm = imm.signum(),
            Op::LoadWide { value: Wide::Number(value), .. } => *value = 0,
            _ => {}
        }
        op.target_mut().into_iter().for_each(|target| *target = 0);
        op
    };
    let only_in = |these: &[Op], those: &[Op]| {
        let is_arithmetic = |op: &&Op| !matches!(op, Op::Load { .. });
        these
            .iter()
            .filter(|op| !those.contains(op))
            .filter(is_arithmetic)
            .copied()
            .map(blur)
            .collect()
    };
    [only_in(before, after), only_in(after, before)]
}

/// Optimizes each program for an old and a new kernel, and returns the distinct changes.
///
/// One of each shape comes first, then a second of each, and so on, so any prefix is a fair sample.
pub fn rewrites(programs: impl Iterator<Item = Vec<Op>>, tally: &mut Tally) -> Vec<Rewrite> {
    let xdp = "xdp".parse().expect("a program type");
    let targets =
        [(Level::Speed, KernelVersion::new(6, 1)), (Level::Size, KernelVersion::new(7, 3))];
    let (mut seen, mut by_turn) =
        (std::collections::HashMap::new(), BTreeMap::<usize, Vec<_>>::new());
    for before in programs {
        tally.count("windows");
        let (bytes, mut outputs) = (encode(&before, Order::Little), HashSet::new());
        for (level, kernel) in targets {
            let options = Options::new().level(level).kernel(kernel);
            let output = ebpf_opt::optimize_raw(&bytes, xdp, &options).expect("a valid program");
            if output.bytes == bytes || !outputs.insert(output.bytes.clone()) {
                continue;
            }
            tally.count("rewrites of windows");
            tally.count_rewrites(&output.report);
            let after = decode(&output.bytes, Order::Little).expect("valid output");
            let fired = output.report.passes.iter().filter(|pass| pass.rewrites > 0);
            let passes = fired.map(|pass| pass.name.as_str()).collect::<Vec<_>>().join("+");
            let turn =
                seen.entry(shape(&before, &after)).and_modify(|turn| *turn += 1).or_insert(0);
            by_turn.entry(*turn).or_default().push(Rewrite {
                passes,
                before: before.clone(),
                after,
            });
        }
    }
    by_turn.values_mut().for_each(|turn| fastrand::Rng::with_seed(0).shuffle(turn));
    by_turn.into_values().flatten().collect()
}

impl Rewrite {
    /// Asks z3. `report` hears of each new kind of failure, and of what it cannot decide.
    pub fn prove(
        &self,
        solver: &mut Solver,
        tally: &mut Tally,
        mut report: impl FnMut(String),
    ) -> Result<Verdict, Trouble> {
        let verdict = prove_equivalent(solver, Order::Little, &self.before, &self.after)?;
        match verdict {
            Verdict::Proved => tally.count("rewrites of windows proved"),
            Verdict::Undecided => tally.count("rewrites of windows undecided"),
            Verdict::Refuted => {}
        }
        if verdict == Verdict::Undecided
            || verdict == Verdict::Refuted && tally.is_news(Symptom::Refuted, &self.passes)
        {
            let [before, after] = [&self.before, &self.after].map(|code| listing(code));
            report(format!(
                "{verdict:?} after {}\noriginal:\n{before}rewritten:\n{after}",
                self.passes
            ));
        }
        Ok(verdict)
    }
}
