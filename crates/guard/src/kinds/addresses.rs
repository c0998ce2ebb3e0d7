//! The heap pointers that a helper would take for addresses of the kernel's: the source of
//! `bpf_probe_read_kernel`, and what a format prints with `%s` or `%pI4`.

use ebpf_ir::Reg;
use ebpf_ir::helpers::{Effect, Helper, Parameter};

use super::analysis::{Fact, Passed};
use super::analyzer::Analyzer;
use super::origin::Origins;
use super::value::{Kinds, State, Value};
use crate::edit::in_frame;

/// The most arguments that a format takes.
const MAX_ARGUMENTS: usize = 12;

const UNKNOWN_FORMAT: &str = "an argument may be a heap pointer, and the format is not known, so \
    it cannot be told whether the kernel follows it; make the format a static const array";
const FAR_ARGUMENTS: &str = "this format may print through a heap pointer, which is no kernel \
    address; keep its arguments in a local array of the function that prints, as BPF_SNPRINTF does";

/// For each argument of a format, whether the kernel reads its own memory there.
fn followed_arguments(format: &[u8]) -> Vec<bool> {
    let (mut rest, mut followed) = (format, Vec::new());
    while let Some(start) = rest.iter().position(|&byte| byte == b'%') {
        let flags = rest[start + 1..].iter().take_while(|it| b"+- 0123456789".contains(it));
        rest = &rest[start + 1 + flags.count()..];
        match rest {
            [b'%', after @ ..] => rest = after,
            [b's', ..] | [b'p', b'k' | b'i' | b'I', ..] => followed.push(true),
            _ => followed.push(false),
        }
    }
    followed
}

fn may_be_heap_pointer(value: &Value) -> bool {
    value.origins.overlaps(Origins::OURS)
}

impl Analyzer<'_> {
    pub(super) fn pass_addresses(&self, helper: &Helper, state: &State, fact: &mut Fact) {
        let in_register = |reg| (Some(Passed::Register(reg)), may_be_heap_pointer(&state[reg]));
        if self.has_heap && helper.has(Effect::ProbesKernel) {
            let (source, is_wanted) = in_register(Reg::R3);
            return fact.addresses.extend(source.filter(|_| is_wanted));
        }
        let Some(format) = helper.format().filter(|_| self.has_heap) else { return };
        let registers = Vec::from_iter(helper.arguments().iter());
        let arguments = match (helper.register_of(Parameter::Optional), &registers[..]) {
            (None, &[.., array, length]) => arguments_in(state, array, length),
            _ => [Reg::R3, Reg::R4, Reg::R5].map(in_register).into(),
        };
        let Some(format) = self.text(state, &state[format]) else {
            fact.fault = fact.fault.or(arguments.iter().any(|it| it.1).then_some(UNKNOWN_FORMAT));
            return;
        };
        for ((place, is_wanted), is_followed) in
            arguments.into_iter().zip(followed_arguments(&format))
        {
            if is_wanted && is_followed {
                fact.addresses.extend(place);
                fact.fault = fact.fault.or(place.is_none().then_some(FAR_ARGUMENTS));
            }
        }
    }

    /// The string at a pointer, if it is a constant or was spelled out on the stack.
    fn text(&self, state: &State, pointer: &Value) -> Option<Vec<u8>> {
        let offset = pointer.exact?;
        if let Some((frame, _)) = pointer.stack {
            let known = &state.frames.get(frame)?.bytes;
            let bytes = (offset..).map(|at| known.get(&at).copied());
            return bytes.take_while(|&byte| byte != Some(0)).collect();
        }
        let &(section, start) =
            pointer.variables.first().filter(|_| pointer.variables.len() == 1)?;
        let section = &self.object.sections[section];
        let bytes = section.bytes().get(start.checked_add_signed(offset)? as usize..)?;
        let text = bytes.iter().copied().take_while(|&byte| byte != 0);
        section.is_in_family(".rodata").then(|| text.collect())
    }
}

/// For each word of an array, its place if that is in this frame, and whether it may be a heap pointer.
fn arguments_in(state: &State, array: Reg, length: Reg) -> Vec<(Option<Passed>, bool)> {
    let count = state[length].literal().map_or(MAX_ARGUMENTS, |bytes| bytes as usize / 8);
    let word = |index: usize| {
        let word = state[array].moved(Some(index as i64 * 8));
        let is_own = word.stack.is_some_and(|(frame, _)| frame + 1 == state.frames.len());
        let offset = word.exact.filter(|_| is_own).and_then(|offset| i16::try_from(offset).ok());
        let is_wanted = word.kinds != Kinds::STACK || may_be_heap_pointer(&state.read_stack(&word));
        (offset.map(|offset| Passed::StackWord(in_frame(offset))), is_wanted)
    };
    (0..count.min(MAX_ARGUMENTS)).map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::followed_arguments;

    #[test]
    fn only_strings_and_network_addresses_are_followed() {
        let followed = followed_arguments(b"100%% %%s %llx %-8s %pI4 %pS %pus %pks %");
        assert_eq!(followed, [false, true, true, false, false, true, false]);
    }
}
