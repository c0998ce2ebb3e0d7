//! Proofs about short programs, handed to z3 instruction by instruction with no simplification.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use crate::isa::{Access, Alu, Op, Operand, Order, Wide};
use crate::smt::{Solver, Verdict, alu, condition, extend, extract, number, sort};

const FRAME_ADDRESS: u64 = 1 << 48;

#[derive(Clone)]
struct Value {
    term: String,
    /// Kept only for what addresses are made of: constants, copies and sums.
    known: Option<u64>,
}

impl Value {
    fn known(value: u64) -> Self {
        Self { term: number(value, 64), known: Some(value) }
    }
}

#[derive(Clone)]
struct Path {
    conditions: Vec<String>,
    registers: Vec<Value>,
    written: BTreeMap<u64, String>,
}

struct Encoder {
    order: Order,
    names: Vec<(String, String)>,
    definitions: Vec<String>,
    inputs: BTreeSet<u64>,
}

impl Encoder {
    fn unknown(&mut self) -> Value {
        let term = format!("v{}", self.names.len());
        self.names.push((term.clone(), sort(64)));
        Value { term, known: None }
    }

    fn define(&mut self, term: &str) -> Value {
        let value = self.unknown();
        self.definitions.push(format!("(= {} {term})", value.term));
        value
    }

    fn byte(&mut self, path: &Path, address: u64) -> String {
        if self.inputs.insert(address) {
            self.names.push((format!("m{address}"), sort(8)));
        }
        path.written.get(&address).cloned().unwrap_or_else(|| format!("m{address}"))
    }

    /// The addresses of an access, least significant byte first.
    fn addresses(&self, path: &Path, access: Access) -> Option<Vec<u64>> {
        let start =
            path.registers[usize::from(access.base)].known?.wrapping_add(access.offset as u64);
        let mut addresses: Vec<u64> = (0..access.size).map(|i| start + u64::from(i)).collect();
        if self.order == Order::Big {
            addresses.reverse();
        }
        Some(addresses)
    }

    fn load(&mut self, path: &Path, from: Access, signed: bool) -> Option<Value> {
        let bytes = self.addresses(path, from)?.into_iter().map(|at| self.byte(path, at));
        let joined = bytes.reduce(|low, high| format!("(concat {high} {low})"))?;
        Some(self.define(&extend(&joined, u32::from(from.size) * 8, signed)))
    }

    fn store(&mut self, path: &mut Path, to: Access, value: &str) -> Option<()> {
        for (index, address) in (0..).zip(self.addresses(path, to)?) {
            path.written.insert(address, extract(value, index * 8, 8));
        }
        Some(())
    }

    /// Every way from `at` to an exit, or nothing if the code is beyond this encoding.
    fn paths(&mut self, code: &[Op], at: usize, mut path: Path) -> Option<Vec<Path>> {
        let reg = |path: &Path, reg: u8| path.registers[usize::from(reg)].clone();
        let operand = |path: &Path, operand| match operand {
            Operand::Reg(src) => reg(path, src),
            Operand::Imm(imm) => Value::known(imm as u64),
        };
        let assigned = match *code.get(at)? {
            Op::Alu { op, wide, dst, src } => {
                let (a, b) = (reg(&path, dst), operand(&path, src));
                let known = match (op, wide) {
                    (Alu::Mov, true) => b.known,
                    (Alu::Add, true) => a.known.zip(b.known).map(|(a, b)| a.wrapping_add(b)),
                    _ => None,
                };
                Some((dst, Value { known, ..self.define(&alu(op, wide, &a.term, &b.term)) }))
            }
            Op::Swap { to, bits, dst } => {
                let (old, keeps_order) = (reg(&path, dst).term, to == Some(self.order));
                let bytes = (0..u32::from(bits) / 8).map(|index| extract(&old, index * 8, 8));
                let joined = bytes.reduce(|a, b| match keeps_order {
                    true => format!("(concat {b} {a})"),
                    false => format!("(concat {a} {b})"),
                })?;
                Some((dst, self.define(&extend(&joined, bits.into(), false))))
            }
            Op::LoadWide { dst, value: Wide::Number(value) } => Some((dst, Value::known(value))),
            Op::LoadWide { dst, value: Wide::MapValue(map, offset) } => {
                Some((dst, Value::known((u64::from(map) + 1) << 32 | u64::from(offset))))
            }
            Op::Load { dst, from, signed } => Some((dst, self.load(&path, from, signed)?)),
            Op::Store { to, src } => {
                let value = operand(&path, src).term;
                self.store(&mut path, to, &value).map(|()| None)?
            }
            Op::Atomic { op: crate::isa::Atomic::Update(op, false), at, src } => {
                let new = alu(op, true, &self.load(&path, at, false)?.term, &reg(&path, src).term);
                self.store(&mut path, at, &new).map(|()| None)?
            }
            Op::Goto(target) if target > at => return self.paths(code, target, path),
            Op::Branch { cond, wide, left, right, target } if target > at => {
                let holds =
                    condition(cond, wide, &reg(&path, left).term, &operand(&path, right).term);
                let mut taken = path.clone();
                path.conditions.push(format!("(not {holds})"));
                taken.conditions.push(holds);
                let both = [self.paths(code, target, taken)?, self.paths(code, at + 1, path)?];
                return Some(both.concat());
            }
            Op::Exit => return Some(vec![path]),
            _ => return None,
        };
        if let Some((dst, value)) = assigned {
            path.registers[usize::from(dst)] = value;
        }
        self.paths(code, at + 1, path)
    }

    fn run(&mut self, code: &[Op]) -> Option<Vec<Path>> {
        let mut registers: Vec<Value> = (0..10).map(|_| self.unknown()).collect();
        registers.push(Value::known(FRAME_ADDRESS));
        self.paths(code, 0, Path { conditions: Vec::new(), registers, written: BTreeMap::new() })
    }

    fn agree(&mut self, a: &Path, b: &Path) -> String {
        let mut same = format!("(= {} {})", a.registers[0].term, b.registers[0].term);
        for &at in a.written.keys().chain(b.written.keys()).filter(|&&at| at < FRAME_ADDRESS / 2) {
            same += &format!("(= {} {})", self.byte(a, at), self.byte(b, at));
        }
        format!(
            "(=> (and true {} {}) (and {same}))",
            a.conditions.join(" "),
            b.conditions.join(" ")
        )
    }
}

/// Whether two programs return the same and leave the same in global data, whatever that held.
///
/// Loops, calls and variable addresses leave the question undecided.
pub fn prove_equivalent(
    solver: &mut Solver,
    order: Order,
    before: &[Op],
    after: &[Op],
) -> io::Result<Verdict> {
    let mut encoder =
        Encoder { order, names: Vec::new(), definitions: Vec::new(), inputs: BTreeSet::new() };
    let (Some(before), Some(after)) = (encoder.run(before), encoder.run(after)) else {
        return Ok(Verdict::Undecided);
    };
    let pairs = before.iter().flat_map(|a| after.iter().map(move |b| (a, b)));
    let claims: String = pairs.map(|(a, b)| encoder.agree(a, b)).collect();
    solver.prove(&encoder.names, &encoder.definitions, &format!("(and {claims})"))
}
