//! The slots that each pass removes, by the optimizer's own account.

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::objects::Pair;
use crate::optimizer::Optimizer;
use crate::table::print_table;

#[derive(Deserialize)]
struct Reports {
    objects: Vec<Report>,
}

#[derive(Deserialize)]
struct Report {
    slots_before: usize,
    passes: Vec<Pass>,
}

#[derive(Deserialize)]
struct Pass {
    name: String,
    slots_saved: isize,
}

/// The per cent of slots that each pass removes from each folder.
pub struct Gains {
    pub folders: Vec<String>,
    /// The greatest gain first.
    pub passes: Vec<(String, Vec<f64>)>,
}

pub fn run(pairs: &[Pair], optimizer: &Optimizer) -> Result<Gains> {
    let mut reports = Vec::new();
    for pair in pairs {
        let (_, json) = optimizer.optimize(&pair.old.path, &["--format", "json"])?;
        let report =
            serde_json::from_slice::<Reports>(&json)?.objects.pop().context("an empty report")?;
        reports.push((pair, report));
    }
    let folders: Vec<_> = reports.chunk_by(|a, b| a.0.old.root == b.0.old.root).collect();

    let mut passes: Vec<(String, Vec<f64>)> = Vec::new();
    for (column, reports) in folders.iter().enumerate() {
        let slots: usize = reports.iter().map(|(_, report)| report.slots_before).sum();
        for pass in reports.iter().flat_map(|(_, report)| &report.passes) {
            let row = passes.iter().position(|(name, _)| *name == pass.name).unwrap_or_else(|| {
                passes.push((pass.name.clone(), vec![0.0; folders.len()]));
                passes.len() - 1
            });
            passes[row].1[column] += 100.0 * pass.slots_saved as f64 / slots as f64;
        }
    }
    passes.sort_by(|a, b| b.1.iter().sum::<f64>().total_cmp(&a.1.iter().sum()));
    let folders: Vec<_> = folders.iter().map(|reports| reports[0].0.old.root.clone()).collect();

    let row = |(name, gains): &(String, Vec<f64>)| {
        [name.clone()].into_iter().chain(gains.iter().map(|gain| format!("{gain:.2}%"))).collect()
    };
    let header: Vec<_> = ["Pass"].into_iter().chain(folders.iter().map(String::as_str)).collect();
    print_table("Slots removed by each pass", &header, &passes.iter().map(row).collect::<Vec<_>>());
    Ok(Gains { folders, passes })
}
