//! The buffers that helpers read and write, in the heap or on the stack.

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::helpers::{Argument, Helper};
use ebpf_ir::{Reg, Size};

use super::{Analyzer, Fact, Kinds, Origins, State, Value};

/// What a helper does with a buffer.
#[derive(Clone, Copy)]
enum Buffer {
    Read,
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

/// Covers the helpers whose signatures do not show their buffers, too.
fn buffer(helper: &Helper, reg: Reg, argument: Argument) -> Option<Buffer> {
    let name = helper.name;
    Some(match (name, reg.index()) {
        ("map_update_elem", 3) | ("map_push_elem", 2) => Buffer::Kept,
        (_, 3) if name.ends_with("_storage_get") => Buffer::Kept,
        ("map_pop_elem" | "map_peek_elem", 2) => Buffer::Written(Length::Value),
        ("check_mtu", 3) => Buffer::Written(Length::Number(Size::B4)),
        ("get_func_arg", 3)
        | ("get_func_ret", 2)
        | ("strtol" | "strtoul" | "kallsyms_lookup_name", 4) => {
            Buffer::Written(Length::Number(Size::B8))
        }
        ("dynptr_read" | "snprintf_btf" | "get_branch_snapshot" | "copy_from_user_task", 1)
        | ("sysctl_get_name" | "sysctl_get_current_value" | "sysctl_get_new_value", 2)
        | ("load_hdr_opt" | "read_branch_records" | "ima_inode_hash" | "ima_file_hash", 2)
        | ("skb_get_xfrm_state", 3) => Buffer::Written(Length::Given),
        ("strtol" | "strtoul" | "kallsyms_lookup_name" | "btf_find_by_name_kind", 1)
        | ("dynptr_from_mem", 1)
        | ("sysctl_set_new_value" | "store_hdr_opt" | "seq_printf_btf" | "sys_bpf", 2)
        | ("dynptr_write" | "snprintf_btf" | "lwt_seg6_store_bytes" | "lwt_seg6_action", 3)
        | ("tcp_check_syncookie" | "tcp_gen_syncookie", 2 | 4) => Buffer::Read,
        (_, 1 | 2) if name.starts_with("tcp_raw_") => Buffer::Read,
        _ => match argument {
            Argument::Element | Argument::Reads => Buffer::Read,
            Argument::Writes | Argument::Fills => Buffer::Written(Length::Given),
            _ => return None,
        },
    })
}

/// A pointer to each word of a buffer on the stack. One of unknown length counts as a word.
fn words(pointer: &Value, bytes: Option<i64>) -> impl Iterator<Item = Value> + use<> {
    let (pointer, bytes) = (pointer.clone(), bytes.unwrap_or(1).min(FRAME_BYTES.into()));
    (0..bytes).step_by(8).map(move |offset| pointer.moved(Some(offset)))
}

impl Analyzer<'_> {
    pub(super) fn pass_buffer(
        &mut self,
        helper: &Helper,
        (reg, argument): (Reg, Argument),
        state: &mut State,
        fact: &mut Fact,
    ) {
        let Some(buffer) = buffer(helper, reg, argument) else { return };
        if state[reg].may_be_heap_buffer() {
            self.follow(state, reg, fact);
        }
        let value_bytes = Some(state[Reg::R1].value_bytes.into()).filter(|&bytes| bytes > 0);
        if !matches!(buffer, Buffer::Written(_)) && helper.name != "dynptr_from_mem" {
            fact.read_only.insert(reg);
        }
        match buffer {
            Buffer::Read => {}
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
                let origins = match is_own && helper.name.starts_with("probe_read") {
                    true => Origins::MEMORY,
                    false => Origins::of_output(helper.name),
                };
                for word in words(&state[reg], bytes) {
                    state.spell(&word, [None; 8]);
                    state.write_stack(&word, Value::number(origins));
                }
            }
        }
    }
}
