//! Code as a sequence of slots: the form that objects hold, whether or not it is understood.

use crate::{CoreId, Endian, FuncId, LineId, SymbolId};

/// The fields of one eight-byte slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in RFC 9669")]
pub struct RawInsn {
    pub opcode: u8,
    pub dst: u8,
    pub src: u8,
    pub offset: i16,
    pub imm: i32,
}

impl RawInsn {
    /// Bytes in a slot.
    pub const SIZE: usize = 8;
    pub(crate) const WIDE: u8 = 0x18;
    const MOVE: u8 = 0xbf;
    pub(crate) const GOTO: u8 = 0x05;
    pub(crate) const GOTOL: u8 = 0x06;
    pub(crate) const GOTOX: u8 = 0x0d;
    pub(crate) const CALLX: u8 = 0x8d;
    pub(crate) const CALL: u8 = 0x85;
    pub(crate) const EXIT: u8 = 0x95;
    pub(crate) const MAY_GOTO: u8 = 0xe5;
    pub(crate) const PSEUDO_CALL: u8 = 1;
    pub(crate) const PSEUDO_KFUNC: u8 = 2;
    pub(crate) const PSEUDO_FUNCTION: u8 = 4;

    /// Splits a slot into its fields.
    pub fn from_bytes(bytes: [u8; 8], endian: Endian) -> RawInsn {
        let [opcode, regs, o0, o1, i0, i1, i2, i3] = bytes;
        let (low, high) = (regs & 0xf, regs >> 4);
        let (dst, src) = if endian == Endian::Little { (low, high) } else { (high, low) };
        let offset = endian.read(&[o0, o1]) as i16;
        RawInsn { opcode, dst, src, offset, imm: endian.read(&[i0, i1, i2, i3]) as i32 }
    }

    /// Joins the fields into a slot.
    pub fn to_bytes(self, endian: Endian) -> [u8; 8] {
        let little = endian == Endian::Little;
        let regs = if little { self.src << 4 | self.dst } else { self.dst << 4 | self.src };
        let mut bytes = [self.opcode, regs, 0, 0, 0, 0, 0, 0];
        endian.write(self.offset as u64, &mut bytes[2..4]);
        endian.write(self.imm as u64, &mut bytes[4..]);
        bytes
    }

    /// Whether this is the first half of a two-slot load.
    pub fn is_wide(self) -> bool {
        self.opcode == RawInsn::WIDE
    }

    /// Whether this calls a function, as opposed to a helper.
    pub fn is_function_call(self) -> bool {
        self.opcode == RawInsn::CALL && self.src == RawInsn::PSEUDO_CALL
    }

    /// Whether this calls a kfunc that a loader has resolved.
    pub fn is_kfunc_call(self) -> bool {
        self.opcode == RawInsn::CALL && self.src == RawInsn::PSEUDO_KFUNC
    }

    /// Whether this is an arena's `addr_space_cast`.
    pub fn is_cast(self) -> bool {
        self.opcode == RawInsn::MOVE && self.offset == 1
    }

    /// Whether this is a `may_goto`.
    pub fn is_may_goto(self) -> bool {
        self.opcode == RawInsn::MAY_GOTO
    }

    /// Whether this calls the helper with that number.
    pub fn calls_helper(self, number: i32) -> bool {
        self.opcode == RawInsn::CALL && self.src == 0 && self.imm == number
    }

    /// How many slots a jump skips, known or not: everything in the jump classes but calls, exits
    /// and `gotox`.
    pub fn jump_distance(self) -> Option<i64> {
        let is_jump = matches!(self.opcode & 7, 5 | 6) && !matches!(self.opcode >> 4, 8 | 9);
        (is_jump && self.opcode != RawInsn::GOTOX).then(|| {
            if self.opcode == RawInsn::GOTOL { self.imm.into() } else { self.offset.into() }
        })
    }
}

/// What a loader patches into a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reloc {
    /// The slot's immediate is an addend to `symbol`.
    Symbol {
        /// What is referred to.
        symbol: SymbolId,
        /// ELF's relocation type.
        kind: u16,
    },
    /// A call of the function or a load of its address. The writer chooses the immediate.
    Function(FuncId),
    /// A CO-RE relocation.
    Core(CoreId),
    /// The immediate is a number that a loader finds by its value, and replaces. The file does not record that.
    Placeholder,
}

