//! Tests of settings, which Cilium's loader decides before it loads, to drop unused maps and programs.
//!
//! From a branch it walks back along the compared register, through blocks that have one way in:
//!
//! ```text
//! r1 = setting ll         the start of a read-only variable
//! r1 = *(u32 *)(r1 + 0)
//! r1 <<= 32               optional: it extends the sign of what was loaded
//! r1 s>>= 32
//! r1 &= 4                 optional
//! if r1 == 0 goto off
//! ```
//!
//! At anything else it takes both edges for live. It reads some shapes wrongly, and then drops what
//! is still needed. So each test that it follows is frozen, and a new one that it would misread is hidden.

use std::collections::HashMap;

use ebpf_ir::analysis::{Globals, Kind};
use ebpf_ir::{
    AluOp, Binding, BlockId, Cfg, Condition, Entity, Insn, Object, Op, Operand, Place, Reg, Size,
    SymbolId, Terminator, Wide, Width,
};

/// The section by which that loader's objects are known.
const SECTION: &str = ".rodata.config";
/// How many instructions are followed back, which bounds the time on long chains of blocks.
const MAX_STEPS: usize = 4096;

/// The sizes of the variables that the loader knows.
pub(super) struct Settings(HashMap<SymbolId, u64>);

type Position = (BlockId, usize);

/// What the loader makes of one side of a comparison.
struct Reading {
    /// The instructions that it follows, from the last.
    steps: Vec<Position>,
    /// Whether the number that it computes is the register's.
    is_right: bool,
    /// The bits of that number which can be one.
    possible_ones: u64,
    /// Whether its upper half repeats bit 31, as an immediate's does.
    is_sign_extended: bool,
}

/// A graph, with the only way into each block that has one.
struct Reader<'a> {
    settings: &'a Settings,
    cfg: &'a Cfg,
    only_predecessor: Vec<Option<BlockId>>,
}

impl Settings {
    pub fn of(object: &Object) -> Option<Settings> {
        object.section_named(SECTION)?;
        let size = |(id, symbol): (SymbolId, &ebpf_ir::Symbol)| {
            let Place::Section { section, .. } = symbol.place else { return None };
            (symbol.binding != Binding::Local
                && object.sections.get(section)?.is_in_family(".rodata"))
            .then_some((id, symbol.size))
        };
        Some(Settings(object.symbols.iter().filter_map(size).collect()))
    }

    /// Returns how many of the tests the loader misreads already.
    pub fn freeze(&self, cfg: &mut Cfg, globals: &Globals) -> usize {
        // A test of a setting whose value the user gave is for the passes to decide.
        let is_given = |side: &Reading| {
            let ops = Vec::from_iter(
                side.steps.iter().rev().take(2).map(|&(block, index)| cfg[block].insns[index].op),
            );
            let [Op::Wide { value, .. }, Op::Load { size, from, .. }] = ops[..] else {
                return false;
            };
            let address = globals.value_of(value);
            let offset =
                address.offset().plus(from.const_offset().unwrap_or(0) as u64).as_constant();
            matches!((address.kind, offset), (Kind::Data(section), Some(offset)) if globals.frozen(section, offset, size).is_some())
        };
        let mut tests = Reader::new(self, cfg).tests();
        tests.retain(|test| !test.2.iter().any(is_given));
        let misread = tests.iter().filter(|test| !is_predicted_rightly(test.1, &test.2)).count();
        for (block, index) in tests.into_iter().flat_map(|test| test.2).flat_map(|side| side.steps)
        {
            cfg[block].insns[index].frozen = true;
        }
        misread
    }

    /// Hides the new tests that would be misread, and says whether the frozen ones are read as before.
    pub fn restore(&self, cfg: &mut Cfg, misread_before: usize) -> bool {
        let (tests, mut followed, mut misread) = (Reader::new(self, cfg).tests(), 0, 0);
        for (block, condition, sides) in tests {
            let addresses = sides.iter().filter_map(|side| side.steps.last());
            let frozen =
                addresses.filter(|at| self.is_frozen_address(&cfg[at.0].insns[at.1])).count();
            followed += frozen;
            let is_misread = !is_predicted_rightly(condition, &sides);
            misread += usize::from(is_misread && frozen > 0);
            if is_misread && frozen == 0 {
                let hide = Op::mov(condition.left, condition.left);
                let line = cfg[block].terminator_line;
                cfg[block].insns.push(Insn::new(hide, line));
            }
        }
        misread <= misread_before
            && followed >= cfg.insns().filter(|insn| self.is_frozen_address(insn)).count()
    }

    fn is_frozen_address(&self, insn: &Insn) -> bool {
        insn.frozen
            && matches!(insn.op, Op::Wide { value: Wide::Symbol { symbol, .. }, .. } if self.0.contains_key(&symbol))
    }
}

