//! Puts code into a function at the points that its [`Truth`] speaks of.

use std::collections::BTreeMap;

use ebpf_ir::dataflow::Forward;

use ebpf_ir::{
    Address, Block, BlockId, Callee, Cfg, Code, Entity, Insn, Op, Reg, Size, Terminator, kfuncs,
};

use crate::truth::{Atom, Location, Meaning, Passed, Point, Truth};

/// A function that is being edited. Points keep their meaning, whatever has been put in before them.
pub struct Edit<'a> {
    /// What is true of the function as it was.
    pub truth: &'a Truth<'a>,
    /// The function as it is now. Until it is finished, new stack words may lie at and above `r10`.
    pub cfg: Cfg,
    /// The blocks that start with the instruction of a point, other than those that always did.
    pieces: BTreeMap<Point, BlockId>,
    /// For each point that has code put in, a block that comes before all of that.
    landings: BTreeMap<Point, BlockId>,
    /// What runs before all else.
    prologue: Vec<Op>,
    room: i16,
    /// The stack words that are shared by all code that is put in.
    parking: Vec<Address>,
    stashes: BTreeMap<Atom, Address>,
    /// By block, whether the function may hold something there that it must release.
    may_hold: Vec<bool>,
    /// A way out for paths that the verifier walks and no run takes.
    dead_end: Option<BlockId>,
}

impl<'a> Edit<'a> {
    /// Begins with the function as it is.
    pub fn new(truth: &'a Truth<'a>) -> Edit<'a> {
        Edit {
            truth,
            cfg: Cfg::clone(&truth.cfg),
            pieces: BTreeMap::new(),
            landings: BTreeMap::new(),
            prologue: Vec::new(),
            room: 0,
            parking: Vec::new(),
            stashes: BTreeMap::new(),
            may_hold: may_hold(truth),
            dead_end: None,
        }
    }

    /// The block that holds a point now, and the index there.
    fn locate(&self, point: Point) -> (BlockId, usize) {
        let piece = self.pieces.range(Point::start(point.block)..=point).next_back();
        piece.map_or((point.block, point.index), |(start, &block)| {
            (block, point.index - start.index)
        })
    }

    /// The block that ends with what was the terminator of `block`.
    pub fn last(&self, block: BlockId) -> BlockId {
        self.locate(self.truth.end(block)).0
    }

    fn landing(&mut self, point: Point) -> BlockId {
        if !self.landings.contains_key(&point) {
            self.split(point);
            let (landing, _) = self.split(point);
            self.landings.insert(point, landing);
        }
        self.landings[&point]
    }

    /// An empty block just before a point, and the block that starts there.
    pub(crate) fn open(&mut self, point: Point) -> (BlockId, BlockId) {
        self.landing(point);
        self.split(point)
    }

    /// The block that ends just before a point, and the one that starts there.
    fn split(&mut self, point: Point) -> (BlockId, BlockId) {
        let (head, index) = self.locate(point);
        let rest = self.cfg.split_block(head, index);
        let position = self.cfg.layout.iter().rposition(|&block| block == head).unwrap_or(0);
        self.cfg.layout.insert(position + 1, rest);
        self.pieces.insert(point, rest);
        (head, rest)
    }

    /// Drops the instruction with which `rest` starts, which is that of `point`.
    pub(crate) fn drop_first(&mut self, point: Point, rest: BlockId) {
        self.cfg[rest].insns.remove(0);
        self.pieces.remove(&point);
        self.pieces.insert(point.next(), rest);
    }

    /// A new stack word. It lies below all others, or if that place is not known, above them.
    pub fn word(&mut self) -> Address {
        self.room += 8;
        Address::new(
            Reg::R10,
            self.truth.extent().depth.map_or(self.room - 8, |depth| -depth - self.room),
        )
    }

    /// One of the stack words that hold a register for a few instructions.
    pub(crate) fn parking(&mut self, index: usize) -> Address {
        while self.parking.len() <= index {
            let word = self.word();
            self.parking.push(word);
        }
        self.parking[index]
    }

    /// A stack word that holds the value of an atom from when it is made.
    pub(crate) fn stash(&mut self, atom: Atom) -> Option<Address> {
        if let Some(&known) = self.stashes.get(&atom) {
            return Some(known);
        }
        let argument = |wanted: Passed| {
            self.truth
                .arguments
                .iter()
                .position(|&it| it == wanted)
                .map(|index| Reg::ALL[index + 1])
        };
        let (reg, landing) = match *self.truth.atoms.meaning(atom) {
            Meaning::Context => (argument(Passed::Context)?, None),
            Meaning::Length => (
                argument(Passed::PacketEnd).filter(|_| {
                    !self.truth.cfg.insns().any(|insn| self.truth.moves_packet(&insn.op))
                })?,
                None,
            ),
            Meaning::Argument(reg) => (reg, None),
            Meaning::Made { at: None, location: Location::Reg(reg), .. } => (reg, None),
            Meaning::Memory(point) => (Reg::R0, Some(point.next())),
            Meaning::Made { at: Some(point), location: Location::Reg(reg), .. } => {
                (reg, Some(point.next()))
            }
            Meaning::Joined { block, location: location @ Location::Reg(reg), .. }
                if block.index() < self.truth.cfg.block_bound() =>
            {
                (self.truth.start(block)?.get(location)?.as_atom() == Some(atom))
                    .then_some((reg, Some(Point::start(block))))?
            }
            _ => return None,
        };
        let word = self.word();
        let store = Op::store(Size::B8, word, reg);
        match landing.map(|point| self.landing(point)) {
            Some(landing) => self.cfg[landing].insns.push(store.into()),
            None => self.prologue.push(store),
        }
        self.stashes.insert(atom, word);
        Some(word)
    }

    /// A block that leaves the function, for an edge at `point` that no run takes. There is none
    /// where the verifier would want something released first.
    pub fn dead_end(&mut self, point: Point) -> Option<BlockId> {
        if self.may_hold[point.block.index()] {
            return None;
        }
        if self.dead_end.is_none() {
            let exits = self.truth.cfg.blocks().filter(|it| it.1.terminator == Terminator::Exit);
            let usual = |(block, _)| {
                let state = self.truth.at(self.truth.end(block))?;
                i16::try_from(state.range(state.reg(Reg::R0)?).min).ok()
            };
            let result = Insn::new(
                Op::mov(Reg::R0, i32::from(exits.into_iter().find_map(usual).unwrap_or(0))),
                self.truth.line(point),
            );
            self.dead_end =
                Some(self.cfg.insert_block(None, Block::new(vec![result], Terminator::Exit)));
        }
        self.dead_end
    }

    /// Runs `work` with another dead end, which serves anywhere.
    pub(crate) fn with_dead_end<T>(
        &mut self,
        block: BlockId,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let nowhere = vec![false; self.may_hold.len()];
        let usual = (self.dead_end.replace(block), std::mem::replace(&mut self.may_hold, nowhere));
        let result = work(self);
        (self.dead_end, self.may_hold) = usual;
        result
    }

    /// The function's new code, unless its frame cannot be moved to make room.
    pub fn finish(mut self) -> Option<Code> {
        if !self.prologue.is_empty() {
            let line = self.truth.line(Point::start(self.truth.cfg.entry()));
            let insns = self.prologue.iter().map(|&op| Insn::new(op, line)).collect();
            let entry = self.cfg.add_block(Block::new(insns, Terminator::Jump(self.cfg.entry())));
            self.cfg.layout.insert(0, entry);
        }
        self.cfg.remove_unreachable();
        if self.room > 0 && self.truth.extent().depth.is_none() {
            self.cfg.move_frame(self.room).filter(|()| !self.truth.extent().may_overflow)?;
        }
        self.cfg.lower().ok()
    }
}

