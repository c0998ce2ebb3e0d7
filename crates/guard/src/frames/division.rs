//! Decides which stack words of a frame stay when it moves, and whether it can be divided at all.
//!
//! Each mask has a bit for each stack word, from `r10` down.

use std::collections::{BTreeMap, BTreeSet};

use ebpf_ir::analysis::FRAME_BYTES;
use ebpf_ir::helpers::TAIL_CALL;
use ebpf_ir::{Callee, FuncId, Object, Op};

use crate::bodies::Body;
use crate::kinds::{FrameWords, Local, LocalUse, Locals, Point};
use crate::places::{Places, words_read, words_read_before};
use crate::variables::Variables;

const ENTANGLED: &str = "it has a variable that holds a kernel pointer or must lie on the stack, and that \
    cannot be told apart from the others; give that variable a function of its own, or pass its fields singly";
const LEAVES: &str = "it makes a tail call or a legacy packet load, and may use the frame afterwards; \
    move the variables into a __noinline function";

pub(super) struct Division {
    /// The stack words that are read from the stack.
    pub staying: u64,
    /// Those of them that are written to the heap too, as they may be part of a variable.
    pub mirrored: u64,
    /// The pointers that go on leading into the stack.
    pub pinned: BTreeSet<Local>,
    pub heap_bytes: u64,
    /// Whether the run ends with the function, so that nothing need be given back.
    pub is_outermost: bool,
}

pub(super) struct Divider<'a> {
    locals: &'a Locals,
    pinned: BTreeSet<Local>,
    /// By function, the stack words that hold what cannot lie in the heap.
    kernels: BTreeMap<FuncId, u64>,
}

/// All the stack words from the first to the last of some.
fn hull(words: u64) -> u64 {
    if words == 0 {
        0
    } else {
        u64::MAX >> words.leading_zeros() & u64::MAX << words.trailing_zeros()
    }
}

impl LocalUse {
    fn extent(&self) -> u64 {
        hull(self.formed | self.touched)
    }

    /// Whether more may be reached through it than was seen.
    fn may_stray(&self) -> bool {
        self.is_indexed || self.is_open || self.must_move
    }
}

