//! Adds the sections that a guarded object shares with user space, and moves variables between sections.

use std::collections::HashSet;

use ebpf_ir::btf::{self, Btf, Kind, SectionVariable, Type};
use ebpf_ir::{
    Binding, Contents, FuncId, Object, Place, Reloc, Section, SectionId, Symbol, SymbolId,
    SymbolKind, TypeId,
};

use crate::heap::{DECLARATION, Heap};
use crate::layout::{CONTROL_SECTION, Control, HEAP_SECTION, MAGIC, VERSION};
use crate::variables::{ALLOCATOR, Variables};

/// The variable before the heap.
pub(crate) const STAMP: &str = "heap_stamp";

/// Makes a section of 64-bit words. Loaders map only sections that have global variables in BTF.
struct Words<'a> {
    object: &'a mut Object,
    section: SectionId,
    word: TypeId,
    described: Vec<SectionVariable>,
}

impl<'a> Words<'a> {
    fn new(object: &'a mut Object, section: SectionId) -> Words<'a> {
        let kind = Kind::Int { size: 8, encoding: 64 };
        let word = object.btf.get_or_insert_default().add_type("unsigned long long", kind);
        Words { section, object, word, described: Vec::new() }
    }

    fn add(&mut self, name: &str, offset: u64) -> SymbolId {
        let kind = Kind::Variable { ty: self.word, linkage: btf::GLOBAL };
        let variable = self.object.btf.get_or_insert_default().add_type(name, kind);
        self.described.push(SectionVariable { variable, offset: offset as u32, size: 8 });
        self.object.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::Object,
            binding: Binding::Global,
            visibility: 0,
            place: Place::Section { section: self.section, offset },
            size: 8,
        })
    }

    fn finish(mut self, size: u64) {
        self.described.sort_by_key(|entry| entry.offset);
        let kind = Kind::Section { size: size as u32, variables: self.described };
        let name = &self.object.sections[self.section].name;
        let btf = self.object.btf.get_or_insert_default();
        match section_type(btf, name) {
            Some(id) => btf[id].kind = kind,
            None => _ = btf.add_type(name, kind),
        }
    }
}

/// Returns the symbol at the start of the section.
pub(crate) fn add_control(object: &mut Object, fuel: u32, heap: Option<&Heap>) -> SymbolId {
    let mut bytes = vec![0; Control::WORDS * 8];
    let mut set = |word: Control, value: u64| {
        object.endian.write(value, &mut bytes[word.offset() as usize..][..8]);
    };
    set(Control::Version, MAGIC + VERSION);
    set(Control::Fuel, fuel.into());
    if let Some(heap) = heap {
        set(Control::HeapAddress, heap.window.address);
        set(Control::HeapBytes, heap.window.bytes);
        set(Control::HeapStamp, heap.stamp);
        set(Control::HeapOffset, heap.offset);
        set(Control::Allocator, heap.allocator);
        set(Control::ImageAddress, heap.image_address);
        set(Control::ImageBytes, heap.image.len() as u64);
        bytes.extend(&heap.image);
    }
    let size = bytes.len() as u64;
    let section = object.sections.push(Section::data(CONTROL_SECTION, bytes));
    let mut words = Words::new(object, section);
    let named = Control::NAMES.iter().zip((0..).step_by(8));
    let symbols: Vec<_> = named.map(|(name, offset)| words.add(name, offset)).collect();
    words.finish(size);
    symbols[0]
}

/// Returns the symbol of the section. Variables keep their old symbols for now.
pub(crate) fn add_heap(object: &mut Object, heap: &Heap, variables: &Variables) -> SymbolId {
    let size = heap.offset + heap.window.map_bytes();
    let section = object.section_named(HEAP_SECTION);
    let section = section.unwrap_or_else(|| object.sections.push(Section::zeros(HEAP_SECTION, 0)));
    object.sections[section].contents = Contents::Zeros(size);
    let mut words = Words::new(object, section);
    words.add(STAMP, heap.offset);
    hide_allocator(words.object, variables);
    let mut described = HashSet::new();
    for (id, variable) in variables.iter() {
        let moved =
            heap.addresses.get(&id).map(|&address| heap.offset + heap.window.map_offset(address));
        if let Some((offset, btf)) = moved.or((id.0 == section).then_some(id.1)).zip(variable.btf) {
            words.described.push(SectionVariable {
                variable: btf,
                offset: offset as u32,
                size: variable.bytes as u32,
            });
            described.insert(btf);
        }
    }
    for ty in words.object.btf.iter_mut().flat_map(|btf| &mut btf.types) {
        if let Kind::Section { variables, .. } = &mut ty.kind {
            variables.retain(|entry| !described.contains(&entry.variable));
        }
    }
    words.finish(size);
    let place = Place::Section { section, offset: 0 };
    let own =
        object.symbols.iter().find(|(_, it)| it.kind == SymbolKind::Section && it.place == place);
    own.map(|(id, _)| id).unwrap_or_else(|| object.symbols.push(Symbol::of_section(section)))
}

