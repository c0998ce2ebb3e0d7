//! What a program does, in all the code that it can lead to, that joining it with others must mind.

use std::collections::{BTreeSet, HashSet};

use ebpf_ir::helpers::{Helper, TAIL_CALL};
use ebpf_ir::index::Maps;
use ebpf_ir::{FuncId, MapDefinition, Object, RawInsn, Reloc, SymbolId, kfuncs};

/// Whether the symbol is that of a kfunc that ends the whole program.
pub(crate) fn throws(object: &Object, symbol: SymbolId) -> bool {
    kfuncs::effect(object.symbol_name(symbol)) == kfuncs::Effect::NeverReturns
}

/// Whether the instruction is `LD_ABS` or `LD_IND`, which can end its function.
pub(crate) fn is_packet_load(raw: RawInsn) -> bool {
    matches!(raw.opcode & 0xe7, 0x20 | 0x40)
}

#[derive(Default)]
pub(crate) struct Survey {
    helpers: BTreeSet<i32>,
    pub throws: bool,
    /// The maps that it refers to, by symbol, each with its type.
    pub maps: BTreeSet<(SymbolId, u32)>,
    /// The offsets of the four-byte words that it loads and stores through anything but `r10`. The
    /// verifier wants the context's pointer unchanged, so every access to its fields is among these.
    loads: BTreeSet<i16>,
    stores: BTreeSet<i16>,
    /// Whether CO-RE can give a load, or a store, some other offset.
    loads_move: bool,
    stores_move: bool,
    pub tail_calls: bool,
    pub loads_packet: bool,
}

impl Survey {
    /// Looks at `root`, the functions that it calls, and the programs that its arrays start with.
    pub fn new(object: &Object, maps: &Maps, root: FuncId) -> Survey {
        let mut survey = Survey::default();
        let (mut pending, mut seen) = (vec![root], HashSet::new());
        while let Some(id) = pending.pop() {
            if !seen.insert(id) {
                continue;
            }
            for slot in &object.functions[id].code.slots {
                survey.note(slot.raw, matches!(slot.reloc, Some(Reloc::Core(_))));
                match slot.reloc {
                    Some(Reloc::Function(callee)) => pending.push(callee),
                    Some(Reloc::Symbol { symbol, .. }) if !slot.raw.is_wide() => {
                        survey.throws |= throws(object, symbol)
                    }
                    Some(Reloc::Symbol { .. }) => {
                        let is_new =
                            |map: &&MapDefinition| survey.maps.insert((map.symbol, map.map_type));
                        let map =
                            maps.loaded_by(slot).and_then(|id| maps.definition(id)).filter(is_new);
                        let values = map.into_iter().flat_map(|map| &map.initial_values);
                        pending.extend(values.filter_map(|value| object.pointed_function(value.1)));
                    }
                    _ => {}
                }
            }
        }
        survey
    }

    fn note(&mut self, raw: RawInsn, is_relocated: bool) {
        let last_byte = if raw.opcode & 0x18 == 0x18 { 7 } else { 0 };
        let words = [raw.offset & !3, raw.offset.saturating_add(last_byte) & !3];
        match raw.opcode & 7 {
            1 if is_relocated => self.loads_move = true,
            2 | 3 if is_relocated => self.stores_move = true,
            1 if raw.src != 10 => self.loads.extend(words),
            2 | 3 if raw.dst != 10 => self.stores.extend(words),
            _ if raw.calls_helper(raw.imm) => _ = self.helpers.insert(raw.imm),
            _ => self.loads_packet |= is_packet_load(raw),
        }
        self.tail_calls |= raw.calls_helper(TAIL_CALL);
    }

    pub fn calls(&self, helper: i32) -> bool {
        self.helpers.contains(&helper)
    }

    pub fn helpers(&self) -> impl Iterator<Item = &'static Helper> {
        self.helpers.iter().filter_map(|&number| Helper::get(number))
    }

    /// Whether it may write this word of the context. An unknown program behind a tail call may.
    pub fn may_write(&self, word: i16) -> bool {
        self.tail_calls || self.stores_move || self.stores.contains(&word)
    }

    pub fn may_read(&self, word: i16) -> bool {
        self.tail_calls || self.loads_move || self.loads.contains(&word)
    }
}

/// Whether the code has a `may_goto`. Its budget belongs to the frame, so it cannot share one.
pub(crate) fn has_may_goto(code: &ebpf_ir::Code) -> bool {
    code.slots.iter().any(|slot| slot.raw.is_may_goto())
}