/// The loader compares all 64 bits, unless the test is a signed one of 32.
fn is_predicted_rightly(condition: Condition, sides: &[Reading]) -> bool {
    let fits = sides.iter().all(|side| side.possible_ones <= Width::W32.mask())
        && condition.right.imm().is_none_or(|imm| imm >= 0);
    sides.iter().all(|side| side.is_right)
        && (condition.width == Width::W64
            || condition.relation.is_signed()
            || fits
            || sides.iter().all(|side| side.is_sign_extended))
}

/// The register in the instruction's `dst` field, which is all that the loader looks at.
fn named_first(op: &Op) -> u8 {
    op.encode().0.raw.dst
}

impl<'a> Reader<'a> {
    fn new(settings: &'a Settings, cfg: &'a Cfg) -> Reader<'a> {
        let (counts, mut only_predecessor) =
            (cfg.predecessor_counts(), vec![None; cfg.block_bound()]);
        for (id, block) in cfg.blocks() {
            for next in block.terminator.successors().filter(|next| counts[next.index()] == 1) {
                only_predecessor[next.index()] = Some(id);
            }
        }
        Reader { settings, cfg, only_predecessor }
    }

    /// The branches that the loader predicts, each with its reading of the registers.
    fn tests(&self) -> Vec<(BlockId, Condition, Vec<Reading>)> {
        let test = |(id, block): (BlockId, &ebpf_ir::Block)| {
            let Terminator::Branch { condition, .. } = block.terminator else { return None };
            let regs = [condition.left].into_iter().chain(condition.right.reg());
            let sides = regs.map(|reg| self.read(reg, (id, block.insns.len())));
            Some((id, condition, sides.collect::<Option<_>>()?))
        };
        self.cfg.blocks().filter_map(test).collect()
    }

    /// The last instruction before `position` that names `reg` first, unless a branch or a join comes sooner.
    fn previous(&self, reg: Reg, (mut block, mut index): Position) -> Option<(Position, Op)> {
        for _ in 0..MAX_STEPS {
            if index > 0 {
                index -= 1;
                let op = self.cfg[block].insns[index].op;
                if named_first(&op) == reg as u8 {
                    return Some(((block, index), op));
                }
                continue;
            }
            block = self.only_predecessor[block.index()]?;
            index = self.cfg[block].insns.len();
            if matches!(self.cfg[block].terminator, Terminator::Branch { condition, .. } if condition.left == reg)
            {
                return None;
            }
        }
        None
    }

    fn read(&self, reg: Reg, mut position: Position) -> Option<Reading> {
        let mut reading = Reading {
            steps: Vec::new(),
            is_right: true,
            possible_ones: u64::MAX,
            is_sign_extended: false,
        };
        let (mut is_masked, mut extended_bits) = (false, None);
        loop {
            let (at, op) = self.previous(reg, position)?;
            // An atomic operation writes a register that it does not name first.
            reading.is_right &= at.0 != position.0
                || self.cfg[at.0].insns[at.1 + 1..position.1]
                    .iter()
                    .all(|insn| !insn.op.defs().contains(reg));
            position = at;
            reading.steps.push(at);
            match op {
                Op::Alu { op: AluOp::And, width, src, .. } => {
                    let mask = src.imm().filter(|&imm| imm > 0 || imm < 0 && width == Width::W64);
                    reading.is_right &= mask.is_some() && !is_masked && extended_bits.is_none();
                    (is_masked, reading.possible_ones) = (true, mask.unwrap_or(-1) as u64);
                }
                Op::Alu { op: AluOp::Arsh, width, src: src @ Operand::Imm(count), .. } => {
                    position.1 = position.1.checked_sub(1)?;
                    let left = self.cfg[position.0].insns[position.1].op;
                    (left == Op::Alu { op: AluOp::Lsh, width, dst: reg, src }).then_some(())?;
                    reading.steps.push(position);
                    reading.is_right &=
                        extended_bits.replace(width.bits() - count as u32).is_none();
                }
                Op::Load { size, signed: false, from, .. } => {
                    let (at, Op::Wide { value: Wide::Symbol { symbol, addend: 0 }, .. }) =
                        self.previous(from.base, position)?
                    else {
                        return None;
                    };
                    let variable = *self.settings.0.get(&symbol)?;
                    reading.steps.push(at);
                    reading.is_sign_extended = extended_bits.is_some() && !is_masked;
                    reading.is_right &= is_within(from.const_offset(), size, variable)
                        && extended_bits.is_none_or(|bits| bits == size.bits());
                    reading.possible_ones &=
                        if extended_bits.is_some() { u64::MAX } else { size.mask() };
                    return Some(reading);
                }
                Op::Wide { value, .. } if reading.steps.len() == 1 => {
                    reading.is_right &= matches!(value, Wide::Int(_));
                    return Some(reading);
                }
                _ => return None,
            }
        }
    }
}

fn is_within(offset: Option<i16>, size: Size, variable: u64) -> bool {
    offset
        .and_then(|offset| u64::try_from(offset).ok())
        .is_some_and(|offset| offset + size.bytes() as u64 <= variable)
}
