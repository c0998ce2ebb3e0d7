//! Keeps the record through one function's entry, calls and exits, and writes its pads.

use ebpf_ir::resources::Handle;
use ebpf_ir::{
    Address, AluOp, AtomicOp, Block, BlockId, Builder, Callee, Cfg, Insn, Op, Operand, Reg, RegSet,
    Relation, Size, SymbolId, Terminator,
};

use super::scratch::most_saved;
use super::table::{Resource, Table};
use crate::bodies::Body;
use crate::edit::{Scratch, Stack, address_of, in_frame};
use crate::kinds::Fact;
use crate::layout::Control;
use crate::loops::{Cancellable, Clock, MAX_ROUNDS};

pub(super) const TOP: i16 = -4;
/// The top until the run has a stack. The verifier would track a zero.
pub(super) const NO_STACK: i32 = 1;
const CANCELLED: i16 = 0;
const DISABLED: i16 = 8;
pub(super) const LOOKS: i16 = 9;
pub(super) const STARTED: i16 = 10;
const FUEL: i16 = 12;
pub(crate) const FIRST_RESOURCE: i16 = 16;

/// A point burns up to [`MAX_ROUNDS`] at once, so the count stops at this or below and never skips zero.
pub(super) const FUEL_BIAS: i32 = MAX_ROUNDS as i32 - 1;
/// A loop pauses when these bits of its count are zero, which they also are when the fuel is gone.
pub(super) const LOOK_MASK: i32 = 0x3ff & !FUEL_BIAS;

/// How a function is given the record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Channel {
    /// In a register that it has no other use for.
    Spare(Reg),
    /// This argument points to two stack words: the true argument, and the record's address.
    Boxed(Reg),
}

impl Channel {
    pub fn beside(arguments: RegSet) -> Channel {
        (RegSet::ARGUMENTS - arguments)
            .iter()
            .next()
            .map_or(Channel::Boxed(Reg::R5), Channel::Spare)
    }
}

#[derive(Clone, Copy)]
enum Record {
    /// It starts at this offset of the function's own frame.
    Own(i16),
    /// Its address is in this stack word.
    Borrowed(Address),
}

/// What one call must do for the record.
pub(crate) struct CallDuty<'a> {
    pub channel: Option<Channel>,
    pub can_cancel: bool,
    /// Whether the verifier may check the callee on its own, and so forget what the record holds.
    pub is_opaque: bool,
    pub acquires: Option<&'a Resource>,
    pub releases: Vec<&'a Resource>,
}

impl<'a> CallDuty<'a> {
    pub fn of(fact: &Fact, table: &'a Table, channel: Option<Channel>) -> CallDuty<'a> {
        CallDuty {
            channel,
            can_cancel: fact.callees.iter().any(|&callee| table.can_cancel(callee)),
            is_opaque: false,
            acquires: table.resources(&fact.acquires).pop(),
            releases: table.resources(&fact.releases),
        }
    }
}

/// Adds cancellation to one function.
pub(crate) struct Canceller {
    pub(super) control: SymbolId,
    record: Record,
    /// Where the function's loops count. A callee works on a copy, which takes no pointer to reach.
    pub(super) fuel: Option<Address>,
    /// Where those with [`Clock::ByPasses`] count.
    pub(super) passes: Option<Address>,
    /// Where registers are saved for a look at the clock. They hold zeros at all other times.
    pub(super) saves: Vec<Address>,
    /// The pads: for a loop's end, with its line in `r1` and the flag's value in `r3`; for a gate;
    /// and for a callee that came back cancelled. Each leads to the next.
    pub(super) cancel: BlockId,
    stop: BlockId,
    unwind: BlockId,
    boxed: Option<i16>,
    /// Two to this power of its rounds, and of its callees', burn one unit of its caller's fuel.
    discount: i32,
}

impl Canceller {
    /// For a function that owns the record, `words` is the number of resources and whether the run may take a stack.
    pub fn new(
        cfg: &mut Cfg,
        stack: &mut Stack,
        control: SymbolId,
        words: Option<(usize, bool)>,
        (body, loops): (&Body, &[Cancellable]),
    ) -> Canceller {
        let has_loops = loops.iter().any(|it| it.burns_fuel);
        let passes =
            loops.iter().any(|it| it.clock == Clock::ByPasses).then(|| in_frame(stack.take(1) + 4));
        let saved = most_saved(body, loops.iter().filter(|it| it.clock.is_read()));
        let saves = Vec::from_iter((0..saved.unwrap_or(0)).map(|_| in_frame(stack.take(1))));
        let (record, fuel) = match words {
            Some((words, has_stack)) => {
                let start =
                    stack.take(usize::from(has_stack) + 2 + words) + 8 * i16::from(has_stack);
                (Record::Own(start), Some(in_frame(start + FUEL)))
            }
            None => (
                Record::Borrowed(in_frame(stack.take(1))),
                has_loops.then(|| in_frame(stack.take(1) + 4)),
            ),
        };
        let entry = cfg.entry();
        let mut cursor = Builder::at(cfg, entry);
        let [cancel, stop, unwind] = [(); 3].map(|()| cursor.label_at_end());
        cursor.ops(passes.map(|passes| Op::store(Size::B4, passes, LOOK_MASK)));
        cursor.ops(saves.iter().map(|&word| Op::store(Size::B8, word, 0)));
        // Until the pads are written, they must not make any register look live.
        cursor.block = cancel;
        cursor.ops([Op::mov(Reg::R0, 0)]);
        let (boxed, discount) = (None, 0);
        Canceller { control, record, fuel, passes, saves, cancel, stop, unwind, boxed, discount }
    }

