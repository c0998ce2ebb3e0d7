//! The perf and ring buffers of both sides, which are emptied and compared after each packet.

use ebpf_opt_verify::{Error, Events, Map};

use super::stores::{Mismatch, compare_events};

/// A buffer of an original, and its counterpart.
pub(super) struct Buffers {
    name: String,
    sides: [Events; 2],
}

impl Buffers {
    pub(super) fn open(old: &Map, new: &Map) -> Result<Buffers, Error> {
        Ok(Buffers {
            name: new.name().to_owned(),
            sides: [Events::open([old])?, Events::open([new])?],
        })
    }

    /// Compares what has come since the last call. With `other`, it compares the two originals.
    pub(super) fn compare(&self, other: Option<&Buffers>) -> Result<Option<Mismatch>, Error> {
        let take =
            |side: &Events| Ok::<_, Error>(side.take()?.into_values().next().unwrap_or_default());
        let second = other.map_or(&self.sides[1], |other| &other.sides[0]);
        Ok(compare_events(&self.name, &take(&self.sides[0])?, &take(second)?))
    }
}
