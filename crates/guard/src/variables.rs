//! The object's global variables, and which of them move into the heap.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ebpf_ir::btf::{Btf, Kind};
use ebpf_ir::{
    Contents, DataReloc, DataTarget, Object, Place, SectionId, SymbolId, SymbolKind, TypeId,
};

/// The variable that `HEAP()` defines.
pub(crate) const ALLOCATOR: &str = "heap_allocator";

/// Where a variable starts.
pub(crate) type VariableId = (SectionId, u64);

pub(crate) struct Variable {
    /// A string literal may have none.
    pub symbol: Option<SymbolId>,
    pub name: String,
    pub bytes: u64,
    /// Its BTF variable.
    pub btf: Option<TypeId>,
}

pub(crate) struct Variables {
    all: BTreeMap<VariableId, Variable>,
    pub moved: BTreeSet<VariableId>,
    /// Those that stay, and whose accesses are bounded one by one.
    pub confined: BTreeSet<VariableId>,
    /// Whether the lengths of buffers in the heap are bounded in the same way.
    pub bounds_lengths: bool,
    /// Those in which a program stores the kernel's pointers, or that hold kptrs.
    pub with_kernel_pointers: BTreeSet<VariableId>,
    /// The offsets, in any structure, at which a program stores addresses from outside.
    pub foreign_offsets: BTreeSet<i64>,
}

