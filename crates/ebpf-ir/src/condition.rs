//! The comparisons that conditional jumps make.

use crate::{Operand, Reg, RegSet, Width};

/// How two values are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the usual names")]
pub enum Relation {
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
    SignedGt,
    SignedGe,
    SignedLt,
    SignedLe,
    /// The two have a set bit in common.
    Overlaps,
}

impl Relation {
    /// The relation that holds exactly when this one does not. The ISA has none for `Overlaps`.
    pub fn negated(self) -> Option<Relation> {
        use Relation::*;
        Some(match self {
            Eq => Ne,
            Ne => Eq,
            Gt => Le,
            Ge => Lt,
            Lt => Ge,
            Le => Gt,
            SignedGt => SignedLe,
            SignedGe => SignedLt,
            SignedLt => SignedGe,
            SignedLe => SignedGt,
            Overlaps => return None,
        })
    }

    /// The same relation with its operands exchanged.
    pub fn swapped(self) -> Relation {
        use Relation::*;
        match self {
            Gt => Lt,
            Ge => Le,
            Lt => Gt,
            Le => Ge,
            SignedGt => SignedLt,
            SignedGe => SignedLe,
            SignedLt => SignedGt,
            SignedLe => SignedGe,
            Eq | Ne | Overlaps => self,
        }
    }

    /// The unsigned relation that agrees with this one on numbers that are not negative.
    pub fn unsigned(self) -> Relation {
        use Relation::*;
        match self {
            SignedGt => Gt,
            SignedGe => Ge,
            SignedLt => Lt,
            SignedLe => Le,
            _ => self,
        }
    }

    /// Whether the operands are read as signed.
    pub fn is_signed(self) -> bool {
        self != self.unsigned()
    }

    /// The outcome for known operands.
    pub fn holds(self, width: Width, left: u64, right: u64) -> bool {
        let (a, b) = (left & width.mask(), right & width.mask());
        let order =
            if self.is_signed() { width.signed(a).cmp(&width.signed(b)) } else { a.cmp(&b) };
        match self {
            Relation::Eq => order.is_eq(),
            Relation::Ne => order.is_ne(),
            Relation::Gt | Relation::SignedGt => order.is_gt(),
            Relation::Ge | Relation::SignedGe => order.is_ge(),
            Relation::Lt | Relation::SignedLt => order.is_lt(),
            Relation::Le | Relation::SignedLe => order.is_le(),
            Relation::Overlaps => a & b != 0,
        }
    }
}

/// The test of a conditional jump.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    /// How `left` is compared with `right`.
    pub relation: Relation,
    /// How much of each is compared.
    pub width: Width,
    /// The left operand.
    pub left: Reg,
    /// A register or a plain immediate.
    pub right: Operand,
}

impl Condition {
    /// The opposite test, if the ISA has one.
    pub fn negated(self) -> Option<Condition> {
        Some(Condition { relation: self.relation.negated()?, ..self })
    }

    /// The registers that are compared.
    pub fn uses(self) -> RegSet {
        RegSet::from(self.left) | self.right.reg()
    }
}
