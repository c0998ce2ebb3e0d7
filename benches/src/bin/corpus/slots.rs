//! Slots of code.

use anyhow::Result;

use crate::change::{Changes, signed};
use crate::objects::{Pair, groups, slots};
use crate::table::print_table;

fn changes<'a>(pairs: impl IntoIterator<Item = &'a Pair>) -> Result<Changes> {
    let mut changes = Changes::default();
    for Pair { old, new } in pairs {
        changes.add(old.path.display().to_string(), slots(&old.bytes)? as f64, slots(new)? as f64);
    }
    Ok(changes)
}

/// Prints the table, and returns the change over all objects, in per cent.
pub fn run(pairs: &[Pair]) -> Result<f64> {
    let mut rows = Vec::new();
    for (name, pairs) in groups(pairs, |pair| &pair.old) {
        let slots = changes(pairs.iter().copied())?;
        let (before, after) = slots.sums();
        let counts = [pairs.len() as f64, before, after].map(|count| count.to_string());
        let figures = [slots.total(), slots.mean(), slots.worst()].map(signed);
        rows.push([&[name][..], &counts, &figures].concat());
    }
    print_table("Slots", &["Objects", "Files", "Before", "After", "Total", "Mean", "Worst"], &rows);
    Ok(changes(pairs)?.total())
}
