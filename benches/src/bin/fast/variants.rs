//! The three forms of an object that are compared, and how they are timed against each other.

use anyhow::Result;
use ebpf_opt::{Level, Options, optimize};
use ebpf_opt_benches::statistics::interquartile_mean;

use crate::counting::Calls;

/// Where the JIT puts a program changes its time, so each is loaded again and again.
pub const LOADS: usize = 8;
const ROUNDS: usize = 300;

pub const HEADER: &str = "Input, ns | Default | `-O fast` | Helper calls, input | `-O fast` | Those left |\n|---|--:|--:|--:|--:|--:|---|";

/// The input, and the outputs of the default level and of `-O fast`.
pub fn of(input: Vec<u8>, options: &Options) -> Result<[Vec<u8>; 3]> {
    let output = |level| optimize(&input, &options.clone().level(level)).map(|it| it.bytes);
    let (usual, fast) = (output(Level::Speed)?, output(Level::Fast)?);
    Ok([input, usual, fast])
}

/// The nanoseconds that `run` takes for each variant, beyond what it takes for an empty program, which
/// is number 3. They take turns, and the fastest fifth of the runs counts, as the others were disturbed.
pub fn time(mut run: impl FnMut(usize) -> Result<f64>) -> Result<[f64; 3]> {
    let mut samples = [const { Vec::new() }; 4];
    for variant in (0..ROUNDS).flat_map(|round| (0..4).map(move |turn| (round + turn) % 4)) {
        // The first run warms the caches and the predictors.
        run(variant)?;
        samples[variant].push(run(variant)?);
    }
    let times = samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[..ROUNDS / 5].iter().sum::<f64>() / (ROUNDS / 5) as f64
    });
    Ok(std::array::from_fn(|variant| times[variant] - times[3]))
}

/// One line of a table.
pub struct Row {
    pub nanoseconds: [f64; 3],
    /// The helper calls that the input and the fast output make.
    pub calls: [f64; 2],
    left: Calls,
}

pub fn change(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

impl Row {
    pub fn new(loads: &[[f64; 3]], [before, left]: [Calls; 2]) -> Row {
        let input = interquartile_mean(loads.iter().map(|times| times[0]));
        // The variants of one load saw the same machine, so their ratio is the steadier figure.
        let time = |variant| input * interquartile_mean(loads.iter().map(|it| it[variant] / it[0]));
        Row {
            nanoseconds: std::array::from_fn(time),
            calls: [&before, &left].map(|it| it.values().sum()),
            left,
        }
    }

    pub fn ratio(&self, variant: usize) -> f64 {
        self.nanoseconds[variant] / self.nanoseconds[0]
    }

    pub fn print(&self, name: &str) {
        let ([usual, fast], [before, after]) =
            ([1, 2].map(|it| change(self.ratio(it))), self.calls);
        let left =
            Vec::from_iter(self.left.iter().map(|(helper, count)| format!("{count:.1} {helper}")));
        println!(
            "| {name} | {:.0} | {usual} | {fast} | {before:.1} | {after:.1} | {} |",
            self.nanoseconds[0],
            left.join(", ")
        );
    }
}
