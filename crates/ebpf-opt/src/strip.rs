//! Drops the parts of an object's BTF that no loader, kernel or generator of bindings reads.
//!
//! Most of a tracer's file describes kernel structs, of which it reads a few fields. Loaders find those
//! in the running kernel by name, so the other fields can go, and with them the types that only they need.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ebpf_ir::btf::{Btf, Kind, StringOffset};
use ebpf_ir::{CoreId, CoreReloc, Entity, Object, Reloc, TypeId};

/// The kinds of CO-RE relocation that ask about a field.
const FIELD_KINDS: std::ops::RangeInclusive<u32> = 0..=5;
/// The kinds for which the kernel or the loader reads the whole of a type: its local id, and a match.
const WHOLE_TYPE_KINDS: [u32; 2] = [6, 12];

/// The way to a field: each index, with the struct or union whose member it picks, if it picks one.
type Path = Vec<(Option<TypeId>, usize)>;

/// Returns whether anything was dropped.
pub(crate) fn trim_types(object: &mut Object) -> bool {
    let Some(btf) = &object.btf else { return false };
    let slots = object.functions.values().flat_map(|function| &function.code.slots);
    let relocs: BTreeMap<CoreId, CoreReloc> = (slots.filter_map(|slot| match slot.reloc {
        Some(Reloc::Core(id)) => Some((id, object.core_relocs[id])),
        _ => None,
    }))
    .collect();
    if relocs.values().any(|reloc| WHOLE_TYPE_KINDS.contains(&reloc.kind)) {
        return false;
    }
    let fields = relocs.iter().filter(|(_, reloc)| FIELD_KINDS.contains(&reloc.kind));
    let paths = fields.map(|(&id, reloc)| Some((id, path(btf, reloc)?)));
    let Some(paths) = paths.collect::<Option<Vec<_>>>() else { return false };

    let whole = laid_out(btf);
    let mut read = BTreeMap::<TypeId, BTreeSet<usize>>::new();
    for &(owner, index) in paths.iter().flat_map(|(_, path)| path) {
        if let Some(owner) = owner.filter(|owner| !whole.contains(owner)) {
            read.entry(owner).or_default().insert(index);
        }
    }
    let mut trimmed = btf.clone();
    let orphans = drop_members(&mut trimmed, &read);
    if orphans.is_empty() {
        return false;
    }
    for (id, path) in paths {
        let step = |&(owner, index): &(Option<TypeId>, usize)| {
            let kept = owner.and_then(|owner| read.get(&owner));
            kept.map_or(index, |kept| kept.range(..index).count()).to_string()
        };
        object.core_relocs[id].access =
            trimmed.add_string(Vec::from_iter(path.iter().map(step)).join(":"));
    }
    // What was there for no reason that we know may have been put there for a generator's sake.
    let doubtful = closure(btf, orphans, |_| true);
    let others = btf.iter().map(|(id, _)| id).filter(|id| !doubtful.contains(id));
    let roots = others.chain(relocs.values().map(|reloc| reloc.root)).chain([TypeId::new(0)]);
    let kept = closure(&trimmed, roots.collect(), |_| true);
    keep_only(object, &trimmed, &kept, &relocs);
    true
}

fn path(btf: &Btf, reloc: &CoreReloc) -> Option<Path> {
    let (mut ty, mut path) = (reloc.root, Path::new());
    for index in btf.string(reloc.access).split(':') {
        let (index, owner) = (index.parse::<usize>().ok()?, btf.resolve(ty));
        let is_member = match &btf[owner].kind {
            // The first index counts whole structs.
            _ if path.is_empty() => false,
            Kind::Struct { members, .. } | Kind::Union { members, .. } => {
                ty = members.get(index)?.ty;
                true
            }
            Kind::Array { element, .. } => {
                ty = *element;
                false
            }
            _ => return None,
        };
        path.push((is_member.then_some(owner), index));
    }
    Some(path)
}

