//! Divides a frame into objects that can move, each on its own.
//!
//! Bytes belong together if one pointer reaches them, or one access, or two pointers that are
//! compared. An object moves by changing the accesses through `r10` and the pointers formed from it.

use std::collections::BTreeMap;

use ebpf_ir::{AluOp, Entity, Op, Operand, Reg, Width};

use crate::truth::{FrameUse, Location, Meaning, Point, State, Truth};

pub(super) struct Objects {
    pub frame: FrameUse,
    /// Each object's stack words, counted from the top, in order.
    pub words: Vec<Vec<usize>>,
    /// The object of each instruction that names `r10`. A pointer that reaches nothing has none.
    pub users: BTreeMap<Point, Option<usize>>,
    /// Whether a pointer into the frame is lost from sight, so that more may be reached than is known.
    pub has_escapes: bool,
    /// The instructions that form the pointers which are.
    pub escaping: Vec<Point>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    /// A byte of the frame, or a stack word, counted from the top.
    Grain(usize),
    /// An instruction that names `r10`.
    User(Point),
    /// Any pointer that is lost from sight.
    Escaped,
    /// The pointer in a location, as a block starts.
    Held(usize, Location),
}

#[derive(Default)]
struct Groups(BTreeMap<Node, Node>);

impl Groups {
    fn root(&mut self, node: Node) -> Node {
        let mut root = node;
        while let Some(&parent) = self.0.get(&root) {
            root = parent;
        }
        self.0.extend((root != node).then_some((node, root)));
        root
    }

    fn unite(&mut self, one: Node, other: Node) {
        let (one, other) = (self.root(one), self.root(other));
        self.0.extend((one != other).then_some((one.max(other), one.min(other))));
    }
}