    pub fn with_discount(self, discount: i32) -> Canceller {
        Canceller { discount, ..self }
    }

    /// A field of the record. May put the record's address in `scratch` to reach it.
    pub(super) fn field(&self, cursor: &mut Builder, scratch: Reg, offset: i16) -> Address {
        match self.record {
            Record::Own(start) => in_frame(start + offset),
            Record::Borrowed(word) => {
                cursor.ops([Op::load(Size::B8, scratch, word)]);
                Address::new(scratch, offset)
            }
        }
    }

    fn set_word(&self, cursor: &mut Builder, scratch: Reg, resource: &Resource, value: Operand) {
        let word = self.field(cursor, scratch, word_offset(resource));
        cursor.ops([Op::store(Size::B8, word, value)]);
    }

    fn own_fuel(&self) -> Option<Address> {
        self.fuel.filter(|_| matches!(self.record, Record::Borrowed(_)))
    }

    /// Starts the record of a run, with `words` resources. Changes `scratch`.
    pub fn begin_run(&self, cursor: &mut Builder, scratch: Reg, (words, has_stack): (usize, bool)) {
        let Record::Own(start) = self.record else { return };
        cursor.ops([
            address_of(scratch, self.control, 0),
            Op::load(Size::B8, scratch, Address::new(scratch, Control::Fuel.offset())),
            Op::alu32(AluOp::Add, scratch, FUEL_BIAS),
            Op::store(Size::B4, in_frame(start + FUEL), scratch),
            // The first looks at the clock overwrite the start. A zero would be tracked.
            Op::store(Size::B2, in_frame(start + STARTED), 1),
            Op::store(Size::B1, in_frame(start + LOOKS), 1),
        ]);
        cursor.ops(has_stack.then(|| Op::store(Size::B4, in_frame(start + TOP), NO_STACK)));
        let offsets = (FIRST_RESOURCE..).step_by(8).take(words).chain([CANCELLED]);
        cursor.ops(offsets.map(|offset| Op::store(Size::B8, in_frame(start + offset), 0)));
    }

    /// Notes whether the run is disabled, which it is unless `flag` is zero.
    pub fn note_disabled(&self, cursor: &mut Builder, flag: Reg) {
        let Record::Own(start) = self.record else { return };
        cursor.ops([Op::store(Size::B1, in_frame(start + DISABLED), flag)]);
    }

