//! Walks both versions in step, from one pair of matching branches or loop heads to the next.

use std::collections::BTreeMap;
use std::io;

use rustc_hash::FxHashMap;

use super::detours::cut_short;
use super::execute::Stop;
use super::loops::Invariant;
use super::pair::{Claim, Ledger, Pair};
use super::query::{DEPTHS, prove};
use super::side::World;
use super::terms::Bit;
use crate::function::Function;
use crate::helpers::{MAP_LOOKUP, MAP_UPDATE};
use crate::isa::Op;
use crate::shape::{Shape, successors};
use crate::smt::{Solver, Verdict};

/// Far more than a counter needs to show that all of its 64 bits change.
const MAX_WALKS: usize = 200;
/// A question that z3 gives up on costs as much as this many others.
const HARD_QUESTION: usize = 400;
/// Stops a side that goes round a loop which the other does not have.
const MAX_LONE_MOVES: usize = 1000;

/// How the two sides go on from a point where they meet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Meeting {
    LoopHead,
    /// Both branch, and take their branches together or else oppositely.
    Both {
        opposite: bool,
    },
    /// One side alone branches.
    One(usize),
    MayGoto,
}

/// Points are visited in this order: by the ranks of their instructions.
type Point = ([usize; 2], Meeting);

struct Visited {
    /// The index of the last point that every way here passes.
    dominator: usize,
    /// For a loop head, the state of any round.
    state: Option<Pair>,
}

pub struct Walk<'a> {
    pub world: World<'a>,
    solver: &'a mut Solver,
    last_question: usize,
    functions: [&'a Function; 2],
    shapes: [Shape; 2],
    /// By path and claim, the depth that has been tried and its result.
    answers: FxHashMap<(Bit, Bit), (u32, Option<Verdict>)>,
    invariants: FxHashMap<Point, Invariant>,
    round: Round,
}

#[derive(Default)]
struct Round {
    ledger: Ledger,
    /// Merged states, with their dominators.
    waiting: BTreeMap<Point, (Pair, usize)>,
    indices: FxHashMap<Point, usize>,
    visited: Vec<Visited>,
    weakened: bool,
}

