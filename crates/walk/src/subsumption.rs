//! Whether a state that was verified stands for the present one: the kernel's `states_equal`.

use ebpf_ir::series::{Ability, Series};
use ebpf_ir::{Reg, RegSet};

use crate::path::Marks;
use crate::state::{Frame, Holder, Holders, StackWord, State};
use crate::value::{Kind, Reach, Value, minds_sums};

/// How much is compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strictness {
    /// What was read later, and of numbers only those that were needed precisely.
    Marked,
    /// Everything, since the marks of a loop that is still being walked are not complete.
    Ranges,
    /// Everything, and for equality.
    Exact,
}

/// What keeps two states apart.
#[derive(Clone, Copy)]
pub(crate) enum Difference {
    At(u8, Holder),
    /// Their calls, their resources or the like.
    Other,
}

/// Compares states, and keeps the memory for the ids that correspond.
pub(crate) struct Comparer {
    series: Series,
    reads_unset_stack: bool,
    /// Set once an index was masked against speculation, whose limit depends on every number.
    pub needs_equal_numbers: bool,
    ids: Vec<(u32, u32)>,
    strictness: Strictness,
}

impl Comparer {
    pub fn new(series: Series, reads_unset_stack: bool) -> Comparer {
        Comparer {
            series,
            reads_unset_stack,
            needs_equal_numbers: false,
            ids: Vec::new(),
            strictness: Strictness::Marked,
        }
    }

    /// `live` holds the registers of the innermost frame that some path could read, if the verifier knows them.
    pub fn compare(
        &mut self,
        (old, marks): (&State, &[Marks]),
        new: &State,
        strictness: Strictness,
        live: Option<RegSet>,
    ) -> Result<(), Difference> {
        if !old.has_same_calls(new) || old.is_speculative && !new.is_speculative {
            return Err(Difference::Other);
        }
        self.strictness = strictness;
        self.forget_ids();
        for (depth, ((old_frame, new_frame), marks)) in
            old.frames.iter().zip(&new.frames).zip(marks).enumerate()
        {
            let mut compared =
                if strictness == Strictness::Marked { marks.read } else { Holders::ALL };
            compared.regs = live.filter(|_| depth == new.depth()).unwrap_or(compared.regs);
            // A precise number is the likeliest to differ.
            self.frames(old_frame, new_frame, compared & marks.precise, marks.precise)
                .and_then(|()| {
                    self.frames(old_frame, new_frame, compared - marks.precise, marks.precise)
                })
                .map_err(|holder| {
                    holder.map_or(Difference::Other, |holder| Difference::At(depth as u8, holder))
                })?;
        }
        let same_resources = old.resources.len() == new.resources.len()
            && old
                .resources
                .iter()
                .zip(&new.resources)
                .all(|(&old, &new)| self.same_resource(old, new));
        if same_resources { Ok(()) } else { Err(Difference::Other) }
    }

    fn frames(
        &mut self,
        old: &Frame,
        new: &Frame,
        compared: Holders,
        precise: Holders,
    ) -> Result<(), Option<Holder>> {
        if old.callback_rounds > new.callback_rounds {
            return Err(None);
        }
        for reg in (compared.regs - Reg::R10).iter() {
            if !self.values(
                &old.regs[reg.index()],
                &new.regs[reg.index()],
                precise.regs.contains(reg),
            ) {
                return Err(Some(Holder::Reg(reg)));
            }
        }
        let (mut words, unwritten) = (compared.words, StackWord::default());
        while let Some(word) = old.stack.get(words.trailing_zeros() as usize) {
            let index = words.trailing_zeros();
            let other = new.stack.get(index as usize).unwrap_or(&unwritten);
            if !self.words(word, other, precise.words >> index & 1 == 1) {
                return Err(Some(Holder::StackWord(index as u8)));
            }
            words &= words - 1;
        }
        Ok(())
    }

    fn words(&mut self, old: &StackWord, new: &StackWord, is_precise: bool) -> bool {
        let bytes = |word: &StackWord| (word.written, word.zero, word.spilled);
        if self.strictness != Strictness::Marked && bytes(old) != bytes(new) {
            return false;
        }
        let ignored = if self.reads_unset_stack { old.unknown() } else { 0 };
        if old.written & !ignored == 0 {
            return true;
        }
        if self.series.has(Ability::AllSpills)
            && let (Some(old), Some(new)) = (self.as_number(old), self.as_number(new))
        {
            return self.values(old, new, is_precise || std::ptr::eq(old, &UNKNOWN));
        }
        let bytes_agree = old.unknown() & !ignored & !(new.unknown() | new.zero) == 0
            && old.zero & !new.zero == 0
            && old.spilled & !new.spilled == 0;
        bytes_agree
            && match (&old.spill, &new.spill) {
                (Some(old), Some(new)) => self.values(old, new, is_precise),
                _ => true,
            }
    }

