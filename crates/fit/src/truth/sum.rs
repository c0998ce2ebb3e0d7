//! Values as sums of atoms: things that are not known, but are the same wherever they appear.

use std::cell::RefCell;
use std::rc::Rc;

use ebpf_ir::{AluOp, BlockId, FuncId, MapId, Reg, Size, SwapOrder, SymbolId, Width};
use rustc_hash::FxHashMap as HashMap;

/// The place before an instruction. The index after a block's last one is its terminator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Point {
    pub block: BlockId,
    pub index: usize,
}

impl Point {
    /// The start of a block.
    pub fn start(block: BlockId) -> Point {
        Point { block, index: 0 }
    }

    /// The place after this instruction.
    pub fn next(self) -> Point {
        Point { index: self.index + 1, ..self }
    }
}

/// Where a function keeps a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    /// In a register.
    Reg(Reg),
    /// At this offset from `r10`.
    Stack(i16, Size),
}

/// An index into [`Atoms`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Atom(u32);

/// What an atom stands for. One that an instruction or a join makes is the value of its latest run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the fields are as their variants say")]
pub enum Meaning {
    /// `r10`.
    Frame,
    /// The program's context.
    Context,
    /// The start of the packet, as it is now.
    Packet,
    /// The distance from there to its end.
    Length,
    /// An argument that points to memory.
    Argument(Reg),
    /// What a helper returned here: a pointer to plain memory, or null.
    Memory(Point),
    /// The address of a symbol in a section of variables.
    Variable { symbol: SymbolId, is_read_only: bool },
    /// A map.
    Map(MapId),
    /// A callback.
    Function(FuncId),
    /// Whatever an instruction left in a location, or the function found there.
    Made { at: Option<Point>, location: Location, is_number: bool },
    /// Whatever paths bring to a location at the start of a block. Of a pointer, that is the offset.
    Joined { block: BlockId, location: Location, is_number: bool },
    /// The lowest bits of a sum.
    Low { of: Sum, bits: u32, is_signed: bool },
    /// The result of an operation that does not add or scale.
    Computed(AluOp, Width, Sum, Sum),
    /// A sum with its bytes swapped.
    Swapped(SwapOrder, Size, Sum),
    /// The read-only data at an address.
    Setting(Sum, Size),
}

impl Meaning {
    /// What stands for a sum that has grown too long at an instruction. No real value lies in its location.
    pub fn collapsed(at: Point, is_number: bool) -> Meaning {
        Meaning::Made { at: Some(at), location: Location::Stack(0, Size::B8), is_number }
    }

    /// The sums that it is made from.
    fn operands(&self) -> impl Iterator<Item = &Sum> {
        match self {
            Meaning::Low { of, .. } | Meaning::Swapped(.., of) | Meaning::Setting(of, _) => {
                [Some(of), None]
            }
            Meaning::Computed(.., left, right) => [Some(left), Some(right)],
            _ => [None, None],
        }
        .into_iter()
        .flatten()
    }
}

/// A constant plus multiples of atoms, modulo 2⁶⁴.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sum {
    /// Sorted, and with no factor of zero.
    terms: Rc<[(Atom, i64)]>,
    /// The constant.
    pub constant: i64,
}

impl From<Atom> for Sum {
    fn from(atom: Atom) -> Sum {
        Sum { terms: Rc::new([(atom, 1)]), constant: 0 }
    }
}

impl From<i64> for Sum {
    fn from(constant: i64) -> Sum {
        Sum { constant, ..Sum::default() }
    }
}

impl Sum {
    /// Each atom with its factor.
    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    /// Its atoms.
    pub fn atoms(&self) -> impl Iterator<Item = Atom> + '_ {
        self.terms.iter().map(|term| term.0)
    }

    /// The factor of an atom.
    pub fn factor(&self, atom: Atom) -> i64 {
        self.terms.iter().find(|term| term.0 == atom).map_or(0, |term| term.1)
    }

    /// The atom that it is, with nothing added.
    pub fn as_atom(&self) -> Option<Atom> {
        if let (&[(atom, 1)], 0) = (&*self.terms, self.constant) { Some(atom) } else { None }
    }

    /// The constant that it is.
    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// This plus a multiple of `other`.
    pub fn plus_times(&self, other: &Sum, factor: i64) -> Sum {
        let constant = self.constant.wrapping_add(other.constant.wrapping_mul(factor));
        if other.terms.is_empty() {
            return Sum { terms: self.terms.clone(), constant };
        }
        let mut terms = self.terms.to_vec();
        for &(atom, own) in &*other.terms {
            let added = own.wrapping_mul(factor);
            match terms.binary_search_by_key(&atom, |term| term.0) {
                Ok(index) => terms[index].1 = terms[index].1.wrapping_add(added),
                Err(index) => terms.insert(index, (atom, added)),
            }
        }
        terms.retain(|term| term.1 != 0);
        Sum { terms: terms.into(), constant }
    }

    /// This plus `other`.
    pub fn plus(&self, other: impl Into<Sum>) -> Sum {
        self.plus_times(&other.into(), 1)
    }

    /// This minus `other`.
    pub fn minus(&self, other: impl Into<Sum>) -> Sum {
        self.plus_times(&other.into(), -1)
    }

    /// A multiple.
    pub fn times(&self, factor: i64) -> Sum {
        Sum::default().plus_times(self, factor)
    }

    /// The same with each factor and the constant changed.
    pub(super) fn map(&self, change: impl Fn(i64) -> i64) -> Sum {
        let terms = self.terms.iter().map(|&(atom, factor)| (atom, change(factor)));
        Sum { terms: terms.filter(|term| term.1 != 0).collect(), constant: change(self.constant) }
    }

    /// The same with some atoms replaced, all at once.
    pub(super) fn replacing(&self, replacement: impl Fn(Atom) -> Option<Sum>) -> Sum {
        self.terms.iter().fold(self.clone(), |sum, &(atom, factor)| match replacement(atom) {
            Some(new) => sum.plus_times(&new.minus(atom), factor),
            None => sum,
        })
    }

    /// Its terms with the first factor positive, and the sign that they have in it.
    pub(super) fn key(&self) -> (Sum, i64) {
        let (terms, is_negative) = (
            Sum { constant: 0, ..self.clone() },
            self.terms.first().is_some_and(|term| term.1 < 0),
        );
        if is_negative { (terms.times(-1), -1) } else { (terms, 1) }
    }
}

