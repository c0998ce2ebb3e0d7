//! One figure from many noisy ones.

/// The middle sample, or the higher of two. There must be one.
pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let samples = sorted(samples);
    samples[samples.len() / 2]
}

/// The mean of the middle half.
pub fn interquartile_mean(samples: impl IntoIterator<Item = f64>) -> f64 {
    let samples = sorted(samples);
    let middle = &samples[samples.len() / 4..samples.len() - samples.len() / 4];
    middle.iter().sum::<f64>() / middle.len() as f64
}

fn sorted(samples: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples
}
