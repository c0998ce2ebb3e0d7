//! Finds a loaded object's two maps, and reads their state.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use ebpf_opt_guard::layout::{
    self, CLASSES, Control as Word, FRONT_PADDING, MAGIC, RESETTING, STAMP_FILLING,
    STRAY_LINE_BELOW,
};
use ebpf_opt_verify::{self as kernel, Map};

use super::control::unusable;
use super::{CONTROL_MAP, Cancellation, Control, HEAP_MAP, Heap, HeapState, State};
use crate::Result;
use crate::found::{failure, open};
use crate::location::Location;

#[derive(Debug)]
pub(super) struct Maps {
    control: Control,
    control_map: Map,
    heap_map: Option<Map>,
}

/// The control map of any version of the layout.
fn is_control(map: &Map) -> bool {
    let first = map.mmap().ok().and_then(|memory| Some(memory.words().first()?.load(Relaxed)));
    first.is_some_and(|word| word >> 32 == MAGIC >> 32)
}

/// The one of `given` that is `wanted`, or else of the maps that are used with `leads`.
fn pick(given: &[Map], leads: &[Map], name: &str, wanted: impl Fn(&Map) -> bool) -> Result<Map> {
    let mut companions = Vec::new();
    if !given.iter().any(&wanted) {
        for lead in leads {
            companions.extend(lead.companions().map_err(failure)?);
        }
    }
    let found = given.iter().chain(&companions).filter(|map| wanted(map));
    let by_id = found.map(|map| Ok((map.id().map_err(failure)?, map)));
    match Vec::from_iter(by_id.collect::<Result<BTreeMap<_, _>>>()?)[..] {
        [(_, map)] => Map::from_fd(map.as_fd(), name).map_err(failure),
        [] => Err(unusable(format!(
            "found no {name} of a guarded object there, or in a loaded program that uses it; \
             name both {CONTROL_MAP} and {HEAP_MAP}"
        ))),
        ref several => Err(unusable(format!(
            "the maps {} could each be the {name}; name one",
            crate::input::list(several.iter().map(|it| it.0.to_string()))
        ))),
    }
}

impl Maps {
    pub fn find(locations: &[Location]) -> Result<Maps> {
        let given = locations.iter().map(open).collect::<Result<Vec<_>>>()?;
        let given = Vec::from_iter(given.into_iter().flatten());
        let control_map = pick(&given, &given, CONTROL_MAP, is_control)?;
        let control = Control::map(&control_map)?;
        let (bytes, offset) = (control.read(Word::HeapBytes), control.read(Word::HeapOffset));
        let is_heap = |map: &Map| {
            bytes <= layout::MAX_BYTES
                && u64::from(map.shape().value_size).checked_sub(offset)
                    == Some(layout::map_bytes(bytes))
        };
        let leads = std::slice::from_ref(&control_map);
        let heap_map = (bytes != 0).then(|| pick(&given, leads, HEAP_MAP, is_heap)).transpose()?;
        Ok(Maps { control, control_map, heap_map })
    }

    pub fn state(&self) -> Result<State> {
        let heap = self.heap_map.as_ref().map(|map| self.heap_state(map)).transpose()?;
        let is_foreign = heap.as_ref().is_some_and(|heap| heap.1);
        let cancelled =
            self.control.cancelled().or(is_foreign.then_some(Cancellation::ForeignHeap));
        Ok(State {
            control_map: self.control_map.id().map_err(failure)?,
            disabled: cancelled.is_some() && heap.is_some(),
            cancelled,
            cancellations: self.control.cancellations(),
            fuel: self.control.fuel(),
            heap: heap.map(|heap| heap.0),
        })
    }

    /// Also says whether the heap was laid out for another object.
    fn heap_state(&self, map: &Map) -> Result<(HeapState, bool)> {
        let [address, bytes, offset, allocator, stamp] = [
            Word::HeapAddress,
            Word::HeapBytes,
            Word::HeapOffset,
            Word::Allocator,
            Word::HeapStamp,
        ]
        .map(|word| self.control.read(word));
        let memory = map.mmap().map_err(failure)?;
        let words = &memory.words()[offset as usize / 8..];
        let word = |at: u64| words.get(at as usize / 8).map_or(0, |word| word.load(Relaxed));
        let is_fresh = word(0) <= STAMP_FILLING;
        // The allocator's `next` and `end` are the first words of the image.
        let [next, end] = [0, 1].map(|index| match is_fresh {
            true => self.control.image().get(index).map_or(0, |word| word.load(Relaxed)),
            false => word(FRONT_PADDING + (allocator & (bytes - 1)) + (CLASSES + index as u64) * 8),
        });
        let margins = layout::margins(bytes).into_iter().flat_map(|margin| margin.step_by(8));
        let strays = margins.flat_map(|at| word(at).to_ne_bytes()).filter(|&byte| byte != 0);
        let state = HeapState {
            map: map.id().map_err(failure)?,
            address,
            bytes,
            fresh_bytes: end.saturating_sub(next),
            stray_bytes: strays.count() as u64,
            stray_line: (word(FRONT_PADDING - STRAY_LINE_BELOW) as u32).checked_sub(1),
        };
        Ok((state, !is_fresh && word(0) != stamp))
    }

    pub fn reset(&self) -> Result<()> {
        let Some(map) = &self.heap_map else {
            self.clear();
            return Ok(());
        };
        // This refuses a heap that holds another object's data.
        let heap = Heap::map(&self.control_map, map)?;
        let previous = self.control.set_flag(RESETTING);
        let waited = kernel::wait_for_runs().map_err(failure);
        waited.inspect_err(|_| _ = self.control.set_flag(previous))?;
        heap.reset()
    }

    pub fn clear(&self) {
        self.control.clear();
    }
}
