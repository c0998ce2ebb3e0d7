//! Before-and-after figures.

/// One measure of several things, each before and after.
#[derive(Default)]
pub struct Changes(Vec<(String, f64, f64)>);

impl Changes {
    /// Something that was 0 before has no relative change, and is left out.
    pub fn add(&mut self, name: impl Into<String>, before: impl Into<f64>, after: impl Into<f64>) {
        let before = before.into();
        if before > 0.0 {
            self.0.push((name.into(), before, after.into()));
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn sums(&self) -> (f64, f64) {
        self.0.iter().fold((0.0, 0.0), |sums, (_, before, after)| (sums.0 + before, sums.1 + after))
    }

    /// The change of the sum, in per cent, as are the rest. With nothing measured, each is NaN.
    pub fn total(&self) -> f64 {
        let (before, after) = self.sums();
        percent(after / before)
    }

    pub fn mean(&self) -> f64 {
        percent(self.ratios().sum::<f64>() / self.len() as f64)
    }

    pub fn geometric_mean(&self) -> f64 {
        percent((self.ratios().map(f64::ln).sum::<f64>() / self.len() as f64).exp())
    }

    pub fn worst(&self) -> f64 {
        percent(self.ratios().fold(f64::NAN, f64::max))
    }

    /// A line for each thing that grew by more than `limit` per cent, the worst first.
    pub fn above(&self, limit: f64) -> Vec<String> {
        let mut grown: Vec<_> =
            self.0.iter().filter(|(_, before, after)| percent(after / before) > limit).collect();
        grown.sort_by(|a, b| (b.2 / b.1).total_cmp(&(a.2 / a.1)));
        let line = |(name, before, after): &(String, f64, f64)| {
            format!("{name}: {before:.0} to {after:.0} ({})", signed(percent(after / before)))
        };
        grown.into_iter().map(line).collect()
    }

    fn ratios(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|(_, before, after)| after / before)
    }
}

fn percent(ratio: f64) -> f64 {
    (ratio - 1.0) * 100.0
}

pub fn signed(percent: f64) -> String {
    if percent.is_nan() { "-".to_owned() } else { format!("{percent:+.1}%") }
}
