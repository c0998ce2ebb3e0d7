//! Has a loop verified once, by making its body a callback of `bpf_loop`.
//!
//! The callback works on its caller's frame, where the loop's registers wait between rounds too. The
//! loop keeps its own tests, and ends by naming one of its exits in a stack word. `bpf_loop` is told the
//! most rounds that there can be, so it never ends the loop itself.
//!
//! Before Linux 6.7 a callback is verified for one round, and branches that this round does not take
//! are removed as dead. So all that the loop changes and reads again is hidden before the first, by
//! a zero that an atomic add has made unknown.

use ebpf_ir::analysis::STACK_BYTES;
use ebpf_ir::dataflow::LiveRegisters;
use ebpf_ir::helpers;
use ebpf_ir::series::Ability;
use ebpf_ir::{
    Address, AluOp, AtomicOp, Block, BlockId, Builder, Callee, FuncId, Insn, Loop, Op, Order, Reg,
    RegSet, Relation, Size, Terminator, Wide,
};

use super::loops::{carried, exits, hot};
use super::outline::{can_move, outline};
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::restate::{Detail, Proven, hide, is_statable, restate};
use crate::truth::{Bytes, FrameUse, Location, Meaning, Point, Range, State, Sum, Truth, Usage};

/// `bpf_loop` refuses more.
pub(crate) const MAX_ROUNDS: u64 = 1 << 23;
const DYNPTR_BYTES: i16 = 16;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    if helpers::Helper::first_kernel(helpers::LOOP) > Some(case.settings.target.kernel) {
        return Vec::new();
    }
    hot(case)
        .into_iter()
        .filter_map(|(truth, own)| Conversion::new(case, truth, own)?.finish(case))
        .collect()
}

struct Conversion<'a> {
    truth: &'a Truth<'a>,
    own: &'a Loop,
    state: &'a State,
    frame: FrameUse,
    edit: Edit<'a>,
    carried: Vec<Location>,
    /// The bytes of the frame that the loop may write.
    written: Bytes,
    /// The registers that it writes.
    changed: RegSet,
    /// Where registers wait, by their numbers.
    homes: [Option<Address>; Reg::COUNT],
    /// Holds the number of the exit, from 1, once the loop has ended.
    exit_word: Address,
    /// Whether some kernel that it must load on verifies one round only.
    is_walked_once: bool,
}

