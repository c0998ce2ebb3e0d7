//! Writes the masks for one instruction or edge, and finds the registers for them.

use ebpf_ir::{Address, AluOp, Insn, Object, Offset, Op, Operand, Reg, RegSet, Size, Width};

use super::heap_map::HeapMap;
use super::needs::{Need, Needs, Survey, Use};
use crate::edit::{FRAME_END, Stack};
use crate::kinds::Point;
use crate::layout::{FRONT_PADDING, STRAY_LINE_BELOW};
use crate::places::Places;
use crate::report::Guards;

/// A pointer's translation is `holder` plus `offset`. The program has no use for `holder`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shadow {
    holder: Reg,
    offset: i64,
    /// Whether the pointer was tested, as it must be for a write.
    is_checked: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Translations {
    /// The registers that hold a pointer into the map in place of the program's number.
    pub in_place: RegSet,
    pub shadows: [Option<Shadow>; Reg::COUNT],
    /// A free register that holds the start of the heap.
    pub start: Option<Reg>,
}

impl Translations {
    pub fn common(mut self, other: Translations) -> Translations {
        for (mine, theirs) in self.shadows.iter_mut().zip(other.shadows) {
            *mine = mine.filter(|_| *mine == theirs);
        }
        self.start = self.start.filter(|_| self.start == other.start);
        self
    }

    fn overwrite(&mut self, reg: Reg) {
        self.in_place.remove(reg);
        self.shadows[reg.index()] = None;
        self.evict(reg);
    }

    /// Forgets what we kept in `reg`.
    fn evict(&mut self, reg: Reg) {
        self.start.take_if(|start| *start == reg);
        self.shadows.iter_mut().for_each(|shadow| _ = shadow.take_if(|it| it.holder == reg));
    }
}

/// What a mask does besides confining a pointer.
#[derive(Clone, Copy)]
struct Mask {
    alignment: Size,
    /// Whether it sends a pointer that is not the heap's to the top margin.
    checks: bool,
}

impl Mask {
    fn of(need: Need) -> Mask {
        Mask { alignment: need.alignment(), checks: need.writes() }
    }
}

/// Where code is being added.
pub(super) struct Position<'a> {
    pub point: Point,
    pub needs: &'a Needs,
    pub computed: Places,
    /// The instructions that come next.
    pub ahead: &'a [Insn],
    /// The registers that the innermost loop round here writes.
    pub written_in_loop: RegSet,
    /// Whether it counts in the report, which the copies of an unrolled loop do not.
    pub counts: bool,
}

pub(super) struct Writer<'a> {
    survey: &'a Survey<'a>,
    object: &'a Object,
    heap: HeapMap,
    frame: Option<Address>,
    stack: &'a mut Stack,
    pub translations: Translations,
    counts: Guards,
    masked_sums: usize,
    ops: Vec<Op>,
    /// The registers that the code in hand works with.
    busy: RegSet,
    /// Those of them that must get their values back.
    borrowed: Vec<Reg>,
}

