//! Packet programs before and after, on this kernel: whether they agree, and how long they take.

use anyhow::Result;
use ebpf_opt::ErrorKind;
use ebpf_opt::compare::{Comparison, Options, Outcome, Timing, compare};
use ebpf_opt::fuse::Member;

use crate::change::{Changes, signed};
use crate::objects::{Pair, groups};
use crate::table::print_table;

const PACKETS: usize = 250;
const LOADS: usize = 10;
/// A program that seems slower by more than this per cent is timed again, over more loads.
const NOISE: f64 = 5.0;
const LOADS_IN_DOUBT: usize = 40;
/// Below this, a ratio of net times says more about the clock than about the program.
const SHORTEST_NS: f64 = 10.0;

/// Prints the table, and returns a line for each difference.
pub fn run(pairs: &[Pair], timed: bool) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    let mut results = Vec::new();
    for pair in pairs {
        let path = pair.old.path.display();
        let programs = match compare_pair(pair, timed) {
            Ok(programs) => programs,
            Err(error) if error.kind() == ErrorKind::NoKernel => return Err(error.into()),
            Err(error) => {
                // Most objects have no packet program that loads here.
                failures
                    .extend((error.kind() != ErrorKind::Input).then(|| format!("{path}: {error}")));
                Vec::new()
            }
        };
        for program in programs.iter().filter(|program| program.outcome == Outcome::Different) {
            failures.extend(program.difference.iter().map(|difference| {
                let (subject, old, new) = (&difference.subject, &difference.old, &difference.new);
                format!("{path}:{} differs in {subject}: {old}, then {new}", program.name)
            }));
        }
        results.push((pair, programs));
    }

    let rows = groups(&results, |(pair, _)| &pair.old).into_iter().map(|(name, results)| {
        let count = |outcome| {
            results
                .iter()
                .flat_map(|(_, programs)| programs)
                .filter(|program| program.outcome == outcome)
                .count()
        };
        let counts = [Outcome::Same, Outcome::Different, Outcome::Nondeterministic].map(count);
        let times = times(results.iter().copied());
        let counts = counts.into_iter().chain([times.len()]).map(|count| count.to_string());
        [name]
            .into_iter()
            .chain(counts)
            .chain([times.geometric_mean(), times.worst()].map(signed))
            .collect()
    });
    let header = [
        "Objects",
        "Same",
        "Different",
        "Nondeterministic",
        "Timed",
        "Time: geometric mean",
        "worst",
    ];
    print_table("Packet programs", &header, &rows.collect::<Vec<_>>());
    let slower = times(&results).above(NOISE);
    if !slower.is_empty() {
        println!(
            "\nNanoseconds per packet grew by over {NOISE}%, also over {LOADS_IN_DOUBT} loads:\n\n- {}",
            slower.join("\n- ")
        );
    }
    Ok(failures)
}

fn compare_pair(pair: &Pair, timed: bool) -> ebpf_opt::Result<Vec<Comparison>> {
    let run = |program: Option<&str>, loads| {
        let options = Options::new().packets(PACKETS).timed_loads(loads);
        let member = |bytes| program.into_iter().fold(Member::new("", bytes), Member::program);
        compare(member(&pair.old.bytes), member(&pair.new), &options)
    };
    let mut programs = run(None, if timed { LOADS } else { 0 })?.programs;
    for program in &mut programs {
        // Timing only the slow ones again would favour the optimizer, so the fast ones are too.
        let is_in_doubt = |time: &Timing| {
            is_long_enough(time) && (time.new_ns / time.old_ns - 1.0).abs() * 100.0 > NOISE
        };
        if program.time.as_ref().is_some_and(is_in_doubt) {
            program.time = run(Some(&program.name), LOADS_IN_DOUBT)?
                .programs
                .pop()
                .and_then(|again| again.time);
        }
    }
    Ok(programs)
}

/// Both sides count alike, so that the choice of programs favours neither.
fn is_long_enough(time: &Timing) -> bool {
    (time.old_ns * time.new_ns).sqrt() >= SHORTEST_NS
}

fn times<'a>(results: impl IntoIterator<Item = &'a (&'a Pair, Vec<Comparison>)>) -> Changes {
    let mut changes = Changes::default();
    for (pair, programs) in results {
        for program in programs {
            if let Some(time) = program.time.filter(is_long_enough) {
                changes.add(
                    format!("{}:{}", pair.old.path.display(), program.name),
                    time.old_ns,
                    time.new_ns,
                );
            }
        }
    }
    changes
}
