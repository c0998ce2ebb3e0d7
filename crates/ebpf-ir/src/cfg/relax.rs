//! Gives jumps their offsets, and relays those that reach too far.
//!
//! A long function gets *islands* at regular distances: runs of `goto`s that other code jumps over. A
//! far jump goes to the next island on its way, and from there straight to its target by `gotol`, or
//! else from island to island. Branches keep their sense, which the verifier's work depends on.

use std::collections::BTreeMap;

use crate::encoding::Control;
use crate::{Error, LineId, Result, Slot};

#[derive(Clone, Copy)]
pub(crate) enum Item {
    Label(usize),
    /// No island may stand right before a `glued` slot.
    Slot {
        slot: Slot,
        glued: bool,
    },
    /// An exit ignores its target.
    Jump {
        control: Control,
        target: usize,
        line: Option<LineId>,
    },
}

/// Code whose jumps name labels.
pub(crate) struct Assembly {
    pub items: Vec<Item>,
    labels: usize,
}

struct Island {
    /// The item that it stands before.
    item: usize,
    /// That item's offset without any islands.
    offset: usize,
    /// For each final target, the label of its relay here and the label that the relay jumps to.
    relays: BTreeMap<usize, (usize, usize)>,
}

impl Assembly {
    pub fn new(labels: usize) -> Assembly {
        Assembly { items: Vec::new(), labels }
    }

    /// The slots, and the offset of each label.
    pub fn finish(mut self, reach: usize, long_jumps: bool) -> Result<(Vec<Slot>, Vec<usize>)> {
        let mut offsets = self.label_offsets();
        if self.longest_short_jump(&offsets) > reach.min(i16::MAX as usize) {
            self.add_islands(&offsets, reach / 2, long_jumps)?;
            offsets = self.label_offsets();
            if self.longest_short_jump(&offsets) > i16::MAX as usize {
                return Err(Error::JumpTooFar);
            }
        }
        let slots = self.placed().filter_map(|(offset, item)| match item {
            Item::Label(_) => None,
            Item::Slot { slot, .. } => Some(slot),
            Item::Jump { control, target, line } => {
                let raw = control.encode(offsets[target] as i64 - offset as i64 - 1);
                Some(Slot { raw, reloc: None, line })
            }
        });
        Ok((slots.collect(), offsets))
    }

    /// Each item with its offset.
    fn placed(&self) -> impl Iterator<Item = (usize, Item)> {
        self.items.iter().scan(0, |next, &item| {
            let offset = *next;
            *next += usize::from(!matches!(item, Item::Label(_)));
            Some((offset, item))
        })
    }

    fn label_offsets(&self) -> Vec<usize> {
        let mut offsets = vec![0; self.labels];
        for (offset, item) in self.placed() {
            if let Item::Label(label) = item {
                offsets[label] = offset;
            }
        }
        offsets
    }

    fn longest_short_jump(&self, offsets: &[usize]) -> usize {
        let length = |(offset, item): (usize, Item)| match item {
            Item::Jump { control: Control::Exit | Control::LongGoto, .. } => 0,
            Item::Jump { target, .. } => offsets[target].abs_diff(offset + 1),
            Item::Label(_) | Item::Slot { .. } => 0,
        };
        self.placed().map(length).max().unwrap_or(0)
    }

    /// Empty islands, about `spacing` slots apart.
    fn plan_islands(&self, spacing: usize) -> Vec<Island> {
        let mut islands: Vec<Island> = Vec::new();
        for (index, (offset, item)) in self.placed().enumerate() {
            let due = offset >= islands.last().map_or(0, |last| last.offset) + spacing;
            if due && !matches!(item, Item::Slot { glued: true, .. }) {
                islands.push(Island { item: index, offset, relays: BTreeMap::new() });
            }
        }
        islands
    }

    fn add_islands(&mut self, offsets: &[usize], spacing: usize, long_jumps: bool) -> Result<()> {
        let mut islands = self.plan_islands(spacing);
        let jump = |(index, (offset, item))| match item {
            Item::Jump { control, .. } if control != Control::Exit => Some((index, offset)),
            _ => None,
        };
        let jumps: Vec<(usize, usize)> = self.placed().enumerate().filter_map(jump).collect();
        for (index, offset) in jumps {
            let Item::Jump { control, target, .. } = &mut self.items[index] else { continue };
            let (goal, goal_offset) = (*target, offsets[*target]);
            let is_far = |from: usize| goal_offset.abs_diff(from) > spacing + spacing / 2;
            if !is_far(offset) {
                continue;
            }
            if long_jumps && *control == Control::Goto {
                *control = Control::LongGoto;
                continue;
            }
            let following = islands.partition_point(|island| island.item <= index);
            let step = if goal_offset > offset { 1 } else { -1 };
            let mut at = following.wrapping_add_signed(step.min(0));
            let mut hop = target;
            let mut rest = &mut islands[..];
            // Walk towards the goal until it is near, or an earlier jump has laid the rest of the way.
            while at < rest.len() {
                let (before, from_here) = rest.split_at_mut(at);
                let Some((island, after)) = from_here.split_first_mut() else { break };
                let (is_last, known) = (long_jumps || !is_far(island.offset), island.relays.len());
                if known > spacing * 2 {
                    return Err(Error::JumpTooFar);
                }
                let (label, onward) = island.relays.entry(goal).or_insert((self.labels, goal));
                *hop = *label;
                if *label != self.labels {
                    break;
                }
                self.labels += 1;
                if is_last {
                    break;
                }
                hop = onward;
                (rest, at) = if step > 0 { (after, 0) } else { (before, at.wrapping_sub(1)) };
            }
        }
        self.insert(islands, if long_jumps { Control::LongGoto } else { Control::Goto });
        Ok(())
    }

    fn insert(&mut self, islands: Vec<Island>, relay: Control) {
        let mut islands = islands.into_iter().filter(|island| !island.relays.is_empty()).peekable();
        let (mut line, mut falls_through) = (None, true);
        for (index, item) in std::mem::take(&mut self.items).into_iter().enumerate() {
            if let Some(island) = islands.next_if(|island| island.item == index) {
                let past = self.labels;
                self.labels += 1;
                if falls_through {
                    self.items.push(Item::Jump { control: Control::Goto, target: past, line });
                }
                for (label, target) in island.relays.into_values() {
                    self.items
                        .extend([Item::Label(label), Item::Jump { control: relay, target, line }]);
                }
                self.items.push(Item::Label(past));
            }
            (line, falls_through) = match item {
                Item::Label(_) => (line, true),
                Item::Slot { slot, .. } => (slot.line, true),
                Item::Jump { control, line, .. } => {
                    (line, matches!(control, Control::If(_) | Control::MayGoto))
                }
            };
            self.items.push(item);
        }
    }
}
