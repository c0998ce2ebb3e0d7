//! The meaning of instructions as SMT-LIB bit-vector terms, and z3 to ask about them.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Instant;

use crate::isa::{Alu, Cond, width};

/// Bounds z3's work on one question. Unlike a time limit, it gives the same answer everywhere.
const EFFORT: u32 = 2_000_000;

/// Longer questions seldom come again.
const MAX_REMEMBERED: usize = 200_000;

/// What is known of a claim. Later variants are worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Verdict {
    Proved,
    Undecided,
    Refuted,
}

/// A running z3.
pub struct Solver {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    answers: HashMap<String, Verdict>,
    /// How many questions it has been asked.
    pub questions: usize,
    /// From then on every question is undecided, without being asked.
    pub deadline: Option<Instant>,
}

impl Drop for Solver {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Solver {
    /// Starts `z3`, which must be on the path.
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new("z3");
        let mut process =
            command.args(["-smt2", "-in"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self {
            input: process.stdin.take().expect("it is piped"),
            output: BufReader::new(process.stdout.take().expect("it is piped")),
            process,
            answers: HashMap::new(),
            questions: 0,
            deadline: None,
        })
    }

    /// Whether the deadline has passed.
    pub fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Whether `claim` follows from `facts` for all values of the declared names, each of which
    /// comes with its signature, such as `() (_ BitVec 8)`.
    pub fn prove(
        &mut self,
        names: &[(String, String)],
        facts: &[String],
        claim: &str,
    ) -> io::Result<Verdict> {
        if self.is_late() {
            return Ok(Verdict::Undecided);
        }
        self.questions += 1;
        let declarations = names.iter().map(|(name, sort)| format!("(declare-fun {name} {sort})"));
        // As one script, since a round trip for each command would cost more than solving.
        let script = format!(
            "(reset)(set-option :rlimit {EFFORT}){}\
             (assert (and {} (not {claim})))(check-sat-using qfufbv)",
            declarations.collect::<String>(),
            facts.join(" "),
        );
        if let Some(&verdict) = self.answers.get(&script) {
            return Ok(verdict);
        }
        let verdict = self.ask(&script)?;
        self.answers.extend((script.len() < MAX_REMEMBERED).then_some((script, verdict)));
        Ok(verdict)
    }

    fn ask(&mut self, script: &str) -> io::Result<Verdict> {
        self.input.write_all([script, "\n"].concat().as_bytes())?;
        let mut answer = String::new();
        self.output.read_line(&mut answer)?;
        match answer.trim() {
            "unsat" => Ok(Verdict::Proved),
            "sat" => Ok(Verdict::Refuted),
            "unknown" => Ok(Verdict::Undecided),
            "" => Err(io::Error::other("it ended without an answer")),
            other => Err(io::Error::other(format!("it answered {other:?}"))),
        }
    }
}

/// The signature of a constant of `bits` bits.
pub fn sort(bits: u32) -> String {
    format!("() (_ BitVec {bits})")
}

/// A literal.
pub fn number(value: u64, bits: u32) -> String {
    format!("(_ bv{} {bits})", value & crate::isa::low_mask(bits.min(64)))
}

/// `bits` bits of a term, from bit `low` on.
pub fn extract(term: &str, low: u32, bits: u32) -> String {
    format!("((_ extract {} {low}) {term})", low + bits - 1)
}

/// Widens a term of `bits` bits to 64.
pub fn extend(term: &str, bits: u32, signed: bool) -> String {
    format!("((_ {}_extend {}) {term})", if signed { "sign" } else { "zero" }, 64 - bits)
}

/// The result of an operation on two 64-bit terms.
pub fn alu(op: Alu, wide: bool, dst: &str, src: &str) -> String {
    let bits = width(wide);
    let (a, b, zero) = (extract(dst, 0, bits), extract(src, 0, bits), number(0, bits));
    let count = format!("(bvand {b} {})", number(u64::from(bits) - 1, bits));
    let result = match op {
        Alu::Add => format!("(bvadd {a} {b})"),
        Alu::Sub => format!("(bvsub {a} {b})"),
        Alu::Mul => format!("(bvmul {a} {b})"),
        Alu::Div => format!("(ite (= {b} {zero}) {zero} (bvudiv {a} {b}))"),
        Alu::SignedDiv => format!("(ite (= {b} {zero}) {zero} (bvsdiv {a} {b}))"),
        Alu::Mod => format!("(ite (= {b} {zero}) {a} (bvurem {a} {b}))"),
        Alu::SignedMod => format!("(ite (= {b} {zero}) {a} (bvsrem {a} {b}))"),
        Alu::Or => format!("(bvor {a} {b})"),
        Alu::And => format!("(bvand {a} {b})"),
        Alu::Xor => format!("(bvxor {a} {b})"),
        Alu::Lsh => format!("(bvshl {a} {count})"),
        Alu::Rsh => format!("(bvlshr {a} {count})"),
        Alu::Arsh => format!("(bvashr {a} {count})"),
        Alu::Neg => format!("(bvneg {a})"),
        Alu::Mov => b,
        Alu::MovSigned(from) => {
            extract(&extend(&extract(src, 0, from.into()), from.into(), true), 0, bits)
        }
    };
    extend(&result, bits, false)
}

/// Whether a branch on two 64-bit terms is taken.
pub fn condition(cond: Cond, wide: bool, left: &str, right: &str) -> String {
    let (a, b) = (extract(left, 0, width(wide)), extract(right, 0, width(wide)));
    let relation = match cond {
        Cond::Set => return format!("(distinct (bvand {a} {b}) {})", number(0, width(wide))),
        Cond::Eq => "=",
        Cond::Ne => "distinct",
        Cond::Gt => "bvugt",
        Cond::Ge => "bvuge",
        Cond::Lt => "bvult",
        Cond::Le => "bvule",
        Cond::Sgt => "bvsgt",
        Cond::Sge => "bvsge",
        Cond::Slt => "bvslt",
        Cond::Sle => "bvsle",
    };
    format!("({relation} {a} {b})")
}
