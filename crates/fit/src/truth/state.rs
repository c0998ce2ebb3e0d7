//! What is true at one point, on every path that leads there.

use std::collections::BTreeMap;
use std::rc::Rc;

use ebpf_ir::{Operand, Reg, Size};
use rustc_hash::FxHashSet as HashSet;

use super::range::Range;
use super::sum::{Atom, Atoms, Location, Meaning, Sum};

/// The oldest relations are forgotten beyond this many.
const MAX_RELATIONS: usize = 48;

/// The values of registers and stack, and what is known of their atoms.
#[derive(Clone)]
pub struct State {
    /// The function's atoms.
    pub atoms: Rc<Atoms>,
    /// A register has no value if no path has set it, or none reads it.
    pub(super) regs: [Option<Sum>; Reg::COUNT],
    /// By offset. They do not overlap, and are as a load would give them.
    pub(super) stack: BTreeMap<i16, (Size, Sum)>,
    pub(super) ranges: BTreeMap<Atom, Range>,
    /// The ranges of sums that are more than an atom, by their [keys](Sum::key).
    pub(super) relations: Vec<(Sum, Range)>,
    /// Whether a value that is not seen to may point into this frame, or to an argument's memory.
    pub has_escaped: bool,
}

impl State {
    pub(super) fn new(atoms: Rc<Atoms>) -> State {
        let mut regs: [Option<Sum>; Reg::COUNT] = Default::default();
        regs[Reg::R10.index()] = Some(atoms.get(Meaning::Frame).into());
        State {
            atoms,
            regs,
            stack: BTreeMap::new(),
            ranges: BTreeMap::new(),
            relations: Vec::new(),
            has_escaped: false,
        }
    }

    /// The value of a register.
    pub fn reg(&self, reg: Reg) -> Option<&Sum> {
        self.regs[reg.index()].as_ref()
    }

    /// The value in a location.
    pub fn get(&self, location: Location) -> Option<&Sum> {
        match location {
            Location::Reg(reg) => self.reg(reg),
            Location::Stack(offset, size) => {
                let (&start, (own, value)) = self.stack.range(..=offset).next_back()?;
                // Compilers clear several fields with one store.
                let is_part_of_zero = value.as_constant() == Some(0)
                    && i32::from(offset) + size.bytes() as i32
                        <= i32::from(start) + own.bytes() as i32;
                ((start, *own) == (offset, size) || is_part_of_zero).then_some(value)
            }
        }
    }

    pub(super) fn operand(&self, operand: Operand) -> Option<Sum> {
        match operand {
            Operand::Reg(reg) => self.reg(reg).cloned(),
            Operand::Imm(imm) => Some(i64::from(imm).into()),
            Operand::Core(_) => None,
        }
    }

    pub(super) fn put(&mut self, location: Location, value: Option<Sum>) {
        match (location, value) {
            (Location::Reg(reg), value) => self.regs[reg.index()] = value,
            (Location::Stack(offset, size), Some(value)) => {
                _ = self.stack.insert(offset, (size, value))
            }
            (Location::Stack(offset, _), None) => _ = self.stack.remove(&offset),
        }
    }

    /// Each location that has a value, registers first.
    pub fn values(&self) -> impl Iterator<Item = (Location, &Sum)> {
        let regs =
            Reg::ALL.into_iter().filter_map(|reg| Some((Location::Reg(reg), self.reg(reg)?)));
        regs.chain(
            self.stack
                .iter()
                .map(|(&offset, (size, value))| (Location::Stack(offset, *size), value)),
        )
    }

    /// The bounds of a sum.
    pub fn range(&self, sum: &Sum) -> Range {
        self.related_range(sum, 2)
    }

    fn plain_range(&self, sum: &Sum) -> Range {
        sum.terms().iter().fold(Range::constant(sum.constant), |range, (atom, factor)| {
            range.plus(self.ranges.get(atom).unwrap_or(&Range::ANY).times(*factor))
        })
    }

    /// Takes each relation that shares an atom out of the sum, and bounds what is left.
    fn related_range(&self, sum: &Sum, depth: usize) -> Range {
        let mut best = self.plain_range(sum);
        if depth == 0 || best.stride == 0 {
            return best;
        }
        for (key, known) in &self.relations {
            let multiple = |&(atom, own): &(Atom, i64)| {
                let factor = sum.factor(atom);
                (factor != 0 && factor.checked_rem(own)? == 0).then(|| factor / own)
            };
            let Some(factor) = key.terms().iter().find_map(multiple) else { continue };
            let rest = sum.plus_times(key, factor.wrapping_neg());
            let (before, after) = (sum.terms().len(), rest.terms().len());
            if after <= before {
                let depth = if before > 1 && after > 1 { depth - 1 } else { 0 };
                best = best
                    .meet(known.times(factor).plus(self.related_range(&rest, depth)))
                    .unwrap_or(best);
            }
        }
        best
    }

