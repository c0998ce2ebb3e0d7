//! A choice between two small numbers, and the arithmetic that makes it.

use ebpf_ir::{AluOp, BlockId, Cfg, Condition, Insn, Op, Operand, Reg, Relation, Width};

pub(super) struct Select {
    condition: Condition,
    pub dst: Reg,
    pub if_true: i32,
    pub if_false: i32,
}

impl Select {
    /// What `block` and the `other` one, which its branch skips, choose between.
    pub fn of(cfg: &Cfg, block: BlockId, condition: Condition, other: BlockId) -> Option<Select> {
        let small = |insn: &Insn| match insn.op {
            Op::Alu { op: AluOp::Mov, dst, src: Operand::Imm(number @ 0..0x10000), .. } => {
                Some((dst, number))
            }
            _ => None,
        };
        let [only] = &cfg[other].insns[..] else { return None };
        let (dst, if_false) = small(only)?;
        let (_, if_true) = small(cfg[block].insns.iter().rfind(|it| it.op.defs().contains(dst))?)?;
        let is_compared = cfg[block].terminator.uses().contains(dst);
        (!is_compared).then_some(Select { condition, dst, if_true, if_false })
    }

    /// Code that sets the top bit of the result where the condition holds, or else where it fails.
    /// `late` is the operand that was set last.
    pub fn top_bit(&self, scratch: Reg, late: Option<Reg>) -> Option<(Vec<Op>, bool)> {
        use AluOp::{Add, And, Mov, Or, Rsh, Sub, Xor};
        use Relation::{Eq, Ge, Gt, Le, Lt, Overlaps};
        let Condition { relation, width, left, right } = self.condition;
        let (dst, left) = (self.dst, Operand::Reg(left));
        let narrow = |op, dst, src| Op::Alu { op, width, dst, src };
        let wide = |op, dst, src| Op::Alu { op, width: Width::W64, dst, src };
        let is_signed = relation != relation.unsigned();
        let (greater, less, holds) = match (relation.unsigned(), right) {
            (_, Operand::Core(_)) => return None,
            (Gt | Le, _) => (left, right, relation.unsigned() == Gt),
            (Lt | Ge, _) => (right, left, relation.unsigned() == Lt),
            _ => {
                let differ = narrow(if relation == Overlaps { And } else { Xor }, dst, right);
                let negate = Op::Neg { width: Width::W64, dst };
                let (keep, join) = (wide(Mov, scratch, dst.into()), wide(Or, dst, scratch.into()));
                let holds = relation != Eq;
                return Some((vec![narrow(Mov, dst, left), differ, keep, negate, join], holds));
            }
        };
        let ops = if width == Width::W32 {
            let load = |reg, number| {
                let bias = is_signed.then(|| narrow(Xor, reg, i32::MIN.into()));
                [narrow(Mov, reg, number)].into_iter().chain(bias)
            };
            let difference = wide(Sub, dst, scratch.into());
            load(dst, less).chain(load(scratch, greater)).chain([difference]).collect()
        } else {
            // The carry of `greater + !less`. Inverting the early one makes the late one wait less.
            let (early, late) = if less.reg() == late { (greater, less) } else { (less, greater) };
            let not = |reg, number| [wide(Mov, reg, number), wide(Xor, reg, (-1).into())];
            let half = [wide(Xor, scratch, late), wide(Rsh, scratch, 1.into())];
            let sum = [wide(And, dst, greater), wide(Add, dst, scratch.into())];
            let signs = [wide(Xor, dst, early), wide(Xor, dst, late)];
            let unsigned = [not(scratch, early), half, not(dst, less), sum].concat();
            unsigned.into_iter().chain(signs.into_iter().filter(|_| is_signed)).collect()
        };
        Some((ops, holds))
    }
}