impl<'a> Divider<'a> {
    pub fn new(object: &Object, variables: &Variables, locals: &'a Locals) -> Divider<'a> {
        let mut divider = Divider { locals, pinned: BTreeSet::new(), kernels: BTreeMap::new() };
        loop {
            let kernels = |words: &FrameWords| {
                let stuck =
                    words.variables.iter().filter(|it| !variables.is_movable(object, *it.0));
                let pinned = words.locals.iter().filter(|it| divider.pinned.contains(it.0));
                stuck.map(|it| it.1).chain(pinned.map(|it| it.1)).fold(words.kernels, |a, b| a | b)
            };
            divider.kernels =
                locals.words.iter().map(|(&id, words)| (id, kernels(words))).collect();
            let is_pinned = |(local, usage): &(&Local, &LocalUse)| {
                usage.must_stay
                    || !usage.peers.is_disjoint(&divider.pinned)
                    || usage.touched & (divider.kernels(local.0) | divider.extents(local.0)) != 0
            };
            let pinned = BTreeSet::from_iter(locals.uses.iter().filter(is_pinned).map(|it| *it.0));
            if pinned == std::mem::replace(&mut divider.pinned, pinned.clone()) {
                return divider;
            }
        }
    }

    fn kernels(&self, function: FuncId) -> u64 {
        self.kernels.get(&function).copied().unwrap_or(0)
    }

    fn uses(&self, function: FuncId, are_pinned: bool) -> impl Iterator<Item = &LocalUse> {
        let uses = self.locals.uses.iter().filter(move |(local, _)| {
            local.0 == function && self.pinned.contains(local) == are_pinned
        });
        uses.map(|it| it.1)
    }

    /// What the pinned pointers reach.
    fn extents(&self, function: FuncId) -> u64 {
        self.uses(function, true).fold(0, |all, usage| all | usage.extent())
    }

    /// `bounded` has the numbers whose bounds the verifier needs, and would lose in the heap.
    pub fn divide(
        &self,
        function: FuncId,
        body: &Body,
        bounded: u64,
        (is_recursive, is_program): (bool, bool),
    ) -> Result<Division, &'static str> {
        let (kernels, extents) = (self.kernels(function), self.extents(function));
        let moving = self.uses(function, false).fold(0, |all, it| all | it.formed | it.touched);
        let has_pointers = self.uses(function, false).next().is_some();
        // Compilers put variables above the words that they spill registers to.
        let variables = hull(moving | extents | 1);
        let (named, unread) = named_words(body);
        let numbers = self.locals.words.get(&function).map_or(0, |words| words.numbers);
        let may_be_element = kernels & !extents & (unread | variables & numbers);
        let strays = || self.uses(function, false).filter(|it| it.may_stray());
        let may_overlap = |pinned: &LocalUse| {
            let extent = pinned.extent();
            let (highest, lowest) = (extent & extent.wrapping_neg(), extent & !(extent >> 1));
            let meets = |it: &LocalUse| {
                let edge = if it.extent() > extent { lowest } else { highest };
                edge & !kernels != 0 && (it.extent() > extent || it.is_indexed || it.must_move)
            };
            is_recursive || pinned.may_stray() || strays().any(meets)
        };
        if self.uses(function, true).any(may_overlap)
            || may_be_element != 0 && strays().next().is_some()
        {
            return Err(ENTANGLED);
        }
        let mirrored = bounded & !variables & !unread & !kernels;
        let staying =
            if is_recursive && !has_pointers { u64::MAX } else { extents | kernels | mirrored };
        let heap_bytes = match strays().next() {
            // A pointer may lead below every address that was seen.
            Some(_) => FRAME_BYTES.into(),
            None => u64::from(u64::BITS - (moving | named & !staying).leading_zeros()) * 8,
        };
        let is_used = |point: Point, op: &Op| {
            let word = op.access().map_or(0, |(at, _)| Places::stack_word(at).words());
            word & (!staying | mirrored) != 0 || self.locals.may_use.contains(&(function, point))
        };
        let mut ways_out = points(body).filter(|it| may_leave(it.1));
        if ways_out
            .any(|(point, _)| is_recursive || is_program && is_followed_by(body, point, is_used))
        {
            return Err(LEAVES);
        }
        Ok(Division {
            is_outermost: is_program,
            staying,
            mirrored: if strays().next().is_some() { mirrored } else { 0 },
            pinned: self.pinned.iter().copied().filter(|local| local.0 == function).collect(),
            heap_bytes: heap_bytes.next_multiple_of(16),
        })
    }
}

/// Whether `op` may end the function without an exit, where its frame would be given back.
pub(crate) fn may_leave(op: &Op) -> bool {
    matches!(op, Op::PacketLoad { .. } | Op::Call { callee: Callee::Helper(TAIL_CALL), .. })
}

fn points(body: &Body) -> impl Iterator<Item = (Point, &Op)> {
    let blocks = body.cfg.blocks();
    blocks.flat_map(|(id, block)| {
        block.insns.iter().zip(0..).map(move |(insn, at)| ((id, at), &insn.op))
    })
}

/// Whether `test` holds for an instruction that may run after the one at `start`.
fn is_followed_by(body: &Body, start: Point, test: impl Fn(Point, &Op) -> bool) -> bool {
    let (mut later, mut pending) = (BTreeSet::new(), vec![start.0]);
    while let Some(block) = pending.pop() {
        pending.extend(body.cfg[block].terminator.successors().filter(|&next| later.insert(next)));
    }
    let is_later = |point: Point| later.contains(&point.0) || point.0 == start.0 && point > start;
    points(body).any(|(point, op)| is_later(point) && test(point, op))
}

/// The stack words that are accessed by name, and those of them with a store that only a pointer can be meant to read.
fn named_words(Body { cfg, order, .. }: &Body) -> (u64, u64) {
    let (read, mut named, mut unread) = (words_read(cfg, order), Places::EMPTY, Places::EMPTY);
    for (id, block) in cfg.blocks() {
        block.insns.iter().rfold(read.after(cfg, id), |read, insn| {
            let word = insn.op.access().map_or(Places::EMPTY, |(at, _)| Places::stack_word(at));
            named |= word;
            unread |= if let Op::Store { .. } = insn.op { word - read } else { Places::EMPTY };
            words_read_before(read, &insn.op)
        });
    }
    (named.words(), unread.words())
}
