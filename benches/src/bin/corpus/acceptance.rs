//! What loaded before must load after; and what it costs each verifier.

use std::borrow::Cow;
use std::thread;

use anyhow::{Result, ensure};
use ebpf_ir::ProgramType;
use ebpf_opt_verify::{Cost, Options, ProgramReport, Report};

use crate::change::{Changes, signed};
use crate::kernels::{Answer, Kernel};
use crate::objects::{Pair, groups};
use crate::table::print_table;

/// Growth in instructions processed, in per cent, past which a program is listed.
const NOTABLE_GROWTH: f64 = 5.0;

/// The programs of one object that a kernel accepted before.
struct Outcome<'a> {
    pair: &'a Pair,
    /// Name, cost before and cost after.
    accepted: Vec<(String, Cost, Cost)>,
    /// Name and explanation.
    lost: Vec<(String, String)>,
}

/// Prints a table for each kernel, and returns how many programs were newly rejected.
pub fn run(trials: &[(Kernel, Cow<[Pair]>)]) -> Result<usize> {
    let kernels = Vec::from_iter(trials.iter().map(|trial| &trial.0));
    let results = thread::scope(|scope| {
        let threads: Vec<_> =
            trials.iter().map(|(kernel, pairs)| scope.spawn(|| judge(pairs, kernel))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let mut lost = 0;
    for (kernel, [as_root, low]) in kernels.iter().zip(&results) {
        let judged = |outcome: &Outcome| outcome.accepted.len() + outcome.lost.len();
        ensure!(
            as_root.iter().map(judged).sum::<usize>() > 0,
            "{} accepts none of the originals",
            kernel.name
        );
        print_costs(&kernel.name, as_root, low);
    }
    for (kernel, levels) in kernels.iter().zip(&results) {
        for (level, outcomes) in ["root", "low capabilities"].iter().zip(levels) {
            for outcome in outcomes {
                for (program, explanation) in &outcome.lost {
                    let object = outcome.pair.old.path.display();
                    println!("\nNEWLY REJECTED on {} ({level}): {object}:{program}\n", kernel.name);
                    explanation.lines().for_each(|line| println!("    {line}"));
                    lost += 1;
                }
            }
        }
    }
    Ok(lost)
}

/// The outcomes as root, and with low capabilities.
///
/// Emulation is slow, so each question is only put where its answer can matter.
fn judge<'a>(pairs: &'a [Pair], kernel: &Kernel) -> Result<[Vec<Outcome<'a>>; 2]> {
    // Falco's probe calls a `memcpy` that it does not define, and could not be judged otherwise.
    let options = |low| Options::new().stub_undefined_functions(true).low_capabilities(low);
    let as_root =
        kernel.verify(pairs.iter().map(|pair| Some((&*pair.old.bytes, options(false)))))?;
    let low = kernel.verify(pairs.iter().zip(&as_root).map(|(pair, as_root)| {
        let needs_no_perfmon = |program: &ProgramReport| {
            let kind = ProgramType::all()
                .find(|kind| program.program_type.is_some_and(|it| it.0 == kind.number()));
            kind.is_none_or(|kind| !kind.needs_perfmon())
        };
        accepted(as_root).any(needs_no_perfmon).then(|| (&*pair.old.bytes, options(true)))
    }))?;

    let cases =
        |before, low| pairs.iter().zip(before).map(move |(pair, before)| (pair, before, low));
    let cases: Vec<_> = cases(&as_root, false).chain(cases(&low, true)).collect();
    let after = kernel.verify(cases.iter().map(|&(pair, before, low)| {
        let names = accepted(before).map(|program| &program.name);
        accepted(before).next().map(|_| (&*pair.new, names.fold(options(low), Options::only)))
    }))?;
    let outcomes =
        cases.iter().zip(&after).map(|(&(pair, before, _), after)| match (before, after) {
            (Some(Ok(before)), Some(Ok(after))) => compare(pair, before, after),
            (_, Some(Err(error))) => {
                let lost = accepted(before).map(|program| (program.name.clone(), error.clone()));
                Outcome { pair, accepted: Vec::new(), lost: lost.collect() }
            }
            _ => Outcome { pair, accepted: Vec::new(), lost: Vec::new() },
        });
    let mut as_root: Vec<_> = outcomes.collect();
    let low = as_root.split_off(pairs.len());
    Ok([as_root, low])
}

fn accepted(answer: &Option<Answer>) -> impl Iterator<Item = &ProgramReport> {
    let programs = answer.iter().flatten().flat_map(|report| &report.programs);
    programs.filter(|program| program.verdict.is_accepted())
}

fn compare<'a>(pair: &'a Pair, before: &Report, after: &Report) -> Outcome<'a> {
    let lost = after.regressions(before).map(|program| {
        let log = program
            .verdict
            .failure()
            .map_or("(as another type of program)", |failure| &failure.log);
        (program.name.clone(), format!("{}\n{log}", program.verdict))
    });
    let costs = after.programs.iter().filter_map(|new| {
        let old = before.program(&new.name).filter(|old| old.program_type == new.program_type)?;
        let name = format!("{}:{}", pair.old.path.display(), new.name);
        Some((name, *old.verdict.cost()?, *new.verdict.cost()?))
    });
    Outcome { pair, accepted: costs.collect(), lost: lost.collect() }
}

fn changes<'a>(
    outcomes: impl IntoIterator<Item = &'a Outcome<'a>>,
    measure: fn(&Cost) -> u32,
) -> Changes {
    let mut changes = Changes::default();
    for (name, before, after) in outcomes.into_iter().flat_map(|outcome| &outcome.accepted) {
        changes.add(name, measure(before), measure(after));
    }
    changes
}

fn print_costs(kernel: &str, as_root: &[Outcome], low: &[Outcome]) {
    let tally = |outcomes: &[&Outcome]| {
        let lost: usize = outcomes.iter().map(|outcome| outcome.lost.len()).sum();
        let kept: usize = outcomes.iter().map(|outcome| outcome.accepted.len()).sum();
        format!("{lost} of {}", lost + kept)
    };
    let by_folder = |outcomes| groups(outcomes, |outcome: &Outcome| &outcome.pair.old);
    let rows =
        by_folder(as_root).into_iter().zip(by_folder(low)).map(|((name, as_root), (_, low))| {
            let processed = changes(as_root.iter().copied(), |cost| cost.processed);
            let jit = changes(as_root.iter().copied(), |cost| cost.jit_bytes);
            let figures = [
                processed.mean(),
                processed.total(),
                processed.worst(),
                jit.mean(),
                jit.total(),
                jit.worst(),
            ];
            [name, tally(&as_root), tally(&low)].into_iter().chain(figures.map(signed)).collect()
        });
    let header = [
        "Objects",
        "Newly rejected",
        "low caps",
        "Processed: mean",
        "total",
        "worst",
        "JIT bytes: mean",
        "total",
        "worst",
    ];
    print_table(&format!("Verifier: {kernel}"), &header, &rows.collect::<Vec<_>>());
    let grown = changes(as_root, |cost| cost.processed).above(NOTABLE_GROWTH);
    if !grown.is_empty() {
        println!(
            "\nInstructions processed grew by over {NOTABLE_GROWTH}%:\n\n- {}",
            grown.join("\n- ")
        );
    }
}