    /// The number that a fill of all eight bytes would give.
    fn as_number<'a>(&self, word: &'a StackWord) -> Option<&'a Value> {
        let unset = if self.reads_unset_stack { !word.written } else { 0 };
        let spill =
            word.spill.as_deref().filter(|spill| spill.is_scalar() && word.spilled == u8::MAX);
        spill.or((word.unknown() | unset == u8::MAX).then_some(&UNKNOWN))
    }

    fn values(&mut self, old: &Value, new: &Value, is_precise: bool) -> bool {
        let maps_ids = self.series.has(Ability::MappedIds);
        if self.strictness == Strictness::Exact {
            return old.is_like(new) && self.same_id(old.id, new.id);
        }
        if old.kind == Kind::Unset {
            return self.strictness == Strictness::Marked || new.kind == Kind::Unset;
        }
        let same_place = (old.offset, old.is_nullable) == (new.offset, new.is_nullable);
        match (old.kind, new.kind) {
            (Kind::Scalar, Kind::Scalar) if self.needs_equal_numbers => {
                if maps_ids {
                    old.is_like(new) && self.same_link(old, new)
                } else {
                    old.is_identical(new)
                }
            }
            (Kind::Scalar, Kind::Scalar) => {
                !is_precise && self.strictness == Strictness::Marked
                    || old.range.contains(&new.range)
                        && (!self.series.has(Ability::ComparedLinks) || self.same_link(old, new))
            }
            (Kind::Arena, Kind::Arena) => true,
            // A pointer that we cannot name may be of the same type as one that we can.
            (Kind::Scalar, Kind::Object) => old.may_point,
            (Kind::Object, Kind::Scalar) => new.may_point,
            (Kind::Packet(known), Kind::Packet(reach))
            | (Kind::PacketMeta(known), Kind::PacketMeta(reach)) => {
                let reaches = match (known, reach) {
                    (Reach::Bytes(known), Reach::Bytes(reach)) => known <= reach,
                    _ => known == reach,
                };
                reaches
                    && same_place
                    && old.range.contains(&new.range)
                    && (old.id == 0 && !maps_ids || self.same_id(old.id, new.id))
            }
            (Kind::MapValue(_) | Kind::Memory(_), _) if maps_ids || old.resource == 0 => {
                old.kind == new.kind
                    && same_place
                    && old.range.contains(&new.range)
                    && self.same_id(old.id, new.id)
                    && self.same_resource(old.resource, new.resource)
            }
            _ if maps_ids => {
                old.is_like(new)
                    && self.same_id(old.id, new.id)
                    && self.same_resource(old.resource, new.resource)
            }
            _ => old.is_identical(new),
        }
    }

    /// Whatever the old state's links taught, the new one's must teach too.
    fn same_link(&mut self, old: &Value, new: &Value) -> bool {
        // A number without an id is linked to no other, as if it had one of its own.
        let unique = u32::MAX - self.ids.len() as u32;
        old.id == 0 && !(new.is_sum && minds_sums(self.series))
            || (old.is_sum, old.offset) == (new.is_sum, new.offset)
                && self.same_id(old.id, if new.id == 0 { unique } else { new.id })
    }

    fn same_resource(&mut self, old: u32, new: u32) -> bool {
        if self.series.has(Ability::MappedIds) { self.same_id(old, new) } else { old == new }
    }

    pub fn forget_ids(&mut self) {
        self.ids.clear();
    }

    /// Whether the two ids can stand for each other, given the pairs that have been met so far.
    pub fn same_id(&mut self, old: u32, new: u32) -> bool {
        if old == 0 || new == 0 {
            return old == new;
        }
        match self.ids.iter().find(|pair| pair.0 == old || pair.1 == new) {
            Some(&pair) => pair == (old, new),
            None => {
                self.ids.push((old, new));
                true
            }
        }
    }
}

static UNKNOWN: Value = Value::UNKNOWN;
