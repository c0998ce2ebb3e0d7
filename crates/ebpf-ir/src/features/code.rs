//! The features that instructions use.

use std::collections::BTreeMap;

use super::FeatureKind::{self, Instruction, Other};
use super::facts::{Facts, pointees};
use super::feature::Series;
use super::guards::Walk;
use super::{Feature, Need};
use crate::btf::{GLOBAL, Kind};
use crate::helpers::{Helper, TAIL_CALL};
use crate::{Binding, FuncId, Order, Place, RawInsn, Reloc, Slot, SymbolId, kfuncs};

/// What a kernel before 5.2 takes as one program.
const SHORT_PROGRAM_SLOTS: usize = 4096;
/// `probe_read_user` to `probe_read_kernel_str`, for which libbpf falls back on `probe_read`.
const NEW_PROBE_READS: std::ops::RangeInclusive<i32> = 112..=115;

/// What one function needs, if it is verified.
#[derive(Clone, Default)]
pub(super) struct Body {
    pub features: BTreeMap<Feature, Need>,
    /// Each with whether a call of it is sure to be verified.
    pub callees: BTreeMap<FuncId, bool>,
}

impl Body {
    pub fn of(facts: &Facts, id: FuncId) -> Body {
        let (object, mut body) = (facts.object, Body::default());
        let function = &object.functions[id];
        match function.lift() {
            Ok(cfg) => {
                function.code.slots.iter().for_each(|slot| body.add_slot(facts, slot, false));
                let order = Order::new(&cfg);
                let walk = Walk::new(facts, id, &cfg, &order);
                for &block in &walk.certain {
                    let slots = cfg[block].insns.iter().map(|insn| insn.op.encode().0);
                    slots.for_each(|slot| body.add_slot(facts, &slot, true));
                }
                if walk.stores_immediate_to_context {
                    body.require(Instruction, "storing a constant to the context", (6, 4));
                }
                if order.has_loops() {
                    body.require(Other, "loops", (5, 3));
                }
            }
            Err(_) => function.code.slots.iter().for_each(|slot| body.add_slot(facts, slot, true)),
        }
        if function.code.slots.len() > SHORT_PROGRAM_SLOTS {
            body.require(Other, "programs of more than 4,096 slots", (5, 2));
        }
        let has_company = !object.is_program(id) || !body.callees.is_empty();
        if has_company && function.code.calls_helper(TAIL_CALL) {
            body.require(Other, "tail calls beside subprograms", (5, 10));
        }
        body.add_linkage(facts, id);
        body
    }

    fn add(&mut self, feature: Feature, need: Need) {
        let known = self.features.entry(feature).or_insert(need);
        *known = need.max(*known);
    }

    fn require(&mut self, kind: FeatureKind, name: &'static str, since: Series) {
        self.add(Feature::new(kind, name, since), Need::Certain);
    }

    fn add_linkage(&mut self, facts: &Facts, id: FuncId) {
        let object = facts.object;
        let Some((btf, ty)) = object.btf.as_ref().zip(object.functions[id].btf) else { return };
        // libbpf makes a hidden function static.
        let is_hidden = |symbol: SymbolId| matches!(object.symbols[symbol].visibility & 3, 1 | 2);
        if object.is_program(id)
            || !matches!(btf[ty].kind, Kind::Function { linkage: GLOBAL, .. })
            || object.functions[id].symbol.is_some_and(is_hidden)
        {
            return;
        }
        self.add(Feature::new(Other, "global functions", (5, 6)), Need::Adaptable);
        if pointees(object, id).any(|name| !facts.contexts.contains(name)) {
            self.require(Other, "pointers as arguments of global functions", (5, 12));
        }
    }