impl From<&Sum> for Sum {
    fn from(sum: &Sum) -> Sum {
        sum.clone()
    }
}

/// A meaning, with the atoms that it depends on and that are not made from others.
type Entry = (Rc<Meaning>, Rc<[Atom]>);

/// The atoms of one function. Equal meanings have equal atoms.
#[derive(Default)]
pub struct Atoms {
    entries: RefCell<Vec<Entry>>,
    known: RefCell<HashMap<Rc<Meaning>, Atom>>,
}

/// An atom that depends on more than this many others gets a meaning of its own.
pub(super) const MAX_ROOTS: usize = 8;

impl Atoms {
    /// The atom with this meaning.
    pub fn get(&self, meaning: Meaning) -> Atom {
        if let Some(&atom) = self.known.borrow().get(&meaning) {
            return atom;
        }
        let atom = Atom(self.entries.borrow().len() as u32);
        let mut roots = Vec::from_iter(meaning.operands().flat_map(|sum| self.roots(sum)));
        roots.extend(meaning.operands().next().is_none().then_some(atom));
        roots.sort_unstable();
        roots.dedup();
        let meaning = Rc::new(meaning);
        self.entries.borrow_mut().push((meaning.clone(), roots.into()));
        self.known.borrow_mut().insert(meaning, atom);
        atom
    }

    /// What an atom stands for.
    pub fn meaning(&self, atom: Atom) -> Rc<Meaning> {
        self.entries.borrow()[atom.0 as usize].0.clone()
    }

    /// The atoms that a sum depends on in the end, with repeats.
    pub fn roots(&self, sum: &Sum) -> Vec<Atom> {
        let entries = self.entries.borrow();
        sum.atoms().flat_map(|atom| entries[atom.0 as usize].1.iter().copied()).collect()
    }

    /// Whether `test` holds for all that an atom depends on in the end.
    pub(super) fn all_roots(&self, atom: Atom, test: impl Fn(Atom) -> bool) -> bool {
        let roots = self.entries.borrow()[atom.0 as usize].1.clone();
        roots.iter().copied().all(test)
    }

    fn is_base(&self, atom: Atom) -> bool {
        use Meaning::*;
        matches!(
            *self.meaning(atom),
            Frame | Context | Packet | Argument(_) | Memory(_) | Variable { .. }
        )
    }

    /// The start of the memory that a sum points into, and the offset from there.
    pub fn split(&self, sum: &Sum) -> Option<(Atom, Sum)> {
        let mut bases = sum.terms.iter().filter(|term| self.is_base(term.0));
        let (Some(&(base, 1)), None) = (bases.next(), bases.next()) else { return None };
        Some((base, sum.minus(base)))
    }

    /// Like [`Atoms::split`], but any one atom that is not known to be a number may be the start.
    pub fn split_any(&self, sum: &Sum) -> Option<(Atom, Sum)> {
        self.split(sum).or_else(|| {
            let mut others = sum.terms.iter().filter(|term| !self.is_number(&term.0.into()));
            let (Some(&(start, 1)), None) = (others.next(), others.next()) else { return None };
            Some((start, sum.minus(start)))
        })
    }

    /// Whether a sum is sure to be no pointer.
    pub fn is_number(&self, sum: &Sum) -> bool {
        use Meaning::*;
        sum.atoms().all(|atom| match *self.meaning(atom) {
            Made { is_number, .. } | Joined { is_number, .. } => is_number,
            Length | Low { .. } | Computed(..) | Swapped(..) | Setting(..) => true,
            _ => false,
        })
    }

    /// Whether a sum is made from a pointer into this frame or a caller's.
    pub(super) fn is_local(&self, sum: &Sum) -> bool {
        sum.atoms().any(|atom| matches!(*self.meaning(atom), Meaning::Frame | Meaning::Argument(_)))
    }
}
