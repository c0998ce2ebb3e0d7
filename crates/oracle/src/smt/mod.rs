//! The meaning of instructions as SMT-LIB bit-vector terms, and z3 to ask about them.

mod window;

use std::io;
use std::time::Instant;

use easy_smt::{Context, ContextBuilder};

use crate::isa::{Alu, Cond, width};
pub use window::prove_equivalent;

/// Bounds z3's work on one question. Unlike a time limit, it gives the same answer everywhere.
const EFFORT: u32 = 2_000_000;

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
    context: Box<Context>,
    /// How many questions it has been asked.
    pub questions: usize,
    /// From then on every question is undecided, without being asked.
    pub deadline: Option<Instant>,
}

impl Solver {
    /// Starts `z3`, which must be on the path.
    pub fn start() -> io::Result<Self> {
        Ok(Self {
            context: ContextBuilder::new().with_z3_defaults().build()?.into(),
            questions: 0,
            deadline: None,
        })
    }

    /// Whether `claim` follows from `facts` for all values of the declared names, each of which
    /// comes with its signature, such as `() (_ BitVec 8)`.
    pub(crate) fn prove(
        &mut self,
        names: &[(String, String)],
        facts: &[String],
        claim: &str,
    ) -> io::Result<Verdict> {
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Ok(Verdict::Undecided);
        }
        self.questions += 1;
        let declarations = names.iter().map(|(name, sort)| format!("(declare-fun {name} {sort})"));
        // As one quiet script, since a round trip for each command would cost more than solving.
        let script = format!(
            "(reset)(set-option :print-success false)(set-option :rlimit {EFFORT}){}\
             (assert (and {} (not {claim})))(check-sat-using qfufbv)",
            declarations.collect::<String>(),
            facts.join(" "),
        );
        self.context.raw_send(self.context.atom(script))?;
        loop {
            let answer = self.context.raw_recv()?;
            match self.context.get_atom(answer) {
                Some("success") => {}
                Some("unsat") => return Ok(Verdict::Proved),
                Some("sat") => return Ok(Verdict::Refuted),
                Some("unknown") => return Ok(Verdict::Undecided),
                _ => return Err(io::Error::other(self.context.display(answer).to_string())),
            }
        }
    }
}

pub(crate) fn sort(bits: u32) -> String {
    format!("() (_ BitVec {bits})")
}

pub(crate) fn number(value: u64, bits: u32) -> String {
    format!("(_ bv{} {bits})", value & crate::isa::low_mask(bits.min(64)))
}

pub(crate) fn extract(term: &str, low: u32, bits: u32) -> String {
    format!("((_ extract {} {low}) {term})", low + bits - 1)
}

/// Widens a term of `bits` bits to 64.
pub(crate) fn extend(term: &str, bits: u32, signed: bool) -> String {
    format!("((_ {}_extend {}) {term})", if signed { "sign" } else { "zero" }, 64 - bits)
}

/// The result of an operation on two 64-bit terms.
pub(crate) fn alu(op: Alu, wide: bool, dst: &str, src: &str) -> String {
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
pub(crate) fn condition(cond: Cond, wide: bool, left: &str, right: &str) -> String {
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
