//! The memory that a helper is given, and how to get at it without the helper.

use ebpf_ir::analysis::{FRAME_BYTES, Kind, Span};
use ebpf_ir::{Address, AluOp, Op, Reg, RegSet, Size, SwapOrder, Wide};

use super::obstacle::Obstacle;
use super::scene::{Call, Scene};
use super::terms::Base;

/// Makes the verifier forget all about a register, even that it is a pointer. It costs no machine code.
pub(super) fn forget(reg: Reg) -> Op {
    Op::Swap { order: SwapOrder::Little, size: Size::B8, dst: reg }
}

/// Bytes at a constant offset from a register.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub base: Reg,
    pub offset: i16,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// The verifier takes accesses at any offset.
    Memory,
    /// It wants each aligned.
    Frame,
    /// So too, and it may take no narrow store over a spilled number, so none is to be made.
    GuardedFrame,
    /// Memory, or a caller's frame. It is taken to be aligned, and the walk objects where it is not.
    Unseen,
}

impl Buffer {
    pub fn in_frame(offset: i16) -> Buffer {
        Buffer { base: Reg::R10, offset, place: Place::Frame }
    }

    pub fn behind(base: Reg, offset: i16) -> Buffer {
        Buffer { base, offset, place: Place::Memory }
    }

    pub fn at(self, index: usize) -> Address {
        Address::new(self.base, self.offset + index as i16)
    }

    /// The fewest accesses that cover `length` bytes from `start`, each with its index.
    pub fn pieces(self, start: usize, length: usize) -> Vec<(usize, Size)> {
        let (mut pieces, mut index) = (Vec::new(), start);
        while index < start + length {
            let fits = |size: &Size| {
                let is_aligned = (self.offset + index as i16) % size.bytes() as i16 == 0;
                index + size.bytes() <= start + length
                    && (is_aligned || self.place == Place::Memory)
            };
            let size = Size::ALL.into_iter().rfind(fits).expect("one byte fits");
            pieces.push((index, size));
            index += size.bytes();
        }
        pieces
    }

    /// Whether one store fills `length` bytes of it, and is sure to be taken.
    pub fn is_settled(self, length: usize) -> bool {
        self.place != Place::Unseen && self.pieces(0, length).len() == 1
    }

    /// Its bytes, if it lies in the function's frame.
    pub fn span(self, length: usize) -> Option<Span> {
        let start =
            FRAME_BYTES.checked_add_signed(self.offset).filter(|_| self.base == Reg::R10)?;
        Some(Span { start, end: start + length as u16 })
    }

    /// Whether the verifier may go on tracking a number that is stored to less than a word there.
    pub fn is_narrow_spill(self, index: usize, size: Size) -> bool {
        self.base == Reg::R10 && size < Size::B8 && (self.offset + index as i16) % 8 == 0
    }

    /// Stores the low `length` bytes of `value` from `start` on, and leaves `value` shifted.
    pub fn store(self, start: usize, length: usize, value: Reg) -> Vec<Op> {
        let store = |(index, size): (usize, Size)| {
            let shift = Op::alu64(AluOp::Rsh, value, size.bits() as i32);
            let is_last = index + size.bytes() == start + length;
            let hide = self.place == Place::GuardedFrame && self.is_narrow_spill(index, size);
            let store = Op::store(size, self.at(index), value);
            hide.then(|| forget(value))
                .into_iter()
                .chain([store])
                .chain((!is_last).then_some(shift))
        };
        self.pieces(start, length).into_iter().flat_map(store).collect()
    }

    /// Copies `length` bytes from `from`, by way of `value`.
    pub fn fill_from(self, from: Buffer, length: usize, value: Reg) -> Vec<Op> {
        let copy = |(index, size): (usize, Size)| {
            let load = Op::load(size, value, from.at(index));
            [load].into_iter().chain(self.store(index, size.bytes(), value))
        };
        from.pieces(0, length).into_iter().flat_map(copy).collect()
    }
}

/// Where a pointer can be had again once a call has taken its register.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Register(Reg),
    Word(i16),
    Symbol(Wide),
}

impl Home {
    pub fn load(self, dst: Reg) -> Op {
        match self {
            Home::Register(reg) => Op::mov(dst, reg),
            Home::Word(offset) => Op::load(Size::B8, dst, Address::new(Reg::R10, offset)),
            Home::Symbol(value) => Op::Wide { dst, value },
        }
    }

    pub fn save(self, src: Reg) -> Option<Op> {
        match self {
            Home::Register(reg) => Some(Op::mov(reg, src)),
            Home::Word(offset) => Some(Op::store(Size::B8, Address::new(Reg::R10, offset), src)),
            Home::Symbol(_) => None,
        }
    }
}

/// An argument that outlasts a call.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    /// What puts it in its home, unless it is there already.
    pub save: Option<Op>,
    home: Home,
    addend: i32,
}

