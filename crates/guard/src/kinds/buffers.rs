//! The buffers that helpers read and write, in the heap or on the stack.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::helpers::{Effect, Helper, Parameter};
use ebpf_ir::{Reg, Size};

use super::analysis::Fact;
use super::analyzer::Analyzer;
use super::origin::Origins;
use super::value::{Kinds, State, Value};

const DYNPTR_BYTES: i64 = 16;

/// What a helper does with a buffer.
#[derive(Clone, Copy)]
enum Buffer {
    Read,
    /// A dynptr will stand for it.
    Wrapped,
    /// It becomes a map's value, which programs can read again.
    Kept,
    Written(Length),
}

#[derive(Clone, Copy)]
enum Length {
    /// The next argument.
    Given,
    /// That of a map's value.
    Value,
    /// That of one number, which the verifier wants aligned.
    Number(Size),
}

fn buffer(helper: &Helper, parameter: Parameter) -> Option<Buffer> {
    Some(match parameter {
        Parameter::Key | Parameter::Reads => Buffer::Read,
        Parameter::Object if helper.has(Effect::ReadsHeaders) => Buffer::Read,
        Parameter::Value => Buffer::Kept,
        Parameter::ValueOut => Buffer::Written(Length::Value),
        Parameter::Word(size) => Buffer::Written(Length::Number(size)),
        Parameter::Updates if helper.register_of(Parameter::NewDynptr).is_some() => Buffer::Wrapped,
        Parameter::Updates | Parameter::Writes | Parameter::Fills => Buffer::Written(Length::Given),
        _ => return None,
    })
}

/// Whether the next argument is its length.
pub(super) fn has_length(parameter: Parameter) -> bool {
    matches!(
        parameter,
        Parameter::Reads | Parameter::Updates | Parameter::Writes | Parameter::Fills
    )
}

/// A pointer to each word of a buffer on the stack. One of unknown length counts as a word.
fn words(pointer: &Value, bytes: Option<i64>) -> impl Iterator<Item = Value> + use<> {
    let (pointer, bytes) = (pointer.clone(), bytes.unwrap_or(1).min(FRAME_BYTES.into()));
    (0..bytes).step_by(8).map(move |offset| pointer.moved(Some(offset)))
}

impl Analyzer<'_> {
    /// Notes how much of a frame or a variable a helper reaches, and whether the heap would do as well.
    fn note_reach(&mut self, helper: &Helper, (reg, parameter): (Reg, Parameter), state: &State) {
        let (pointer, map) = (&state[reg], &state[Reg::R1]);
        let known = |bytes: u32| (bytes > 0).then_some(bytes.into());
        let bytes = match parameter {
            Parameter::Key => known(map.key_bytes),
            Parameter::Value | Parameter::ValueOut => known(map.value_bytes),
            Parameter::Word(size) => Some(size.bytes() as i64),
            Parameter::Dynptr | Parameter::NewDynptr => Some(DYNPTR_BYTES),
            _ if has_length(parameter) => state[Reg::ALL[reg.index() + 1]].literal(),
            // What the callback does with it is followed there.
            Parameter::CallbackArgument => return,
            _ => None,
        };
        let takes_heap = match helper.format() {
            Some(format) => reg != format && parameter != Parameter::Reads,
            None => buffer(helper, parameter).is_some() || helper.has(Effect::ProbesKernel),
        };
        match takes_heap {
            true => self.touch(pointer, bytes),
            false => self.found.locals.seal(pointer, bytes),
        }
    }

    pub(super) fn pass_buffer(
        &mut self,
        helper: &Helper,
        (reg, parameter): (Reg, Parameter),
        state: &mut State,
        fact: &mut Fact,
    ) {
        self.note_reach(helper, (reg, parameter), state);
        let Some(buffer) = buffer(helper, parameter) else { return };
        if state[reg].may_be_heap_buffer() {
            self.follow(state, reg, fact);
        }
        let value_bytes = Some(state[Reg::R1].value_bytes.into()).filter(|&bytes| bytes > 0);
        if matches!(buffer, Buffer::Read | Buffer::Kept) {
            fact.read_only.insert(reg);
        }
        match buffer {
            Buffer::Read | Buffer::Wrapped => {}
            // What comes out of the map again is taken for a heap pointer.
            Buffer::Kept => {
                for (word, offset) in words(&state[reg], value_bytes).zip((0..).step_by(8)) {
                    self.keep(&state.read_stack(&word), offset);
                }
            }
            Buffer::Written(length) => {
                let bytes = match length {
                    Length::Given => state[Reg::ALL[reg.index() + 1]].literal(),
                    Length::Value => value_bytes,
                    Length::Number(size) => {
                        fact.aligned = Some((reg, size));
                        None
                    }
                };
                // A probe may serve to copy the program's own memory.
                let is_own = state[Reg::R3].may_be(Kinds::VARIABLE | Kinds::STACK | Kinds::MEMORY)
                    || state[Reg::R3].origins.overlaps(Origins::HEAP);
                let origins = match is_own && helper.has(Effect::Probes) {
                    true => Origins::MEMORY,
                    false => Origins::of_output(helper),
                };
                for word in words(&state[reg], bytes) {
                    state.spell(&word, [None; 8]);
                    state.write_stack(&word, Value::number(origins));
                }
            }
        }
    }
}