    /// Notes that a sum lies in `range`. Fails if it cannot.
    pub(super) fn learn(&mut self, sum: &Sum, range: Range) -> Option<()> {
        let known = self.range(sum);
        let range = known.meet(range)?;
        if range == known && sum.terms().len() != 1 {
            return Some(());
        }
        self.note(sum, range);
        // Each term is the whole less the others, if they are small enough for none to wrap.
        let term =
            |&(atom, factor): &(Atom, i64)| self.ranges.get(&atom).map(|it| it.times(factor));
        if sum.terms().len() <= 3
            && range.is_modest()
            && sum.terms().iter().all(|it| term(it).is_some_and(|it| it.is_modest()))
        {
            for &(atom, factor) in sum.terms().iter().filter(|term| term.1 != i64::MIN) {
                let others = self.plain_range(&sum.plus_times(&atom.into(), -factor));
                let own = range.plus(others.times(-1)).times(factor.signum());
                if own.is_modest() {
                    let (min, max) =
                        (-(-own.min).div_euclid(factor.abs()), own.max.div_euclid(factor.abs()));
                    self.ranges.insert(atom, self.ranges[&atom].clipped(min, max)?);
                }
            }
        }
        Some(())
    }

    /// Like [`State::learn`], but draws no conclusions.
    pub(super) fn note(&mut self, sum: &Sum, range: Range) {
        let (key, sign) = sum.key();
        let range = range.plus(Range::constant(sum.constant).times(-1)).times(sign);
        if range == Range::ANY || key.terms().is_empty() {
            return;
        }
        let known = match (key.as_atom(), self.relations.iter().position(|it| it.0 == key)) {
            (Some(atom), _) => self.ranges.entry(atom).or_insert(range),
            (None, Some(index)) => &mut self.relations[index].1,
            (None, None) => {
                self.relations.drain(..(self.relations.len() + 1).saturating_sub(MAX_RELATIONS));
                return self.relations.push((key, range));
            }
        };
        *known = known.meet(range).unwrap_or(range);
    }

    /// Notes the range of a sum, unless its atoms' ranges say as much.
    pub(super) fn note_if_new(&mut self, sum: &Sum, range: Range) {
        let plain = self.plain_range(sum);
        if !plain.is_within(range.min, range.max) {
            self.note(sum, range);
        }
    }

    /// The atom with this meaning, of which `range` is now known too.
    pub(super) fn atom(&mut self, meaning: Meaning, range: Range) -> Sum {
        let sum = self.atoms.get(meaning).into();
        self.note(&sum, range);
        sum
    }

    /// Forgets all about the atoms that depend on one which `keeps` does not take.
    pub(super) fn retain(&mut self, keeps: impl Fn(Atom) -> bool) {
        let atoms = &self.atoms;
        self.ranges.retain(|&atom, _| atoms.all_roots(atom, &keeps));
        self.relations.retain(|(key, _)| key.atoms().all(|atom| atoms.all_roots(atom, &keeps)));
    }

    /// Forgets what no location leads to any more, apart from `anchors`.
    pub(super) fn tidy(&mut self, anchors: &[Atom]) {
        let mut live = HashSet::from_iter(self.values().flat_map(|(_, sum)| self.atoms.roots(sum)));
        live.extend(anchors);
        let atoms = self.atoms.clone();
        self.retain(|atom| {
            live.contains(&atom) || matches!(*atoms.meaning(atom), Meaning::Variable { .. })
        });
    }

    /// The bounds of the offset of a pointer, and what it points into.
    pub fn pointer(&self, sum: &Sum) -> Option<(Atom, Range)> {
        self.atoms.split(sum).map(|(base, offset)| (base, self.range(&offset)))
    }

    /// Like [`State::pointer`], but the offset may also count from a pointer of which nothing is known.
    pub fn any_pointer(&self, sum: &Sum) -> Option<(Atom, Range)> {
        self.atoms.split_any(sum).map(|(start, offset)| (start, self.range(&offset)))
    }

    /// How many bytes of the packet are sure to lie at a pointer into it. This may be negative.
    pub fn bytes_left(&self, pointer: &Sum) -> i64 {
        self.range(&self.packet_end().minus(pointer)).min
    }

    /// The end of the packet.
    pub fn packet_end(&self) -> Sum {
        Sum::from(self.atoms.get(Meaning::Packet)).plus(self.atoms.get(Meaning::Length))
    }
}