impl<'a> Walk<'a> {
    pub fn new(
        world: World<'a>,
        solver: &'a mut Solver,
        functions: [&'a Function; 2],
        questions: usize,
    ) -> Option<Self> {
        Some(Self {
            world,
            last_question: solver.questions + questions,
            solver,
            functions,
            shapes: [Shape::of(&functions[0].code)?, Shape::of(&functions[1].code)?],
            answers: FxHashMap::default(),
            invariants: FxHashMap::default(),
            round: Round::default(),
        })
    }

    fn attempt(&mut self, path: Bit, claim: Bit, depth: u32) -> io::Result<Option<Verdict>> {
        let (tried, verdict) = self.answers.entry((path, claim)).or_default();
        if verdict.is_none() && *tried < depth && self.solver.questions < self.last_question {
            (*tried, *verdict) =
                (depth, prove(self.solver, &self.world.terms, path, claim, depth)?);
            if *verdict == Some(Verdict::Undecided) {
                self.last_question = self.last_question.saturating_sub(HARD_QUESTION);
            }
        }
        Ok(*verdict)
    }

    pub fn prove(&mut self, path: Bit, claim: Bit) -> io::Result<Verdict> {
        let verdict =
            DEPTHS.into_iter().find_map(|depth| self.attempt(path, claim, depth).transpose());
        verdict.unwrap_or(Ok(Verdict::Undecided))
    }

    /// The index of a claim that holds. All get a cheap attempt before any gets a dear one.
    fn prove_any(&mut self, path: Bit, claims: &[Bit]) -> io::Result<Option<usize>> {
        // Most of these claims are false, and the last depth is where that takes long to learn.
        for &depth in &DEPTHS[..3] {
            for (index, &claim) in claims.iter().enumerate() {
                if self.attempt(path, claim, depth)? == Some(Verdict::Proved) {
                    return Ok(Some(index));
                }
            }
        }
        Ok(None)
    }

    /// The claims that together make the versions equivalent.
    pub fn claims(&mut self, entry: &Pair) -> io::Result<Vec<Claim>> {
        for _ in 0..MAX_WALKS {
            self.round = Round::default();
            self.round.visited.push(Visited { dominator: 0, state: None });
            self.advance(entry.clone(), [false; 2], 0)?;
            while let Some((point, (pair, dominator))) = self.round.waiting.pop_first() {
                if self.solver.is_late() {
                    return Ok(Self::unknown(entry, "it in time"));
                }
                self.visit(point, pair, dominator)?;
            }
            if !self.round.weakened {
                return Ok(std::mem::take(&mut self.round.ledger.claims));
            }
        }
        Ok(Self::unknown(entry, "what a loop keeps"))
    }

    fn unknown(entry: &Pair, subject: &'static str) -> Vec<Claim> {
        let mut ledger = Ledger::default();
        entry.claim(&mut ledger, Bit::ZERO, subject, false);
        ledger.claims
    }

    /// Moves the second side past what it has only because a call was replaced.
    fn pass_replacement(&mut self, pair: &mut Pair, stops: [Stop; 2]) -> Option<()> {
        self.world.helpers_of?;
        let (at, side) = (pair.at(), &mut pair.sides[1]);
        let test = |side: usize| match self.functions[side].code[at[side]] {
            Op::Branch { cond, left, right, .. } => Some((cond, left, right)),
            _ => None,
        };
        match stops {
            [Stop::Event(Op::Helper(MAP_UPDATE)), Stop::Event(Op::Helper(MAP_LOOKUP))] => {
                side.return_from_call(side.element(&mut self.world)?.0);
                side.at += 1;
            }
            [Stop::Branch(a, _), Stop::Branch(b, _)] if a == b && test(0) == test(1) => {
                return None;
            }
            [_, Stop::Branch(..)] => {
                let code = (self.functions[1], &self.shapes[1]);
                *side = cut_short(
                    &mut self.world,
                    &mut self.round.ledger,
                    code,
                    side,
                    (pair.path, at),
                )?;
            }
            _ => return None,
        }
        Some(())
    }

    fn run(&mut self, pair: &mut Pair, side: usize, leaving: bool) -> Stop {
        self.world.names.is_second = side == 1;
        pair.sides[side].run(
            &mut self.world,
            self.functions[side],
            &|at| self.shapes[side].heads[at],
            leaving,
        )
    }

    /// Runs both sides on to where they next meet. `leaving` tells which have passed a loop head.
    fn advance(&mut self, mut pair: Pair, mut leaving: [bool; 2], from: usize) -> io::Result<()> {
        let mut lone_moves = 0;
        let meeting = loop {
            let stops = [0, 1].map(|side| self.run(&mut pair, side, leaving[side]));
            leaving = stops.map(|stop| stop != Stop::LoopHead);
            if self.pass_replacement(&mut pair, stops).is_some() {
                leaving[1] = false;
                continue;
            }
            pair.settle_names(&mut self.world, &mut self.round.ledger);
            match stops {
                [Stop::LoopHead, Stop::LoopHead] => break Meeting::LoopHead,
                [Stop::Event(Op::Exit), Stop::Event(Op::Exit)] => {
                    pair.exit(&mut self.world, &mut self.round.ledger);
                    return Ok(());
                }
                [Stop::Event(Op::MayGoto(_)), Stop::Event(Op::MayGoto(_))] => {
                    break Meeting::MayGoto;
                }
                [Stop::Event(a), Stop::Event(b)] => {
                    if !pair.event(&mut self.world, &mut self.round.ledger, [a, b]) {
                        pair.claim(&mut self.round.ledger, Bit::ZERO, "the order of calls", false);
                        return Ok(());
                    }
                    leaving = [false; 2];
                }
                [Stop::LoopHead, Stop::Event(_)] | [Stop::Event(_), Stop::LoopHead] => {
                    lone_moves += 1;
                    leaving = [true; 2];
                }
                _ => match self.match_branches(&mut pair, stops, &mut leaving)? {
                    Some(Meeting::One(_)) if stops.contains(&Stop::LoopHead) => {
                        lone_moves += 1;
                        leaving = [true; 2];
                    }
                    Some(meeting) => break meeting,
                    None => lone_moves += 1,
                },
            }
            if lone_moves > MAX_LONE_MOVES {
                pair.claim(&mut self.round.ledger, Bit::ZERO, "the shape of loops", false);
                return Ok(());
            }
        };
        self.arrive(pair, meeting, from);
        Ok(())
    }

    /// Pairs the branches that the sides stand at, or moves a side past one that goes only one way.
    fn match_branches(
        &mut self,
        pair: &mut Pair,
        stops: [Stop; 2],
        leaving: &mut [bool; 2],
    ) -> io::Result<Option<Meeting>> {
        let (mut claims, mut moves) = (Vec::new(), Vec::new());
        for (side, stop) in stops.into_iter().enumerate() {
            if let Stop::Branch(condition, target) = stop {
                claims.extend([condition, !condition]);
                moves.extend([(side, target), (side, pair.sides[side].at + 1)]);
            }
        }
        let is_empty = [0, 1].map(
            |side| matches!(stops[side], Stop::Branch(_, target) if target == pair.at()[side] + 1),
        );
        if let [a, _, b, _] = claims[..] {
            let differ = self.world.terms.xor(a, b);
            // A rewrite may empty a branch, but one that was empty before may have no partner.
            if let Some(opposite) = differ.known().filter(|_| !is_empty[0]) {
                return Ok(Some(Meeting::Both { opposite }));
            }
            claims.extend([!differ, differ]);
        }
        if is_empty.contains(&true) {
            for side in (0..2).filter(|&side| is_empty[side]) {
                (pair.sides[side].at, leaving[side]) = (pair.sides[side].at + 1, false);
            }
            return Ok(None);
        }
        let Some(proved) = self.prove_any(pair.path, &claims)? else {
            return Ok(Some(Meeting::One(usize::from(!matches!(stops[0], Stop::Branch(..))))));
        };
        let Some(&(side, next)) = moves.get(proved) else {
            return Ok(Some(Meeting::Both { opposite: proved == claims.len() - 1 }));
        };
        pair.assume(&mut self.world, claims[proved]);
        (pair.sides[side].at, leaving[side]) = (next, false);
        Ok(None)
    }

    fn common_dominator(&self, mut a: usize, mut b: usize) -> usize {
        while a != b {
            (a, b) = (a.min(b), self.round.visited[a.max(b)].dominator);
        }
        a
    }

    fn arrive(&mut self, mut pair: Pair, meeting: Meeting, from: usize) {
        let earlier = self.round.ledger.claims.len();
        pair.settle_memory(&mut self.world, &mut self.round.ledger);
        if matches!(meeting, Meeting::One(_)) {
            // The other side has run on, and may have written what this one still will.
            self.round.ledger.claims[earlier..].iter_mut().for_each(|claim| claim.is_exact = false);
        }
        let point = ([0, 1].map(|side| self.shapes[side].ranks[pair.at()[side]]), meeting);
        if let Some(&index) = self.round.indices.get(&point) {
            let closes_loop = self.common_dominator(index, from) == index;
            match &self.round.visited[index].state {
                Some(head) if closes_loop => {
                    let invariant = self.invariants.entry(point).or_default();
                    self.round.weakened |= invariant.weaken(&mut self.world, head, &pair);
                }
                _ => pair.claim(&mut self.round.ledger, Bit::ZERO, "the shape of loops", false),
            }
            return;
        }
        let merged = match self.round.waiting.remove(&point) {
            Some((earlier, dominator)) => {
                (earlier.merge(&pair, &mut self.world), self.common_dominator(dominator, from))
            }
            None => (pair, from),
        };
        self.round.waiting.insert(point, merged);
    }

    fn visit(&mut self, point: Point, mut pair: Pair, dominator: usize) -> io::Result<()> {
        let index = self.round.visited.len();
        self.round.indices.insert(point, index);
        self.round.visited.push(Visited { dominator, state: None });
        let (leader, follows) = match point.1 {
            Meeting::LoopHead => {
                let name = self.round.ledger.input(&mut self.world, 1, 0);
                self.invariants.entry(point).or_default().generalize(
                    &mut self.world,
                    &mut pair,
                    name,
                );
                pair.sides.iter_mut().for_each(|side| side.views = 0);
                self.round.visited[index].state = Some(pair.clone());
                return self.advance(pair, [true; 2], index);
            }
            Meeting::Both { opposite } => (0, Some(opposite)),
            Meeting::MayGoto => (0, Some(false)),
            Meeting::One(side) => (side, None),
        };
        let (at, functions) = (pair.at(), self.functions);
        let condition = match functions[leader].code[at[leader]] {
            Op::Branch { cond, wide, left, right, .. } => {
                pair.sides[leader].condition(&mut self.world, cond, wide, left, right)
            }
            _ => {
                let has_budget = self.round.ledger.input(&mut self.world, 1, 0);
                self.world.terms.bits(has_budget)[0]
            }
        };
        for taken in [false, true] {
            let (mut next, mut leaving) = (pair.clone(), [true; 2]);
            next.assume(&mut self.world, condition.flipped_if(!taken));
            let moves = [(leader, Some(taken)), (1, follows.map(|opposite| taken != opposite))];
            for (side, taken) in moves {
                let Some(taken) = taken else { continue };
                next.sides[side].at =
                    successors(&functions[side].code, at[side])[usize::from(taken)];
                leaving[side] = false;
            }
            if next.path != Bit::ZERO {
                self.advance(next, leaving, index)?;
            }
        }
        Ok(())
    }
}