    /// `is_reached` says that the verifier is sure to walk the slot. Opcodes and relocations are
    /// checked before the walk, so they count even in dead code.
    fn add_slot(&mut self, facts: &Facts, slot: &Slot, is_reached: bool) {
        let if_reached = if is_reached { Need::Certain } else { Need::Conditional };
        if let Some((name, since)) = new_opcode(slot.raw) {
            self.require(Instruction, name, since);
        } else if let Some((name, since)) = new_variant(slot.raw) {
            self.add(Feature::new(Instruction, name, since), if_reached);
        }
        match slot.reloc {
            Some(Reloc::Function(callee)) => {
                *self.callees.entry(callee).or_default() |= is_reached;
                match slot.raw.is_wide() {
                    true => self.require(Other, "callbacks", (5, 13)),
                    false => self.require(Other, "calls of subprograms", (4, 16)),
                }
            }
            Some(Reloc::Symbol { symbol, .. }) => {
                self.add_symbol(facts, slot.raw, symbol, is_reached)
            }
            None if slot.raw.is_kfunc_call() => self.require(Other, "kfuncs", kfuncs::FIRST),
            None if slot.raw.calls_helper(slot.raw.imm) => {
                let number = slot.raw.imm;
                if let Some((helper, since)) = Helper::get(number).zip(Helper::first_kernel(number))
                {
                    let name = format!("bpf_{}", helper.name).into();
                    let need = if NEW_PROBE_READS.contains(&number) {
                        Need::Adaptable
                    } else {
                        if_reached
                    };
                    self.add(Feature { since, kind: FeatureKind::Helper, name }, need);
                }
            }
            _ => {}
        }
    }

    fn add_symbol(&mut self, facts: &Facts, raw: RawInsn, id: SymbolId, is_reached: bool) {
        let symbol = &facts.object.symbols[id];
        if facts.is_variable(id) {
            return self.require(Other, "global variables", (5, 2));
        }
        let need = match symbol.binding {
            _ if symbol.place != Place::Undefined => return,
            // A loader gives a missing weak symbol the address 0, and a call that must stay dead.
            Binding::Weak if raw.is_wide() || !is_reached => return,
            Binding::Weak => Need::Conditional,
            _ => Need::Certain,
        };
        let is_listed = facts.kernel_symbols.contains(symbol.name.as_bytes());
        let since = kfuncs::first_kernel(&symbol.name);
        if let Some(since) = since.or((is_listed && !raw.is_wide()).then_some(kfuncs::FIRST)) {
            self.add(Feature::new(FeatureKind::Kfunc, symbol.name.clone(), since), need);
        }
    }
}

/// Instructions that are newer than the first set, and have an opcode of their own.
fn new_opcode(raw: RawInsn) -> Option<(&'static str, Series)> {
    const JUMP: u8 = 5;
    const JUMP32: u8 = 6;
    Some(match raw.opcode {
        RawInsn::GOTOL => ("gotol (ISA v4)", (6, 6)),
        RawInsn::GOTOX => ("gotox", (6, 19)),
        RawInsn::CALLX => ("callx", (7, 0)),
        RawInsn::MAY_GOTO | RawInsn::EXIT if raw.src == 1 => ("unwinding", (7, 0)),
        RawInsn::MAY_GOTO => ("may_goto", (6, 9)),
        0xd7 => ("bswap (ISA v4)", (6, 6)),
        0x81 | 0x89 | 0x91 => ("sign-extending loads (ISA v4)", (6, 6)),
        opcode if opcode & 7 == JUMP32 => ("32-bit jumps (ISA v3)", (5, 1)),
        0xa0..=0xdf if raw.opcode & 7 == JUMP => ("jumps on less than (ISA v2)", (4, 14)),
        _ => return None,
    })
}

/// Instructions that give a meaning to a field that was reserved.
fn new_variant(raw: RawInsn) -> Option<(&'static str, Series)> {
    Some(match (raw.opcode, raw.offset, raw.imm) {
        _ if raw.is_cast() => ("addr_space_cast", (6, 9)),
        _ if raw.dst.max(raw.src) == 11 => ("arguments on the stack", (7, 0)),
        (0xbc | 0xbf, 8 | 16 | 32, _) => ("sign-extending moves (ISA v4)", (6, 6)),
        (0x34 | 0x37 | 0x3c | 0x3f | 0x94 | 0x97 | 0x9c | 0x9f, 1, _) => {
            ("signed division (ISA v4)", (6, 6))
        }
        (0x27 | 0x2f, 1 | 2, _) => ("high multiplication", (7, 0)),
        (0xc3 | 0xcb | 0xd3 | 0xdb, _, 0x100 | 0x110) => {
            ("load-acquire and store-release", (6, 15))
        }
        (0xc3 | 0xdb, _, 1..) => ("atomics other than a plain add", (5, 12)),
        _ => return None,
    })
}