/// A skeleton that named the allocator would not compile without `heap.h`.
fn hide_allocator(object: &mut Object, variables: &Variables) {
    for (_, variable) in variables.iter().filter(|(_, variable)| variable.name == ALLOCATOR) {
        variable
            .symbol
            .into_iter()
            .for_each(|symbol| object.symbols[symbol].binding = Binding::Local);
        if let Some((btf, ty)) = object.btf.as_mut().zip(variable.btf)
            && let Kind::Variable { linkage, .. } = &mut btf[ty].kind
        {
            *linkage = btf::STATIC;
        }
    }
}

/// Moves the variables' symbols, and drops the sections that this leaves idle.
pub(crate) fn move_variables(
    object: &mut Object,
    start: SymbolId,
    heap: &Heap,
    variables: &Variables,
    rewritten: &HashSet<FuncId>,
) {
    let Place::Section { section, .. } = object.symbols[start].place else { return };
    redirect_unguarded_code(object, start, heap, variables, rewritten);
    let mut vacated = Vec::from_iter(object.section_named(DECLARATION));
    for (&id, &address) in &heap.addresses {
        if let Contents::Data { relocs, .. } = &mut object.sections[id.0].contents {
            relocs.retain(|reloc| !(id.1..id.1 + variables[id].bytes).contains(&reloc.offset));
        }
        if let Some(symbol) = variables[id].symbol {
            let offset = heap.offset + heap.window.map_offset(address);
            object.symbols[symbol].place = Place::Section { section, offset };
            vacated.push(id.0);
        }
    }
    for id in vacated {
        if object.sections.get(id).is_some_and(|it| it.name == DECLARATION || is_idle(object, id)) {
            let removed = object.sections.remove(id);
            removed.iter().zip(&mut object.btf).for_each(|(it, btf)| forget_section(btf, &it.name));
        }
    }
}

/// Code that was left alone must find a variable where it now lies.
fn redirect_unguarded_code(
    object: &mut Object,
    start: SymbolId,
    heap: &Heap,
    variables: &Variables,
    rewritten: &HashSet<FuncId>,
) {
    let functions = object.functions.iter().map(|(id, _)| id);
    for function in Vec::from_iter(functions.filter(|id| !rewritten.contains(id))) {
        for index in 0..object.functions[function].code.slots.len() {
            let mut slot = object.functions[function].code.slots[index];
            if let Some(Reloc::Symbol { symbol, kind }) = slot.reloc
                && let Some((id, within)) = variables.at(object, symbol, slot.raw.imm as u64)
                && let Some(address) = heap.addresses.get(&id)
            {
                slot.reloc = Some(Reloc::Symbol { symbol: start, kind });
                slot.raw.imm =
                    (heap.offset + heap.window.map_offset(address.wrapping_add(within))) as i32;
                object.functions[function].code.slots[index] = slot;
            }
        }
    }
}

fn is_idle(object: &Object, id: SectionId) -> bool {
    let is_inside =
        |symbol: &Symbol| matches!(symbol.place, Place::Section { section, .. } if section == id);
    let mut referred = object.functions.values().flat_map(|it| it.code.referenced_symbols());
    object
        .sections
        .values()
        .all(|section| section.relocs().is_empty() || !section.holds_variables())
        && !referred.any(|symbol| is_inside(&object.symbols[symbol]))
        && !object.symbols.values().any(|it| is_inside(it) && it.kind != SymbolKind::Section)
}

/// Other types keep their ids, which CO-RE relocations hold as placeholders.
fn forget_section(btf: &mut Btf, name: &str) {
    let variables = Vec::from_iter(btf.section_variables(name).iter().map(|entry| entry.variable));
    for id in variables.into_iter().chain(section_type(btf, name)) {
        btf[id] = Type { name: Default::default(), kind: Kind::Pointer(TypeId(0)), flag: false };
    }
}

fn section_type(btf: &Btf, name: &str) -> Option<TypeId> {
    let sections = btf.iter().filter(|(_, ty)| matches!(ty.kind, Kind::Section { .. }));
    sections.map(|(id, _)| id).find(|&id| btf.name(id) == name)
}