impl<'a> Conversion<'a> {
    fn new(case: &Case, truth: &'a Truth<'a>, own: &'a Loop) -> Option<Conversion<'a>> {
        let (state, frame) = (truth.start(own.header)?, FrameUse::new(truth));
        truth.rounds(own.header).filter(|&rounds| rounds <= MAX_ROUNDS)?;
        let (carried, mut written) = (carried(truth, &frame, own.header), Bytes::default());
        let is_walked_once = !case.settings.target.has(Ability::IteratedCallbacks);
        for access in
            own.blocks.iter().flat_map(|&block| frame.of(block)).filter(|it| it.usage.writes())
        {
            match access.usage {
                // A dynptr is the verifier's own, and stays what it is.
                Usage::Lent if access.bytes.1 - access.bytes.0 == DYNPTR_BYTES => {}
                usage
                    if usage != Usage::Lent
                        && access.reg.is_some()
                        && -access.bytes.0 <= STACK_BYTES as i16 =>
                {
                    written.set(access.bytes, true)
                }
                _ => (!is_walked_once).then_some(())?,
            }
        }
        for value in carried.iter().filter_map(|&location| state.get(location)) {
            let is_local =
                state.pointer(value).is_some_and(|it| *state.atoms.meaning(it.0) == Meaning::Frame);
            (!is_local).then_some(())?;
        }
        can_move(truth, own, &frame, is_walked_once).then_some(())?;
        let (mut edit, changed) = (
            Edit::new(truth),
            own.ops(&truth.cfg).fold(RegSet::EMPTY, |regs, op| regs | op.defs()),
        );
        let exit_word = edit.word();
        Some(Conversion {
            truth,
            own,
            state,
            frame,
            edit,
            carried,
            written,
            changed,
            homes: [None; Reg::COUNT],
            exit_word,
            is_walked_once,
        })
    }

    fn home(&mut self, reg: Reg) -> Address {
        *self.homes[reg.index()].get_or_insert_with(|| self.edit.word())
    }

    fn spills(&mut self, regs: RegSet) -> Vec<Op> {
        regs.iter().map(|reg| Op::store(Size::B8, self.home(reg), reg)).collect()
    }

    /// Brings registers back. One that points to a known place in the frame is formed again.
    fn fills(&mut self, regs: RegSet, state: &State) -> Vec<Op> {
        let fill = |reg| match state.frame_offset(Address::new(reg, 0)) {
            Some(offset) => {
                vec![Op::mov(reg, Reg::R10), Op::alu64(AluOp::Add, reg, i32::from(offset))]
            }
            None => vec![Op::load(Size::B8, reg, self.home(reg))],
        };
        regs.iter().flat_map(fill).collect()
    }

    /// Those of `regs` that must be spilled to be brought back.
    fn stored(regs: RegSet, state: &State) -> RegSet {
        regs.iter()
            .filter(|&reg| {
                state.reg(reg).is_some() && state.frame_offset(Address::new(reg, 0)).is_none()
            })
            .collect()
    }

    fn block(&mut self, ops: Vec<Op>, terminator: Terminator) -> BlockId {
        let line = self.truth.line(Point::start(self.own.header));
        self.edit.cfg.insert_block(
            None,
            Block::new(ops.into_iter().map(|op| Insn::new(op, line)).collect(), terminator),
        )
    }

    fn finish(mut self, case: &Case) -> Option<Attempt> {
        let (truth, header, state) = (self.truth, self.own.header, self.state);
        let start = Point::start(header);
        let stop = self.block(vec![Op::mov(Reg::R0, 1)], Terminator::Exit);
        let carried = self.carried.clone();
        let restating = self.edit.with_dead_end(stop, |edit| {
            edit.insert(start, |writer| {
                carried.iter().try_for_each(|&location| {
                    let value = state.get(location)?;
                    writer.in_register(location, |writer, reg| match moving_offset(state, value) {
                        Some(_) => writer.form_again(reg, value, Detail::Bounds, false),
                        _ => {
                            writer.code(|code| {
                                restate(
                                    code,
                                    reg,
                                    Proven::of(&[(state, value)]),
                                    Detail::Bounds,
                                    Some(stop),
                                )
                            });
                            Some(())
                        }
                    })
                })
            })
        })?;
        let carried_regs = RegSet::from_iter(
            carried
                .iter()
                .filter_map(|it| if let Location::Reg(reg) = it { Some(*reg) } else { None }),
        );
        let again = [self.spills(carried_regs), vec![Op::mov(Reg::R0, 0)]].concat();
        let (latch_ops, again) = (again.len(), self.block(again, Terminator::Exit));
        let ways = exits(truth, self.own)
            .into_iter()
            .zip(1..)
            .map(|(to, number)| self.way_out(to, number));
        let ways = ways.collect::<Option<Vec<_>>>()?;
        for &block in &self.own.blocks {
            let last = self.edit.last(block);
            let way = |to| ways.iter().find(|way| way.to == to).map(|way| way.leaving);
            self.edit.cfg[last]
                .terminator
                .retarget(|to| if to == header { again } else { way(to).unwrap_or(to) });
        }

        let mut body = self.edit.cfg.clone();
        body.layout.retain(|&block| block != header);
        body.layout.insert(0, header);
        body.remove_unreachable();
        let read = (LiveRegisters::new(&body, &Order::new(&body))[header] - Reg::R10)
            .iter()
            .filter(|&reg| state.reg(reg).is_some())
            .collect();
        let fills = self.fills(read, state);
        let added = restating + latch_ops + fills.len() + 3;
        let code = outline(body, fills, self.exit_word, stop, truth.line(start))?.lower().ok()?;
        let mut attempt = case.attempt.clone();
        let name = attempt.fresh_name(&format!("{}_loop", attempt.object.function_name(truth.id)));
        let callback = attempt.add_callback(&name, code);

        let waiting = read | (truth.live(start) & RegSet::CALLER_SAVED);
        self.call(callback, Conversion::stored(waiting, state), &ways)?;
        let what = format!(
            "a loop of at most {} rounds is verified once, as the callback `{name}` of `bpf_loop`",
            truth.rounds(header)?
        );
        attempt
            .apply(self.edit, [Step::new(truth.line(start), what, Cost::CallEachRound(added))])?;
        Some(attempt)
    }

    fn way_out(&mut self, to: BlockId, number: i32) -> Option<Way> {
        let (truth, own) = (self.truth, self.own);
        let states = Vec::from_iter(
            truth.edges_to(to).filter(|edge| own.contains(edge.0)).map(|edge| edge.1),
        );
        let live = truth.live(Point::start(to)) - Reg::R10;
        let is_set =
            |&reg: &Reg| states.iter().any(|state| state.reg(reg).is_some()) || states.is_empty();
        let results = RegSet::from_iter((live & self.changed).iter().filter(is_set));
        // The kernel does not let a callback store a pointer to the stack in its caller's frame.
        let is_local = |state: &&State, reg| {
            state
                .reg(reg)
                .and_then(|it| state.pointer(it))
                .is_some_and(|it| *state.atoms.meaning(it.0) == Meaning::Frame)
        };
        let place = |reg| {
            states.first()?.frame_offset(Address::new(reg, 0)).filter(|&it| {
                states.iter().all(|state| state.frame_offset(Address::new(reg, 0)) == Some(it))
            })
        };
        let formed = RegSet::from_iter(results.iter().filter(|&reg| place(reg).is_some()));
        (results - formed)
            .iter()
            .all(|reg| !states.iter().any(|state| is_local(state, reg)))
            .then_some(())?;
        let ending = [
            Op::mov(Reg::R0, number),
            Op::store(Size::B8, self.exit_word, Reg::R0),
            Op::mov(Reg::R0, 1),
        ];
        let leaving = [&self.spills(results - formed)[..], &ending].concat();

        let waiting = RegSet::from_iter(
            ((live & RegSet::CALLER_SAVED) - self.changed)
                .iter()
                .filter(|&reg| self.state.reg(reg).is_some()),
        );
        let mut fills = self.fills(waiting, self.state);
        fills.extend(states.first().map(|state| self.fills(formed, state)).unwrap_or_default());
        fills.extend((results - formed).iter().map(|reg| Op::load(Size::B8, reg, self.home(reg))));
        // Newer verifiers forget the numbers that a round has changed.
        let range = |location| {
            let values = states.iter().map(|&state| {
                Some((state, state.get(location).filter(|it| state.atoms.is_number(it))?))
            });
            Some((location, Proven::of(&values.collect::<Option<Vec<_>>>()?)))
                .filter(|it| is_statable(it.1.range))
        };
        let is_result = |&location: &Location| match location {
            Location::Reg(reg) => results.contains(reg),
            Location::Stack(offset, _) => {
                self.written.contains(offset) && self.frame.live(to).contains(offset)
            }
        };
        let locations = states.first().into_iter().flat_map(|state| state.values().map(|it| it.0));
        let ranges = locations.filter(is_result).filter_map(range).collect();
        Some(Way { to, leaving: self.block(leaving, Terminator::Exit), fills, ranges })
    }

    /// The places whose values must be unknown to the verifier as the first round starts.
    fn unsettled(&mut self) -> Vec<(Address, Size)> {
        let mut bytes = self.written.and(self.frame.live(self.own.header));
        let mut places = Vec::new();
        for (location, value) in self.state.values() {
            // What may be a pointer is hidden only if it must be. The walk then shows whether it was one.
            let is_plain = self.state.atoms.is_number(value)
                || self.is_walked_once && moving_offset(self.state, value).is_none();
            let is_hidden = self.carried.contains(&location) && is_plain;
            match location {
                Location::Reg(reg) if is_hidden => places.push((self.home(reg), Size::B8)),
                Location::Reg(_) => {}
                Location::Stack(offset, size) => {
                    bytes.set((offset, offset + size.bytes() as i16), false);
                    places.extend(is_hidden.then_some((Address::new(Reg::R10, offset), size)));
                }
            }
        }
        let mut offset = bytes.words().last().map_or(0, |word| -8 - 8 * word as i16);
        while offset < 0 {
            let fits = |size: &Size| {
                offset % size.bytes() as i16 == 0
                    && (offset..offset + size.bytes() as i16).all(|it| bytes.contains(it))
            };
            let size = Size::ALL.into_iter().rev().find(fits);
            places.extend(size.map(|size| (Address::new(Reg::R10, offset), size)));
            offset += size.map_or(1, |size| size.bytes() as i16);
        }
        places
    }

    /// Puts the call of `bpf_loop` where the loop began.
    fn call(&mut self, callback: FuncId, waiting: RegSet, ways: &[Way]) -> Option<()> {
        let (header, word) = (self.own.header, self.exit_word);
        // Without `CAP_PERFMON`, the verifier also follows each exit from where another was named.
        let unwritten = Vec::from_iter(
            (RegSet::WRITABLE - waiting).iter().filter_map(|reg| self.homes[reg.index()]),
        );
        let (spills, unsettled) = (self.spills(waiting), self.unsettled());
        let (rounds, dead_end) =
            (self.truth.rounds(header)? as i32, self.edit.dead_end(Point::start(header)));
        let mut code = Builder::at(&mut self.edit.cfg, header);
        code.line = self.truth.line(Point::start(header));
        code.current().insns.clear();
        code.ops(spills);
        code.ops([Op::mov(Reg::R4, 0)]);
        code.ops(
            unwritten.into_iter().chain([word]).map(|word| Op::store(Size::B8, word, Reg::R4)),
        );
        if !unsettled.is_empty() {
            code.ops([
                Op::Atomic { op: AtomicOp::Add, size: Size::B8, at: word, src: Reg::R4 },
                Op::load(Size::B8, Reg::R2, word),
                Op::store(Size::B8, word, Reg::R4),
            ]);
            for (at, size) in unsettled {
                code.ops([Op::load(size, Reg::R1, at)]);
                code.ops(hide(Reg::R1).into_iter().filter(|_| size == Size::B8));
                code.ops([Op::alu64(AluOp::Xor, Reg::R1, Reg::R2), Op::store(size, at, Reg::R1)]);
            }
        }
        code.ops([
            Op::mov(Reg::R1, rounds),
            Op::Wide { dst: Reg::R2, value: Wide::Function(callback) },
            Op::mov(Reg::R3, Reg::R10),
        ]);
        code.ops([Op::call(Callee::Helper(helpers::LOOP)), Op::load(Size::B8, Reg::R0, word)]);
        for (way, number) in ways.iter().zip(1..) {
            // The verifier also sees the loop end with no exit named. Without a dead end, that goes the last way.
            let other = if number < ways.len() as i32 { Some(code.label()) } else { dead_end };
            other.into_iter().for_each(|other| code.branch(Reg::R0, Relation::Ne, number, other));
            for &(location, range) in &way.ranges {
                if let Location::Stack(offset, size) = location {
                    code.ops([Op::load(size, Reg::R1, Address::new(Reg::R10, offset))]);
                    restate(&mut code, Reg::R1, range, Detail::Bounds, None);
                    code.ops([Op::store(size, Address::new(Reg::R10, offset), Reg::R1)]);
                }
            }
            code.ops(way.fills.iter().copied());
            for &(location, range) in &way.ranges {
                if let Location::Reg(reg) = location {
                    restate(&mut code, reg, range, Detail::Bounds, None);
                }
            }
            code.end(Terminator::Jump(way.to));
            other
                .filter(|_| number < ways.len() as i32)
                .into_iter()
                .for_each(|other| code.begin(other));
        }
        (!ways.is_empty()).then_some(())
    }
}

/// The offset of a pointer that a loop moves within one piece of memory.
fn moving_offset(state: &State, value: &Sum) -> Option<Range> {
    let (_, offset) = state.atoms.split_any(value).filter(|it| it.1.as_constant().is_none())?;
    Some(state.range(&offset)).filter(|&it| is_statable(it))
}

/// One exit of the loop.
struct Way {
    to: BlockId,
    /// The callback's block that ends the loop this way.
    leaving: BlockId,
    /// What the caller does then.
    fills: Vec<Op>,
    ranges: Vec<(Location, Proven)>,
}
