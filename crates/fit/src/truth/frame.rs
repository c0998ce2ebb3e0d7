//! Which bytes of a frame are touched where, and which are read later. The frame may be of any size.

use ebpf_ir::dataflow::{Backward, Domain, Forward};
use ebpf_ir::{BlockId, Entity, Reg};

use super::effects::Usage;
use super::function::{DEEPEST, Truth};
use super::sum::{Meaning, Point};

/// A set of bytes, each named by its offset from `r10`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bytes(Vec<u8>);

impl Bytes {
    /// Adds the bytes from `start` up to `end`, or takes them out.
    pub fn set(&mut self, (start, end): (i16, i16), is_member: bool) {
        self.0.resize(self.0.len().max(usize::from(start.unsigned_abs()).div_ceil(8)), 0);
        for depth in (start..end).map(|offset| !offset as usize) {
            self.0[depth / 8] =
                self.0[depth / 8] & !(1 << (depth % 8)) | u8::from(is_member) << (depth % 8);
        }
    }

    /// Whether the byte at this offset is a member.
    pub fn contains(&self, offset: i16) -> bool {
        let depth = !offset as usize;
        self.0.get(depth / 8).is_some_and(|word| word >> (depth % 8) & 1 == 1)
    }

    /// The stack words that have a member, counted from the top.
    pub fn words(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.0.len()).filter(|&word| self.0[word] != 0)
    }

    /// The members of both.
    pub fn and(&self, other: &Bytes) -> Bytes {
        Bytes(self.0.iter().zip(&other.0).map(|(mine, theirs)| mine & theirs).collect())
    }
}

impl Domain for Bytes {
    fn join(&mut self, other: &Bytes) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }
}

/// One use of the frame.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// The instruction.
    pub point: Point,
    /// The register that points there, unless the pointer has escaped.
    pub reg: Option<Reg>,
    /// The offset of the first byte, and of the one after the last.
    pub bytes: (i16, i16),
    /// What happens to them.
    pub usage: Usage,
}

/// How a function uses its frame.
pub struct FrameUse {
    /// By block, and in order.
    accesses: Vec<Vec<Access>>,
    live: Backward<Bytes>,
    /// By block, what may have been written as it starts.
    written: Vec<Bytes>,
}

impl FrameUse {
    /// Looks through a function.
    pub fn new(truth: &Truth) -> FrameUse {
        let mut accesses = vec![Vec::new(); truth.cfg.block_bound()];
        truth.visit(|point, op, state| {
            let Some(op) = op else { return };
            let own: &mut Vec<Access> = &mut accesses[point.block.index()];
            let clip = |offset: i64| offset.clamp(-DEEPEST, 0) as i16;
            let anywhere = |usage: Usage| Access {
                point,
                reg: None,
                bytes: (clip(i64::MIN), 0),
                usage: if usage.writes() { Usage::Updated } else { usage },
            };
            // What a call does with a pointer that it finds is not among what it touches.
            if matches!(op, ebpf_ir::Op::Call { .. }) && truth.leaks(op, state) {
                own.push(anywhere(if truth.runs(op, state).is_some() {
                    Usage::Updated
                } else {
                    Usage::Read
                }));
            }
            for touch in truth.touches(op, state) {
                match touch.base {
                    Some(base) if *truth.atoms.meaning(base) == Meaning::Frame => {
                        own.push(Access {
                            point,
                            reg: Some(touch.reg),
                            bytes: (clip(touch.bytes.0), clip(touch.bytes.1)),
                            usage: touch.usage,
                        });
                    }
                    None if state.has_escaped => own.push(anywhere(touch.usage)),
                    _ => {}
                }
            }
        });
        let live = Backward::solve(&truth.cfg, &truth.order, |block, known: &Backward<Bytes>| {
            let mut live = known.after(&truth.cfg, block);
            accesses[block.index()]
                .chunk_by(|a, b| a.point == b.point)
                .rev()
                .for_each(|step| FrameUse::step_back(&mut live, step));
            live
        });
        let written =
            Forward::solve(&truth.cfg, &truth.order, Bytes::default(), |block, written| {
                FrameUse::step(written, &accesses[block.index()]);
            });
        FrameUse { accesses, live, written }
    }

    /// Adds what some accesses may write.
    pub fn step(written: &mut Bytes, accesses: &[Access]) {
        accesses.iter().filter(|it| it.usage.writes()).for_each(|it| written.set(it.bytes, true));
    }

    /// The bytes that may have been written before a point.
    pub fn written_before(&self, point: Point) -> Bytes {
        let (mut written, own) = (self.written[point.block.index()].clone(), self.of(point.block));
        FrameUse::step(&mut written, &own[..own.partition_point(|it| it.point < point)]);
        written
    }

    /// The bytes that may be read from a point on, before they are written.
    pub fn live_at(&self, truth: &Truth, point: Point) -> Bytes {
        let (mut live, own) = (self.live.after(&truth.cfg, point.block), self.of(point.block));
        let later =
            own[own.partition_point(|it| it.point < point)..].chunk_by(|a, b| a.point == b.point);
        later.rev().for_each(|step| FrameUse::step_back(&mut live, step));
        live
    }

    /// Turns what is live after the accesses of one instruction into what is live before.
    pub fn step_back(live: &mut Bytes, accesses: &[Access]) {
        accesses
            .iter()
            .filter(|it| it.usage == Usage::Replaced)
            .for_each(|it| live.set(it.bytes, false));
        accesses.iter().filter(|it| it.usage.reads()).for_each(|it| live.set(it.bytes, true));
    }

    /// The accesses of a block, in order.
    pub fn of(&self, block: BlockId) -> &[Access] {
        &self.accesses[block.index()]
    }

    /// All accesses.
    pub fn all(&self) -> impl Iterator<Item = &Access> {
        self.accesses.iter().flatten()
    }

    /// The bytes that may be read from the start of a block on, before they are written.
    pub fn live(&self, block: BlockId) -> &Bytes {
        &self.live[block]
    }
}