impl Objects {
    /// No `grain` of bytes is divided between objects.
    pub fn new(truth: &Truth, grain: usize) -> Option<Objects> {
        let frame = FrameUse::new(truth);
        let is_frozen = truth.cfg.insns().any(|insn| insn.frozen);
        let has_escapes = (!is_frozen && !truth.extent().may_overflow)
            .then(|| truth.has_escapes() || frame.all().any(|access| access.reg.is_none()))?;
        let (mut groups, mut held, mut is_clear) = (Groups::default(), BTreeMap::new(), true);
        let own = truth.atoms.get(Meaning::Frame);
        let pointers = |state: &State| {
            Vec::from_iter(
                state
                    .values()
                    .filter(|it| it.1.factor(own) != 0 && it.0 != Location::Reg(Reg::R10))
                    .map(|it| it.0),
            )
        };
        truth.visit(|point, op, state| {
            if point.index == 0 {
                held = pointers(state)
                    .into_iter()
                    .map(|it| (it, Node::Held(point.block.index(), it)))
                    .collect();
            }
            let present = pointers(state);
            held.retain(|location, _| present.contains(location));
            is_clear &= held.len() == present.len();
            let node = |reg| {
                if reg == Reg::R10 {
                    Some(Node::User(point))
                } else {
                    held.get(&Location::Reg(reg)).copied()
                }
            };
            let Some(op) = op else {
                let terminator = truth.cfg[point.block].terminator;
                is_clear &= !terminator.uses().contains(Reg::R10);
                terminator.uses().iter().filter_map(node).reduce(|one, other| {
                    groups.unite(one, other);
                    one
                });
                for (to, (&location, &node)) in
                    terminator.successors().flat_map(|to| held.iter().map(move |it| (to, it)))
                {
                    let is_live = match location {
                        Location::Reg(reg) => truth.live(Point::start(to)).contains(reg),
                        Location::Stack(offset, _) => frame.live(to).contains(offset),
                    };
                    let is_lost = has_escapes
                        && is_live
                        && truth.start(to).is_some_and(|it| !pointers(it).contains(&location));
                    groups.unite(
                        node,
                        if is_lost { Node::Escaped } else { Node::Held(to.index(), location) },
                    );
                }
                return;
            };
            for access in
                frame.of(point.block).iter().filter(|it| it.point == point && it.reg.is_some())
            {
                let Some(pointer) = access.reg.and_then(node) else { return is_clear = false };
                (access.bytes.0..access.bytes.1).for_each(|offset| {
                    groups.unite(pointer, Node::Grain(!offset as usize / grain))
                });
            }
            let is_lost =
                has_escapes
                    && match *op {
                        Op::Call { .. } => truth.leaks(op, state),
                        Op::Load { .. } => false,
                        // What is spilled may be found by a callee.
                        Op::Store { .. } | Op::Atomic { .. } => true,
                        _ => truth.at(point.next()).zip(op.pure_result()).is_some_and(
                            |(after, dst)| !pointers(&after).contains(&Location::Reg(dst)),
                        ),
                    };
            let base = op.access().map(|it| it.0.base).filter(
                |&base| !matches!(*op, Op::Store { src: Operand::Reg(src), .. } if src == base),
            );
            (op.uses() - base)
                .iter()
                .filter_map(node)
                .filter(|_| is_lost)
                .for_each(|node| groups.unite(node, Node::Escaped));
            let place = |at| Some(Location::Stack(state.frame_offset(at)?, ebpf_ir::Size::B8));
            let (result, source) = match *op {
                Op::Load { dst, from, .. } => {
                    (Some(Location::Reg(dst)), place(from).and_then(|it| held.get(&it).copied()))
                }
                Op::Store { to, src, .. } => {
                    is_clear &= src != Operand::Reg(Reg::R10);
                    (place(to), src.reg().and_then(node))
                }
                Op::Alu { dst, op: kind, width, src } => {
                    is_clear &= src != Operand::Reg(Reg::R10)
                        || matches!((kind, width), (AluOp::Mov | AluOp::Add, Width::W64));
                    let sources = Vec::from_iter(op.uses().iter().filter_map(node));
                    sources.windows(2).for_each(|pair| groups.unite(pair[0], pair[1]));
                    (Some(Location::Reg(dst)), sources.first().copied())
                }
                // A callee may compare the pointers that it is given.
                Op::Call { callee: ebpf_ir::Callee::Function(_), args } => {
                    Vec::from_iter(args.iter().filter_map(node))
                        .windows(2)
                        .for_each(|pair| groups.unite(pair[0], pair[1]));
                    (None, None)
                }
                _ => (None, None),
            };
            held.extend(result.zip(source));
        });
        let (mut words, mut numbers) = (Vec::<Vec<usize>>::new(), BTreeMap::new());
        let mut touched = Vec::from_iter(
            frame
                .all()
                .filter(|it| it.reg.is_some())
                .flat_map(|it| it.bytes.0..it.bytes.1)
                .map(|offset| !offset as usize / grain),
        );
        touched.sort_unstable();
        touched.dedup();
        for position in touched {
            let number = *numbers.entry(groups.root(Node::Grain(position))).or_insert(words.len());
            words.resize(words.len().max(number + 1), Vec::new());
            words[number].push(position * grain / 8);
            words[number].dedup();
        }
        let mut users = BTreeMap::new();
        for (block, own) in truth.cfg.blocks() {
            for (index, _) in
                own.insns.iter().enumerate().filter(|it| it.1.op.uses().contains(Reg::R10))
            {
                let point = Point { block, index };
                users.insert(point, numbers.get(&groups.root(Node::User(point))).copied());
            }
        }
        let escaped = groups.root(Node::Escaped);
        let is_formation = |point: Point| truth.op(point).is_some_and(|op| op.access().is_none());
        let escaping = users
            .keys()
            .copied()
            .filter(|&it| is_formation(it) && groups.root(Node::User(it)) == escaped)
            .collect();
        is_clear.then_some(Objects { frame, words, users, has_escapes, escaping })
    }
}
