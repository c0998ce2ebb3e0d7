//! Spills, fills, and the stack that is lent to calls.

use std::rc::Rc;

use ebpf_ir::series::Ability;
use ebpf_ir::{Endian, Reg, RegSet, Size};

use crate::failure::{Fault, require};
use crate::frames::MAX_STACK;
use crate::range::Range;
use crate::state::{Holder, Holders, StackWord};
use crate::value::{Kind, Value};
use crate::walker::Walker;

/// The bytes from `start` to `end`, as negative offsets from a frame's top.
#[derive(Clone, Copy)]
struct Bytes {
    start: i64,
    end: i64,
}

impl Bytes {
    /// Each stack word that has some of them, with a bit for each.
    fn words(self) -> impl Iterator<Item = (usize, u8)> {
        let words = (-self.end / 8..(-self.start + 7) / 8).filter(move |_| self.start < self.end);
        words.map(move |word| {
            let lowest = -8 * (word + 1);
            let below = |offset: i64| ((1u16 << (offset - lowest).clamp(0, 8)) - 1) as u8;
            (word as usize, below(self.end) & !below(self.start))
        })
    }
}

impl Walker<'_> {
    /// The bytes that an access may touch, which from now on count for the frame's size.
    fn claim(
        &mut self,
        depth: u8,
        pointer: &Value,
        offset: i64,
        length: u64,
    ) -> Result<Bytes, Fault> {
        let (base, index) = (i64::from(pointer.offset) + offset, pointer.range.wide);
        if pointer.range.as_constant().is_none() {
            self.need_privilege_for(Fault::UnmaskedIndex)?;
        }
        let (start, end) = (
            base.saturating_add(index.smin),
            base.saturating_add(index.smax).saturating_add_unsigned(length),
        );
        let lowest = -i64::from(MAX_STACK);
        let bytes = match pointer.is_guess {
            true => Bytes {
                start: if start < lowest { base } else { start }.clamp(lowest, 0),
                end: end.clamp(lowest, 0),
            },
            false if start < lowest && start == base => return Err(Fault::StackTooDeep),
            false => require(lowest <= start && start <= end && end <= 0, Fault::OutOfBounds)
                .map(|()| Bytes { start, end })?,
        };
        let used = &mut self.stack_used[self.state.frames[usize::from(depth)].function as usize];
        *used = (*used).max(-bytes.start as u32).next_multiple_of(8);
        Ok(bytes)
    }

    /// The one stack word of an access at a known place, with a bit for each of its bytes there.
    fn exact_word(pointer: &Value, bytes: Bytes, size: Size) -> Result<Option<(usize, u8)>, Fault> {
        let is_exact =
            pointer.range.as_constant().is_some() && bytes.end - bytes.start == size.bytes() as i64;
        require(!is_exact || bytes.start % size.bytes() as i64 == 0, Fault::MisalignedStack)?;
        let is_steady = pointer.range.bits.unknown.is_multiple_of(size.bytes() as u64);
        require(is_steady || pointer.is_guess, Fault::MisalignedStack)?;
        Ok(bytes.words().next().filter(|_| is_exact))
    }

    fn check_written(&self, word: &StackWord, mask: u8) -> Result<(), Fault> {
        let is_lenient = self.conditions.privileged && self.series.has(Ability::UnsetStack);
        require(mask & !word.written == 0 || is_lenient, Fault::UnsetStack)
    }

    fn word(&self, depth: u8, index: usize) -> StackWord {
        self.state.frames[usize::from(depth)].stack.get(index).cloned().unwrap_or_default()
    }

    pub(super) fn fill(
        &mut self,
        depth: u8,
        pointer: &Value,
        offset: i64,
        size: Size,
    ) -> Result<Value, Fault> {
        let bytes = self.claim(depth, pointer, offset, size.bytes() as u64)?;
        let made = |range: Range| Value { set_at: self.pc, ..Value::scalar(range) };
        let zero = Value {
            is_precise: !self.series.has(Ability::PrecisionThroughPointers),
            ..made(Range::ZERO)
        };
        let unknown = made(Range::of_size(size));
        let Some((index, mask)) = Walker::exact_word(pointer, bytes, size)? else {
            let mut is_zero = true;
            for (index, mask) in bytes.words() {
                let word = self.word(depth, index);
                self.check_written(&word, mask)
                    .or_else(|fault| require(pointer.is_guess, fault))?;
                self.mark_read(depth.into(), Holder::StackWord(index as u8).into());
                is_zero &= mask & !word.zero == 0;
            }
            return Ok(if is_zero {
                zero
            } else {
                Value { is_guess: pointer.is_guess, ..unknown }
            });
        };
        let word = self.word(depth, index);
        self.mark_read(depth.into(), Holder::StackWord(index as u8).into());
        let spill = word
            .spill
            .as_deref()
            .filter(|spill| !matches!(spill.kind, Kind::Dynptr | Kind::Iterator(_)));
        require(size == Size::B8 || spill.is_none_or(Value::is_scalar), Fault::PartialPointer)?;
        self.check_written(&word, mask)?;
        let fills_parts = self.series.has(Ability::AllSpills) && mask & !word.spilled == 0;
        let is_low_part = mask & 1 == 1 && self.program.surroundings.endian == Endian::Little;
        let value = match spill {
            Some(&spill) if mask == word.spilled || fills_parts && is_low_part => {
                let mut value = spill;
                if value.is_scalar() && !value.range.fits(size) {
                    value.range = value.range.truncated(size, self.series);
                    value.unlink();
                }
                value
            }
            Some(spill) if fills_parts && spill.as_constant() == Some(0) => zero,
            _ if mask & !word.zero == 0 => return Ok(zero),
            _ => {
                return Ok(Value {
                    is_guess: spill.is_some_and(|spill| spill.is_guess),
                    ..unknown
                });
            }
        };
        self.note_word(depth, index);
        Ok(value)
    }

    fn note_word(&mut self, depth: u8, index: usize) {
        self.path.note_word(depth, index as u8);
        self.note_in_history();
    }

    pub(super) fn spill(
        &mut self,
        depth: u8,
        (pointer, base): (&Value, Reg),
        offset: i64,
        size: Size,
        (mut value, src): (Value, Option<Reg>),
    ) -> Result<(), Fault> {
        let bytes = self.claim(depth, pointer, offset, size.bytes() as u64)?;
        let is_callers = usize::from(depth) < self.state.depth();
        require(
            !(is_callers && size == Size::B8 && matches!(value.kind, Kind::Stack(_))),
            Fault::EscapingStack,
        )?;
        let is_zero = value.as_constant() == Some(0);
        let Some((index, mask)) = Walker::exact_word(pointer, bytes, size)? else {
            for (index, mask) in bytes.words() {
                let word = self.state.frames[usize::from(depth)].word_mut(index);
                word.scrub();
                (word.written, word.zero) =
                    (word.written | mask, if is_zero { word.zero } else { word.zero & !mask });
            }
            return Ok(());
        };
        let spills_all = self.series.has(Ability::AllSpills);
        if size != Size::B8 {
            require(value.is_scalar() || mask & 1 == 0, Fault::PartialPointer)?;
            // An unbounded guess is tracked only in case it turns out to be more, so it takes no blame.
            let is_spill = |spill: &Value| !spill.is_guess || spill.range != Range::ANY;
            match self.word(depth, index).spill.as_deref() {
                Some(spill) if !spill.is_scalar() => self.need_privilege()?,
                Some(spill) if !spills_all && is_spill(spill) => {
                    self.need_privilege_for(Fault::OverwrittenSpill)?
                }
                _ => {}
            }
        }
        let is_tracked = match src {
            _ if !value.is_scalar() || spills_all => true,
            Some(_) => !is_zero && (value.range != Range::ANY || value.may_point || value.is_guess),
            None => !is_zero && self.series.has(Ability::StoredImmediates),
        };
        let is_spill = is_tracked
            && mask & 1 == 1
            && (size == Size::B8 || self.series.has(Ability::NarrowSpills));
        match src {
            Some(src) if is_spill && spills_all && value.range.fits(size) => value = self.link(src),
            Some(src)
                if is_spill
                    && base != Reg::R10
                    && !self.series.has(Ability::PrecisionThroughPointers) =>
            {
                self.rely_on(src)
            }
            Some(src) if !is_spill && is_zero => self.rely_on(src),
            Some(_) => {}
            None => value.set_at = self.pc,
        }
        if value.is_scalar() && !value.range.fits(size) {
            value.unlink();
        }
        let frame = &mut self.state.frames[usize::from(depth)];
        if size == Size::B8 {
            frame.written |= Holder::StackWord(index as u8).into();
        }
        let word = frame.word_mut(index);
        word.scrub();
        word.written |= mask;
        if is_spill {
            word.zero = if spills_all { word.zero & !mask } else { 0 };
            (word.spilled, word.spill) =
                (mask, Some(Rc::new(Value { is_precise: false, ..value })));
            self.note_word(depth, index);
        } else {
            word.zero = if is_zero { word.zero | mask } else { word.zero & !mask };
        }
        Ok(())
    }

    /// Lends a buffer to a call. Whether or not that writes it, the verifier forgets what it held.
    pub(super) fn lend_stack(
        &mut self,
        depth: u8,
        pointer: &Value,
        offset: i64,
        length: u64,
        is_read: bool,
    ) -> Result<(), Fault> {
        let is_read = is_read || pointer.range.as_constant().is_none();
        let mut read = Holders { regs: RegSet::EMPTY, words: 0 };
        for (index, mask) in self.claim(depth, pointer, offset, length)?.words() {
            let word = self.word(depth, index);
            if is_read {
                self.check_written(&word, mask)
                    .or_else(|fault| require(pointer.is_guess, fault))?;
                read |= Holder::StackWord(index as u8).into();
            }
            let is_guarded = |spill: &Value| {
                !spill.is_scalar() || !is_read && !self.series.has(Ability::AllSpills)
            };
            if word.spill.as_deref().is_some_and(is_guarded) && !pointer.is_guess {
                self.need_privilege_for(Fault::OverwrittenSpill)?;
            }
            let is_kernels = |spill: &Value| spill.may_point || spill.kind == Kind::Object;
            if is_read
                && !self.series.has(Ability::LentPointers)
                && word.spill.as_deref().is_some_and(is_kernels)
            {
                continue;
            }
            let loses_spill = word.spilled & mask != 0 || !is_read && word.spill.is_some();
            if loses_spill || mask & !word.unknown() != 0 {
                drop(word);
                let word = self.state.frames[usize::from(depth)].word_mut(index);
                if loses_spill {
                    word.scrub();
                }
                (word.written, word.zero) = (word.written | mask, word.zero & !mask);
            }
        }
        self.mark_read(depth.into(), read);
        Ok(())
    }

    /// The constant in the four bytes at a pointer into the stack, if they hold one.
    pub(super) fn constant_at(&self, pointer: &Value) -> Option<u64> {
        let Kind::Stack(depth) = pointer.kind else { return None };
        let start = i64::from(pointer.offset);
        let (index, mask) = Bytes { start, end: (start + 4).min(0) }.words().next()?;
        let word = self.word(depth, index);
        let spill =
            word.spill.filter(|_| word.spilled == mask).and_then(|spill| spill.as_constant());
        spill.or((mask & !word.zero == 0).then_some(0))
    }

    /// Makes the `length` bytes at a pointer into the stack an iterator or a dynptr, or with `None` unwritten.
    pub(super) fn place_object(
        &mut self,
        pointer: &Value,
        length: u64,
        object: Option<Value>,
    ) -> Result<(), Fault> {
        let Kind::Stack(depth) = pointer.kind else { return Ok(()) };
        for (index, _) in self.claim(depth, pointer, 0, length)?.words() {
            let frame = &mut self.state.frames[usize::from(depth)];
            let whole = |object| StackWord {
                written: u8::MAX,
                zero: 0,
                spilled: u8::MAX,
                spill: Some(Rc::new(object)),
            };
            *frame.word_mut(index) = object.map(whole).unwrap_or_default();
            frame.written |= Holder::StackWord(index as u8).into();
        }
        Ok(())
    }

    /// The iterator or dynptr that a pointer points to, with its place.
    pub(super) fn read_object(&mut self, pointer: &Value) -> Option<(usize, Holder, Value)> {
        let Kind::Stack(depth) = pointer.kind else { return None };
        let index = u8::try_from((-i64::from(pointer.offset) - 1).div_euclid(8)).ok()?;
        let (depth, holder) = (usize::from(depth), Holder::StackWord(index));
        let object = *self.state.frames[depth]
            .get(holder)
            .filter(|it| matches!(it.kind, Kind::Dynptr | Kind::Iterator(_)))?;
        self.mark_read(depth, holder.into());
        Some((depth, holder, object))
    }
}