    /// Stops a disabled run. The flag is not read again, so a run that is under way is never stopped.
    pub fn gate(&self, cursor: &mut Builder, stack: &mut Stack, live: RegSet) {
        let Scratch { regs: [scratch], save, restore } = Scratch::new(live, RegSet::EMPTY, stack);
        cursor.ops(save);
        let disabled = self.field(cursor, scratch, DISABLED);
        cursor.ops([Op::load(Size::B1, scratch, disabled)]);
        cursor.branch(scratch, Relation::Ne, 0, self.stop);
        cursor.ops(restore);
    }

    /// A block that cancels the run, and notes a line and a cause.
    pub(super) fn cancelling(&self, cursor: &mut Builder, line: u32, cause: u64) -> BlockId {
        let ops = [Op::mov(Reg::R1, line as i32), Op::mov(Reg::R3, cause as i32)];
        let insns = ops.map(|op| Insn::new(op, cursor.line)).into();
        cursor.cfg.insert_block(None, Block::new(insns, Terminator::Jump(self.cancel)))
    }

    /// Takes the record from the caller.
    pub fn begin_call(&self, cursor: &mut Builder, channel: Channel) {
        let Record::Borrowed(word) = self.record else { return };
        let record = match channel {
            Channel::Spare(reg) => reg,
            Channel::Boxed(reg) => {
                cursor.ops([
                    Op::load(Size::B8, Reg::R0, Address::new(reg, 8)),
                    Op::load(Size::B8, reg, Address::new(reg, 0)),
                ]);
                Reg::R0
            }
        };
        cursor.ops([Op::store(Size::B8, word, record)]);
        if let Some(own) = self.fuel {
            let [load, store] = copy_fuel(own, Reg::R0, Address::new(record, FUEL));
            let scale = [
                Op::alu32(AluOp::Lsh, Reg::R0, self.discount),
                Op::alu32(AluOp::Add, Reg::R0, FUEL_BIAS - (FUEL_BIAS << self.discount)),
            ];
            let scale = scale.into_iter().filter(|_| self.discount > 0);
            cursor.ops([load].into_iter().chain(scale).chain([store]));
        }
    }

    /// Hands the fuel that is left back to the caller.
    pub fn before_exit(&self, cursor: &mut Builder) {
        if let Some(own) = self.own_fuel() {
            let shared = self.field(cursor, Reg::R1, FUEL);
            let [load, store] = copy_fuel(shared, Reg::R2, own);
            // It rounds up, so that fuel which is left never looks gone.
            let scale = [
                Op::alu32(AluOp::Add, Reg::R2, (FUEL_BIAS + 1) * ((1 << self.discount) - 1)),
                Op::alu32(AluOp::Rsh, Reg::R2, self.discount),
            ];
            let scale = scale.into_iter().filter(|_| self.discount > 0);
            cursor.ops([load].into_iter().chain(scale).chain([store]));
        }
    }

    /// Writes a call with what goes before and after it. `r0` is free before, and the arguments after.
    pub fn call(&mut self, cursor: &mut Builder, stack: &mut Stack, call: Insn, duty: &CallDuty) {
        let mut call = call;
        if let Some(lock) = duty.acquires.filter(|it| it.handle == Handle::SpinLock) {
            self.set_word(cursor, Reg::R0, lock, Reg::R1.into());
        }
        if let (Some(channel), Op::Call { args, .. }) = (duty.channel, &mut call.op) {
            args.insert(self.pass_record(cursor, stack, channel, duty.can_cancel));
        }
        cursor.cfg[cursor.block].insns.push(call);
        duty.releases
            .iter()
            .for_each(|resource| self.set_word(cursor, Reg::R1, resource, 0.into()));
        match duty.acquires {
            Some(it) if it.handle == Handle::Result => {
                self.set_word(cursor, Reg::R1, it, Reg::R0.into())
            }
            Some(it) if it.handle != Handle::SpinLock => {
                self.set_word(cursor, Reg::R1, it, 1.into())
            }
            _ => {}
        }
        if duty.can_cancel {
            let cancelled = self.field(cursor, Reg::R1, CANCELLED);
            cursor.ops([Op::load(Size::B8, Reg::R2, cancelled)]);
            cursor.branch(Reg::R2, Relation::Ne, 0, self.unwind);
            cursor.ops(duty.is_opaque.then(|| Op::store(Size::B8, cancelled, 0)));
            cursor.ops(
                self.own_fuel()
                    .into_iter()
                    .flat_map(|own| copy_fuel(own, Reg::R2, Address::new(Reg::R1, FUEL))),
            );
        }
    }