/// The types whose layout somebody reads: those of keys and values, of arguments that are passed whole,
/// whatever is tagged, and all that a variable leads to. A linker merges the types of variables only if
/// they agree at every depth, and a skeleton names them.
fn laid_out(btf: &Btf) -> HashSet<TypeId> {
    let maps = Vec::from_iter(btf.section_variables(".maps").iter().map(|entry| entry.variable));
    let (mut variables, mut roots) = (Vec::new(), Vec::new());
    for (id, ty) in btf.iter() {
        match &ty.kind {
            Kind::Variable { .. } if !maps.contains(&id) => variables.push(id),
            Kind::DeclTag { target, .. } | Kind::TypeTag(target) => roots.push(*target),
            Kind::Prototype { result, parameters } => {
                roots.extend(parameters.iter().map(|parameter| parameter.ty).chain([*result]));
            }
            _ => {}
        }
    }
    // A definition points to its key and its value, and to the definition of any inner map.
    let by_value = |roots| closure(btf, roots, |kind| !matches!(kind, Kind::Pointer(_)));
    let mut definitions = maps;
    for _ in 0..2 {
        let mut inner = Vec::new();
        for id in by_value(definitions) {
            roots.extend(btf.pointee(id).into_iter().chain([id]));
            if let Kind::Array { element, .. } = btf[id].kind {
                inner.extend(btf.pointee(element));
            }
        }
        definitions = inner;
    }
    &by_value(roots) | &closure(btf, variables, |_| true)
}

/// `roots`, and all that they refer to through types that `leads_on`.
fn closure(btf: &Btf, mut roots: Vec<TypeId>, leads_on: fn(&Kind) -> bool) -> HashSet<TypeId> {
    let mut found = HashSet::new();
    while let Some(id) = roots.pop() {
        if found.insert(id) && leads_on(&btf[id].kind) {
            btf[id].clone().visit_types(|part| roots.push(*part));
        }
    }
    found
}

/// Returns the types of the members that it dropped. The others keep their offsets.
fn drop_members(btf: &mut Btf, read: &BTreeMap<TypeId, BTreeSet<usize>>) -> Vec<TypeId> {
    let mut orphans = Vec::new();
    for (&owner, indices) in read {
        if let Kind::Struct { members, .. } | Kind::Union { members, .. } = &mut btf[owner].kind {
            for (index, member) in std::mem::take(members).into_iter().enumerate() {
                match indices.contains(&index) {
                    true => members.push(member),
                    false => orphans.push(member.ty),
                }
            }
        }
    }
    orphans
}

/// Gives `object` the `kept` types of `old`, and only the strings that are still used.
fn keep_only(
    object: &mut Object,
    old: &Btf,
    kept: &HashSet<TypeId>,
    relocs: &BTreeMap<CoreId, CoreReloc>,
) {
    let order = Vec::from_iter(old.iter().map(|(id, _)| id).filter(|id| kept.contains(id)));
    let new_id = |id: TypeId| TypeId::new(order.binary_search(&id).unwrap_or(0));
    let (mut new, mut strings) = (Btf::default(), HashMap::new());
    let mut restring = |offset: &mut StringOffset| {
        let text = old.bytes(*offset);
        *offset = *strings.entry(text).or_insert_with(|| new.add_string(text));
    };
    let mut types = Vec::from_iter(order.iter().map(|&id| old[id].clone()));
    for ty in &mut types {
        ty.visit_types(|id| *id = new_id(*id));
        ty.visit_strings(&mut restring);
    }
    let mut lines = HashSet::new();
    for (_, function) in object.functions.iter_mut() {
        function.btf = function.btf.map(new_id);
        for slot in &mut function.code.slots {
            lines.extend(slot.line);
            // Loaders check that this holds the local id before they put in the kernel's.
            if let Some(Reloc::Core(id)) = slot.reloc
                && relocs[&id].kind == CoreReloc::KERNEL_TYPE_ID
                && slot.raw.imm as usize == relocs[&id].root.index()
            {
                slot.raw.imm = new_id(relocs[&id].root).index() as i32;
            }
        }
    }
    for (id, line) in object.lines.iter_mut() {
        for text in [&mut line.file, &mut line.text] {
            if lines.contains(&id) { restring(text) } else { *text = StringOffset(0) }
        }
    }
    for (id, reloc) in object.core_relocs.iter_mut() {
        reloc.root = new_id(reloc.root);
        match relocs.contains_key(&id) {
            true => restring(&mut reloc.access),
            false => reloc.access = StringOffset(0),
        }
    }
    object.btf = Some(Btf { types, ..new });
}
