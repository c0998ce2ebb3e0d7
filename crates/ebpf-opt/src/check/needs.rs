//! What two builds of an object need, side by side.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::{MapLayout, Needs};

/// Something that an object needs, and that differs from the baseline's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NeedChange {
    /// The name of the object.
    pub object: String,
    /// What differs, as in `oldest kernel` or `map flows: value_size`.
    pub subject: String,
    /// The baseline's value, if it has one.
    pub before: Option<String>,
    /// The build's.
    pub after: Option<String>,
    /// Why the build cannot take the place of the earlier one everywhere, if it cannot.
    pub breaks: Option<String>,
}

impl fmt::Display for NeedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [before, after] = [&self.before, &self.after].map(|it| it.as_deref().unwrap_or("none"));
        write!(f, "{}: {} went from {before} to {after}", self.object, self.subject)?;
        self.breaks.iter().try_for_each(|why| write!(f, "; {why}"))
    }
}

pub(super) fn changes(object: &str, old: &Needs, new: &Needs) -> Vec<NeedChange> {
    let mut changes = Vec::new();
    let mut add = |subject: String, [before, after]: [Option<String>; 2], breaks| {
        if before != after {
            changes.push(NeedChange { object: object.to_owned(), subject, before, after, breaks });
        }
    };
    let rise = (new.oldest_kernel > old.oldest_kernel).then(|| {
        let features = Vec::from_iter(new.newest_features.iter().map(String::as_str));
        format!("older kernels lack {}", features.join(", "))
    });
    add("oldest kernel".to_owned(), [old, new].map(|it| Some(it.oldest_kernel.to_string())), rise);
    for (kind, [old, new]) in
        [("helper", [&old.helpers, &new.helpers]), ("kfunc", [&old.kfuncs, &new.kfuncs])]
    {
        for name in old.symmetric_difference(new) {
            let sides = [old, new].map(|names| names.contains(name).then(|| "called".to_owned()));
            add(format!("{kind} {name}"), sides, None);
        }
    }
    for name in BTreeSet::from_iter(old.maps.keys().chain(new.maps.keys())) {
        let sides = [old, new].map(|needs| needs.maps.get(name));
        let [Some(before), Some(after)] = sides else {
            add(format!("map {name}"), sides.map(|map| map.map(|it| it.map_type.clone())), None);
            continue;
        };
        let is_reused = before.pinned && after.pinned;
        for ((property, was), (_, is)) in before.shape().into_iter().zip(after.shape()) {
            let breaks = is_reused.then(|| "the pinned map can no longer be reused".to_owned());
            add(format!("map {name}: {property}"), [Some(was), Some(is)], breaks);
        }
        let both = |of: fn(&MapLayout) -> String| [before, after].map(|map| Some(of(map)));
        add(format!("map {name}: pinned"), both(|map| map.pinned.to_string()), None);
        add(format!("map {name}: bytes"), both(|map| map.bytes().to_string()), None);
    }
    changes
}
