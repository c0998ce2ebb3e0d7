//! Which bytes of the frame an instruction may touch.

use super::environment::Reach;
use super::{Bounds, Environment, FrameUse, Kind, Span, State};
use crate::helpers::{Helper, MAP_LOOKUP_ELEM, Parameter};
use crate::{Address, Callee, Op, Reg, RegSet, Size};

impl State {
    /// The offset that an access has from whatever its base points into.
    pub fn offset_of(&self, at: Address) -> Bounds {
        at.const_offset().map_or(Bounds::ANY, |offset| self[at.base].offset().plus(offset as u64))
    }

    /// The bytes of the frame that an access may touch, and whether it is sure to touch just those.
    pub fn frame_bytes(&self, at: Address, size: Size) -> (Span, bool) {
        let base = &self[at.base];
        match (base.kind, at.const_offset()) {
            (Kind::Frame, Some(_)) => {
                let offset = self.offset_of(at);
                let span = Span::at(offset, size.bytes() as u64);
                (span, offset.as_constant().is_some() && span.len() == size.bytes())
            }
            // A field lies somewhere after the start of its struct.
            (Kind::Frame, None) => (Span::at(base.offset(), u64::MAX), false),
            (Kind::MaybeFrame, _) => (Span::ALL, false),
            _ => (Span::default(), false),
        }
    }

    /// Whether no part of a spilled pointer can lie in these bytes of the frame.
    pub fn holds_only_numbers(&self, bytes: Span) -> bool {
        bytes.words() & self.pointer_words == 0
    }

    /// Whether these bytes of the frame are sure to be zero.
    pub fn holds_zeros(&self, bytes: Span) -> bool {
        !self.nonzero_bytes.has_any(bytes)
    }

    /// What `op` does to the frame when it runs in this state.
    pub fn frame_use(&self, op: &Op, env: &Environment) -> FrameUse {
        let mut usage = FrameUse::default();
        if let Some((at, size)) = op.access() {
            let (span, exact) = self.frame_bytes(at, size);
            usage.exact = exact;
            usage.reads = if matches!(op, Op::Store { .. }) { Span::default() } else { span };
            usage.writes = if matches!(op, Op::Load { .. }) { Span::default() } else { span };
        } else if let Op::Call { callee, args } = *op {
            if args.iter().any(|reg| self[reg].may_be_frame()) {
                usage = self.frame_use_of_call(callee, args, env);
            }
            // A helper can follow an address that it finds in a buffer, as `%s` does.
            if self.frame_escaped || usage.reads.words() & self.frame_pointer_words != 0 {
                usage.reads = Span::ALL;
            }
        }
        usage
    }

    /// A bit for each stack word that the verifier takes for part of a buffer that `helper` reads,
    /// if maps have the sizes that the object gives them.
    pub(super) fn words_shown_to(&self, helper: &Helper, env: &Environment) -> u64 {
        let (mut map, mut words) = (None, 0);
        for (reg, parameter) in helper.signature() {
            let length = match (parameter, self[reg].kind) {
                (Parameter::Map, Kind::Map { id, .. }) => {
                    map = env.globals.maps.definition(id);
                    continue;
                }
                (Parameter::Key, Kind::Frame) => map.map_or(0, |map| map.key_size.into()),
                (Parameter::Value, Kind::Frame) => map.map_or(0, |map| map.value_size.into()),
                (Parameter::Reads, Kind::Frame) => self[Reg::ALL[reg.index() + 1]].bounds().max(),
                _ => continue,
            };
            words |= Span::at(self[reg].offset(), length.max(1)).words();
        }
        words
    }

    fn frame_use_of_call(&self, callee: Callee, args: RegSet, env: &Environment) -> FrameUse {
        let anything = FrameUse {
            reads: Span::ALL,
            writes: Span::ALL,
            runs_code: true,
            ..FrameUse::default()
        };
        let Some(helper) = callee.helper() else {
            let (args, length) = match env.globals.reach(callee) {
                Reach::Frame => return anything,
                Reach::Onward => (args, u64::MAX),
                Reach::Counted => (RegSet::arguments(2), self[Reg::R3].bounds().max()),
            };
            let mut bytes = Span::default();
            args.iter()
                .filter(|&reg| self[reg].may_be_frame())
                .for_each(|reg| bytes.include(Span::at(self[reg].offset(), length)));
            return FrameUse { reads: bytes, writes: bytes, ..anything };
        };
        let mut usage = FrameUse::default();
        for (reg, parameter) in helper.signature().filter(|(reg, _)| self[*reg].may_be_frame()) {
            let (offset, size) = (self[reg].offset(), self[Reg::ALL[reg.index() + 1]].bounds());
            // Even an empty buffer must lie in the part of the stack that has been written.
            let (rest, buffer) = (Span::at(offset, u64::MAX), Span::at(offset, size.max().max(1)));
            let is_known = offset.as_constant().is_some()
                && size.as_constant() == Some(buffer.len() as u64)
                && env.globals.lacks_dynptrs();
            let (reads, writes) = match parameter {
                Parameter::CallbackArgument => return anything,
                // The size of a key or a value is the map's, and so the loader's to change.
                Parameter::Anything | Parameter::Optional | Parameter::Key | Parameter::Value => {
                    (rest, Span::default())
                }
                Parameter::Reads => (buffer, Span::default()),
                Parameter::Fills if is_known => (Span::default(), buffer),
                Parameter::Fills | Parameter::Updates | Parameter::Writes => (buffer, buffer),
                _ => (rest, rest),
            };
            usage.reads.include(reads);
            usage.writes.include(writes);
            usage.exact |= parameter == Parameter::Fills && is_known;
            if callee == Callee::Helper(MAP_LOOKUP_ELEM) {
                usage.key_word = Some((rest.start / 8).min(63) as u8);
            }
        }
        usage
    }
}