impl Variables {
    pub fn of(object: &Object) -> Variables {
        let mut all = named(object);
        add_literals(object, &mut all);
        let has_kptr = |variable: &Variable| type_holds(object, variable.btf, is_kptr);
        let with_kptrs = all.iter().filter(|(_, variable)| has_kptr(variable));
        let with_kernel_pointers = with_kptrs.map(|(&id, _)| id).collect();
        Variables {
            all,
            moved: BTreeSet::new(),
            confined: BTreeSet::new(),
            bounds_lengths: false,
            with_kernel_pointers,
            foreign_offsets: BTreeSet::new(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (VariableId, &Variable)> {
        self.all.iter().map(|(&id, variable)| (id, variable))
    }

    /// The variable in which an address lies, and how far into it.
    pub fn at(&self, object: &Object, symbol: SymbolId, addend: u64) -> Option<(VariableId, u64)> {
        let Place::Section { section, offset } = object.symbols.get(symbol)?.place else {
            return None;
        };
        let is_section = object.symbols[symbol].kind == SymbolKind::Section;
        let named = if is_section { offset.wrapping_add(addend) } else { offset };
        let (&id, _) = self.all.range((section, 0)..=(section, named)).next_back()?;
        Some((id, offset.wrapping_add(addend).wrapping_sub(id.1)))
    }

    /// Where the last variable that stays in a section ends.
    pub fn end_of_unmoved(&self, section: SectionId) -> u64 {
        let staying = self.all.iter().filter(|(id, _)| id.0 == section && !self.moved.contains(id));
        staying.map(|(id, variable)| id.1 + variable.bytes).max().unwrap_or(0)
    }

    /// A variable in `section` that holds something which the kernel manages.
    pub fn managed_in(&self, object: &Object, section: SectionId) -> Option<&Variable> {
        let mut inside = self.all.range((section, 0)..=(section, u64::MAX)).map(|it| it.1);
        inside.find(|variable| type_holds(object, variable.btf, is_kernels))
    }

    /// The pointers in a variable's initial value: where each lies in it, and what it points to.
    pub fn initial_pointers(
        &self,
        object: &Object,
        id: VariableId,
    ) -> Vec<(u64, Option<(VariableId, u64)>)> {
        let section = &object.sections[id.0];
        let pointer = |reloc: &DataReloc| {
            let within = reloc.offset.checked_sub(id.1).filter(|&at| at < self[id].bytes)?;
            let stored = section.bytes().get(reloc.offset as usize..)?.get(..8)?;
            let addend = object.endian.read(stored).wrapping_add_signed(reloc.addend);
            let DataTarget::Symbol(symbol) = reloc.target else { return Some((within, None)) };
            Some((within, self.at(object, symbol, addend)))
        };
        section.relocs().iter().filter_map(pointer).collect()
    }
}

impl std::ops::Index<VariableId> for Variables {
    type Output = Variable;

    fn index(&self, id: VariableId) -> &Variable {
        &self.all[&id]
    }
}

fn named(object: &Object) -> BTreeMap<VariableId, Variable> {
    let (mut by_name, mut by_place) = (HashMap::new(), HashMap::new());
    for btf in object.btf.iter() {
        for (id, ty) in btf.iter() {
            match &ty.kind {
                Kind::Variable { .. } => _ = by_name.insert(btf.bytes(ty.name), id),
                Kind::Section { variables, .. } => by_place.extend(variables.iter().map(|it| {
                    let name = btf.bytes(btf[it.variable].name);
                    ((name, btf.bytes(ty.name), u64::from(it.offset)), it.variable)
                })),
                _ => {}
            }
        }
    }
    let variable = |(id, symbol): (SymbolId, &ebpf_ir::Symbol)| {
        let Place::Section { section, offset } = symbol.place else { return None };
        // Statics of linked objects may share a name. Until linking, BTF has no offsets for globals.
        let name = symbol.name.as_bytes();
        let place = (name, object.sections.get(section)?.name.as_bytes(), offset);
        let btf = by_place.get(&place).or(by_name.get(name)).copied();
        let fits = offset.checked_add(symbol.size)? <= size_of(object, section);
        (fits && symbol.size > 0 && object.sections[section].holds_variables()).then(|| {
            let name = symbol.name.clone();
            ((section, offset), Variable { symbol: Some(id), name, bytes: symbol.size, btf })
        })
    };
    object.symbols.iter().filter_map(variable).collect()
}

/// Makes variables of the read-only data that no symbol covers. Each string is one of its own, as
/// the kernel can no longer print one that has moved.
fn add_literals(object: &Object, all: &mut BTreeMap<VariableId, Variable>) {
    for (id, section) in object.sections.iter().filter(|(_, it)| it.is_in_family(".rodata")) {
        let covered = all.range((id, 0)..=(id, u64::MAX)).map(|(at, it)| (at.1, at.1 + it.bytes));
        let covered: Vec<_> = covered.chain([(size_of(object, id), 0)]).collect();
        let (mut start, holds_strings) = (0, section.is_in_family(".rodata.str1"));
        for (next, end) in covered {
            let stretch = section.bytes().get(start as usize..next as usize).unwrap_or_default();
            for literal in stretch.split_inclusive(|&byte| holds_strings && byte == 0) {
                let (name, bytes) = (format!("{}+{start}", section.name), literal.len() as u64);
                all.insert((id, start), Variable { symbol: None, name, bytes, btf: None });
                start += bytes;
            }
            start = start.max(end);
        }
    }
}

fn size_of(object: &Object, section: SectionId) -> u64 {
    match object.sections.get(section).map(|section| &section.contents) {
        Some(Contents::Zeros(size)) => *size,
        Some(Contents::Data { bytes, .. }) => bytes.len() as u64,
        _ => 0,
    }
}

/// Whether `test` is true of a type or of any part of it. Pointers are not followed.
pub(crate) fn type_holds(
    object: &Object,
    ty: Option<TypeId>,
    test: impl Fn(&Btf, TypeId) -> bool,
) -> bool {
    let Some(btf) = &object.btf else { return false };
    let (mut pending, mut seen) = (Vec::from_iter(ty), HashSet::new());
    while let Some(ty) = pending.pop() {
        if test(btf, ty) {
            return true;
        }
        if seen.insert(ty) && !matches!(btf[ty].kind, Kind::Pointer(_)) {
            btf[ty].clone().visit_types(|part| pending.push(*part));
        }
    }
    false
}

pub(crate) fn is_kptr(btf: &Btf, ty: TypeId) -> bool {
    let Kind::Pointer(target) = btf[ty].kind else { return false };
    matches!(btf[target].kind, Kind::TypeTag(_)) && btf.name(target).contains("ptr")
}

pub(crate) fn is_kernels(btf: &Btf, ty: TypeId) -> bool {
    is_kptr(btf, ty) || ebpf_ir::btf::MANAGED_FIELDS.contains(&&*btf.name(ty))
}