impl Kept {
    pub fn load(self, dst: Reg) -> Vec<Op> {
        let add = (self.addend != 0).then(|| Op::alu64(AluOp::Add, dst, self.addend));
        [self.home.load(dst)].into_iter().chain(add).collect()
    }

    /// `buffer`, which was this argument, with what makes it so again in `reg`.
    pub fn reopen(self, buffer: Buffer, reg: Reg) -> (Vec<Op>, Buffer) {
        match buffer.base {
            Reg::R10 => (Vec::new(), buffer),
            _ => (self.load(reg), Buffer { base: reg, ..buffer }),
        }
    }
}

impl Call {
    /// The `length` bytes behind `reg`, if they are known to be in the frame or to be plain memory.
    pub fn plain_buffer(&self, reg: Reg, length: usize) -> Result<Buffer, Obstacle> {
        let value = self.state[reg];
        match (value.kind, value.offset().as_constant()) {
            (Kind::Frame, Some(start))
                if start.saturating_add(length as u64) <= FRAME_BYTES.into() =>
            {
                let place = if self.guards_spills { Place::GuardedFrame } else { Place::Frame };
                Ok(Buffer { place, ..Buffer::in_frame(start as i16 - FRAME_BYTES as i16) })
            }
            (Kind::Memory | Kind::Data(_) | Kind::Packet, _) => Ok(Buffer::behind(reg, 0)),
            _ => Err(Obstacle::Buffer),
        }
    }

    /// The same, where they are to be read. The verifier takes no load of a part of a spilled
    /// pointer, and without `CAP_PERFMON` no copy of one.
    pub fn source(&self, reg: Reg, length: usize) -> Result<Buffer, Obstacle> {
        let buffer = self.plain_buffer(reg, length)?;
        let is_numbers = buffer.span(length).is_none_or(|it| self.state.holds_only_numbers(it));
        is_numbers.then_some(buffer).ok_or(Obstacle::Buffer)
    }

    /// The argument in `reg`, if it can be formed again from what the call leaves.
    pub fn formed_again(&self, reg: Reg) -> Result<Kept, Obstacle> {
        let (term, value) = (self.terms.of(reg), self.state[reg]);
        let found = |home, addend| Kept { save: None, home, addend };
        if let (Kind::Frame, Some(start)) = (value.kind, value.offset().as_constant()) {
            return Ok(found(
                Home::Register(Reg::R10),
                (start as i32).wrapping_sub(FRAME_BYTES.into()),
            ));
        }
        if let (Base::Symbol(symbol), Ok(addend), None) =
            (term.base, term.offset.try_into(), term.field)
        {
            return Ok(found(Home::Symbol(symbol), addend));
        }
        // Another rewrite may have taken a home that is dead.
        let regs = (RegSet::CALLEE_SAVED & self.needs.regs).iter();
        let regs = regs.map(|reg| (Home::Register(reg), self.terms.of(reg)));
        let is_live =
            |offset| Buffer::in_frame(offset).span(8).is_some_and(|it| self.needs.reads(it));
        let words = self.terms.spills().filter(|spill| is_live(spill.0));
        let words = words.map(|(offset, term)| (Home::Word(offset), term));
        let mut homes = regs.chain(words);
        homes.find_map(|(home, held)| Some(found(home, term.beyond(held)?))).ok_or(Obstacle::NoRoom)
    }
}

impl Scene<'_> {
    /// The `length` bytes behind `reg`, which the helper writes.
    pub fn destination(&self, call: &Call, reg: Reg, length: usize) -> Result<Buffer, Obstacle> {
        match call.state[reg].kind {
            Kind::Unknown if self.env.is_entry => Ok(Buffer::behind(reg, 0)),
            Kind::Unknown => Ok(Buffer { place: Place::Unseen, ..Buffer::behind(reg, 0) }),
            _ => call.plain_buffer(reg, length),
        }
    }

    /// The offset of the highest stack word that neither the call nor anything after it needs.
    pub fn dead_word(&self, call: &Call) -> Option<i16> {
        let own = self.notes.of(call.at.0)[call.at.1].frame;
        let busy = call.needs.live_words() | own.reads.words() | own.writes.words();
        (busy != u64::MAX).then(|| -8 * (busy.leading_ones() as i16 + 1))
    }

    /// Makes the argument in `reg` outlast a call, at worst in a stack word that nothing needs.
    pub fn keep(&self, call: &Call, reg: Reg) -> Result<Kept, Obstacle> {
        call.formed_again(reg).or_else(|_| {
            let free = (RegSet::CALLEE_SAVED - call.needs.regs).iter().next().map(Home::Register);
            let home = free.or(self.dead_word(call).map(Home::Word)).ok_or(Obstacle::NoRoom)?;
            Ok(Kept { save: home.save(reg), home, addend: 0 })
        })
    }
}
