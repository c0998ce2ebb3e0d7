//! What arithmetic and comparisons compute.

use super::{Alu, Cond, low_mask, sign_extend, width};

impl Alu {
    /// The new value of the destination register.
    pub fn apply(self, wide: bool, dst: u64, src: u64) -> u64 {
        let bits = width(wide);
        let (a, b) = (dst & low_mask(bits), src & low_mask(bits));
        let (signed_a, signed_b) = (sign_extend(a, bits), sign_extend(b, bits));
        let count = b % u64::from(bits);
        let result = match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div | Self::SignedDiv if b == 0 => 0,
            Self::Mod | Self::SignedMod if b == 0 => a,
            Self::Div => a / b,
            Self::Mod => a % b,
            Self::SignedDiv => signed_a.wrapping_div(signed_b) as u64,
            Self::SignedMod => signed_a.wrapping_rem(signed_b) as u64,
            Self::Or => a | b,
            Self::And => a & b,
            Self::Xor => a ^ b,
            Self::Lsh => a << count,
            Self::Rsh => a >> count,
            Self::Arsh => (signed_a >> count) as u64,
            Self::Neg => a.wrapping_neg(),
            Self::Mov => b,
            Self::MovSigned(from) => sign_extend(b, from.into()) as u64,
        };
        result & low_mask(bits)
    }

    /// Whether the old value of the destination matters.
    pub fn reads_destination(self) -> bool {
        !matches!(self, Self::Mov | Self::MovSigned(_))
    }
}

impl Cond {
    /// The condition that holds when this one does not, if there is one.
    pub fn opposite(self) -> Option<Self> {
        use Cond::*;
        let pairs = [[Eq, Ne], [Gt, Le], [Ge, Lt], [Sgt, Sle], [Sge, Slt]];
        pairs.into_iter().find(|pair| pair.contains(&self))?.into_iter().find(|&cond| cond != self)
    }

    /// Whether the branch is taken.
    pub fn holds(self, wide: bool, left: u64, right: u64) -> bool {
        let bits = width(wide);
        let (a, b) = (left & low_mask(bits), right & low_mask(bits));
        let (signed_a, signed_b) = (sign_extend(a, bits), sign_extend(b, bits));
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Set => a & b != 0,
            Self::Gt => a > b,
            Self::Ge => a >= b,
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Sgt => signed_a > signed_b,
            Self::Sge => signed_a >= signed_b,
            Self::Slt => signed_a < signed_b,
            Self::Sle => signed_a <= signed_b,
        }
    }
}
