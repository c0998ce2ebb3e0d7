//! Reads both words that a choice may lead to, while it is still being made. The heap is safe to read anywhere.

use ebpf_ir::{Address, AluOp, Insn, Op, Operand, Reg, RegSet, Size, Width};

/// A register's value at the start of the block, if any, plus one of two numbers.
type Sum = (Option<Reg>, [i64; 2]);

pub(super) struct ReadAhead {
    /// Where in the block the chosen word is read, and into what.
    pub index: usize,
    dst: Reg,
    pub base: Reg,
    offsets: [i16; 2],
    /// The first keeps the chosen word.
    scratch: [Reg; 2],
}

impl ReadAhead {
    /// At the start of `insns`, `chosen` is one of `numbers`, and the `free` registers are dead.
    pub fn find(insns: &[Insn], chosen: Reg, numbers: [i32; 2], free: RegSet) -> Option<ReadAhead> {
        let mut sums = Reg::ALL.map(|reg| Some((Some(reg), [0; 2])));
        sums[chosen.index()] = Some((None, numbers.map(i64::from)));
        let mut untouched = free;
        for (index, Insn { op, .. }) in insns.iter().enumerate() {
            if let Op::Load { size: Size::B8, dst, from, .. } = *op
                && let Some((Some(base), [one, other])) = sums[from.base.index()]
                && one != other
            {
                let offset = |it: i64| i16::try_from(it).ok()?.checked_add(from.const_offset()?);
                let kept = untouched.iter().next()?;
                let scratch = [kept, (free - kept).iter().next()?];
                let offsets = [offset(one)?, offset(other)?];
                return Some(ReadAhead { index, dst, base, offsets, scratch });
            }
            let dst = op.pure_result()?;
            sums[dst.index()] = result(op, &sums);
            untouched.remove(dst);
        }
        None
    }

    /// The two reads, and then the choice. `mask` is all ones for the second number, or zero.
    pub fn ops(&self, mask: Reg) -> [Op; 5] {
        let [kept, other] = self.scratch;
        [
            Op::load(Size::B8, kept, Address::new(self.base, self.offsets[0])),
            Op::load(Size::B8, other, Address::new(self.base, self.offsets[1])),
            Op::alu64(AluOp::Xor, other, kept),
            Op::alu64(AluOp::And, other, mask),
            Op::alu64(AluOp::Xor, kept, other),
        ]
    }

    pub fn in_place_of_read(&self) -> Op {
        Op::mov(self.dst, self.scratch[0])
    }
}

fn result(op: &Op, sums: &[Option<Sum>]) -> Option<Sum> {
    let Op::Alu { op, width, dst, src } = *op else { return None };
    let right = match src {
        Operand::Reg(reg) => sums[reg.index()]?,
        Operand::Imm(imm) => (None, [imm.into(); 2]),
        Operand::Core(_) => return None,
    };
    let left = if op == AluOp::Mov { (None, [0; 2]) } else { sums[dst.index()]? };
    let numbers = [0, 1].map(|it| op.apply(width, left.1[it] as u64, right.1[it] as u64) as i64);
    match (left.0, right.0) {
        (None, None) => Some((None, numbers)),
        (Some(_), Some(_)) => None,
        (one, other) => (matches!(op, AluOp::Mov | AluOp::Add) && width == Width::W64)
            .then_some((one.or(other), numbers)),
    }
}