impl CoreId {
    /// Stands for [`Reloc::Placeholder`] in an operand, which is as unknown as one of CO-RE's.
    pub const PLACEHOLDER: CoreId = CoreId(u32::MAX);
}

impl From<CoreId> for Reloc {
    fn from(id: CoreId) -> Reloc {
        if id == CoreId::PLACEHOLDER { Reloc::Placeholder } else { Reloc::Core(id) }
    }
}

/// One slot, with everything that must move when it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot {
    /// The encoded instruction. Jumps are relative, and stay within the function.
    pub raw: RawInsn,
    /// What the loader patches in.
    pub reloc: Option<Reloc>,
    /// The source position. A run of slots with the same one is one record of `.BTF.ext`.
    pub line: Option<LineId>,
}

impl Slot {
    /// Splits bytes into slots, unless some are left over.
    pub(crate) fn read_all(bytes: &[u8], endian: Endian) -> Option<Vec<Slot>> {
        let (slots, []) = bytes.as_chunks() else { return None };
        Some(slots.iter().map(|&slot| RawInsn::from_bytes(slot, endian).into()).collect())
    }

    /// Makes a call or a wide load refer to `function`, and forgets how the file spelled that.
    pub(crate) fn refer_to(&mut self, function: FuncId) {
        self.reloc = Some(Reloc::Function(function));
        (self.raw.src, self.raw.imm) = if self.raw.is_wide() { (0, 0) } else { (self.raw.src, -1) };
    }

    /// Whether control stays within `body`, so that it can be moved as a whole.
    pub(crate) fn is_self_contained(body: &[Slot]) -> bool {
        let stays = |(slot, index): (&Slot, i64)| {
            slot.raw
                .jump_distance()
                .is_none_or(|distance| ((index + 1 + distance) as usize) < body.len())
        };
        let ends = |last: &Slot| {
            [RawInsn::EXIT, RawInsn::GOTO, RawInsn::GOTOL, RawInsn::GOTOX]
                .contains(&last.raw.opcode)
        };
        body.iter().zip(0..).all(stays) && body.last().is_some_and(ends)
    }
}

impl From<RawInsn> for Slot {
    fn from(raw: RawInsn) -> Slot {
        Slot { raw, reloc: None, line: None }
    }
}

/// The body of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Code {
    /// The instructions.
    pub slots: Vec<Slot>,
    /// Symbols within the body, each with the index of its slot.
    pub labels: Vec<(usize, SymbolId)>,
}

impl Code {
    /// The functions that are called or whose address is taken, with repeats.
    pub fn referenced_functions(&self) -> impl Iterator<Item = FuncId> + '_ {
        self.slots.iter().filter_map(|slot| match slot.reloc {
            Some(Reloc::Function(function)) => Some(function),
            _ => None,
        })
    }

    /// The maps, variables, data sections and externs that are referred to, with repeats.
    pub fn referenced_symbols(&self) -> impl Iterator<Item = SymbolId> + '_ {
        self.slots.iter().filter_map(|slot| match slot.reloc {
            Some(Reloc::Symbol { symbol, .. }) => Some(symbol),
            _ => None,
        })
    }

    /// The slots, not yet relocated or marked, whose immediates spell one of `numbers`.
    pub fn slots_holding(&self, numbers: &[u64]) -> Vec<usize> {
        let holds = |&index: &usize| {
            let (Slot { raw, reloc, .. }, half) =
                (self.slots[index], |raw: RawInsn| u64::from(raw.imm as u32));
            let high =
                self.slots.get(index + 1).filter(|_| raw.is_wide()).map(|high| half(high.raw));
            let spellings = [
                half(raw),
                high.map_or(raw.imm as u64, |high| half(raw) | high << 32),
                high.unwrap_or(half(raw)),
            ];
            let has_operand = !matches!(raw.opcode, 0 | RawInsn::CALL | RawInsn::GOTOL)
                && (raw.imm != 0 || high.is_some());
            reloc.is_none()
                && has_operand
                && spellings.iter().any(|number| numbers.contains(number))
        };
        (0..self.slots.len()).filter(holds).collect()
    }

    /// Whether the helper with that number is called.
    pub fn calls_helper(&self, number: i32) -> bool {
        self.slots.iter().any(|slot| slot.raw.calls_helper(number))
    }
}