/// Whether an instruction takes something that must be released, and whether it releases something.
pub(crate) fn resource_use(truth: &Truth, op: &Op) -> (bool, bool) {
    let object = truth.surroundings().0;
    let direct = |callee: Callee| match callee {
        Callee::Extern(symbol) => {
            let name = object.symbol_name(symbol);
            (kfuncs::acquires(name).is_some(), kfuncs::releases(name).is_some())
        }
        _ => callee
            .helper()
            .map_or((false, false), |it| (it.acquires().is_some(), it.releases().is_some())),
    };
    match *op {
        Op::Call { callee: Callee::Function(function), .. } => {
            let slots = object
                .reachable_functions(function)
                .into_iter()
                .flat_map(|id| &object.functions[id].code.slots);
            let uses = slots.filter_map(|slot| {
                if let Op::Call { callee, .. } = Op::decode(&[*slot])? {
                    Some(direct(callee))
                } else {
                    None
                }
            });
            let (takes, releases) =
                uses.fold((false, false), |all, one| (all.0 | one.0, all.1 | one.1));
            (takes && !releases, releases && !takes)
        }
        Op::Call { callee, .. } => direct(callee),
        _ => (false, false),
    }
}

fn may_hold(truth: &Truth) -> Vec<bool> {
    let uses = Vec::from_iter((0..truth.cfg.block_bound()).map(|block| {
        Vec::from_iter(
            truth.cfg[BlockId::new(block)].insns.iter().map(|insn| resource_use(truth, &insn.op)),
        )
    }));
    let takers = uses.iter().flatten().filter(|it| it.0).count();
    // A function that only releases does so for its caller.
    let is_given = takers == 0 && uses.iter().flatten().any(|it| it.1);
    let starts = Forward::solve(&truth.cfg, &truth.order, is_given, |block, holds| {
        for &(takes, releases) in &uses[block.index()] {
            *holds = takes || *holds && !(releases && takers <= 1);
        }
    });
    starts.iter().zip(&uses).map(|(&holds, uses)| holds || uses.iter().any(|it| it.0)).collect()
}