    fn pass_record(
        &mut self,
        cursor: &mut Builder,
        stack: &mut Stack,
        channel: Channel,
        with_fuel: bool,
    ) -> Reg {
        let (Channel::Spare(reg) | Channel::Boxed(reg)) = channel;
        let boxed = (channel == Channel::Boxed(reg))
            .then(|| *self.boxed.get_or_insert_with(|| stack.take(2)));
        let point_to =
            |offset: i16| [Op::mov(reg, Reg::R10), Op::alu64(AluOp::Add, reg, i32::from(offset))];
        cursor.ops(boxed.map(|pair| Op::store(Size::B8, in_frame(pair), reg)));
        match self.record {
            Record::Own(start) => cursor.ops(point_to(start)),
            Record::Borrowed(word) => cursor.ops([Op::load(Size::B8, reg, word)]),
        }
        if let Some(own) = self.own_fuel().filter(|_| with_fuel) {
            cursor.ops(copy_fuel(Address::new(reg, FUEL), Reg::R0, own));
        }
        if let Some(pair) = boxed {
            cursor.ops([Op::store(Size::B8, in_frame(pair + 8), reg)]);
            cursor.ops(point_to(pair));
        }
        reg
    }

    /// Writes the pads, which release `resources` and return `result`.
    pub fn write_pads(&self, cfg: &mut Cfg, resources: &[&Resource], result: i32) {
        let control = |word: Control| Address::new(Reg::R2, word.offset());
        cfg[self.cancel].insns.clear();
        let mut cursor = Builder::at(cfg, self.cancel);
        cursor.ops([
            address_of(Reg::R2, self.control, 0),
            Op::store(Size::B8, control(Control::CancelledLine), Reg::R1),
            Op::mov(Reg::R1, 1),
            Op::Atomic {
                op: AtomicOp::Add,
                size: Size::B8,
                at: control(Control::Cancellations),
                src: Reg::R1,
            },
            Op::store(Size::B8, control(Control::Cancelled), Reg::R3),
        ]);
        cursor.end(Terminator::Jump(self.stop));
        cursor.block = self.stop;
        if let Record::Borrowed(_) = self.record {
            let cancelled = self.field(&mut cursor, Reg::R1, CANCELLED);
            cursor.ops([Op::store(Size::B8, cancelled, 1)]);
        }
        cursor.end(Terminator::Jump(self.unwind));
        cursor.block = self.unwind;
        for resource in resources {
            let (word, done) =
                (self.field(&mut cursor, Reg::R2, word_offset(resource)), cursor.label_at_end());
            cursor.ops([Op::load(Size::B8, Reg::R1, word)]);
            cursor.branch(Reg::R1, Relation::Eq, 0, done);
            cursor.ops([Op::store(Size::B8, word, 0)]);
            cursor.ops(release(resource.release, resource.handle, resource.offset));
            cursor.end(Terminator::Jump(done));
            cursor.block = done;
        }
        cursor.ops([Op::mov(Reg::R0, result)]);
    }
}

fn word_offset(resource: &Resource) -> i16 {
    FIRST_RESOURCE + resource.word as i16 * 8
}

fn copy_fuel(to: Address, through: Reg, from: Address) -> [Op; 2] {
    [Op::load(Size::B4, through, from), Op::store(Size::B4, to, through)]
}

/// With the handle in `r1`. A second argument is always flags, or is filled in by the verifier.
fn release(callee: Callee, handle: Handle, offset: i64) -> impl Iterator<Item = Op> {
    let start = matches!(handle, Handle::Stack(_)).then(|| Op::mov(Reg::R1, Reg::R10));
    let step = (offset != 0).then(|| Op::alu64(AluOp::Add, Reg::R1, offset as i32));
    start
        .into_iter()
        .chain(step)
        .chain([Op::mov(Reg::R2, 0), Op::Call { callee, args: RegSet::arguments(2) }])
}
