//! Asks z3 what the shape of the terms does not settle.

use std::collections::VecDeque;
use std::io;

use super::terms::{Atom, Bit, Interned, Node, Sum, Terms, Word};
use crate::isa::Alu;
use crate::smt::{self, Solver, Verdict, extend, extract, number, sort};

/// How far back from the claim definitions are followed, at each attempt. Whatever lies beyond is
/// left free, which can lose a proof but never make a false one.
pub const DEPTHS: [u32; 4] = [4, 6, 12, 400];
const MAX_DEFINITIONS: usize = 4000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Node(usize),
    Atom(u32),
    Word(Word),
}

struct Query<'t> {
    terms: &'t Terms,
    names: Vec<(String, String)>,
    facts: Vec<String>,
    /// Numbered as they come, so that a question reads the same wherever it arises.
    seen: Interned<Name>,
    pending: VecDeque<(Name, u32)>,
    depth: u32,
    is_thrifty: bool,
    is_cut: bool,
    is_vague: bool,
}

impl Query<'_> {
    fn mention(&mut self, name: Name) -> String {
        let (index, is_new) = self.seen.insert_full(name);
        if is_new {
            let bits = if matches!(name, Name::Node(_)) { 1 } else { 64 };
            self.names.push((format!("v{index}"), sort(bits)));
            match name {
                Name::Word(_) => self.pending.push_front((name, self.depth)),
                _ => self.pending.push_back((name, self.depth + 1)),
            }
        }
        format!("v{index}")
    }

    /// `count` bits that follow one another in their atom, or a single bit of any other kind.
    fn run(&mut self, first: Bit, count: u32) -> String {
        let plain = match self.terms.nodes[first.index()] {
            Node::Zero => number(0, count),
            Node::Part(atom, low) => extract(&self.mention(Name::Atom(atom)), low.into(), count),
            _ => self.mention(Name::Node(first.index())),
        };
        if first.is_negated() { format!("(bvnot {plain})") } else { plain }
    }

    fn concatenation(&mut self, bits: &[Bit]) -> String {
        let terms = self.terms;
        let follows = |a: &Bit, b: &Bit| match (terms.nodes[a.index()], terms.nodes[b.index()]) {
            _ if a.is_negated() != b.is_negated() => false,
            (Node::Part(a, i), Node::Part(b, j)) => a == b && i + 1 == j,
            (a, b) => a == Node::Zero && b == Node::Zero,
        };
        let runs = bits.chunk_by(follows).map(|run| self.run(run[0], run.len() as u32));
        runs.reduce(|low, high| format!("(concat {high} {low})")).expect("some bits")
    }

    fn sum(&mut self, sum: &Sum, bits: u32) -> String {
        sum.terms.iter().fold(number(sum.constant, bits), |total, &(word, multiple)| {
            let word = extract(&self.mention(Name::Word(word)), 0, bits);
            format!("(bvadd {total} (bvmul {} {word}))", number(multiple, bits))
        })
    }

    fn atom(&mut self, atom: &Atom) -> Option<String> {
        let flag = |holds: String| format!("(ite {holds} {} {})", number(1, 64), number(0, 64));
        Some(match atom {
            Atom::Input(..) => return None,
            Atom::Vague(..) => {
                self.is_vague = true;
                return None;
            }
            Atom::Byte(version, address) => {
                let (version, address) =
                    (self.mention(Name::Word(*version)), self.sum(address, 64));
                extend(&format!("(memory {version} {address})"), 8, false)
            }
            Atom::Sum(bits, sum) => extend(&self.sum(sum, *bits), *bits, false),
            // Dividers and multipliers are dear, and seldom what a proof needs.
            Atom::Operation(op, ..)
                if self.is_thrifty && !matches!(op, Alu::Lsh | Alu::Rsh | Alu::Arsh) =>
            {
                self.is_cut = true;
                return None;
            }
            &Atom::Operation(op, wide, a, b) => {
                smt::alu(op, wide, &self.mention(Name::Word(a)), &self.mention(Name::Word(b)))
            }
            Atom::Any(bits) => flag(format!(
                "(distinct {} {})",
                self.concatenation(bits),
                number(0, bits.len() as u32)
            )),
            &Atom::Below(a, b) => flag(format!(
                "(bvult {} {})",
                self.mention(Name::Word(a)),
                self.mention(Name::Word(b))
            )),
        })
    }

    fn definition(&mut self, name: Name) -> Option<String> {
        let terms = self.terms;
        match name {
            Name::Word(word) => Some(self.concatenation(&terms.bits(word))),
            Name::Atom(index) => self.atom(&terms.atoms[index as usize].0),
            Name::Node(index) => Some(match terms.nodes[index] {
                Node::And(a, b) => format!("(bvand {} {})", self.run(a, 1), self.run(b, 1)),
                Node::Xor(a, b) => format!("(bvxor {} {})", self.run(a, 1), self.run(b, 1)),
                Node::Choice(c, a, b) => {
                    format!(
                        "(ite (= {} #b1) {} {})",
                        self.run(c, 1),
                        self.run(a, 1),
                        self.run(b, 1)
                    )
                }
                Node::Zero | Node::Part(..) => unreachable!("these are written in place"),
            }),
        }
    }

    fn define_up_to(&mut self, max_depth: u32) {
        while let Some((name, depth)) = self.pending.pop_front() {
            self.depth = depth;
            if depth > max_depth || self.facts.len() > MAX_DEFINITIONS {
                self.is_cut = true;
            } else if let Some(definition) = self.definition(name) {
                let name = self.mention(name);
                self.facts.push(format!("(= {name} {definition})"));
            }
        }
    }
}

/// Whether `claim` is one of the conditions that `path` is made of.
fn is_on_path(terms: &Terms, path: Bit, claim: Bit) -> bool {
    let mut pending = vec![path];
    while let Some(bit) = pending.pop() {
        match terms.nodes[bit.index()] {
            _ if bit == claim => return true,
            Node::And(a, b) if !bit.is_negated() => pending.extend([a, b]),
            _ => {}
        }
    }
    false
}

/// Whether `claim` is set whenever `path` is, or nothing if a greater depth may tell. Only a
/// counterexample that rests on nothing left free or vague refutes the claim.
pub fn prove(
    solver: &mut Solver,
    terms: &Terms,
    path: Bit,
    claim: Bit,
    depth: u32,
) -> io::Result<Option<Verdict>> {
    if claim == Bit::ONE || path == Bit::ZERO || is_on_path(terms, path, claim) {
        return Ok(Some(Verdict::Proved));
    }
    let memory = ("memory".into(), "((_ BitVec 64) (_ BitVec 64)) (_ BitVec 8)".into());
    let mut query = Query {
        terms,
        names: vec![memory],
        facts: vec!["true".into()],
        seen: Interned::default(),
        pending: VecDeque::new(),
        depth: 0,
        is_thrifty: depth < DEPTHS[3],
        is_cut: false,
        is_vague: false,
    };
    let claim = format!("(bvuge {} {})", query.run(claim, 1), query.run(path, 1));
    query.define_up_to(depth);
    Ok(match solver.prove(&query.names, &query.facts, &claim)? {
        Verdict::Refuted if query.is_cut => None,
        Verdict::Refuted if query.is_vague => Some(Verdict::Undecided),
        verdict => Some(verdict),
    })
}