impl<'a> Writer<'a> {
    pub fn new(
        survey: &'a Survey<'a>,
        object: &'a Object,
        (heap, frame): (HeapMap, Option<Address>),
        stack: &'a mut Stack,
    ) -> Writer<'a> {
        Writer {
            survey,
            object,
            heap,
            frame,
            stack,
            translations: Translations::default(),
            counts: Guards::default(),
            masked_sums: 0,
            ops: Vec::new(),
            busy: RegSet::EMPTY,
            borrowed: Vec::new(),
        }
    }

    pub fn counts(&self) -> Guards {
        let Guards { accesses, placed, accesses_after_arithmetic: sums, .. } = self.counts;
        Guards {
            dropped: accesses.saturating_sub(placed),
            dropped_after_arithmetic: sums.saturating_sub(self.masked_sums),
            ..self.counts
        }
    }

    pub fn translate_all(&mut self, at: &Position, regs: RegSet) -> Vec<Op> {
        for reg in regs.iter() {
            self.translate_in_place(at, reg);
            self.give_back();
        }
        std::mem::take(&mut self.ops)
    }

    /// What `op` becomes.
    pub fn rewrite(&mut self, at: &Position, original: Op, after: &Needs) -> Vec<Op> {
        let (mut op, usage) = (original, self.survey.usage(at.point, &original, after));
        self.busy = op.uses();
        let mut is_translated = false;
        match (usage, op.access(), &mut op) {
            (Use::Near(need), Some((address, _)), op) => {
                self.count_access(at, address.base);
                let shadow =
                    self.translation(at, address.base, need, address.const_offset().is_some());
                op.address_mut().into_iter().for_each(|it| *it = displaced(address, shadow));
            }
            (Use::Exact(alignment), Some((address, _)), op) => {
                self.count_access(at, address.base);
                let exact = self.exact(at, address, alignment);
                op.address_mut().into_iter().for_each(|it| *it = exact);
            }
            (Use::Buffers(regs), ..) => regs.iter().for_each(|reg| {
                self.count_access(at, reg);
                self.translate_in_place(at, reg);
            }),
            (_, _, Op::Load { dst, from: from @ FRAME_END, .. })
                if after[dst.index()].is_address() =>
            {
                (*from, is_translated) = (self.frame.unwrap_or(*from), self.frame.is_some());
            }
            (Use::Derives(from, need), _, Op::Alu { op: alu, dst, src, .. }) => {
                let is_lazy =
                    *alu == AluOp::Mov && !self.is_worth_a_shadow(at, from) || !need.is_address();
                is_translated = !is_lazy || self.translations.in_place.contains(from);
                if is_translated && from == *dst {
                    self.translate_in_place(at, from);
                } else if is_translated {
                    *src = self.translation(at, from, need, false).holder.into();
                }
            }
            _ => {}
        }
        self.ops.push(op);
        self.give_back();
        let inherited = self.inherited_shadow(&original).filter(|_| !is_translated);
        original.defs().iter().for_each(|reg| self.translations.overwrite(reg));
        if let Some(dst) = original.pure_result() {
            self.translations.in_place.set(dst, is_translated);
            self.translations.shadows[dst.index()] =
                inherited.filter(|shadow| shadow.holder != dst);
        }
        std::mem::take(&mut self.ops)
    }

    fn count_access(&mut self, at: &Position, base: Reg) {
        if at.counts {
            self.counts.accesses += 1;
            self.counts.accesses_after_arithmetic += usize::from(at.computed.overlaps(base));
        }
    }

    /// A pointer that is copied to make an address is often copied for another.
    fn is_worth_a_shadow(&self, at: &Position, reg: Reg) -> bool {
        let is_read_again = at.ahead[1..].iter().any(|insn| insn.op.uses().contains(reg));
        is_read_again && self.known(at, reg).is_none() && self.free(at).len() > 2
    }

    fn inherited_shadow(&self, op: &Op) -> Option<Shadow> {
        match *op {
            Op::Alu { op: AluOp::Add, width: Width::W64, dst, src: Operand::Imm(imm) } => {
                let shadow = self.translations.shadows[dst.index()]?;
                Some(Shadow { offset: shadow.offset + i64::from(imm), ..shadow })
            }
            _ => self.translations.shadows[op.as_copy()?.1.index()],
        }
    }

    /// The pointer in `reg`, if it is a constant and the heap's.
    fn known(&self, at: &Position, reg: Reg) -> Option<u64> {
        let known = self.survey.ranges(at.point)[reg.index()].as_constant();
        known.filter(|&pointer| self.survey.window.contains(pointer))
    }

    /// The shadow of `reg`, if all that `need` covers is within its reach.
    fn shadow_for(&self, reg: Reg, need: Need) -> Option<Shadow> {
        let (shadow, Need::Address(reach)) = (self.translations.shadows[reg.index()]?, need) else {
            return None;
        };
        let (low, high) = (reach.low + shadow.offset, reach.high + shadow.offset);
        let fits = i16::try_from(low).is_ok() && self.survey.is_near(low, high);
        (fits && reach.required == Size::B1 && (shadow.is_checked || !reach.writes))
            .then_some(shadow)
    }

    /// A register that holds the translation of `reg`, short of an offset if `may_offset`.
    fn translation(&mut self, at: &Position, reg: Reg, need: Need, may_offset: bool) -> Shadow {
        let is_usable =
            |shadow: &Shadow| may_offset || shadow.offset == 0 && self.known(at, reg).is_none();
        if let Some(shadow) = self.shadow_for(reg, need).filter(is_usable) {
            return shadow;
        }
        if at.needs[reg.index()].is_address() {
            self.translate_in_place(at, reg);
            return Shadow { holder: reg, offset: 0, is_checked: need.writes() };
        }
        let is_checked = need.writes() || self.known(at, reg).is_some();
        let shadow = Shadow { holder: self.scratch(at, true), offset: 0, is_checked };
        if let Some(known) = self.known(at, reg) {
            self.load_known(shadow.holder, known);
        } else {
            self.mask(at, shadow.holder, reg, Mask::of(need), at.computed.overlaps(reg));
        }
        // A mask that aligns is right only for the accesses that imply as much.
        if need.alignment() == Size::B1 {
            self.translations.shadows[reg.index()] = Some(shadow);
        }
        shadow
    }

    fn translate_in_place(&mut self, at: &Position, reg: Reg) {
        if self.translations.in_place.contains(reg) {
            return;
        }
        self.busy.insert(reg);
        if let Some(known) = self.known(at, reg) {
            self.load_known(reg, known);
        } else if let Some(Shadow { holder, offset, .. }) =
            self.shadow_for(reg, at.needs[reg.index()])
        {
            self.ops.push(Op::mov(reg, holder));
            self.ops.extend((offset != 0).then(|| Op::alu64(AluOp::Add, reg, offset as i32)));
        } else {
            self.mask(at, reg, reg, Mask::of(at.needs[reg.index()]), at.computed.overlaps(reg));
        }
        self.translations.shadows[reg.index()] = None;
        self.translations.in_place.insert(reg);
    }

    /// Adds the offset before the mask, which also aligns the sum.
    fn exact(&mut self, at: &Position, address: Address, alignment: Size) -> Address {
        let (holder, offset) = (self.scratch(at, false), address.const_offset().unwrap_or(0));
        let known = self.known(at, address.base).map(|base| base.wrapping_add(offset as u64));
        if let Some(known) = known.filter(|&pointer| self.survey.window.contains(pointer)) {
            self.load_known(holder, known & !(alignment as u64 - 1));
        } else {
            self.ops.push(Op::mov(holder, address.base));
            self.ops
                .extend((offset != 0).then(|| Op::alu64(AluOp::Add, holder, i32::from(offset))));
            self.mask(
                at,
                holder,
                holder,
                Mask { alignment, checks: true },
                at.computed.overlaps(address.base),
            );
        }
        displaced(address, Shadow { holder, offset: -i64::from(offset), is_checked: true })
    }

    fn load_known(&mut self, dst: Reg, pointer: u64) {
        self.ops.push(self.heap.point(dst, self.survey.window.map_offset(pointer)));
    }

    /// Leaves the translation of `src` in `dst`.
    fn mask(&mut self, at: &Position, dst: Reg, mut src: Reg, how: Mask, is_sum: bool) {
        let mask = (self.survey.window.mask() & !(how.alignment as u64 - 1)) as i32;
        let mut failure = None;
        if how.checks || self.heap.checks_all {
            let work = if dst == src { self.scratch(at, false) } else { dst };
            self.ops.extend(self.check(work, src));
            self.ops.push(Op::alu64(AluOp::Or, dst, if work == dst { src } else { work }));
            // With `checks_all`, every mask is in place.
            failure = self.heap.checks_all.then_some(work);
            self.busy.set(work, work == dst || failure.is_some() || self.borrowed.contains(&work));
            src = dst;
        }
        // Loading the mask, unlike copying the pointer, need not wait for the pointer.
        self.ops.extend((dst != src).then(|| Op::alu32(AluOp::Mov, dst, mask)));
        self.ops.push(Op::alu32(
            AluOp::And,
            dst,
            if dst == src { Operand::Imm(mask) } else { src.into() },
        ));
        let start = self.translations.start.unwrap_or_else(|| {
            let start = self.scratch(at, true);
            self.ops.push(self.heap.point(start, FRONT_PADDING));
            start
        });
        self.ops.push(Op::alu64(AluOp::Add, dst, start));
        self.ops.extend(failure.map(|failure| self.note(at, failure, start)).into_iter().flatten());
        self.translations.start = Some(start);
        for reg in failure.into_iter().chain([start]) {
            self.busy.set(reg, self.borrowed.contains(&reg));
        }
        if at.counts {
            self.counts.placed += 1;
            self.masked_sums += usize::from(is_sum);
        }
    }

    /// Leaves zero in `result` for a pointer into the heap, and the mask for any other. It takes no
    /// branch, which would double the verifier's paths.
    fn check(&self, result: Reg, pointer: Reg) -> [Op; 5] {
        let window = self.survey.window;
        [
            Op::mov(result, pointer),
            Op::alu64(AluOp::Rsh, result, window.bits()),
            Op::alu64(AluOp::Xor, result, window.prefix()),
            Op::Neg { width: Width::W64, dst: result },
            Op::alu64(AluOp::Rsh, result, 64 - window.bits()),
        ]
    }

    /// Writes the line to one of two words, as the result of a check chooses.
    fn note(&self, at: &Position, failure: Reg, start: Reg) -> [Op; 3] {
        let line = at.ahead.first().and_then(|insn| insn.line);
        let number = line.map_or(0, |line| self.object.lines[line].number());
        [
            Op::alu32(AluOp::And, failure, 8),
            Op::alu64(AluOp::Add, failure, start),
            Op::store(
                Size::B8,
                Address::new(failure, -8 - STRAY_LINE_BELOW as i16),
                number as i32 + 1,
            ),
        ]
    }

    fn free(&self, at: &Position) -> RegSet {
        (RegSet::WRITABLE - self.busy)
            .iter()
            .filter(|reg| at.needs[reg.index()] == Need::Dead)
            .collect()
    }

    /// A register to work with. One that is `kept` should stay free for long; any other for little.
    fn scratch(&mut self, at: &Position, kept: bool) -> Reg {
        let cost = |&reg: &Reg| {
            let is_useful = |(shadow, need): (&Option<Shadow>, &Need)| {
                shadow.is_some_and(|it| it.holder == reg) && *need != Need::Dead
            };
            let is_holder = self.translations.shadows.iter().zip(at.needs).any(is_useful);
            let ahead = at.ahead.iter().take(32).position(|insn| insn.op.defs().contains(reg));
            let free_for = ahead.unwrap_or(if at.written_in_loop.contains(reg) { 32 } else { 33 });
            // A callee-saved register costs a push and a pop.
            let is_saved = RegSet::CALLEE_SAVED.contains(reg);
            (
                is_holder,
                self.translations.start == Some(reg),
                if kept { 33 - free_for } else { free_for },
                is_saved,
                std::cmp::Reverse(reg),
            )
        };
        let reg = self.free(at).iter().min_by_key(cost).unwrap_or_else(|| self.borrow(at));
        self.busy.insert(reg);
        if !self.borrowed.contains(&reg) {
            self.translations.overwrite(reg);
        }
        reg
    }

    /// Saves a register that is in use. The highest are the surest to have been set.
    fn borrow(&mut self, at: &Position) -> Reg {
        let written = at.ahead.first().and_then(|insn| insn.op.pure_result());
        let reg = (RegSet::WRITABLE - self.busy - written)
            .iter()
            .last()
            .expect("an instruction leaves some");
        self.ops.push(Op::store(Size::B8, self.stack.spill(self.borrowed.len()), reg));
        self.borrowed.push(reg);
        self.counts.spills += 1;
        reg
    }

    fn give_back(&mut self) {
        for (index, reg) in std::mem::take(&mut self.borrowed).into_iter().enumerate() {
            self.ops.push(Op::load(Size::B8, reg, self.stack.spill(index)));
            self.translations.evict(reg);
        }
        self.busy = RegSet::EMPTY;
    }
}

fn displaced(address: Address, shadow: Shadow) -> Address {
    let offset = match address.offset {
        Offset::Const(offset) => Offset::Const((i64::from(offset) + shadow.offset) as i16),
        relocated => relocated,
    };
    Address { base: shadow.holder, offset }
}
