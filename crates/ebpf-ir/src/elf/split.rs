//! Cuts code sections into functions, and turns each offset into them into a reference by id.
//!
//! A function starts wherever anything says so: a symbol, a call, a callback's address or a record of
//! `.BTF.ext`. If some offset into a section cannot be expressed that way, the section is *pinned*.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::btf::StringOffset;
use crate::btf::ext::{Ext, Group};
use crate::error::malformed;
use crate::{
    Binding, Code, Contents, CoreReloc, Entity, FuncId, Function, Line, Object, Opaque, Place,
    RawInsn, Reloc, Result, Section, SectionId, Slot, SymbolId, SymbolKind, TypeId, limits,
};

pub(super) struct CodeSection {
    slots: Vec<Slot>,
    /// The slots at which functions start, each with its id once the section is cut.
    starts: BTreeMap<usize, FuncId>,
    types: HashMap<usize, TypeId>,
    /// Why its functions must stay where they are.
    pinned: Option<Opaque>,
}

impl CodeSection {
    pub fn new(slots: Vec<Slot>) -> CodeSection {
        let mut section =
            CodeSection { slots, starts: BTreeMap::new(), types: HashMap::new(), pinned: None };
        section.start_function(0);
        section
    }

    fn index_of(&self, offset: u64) -> Option<usize> {
        let index = usize::try_from(offset / 8).ok()?;
        (offset.is_multiple_of(8) && index < self.slots.len()).then_some(index)
    }

    pub fn slot_at(&mut self, offset: u64) -> Option<&mut Slot> {
        self.index_of(offset).map(|index| &mut self.slots[index])
    }

    /// Returns the slot at `offset`, if there is one.
    fn start_function(&mut self, offset: u64) -> Option<usize> {
        self.index_of(offset).inspect(|&index| _ = self.starts.insert(index, FuncId(0)))
    }

    /// The function that holds the slot at `offset`, and the slot's index there.
    pub fn locate(&self, offset: u64) -> Option<(FuncId, u32)> {
        let index = self.index_of(offset)?;
        let (start, &function) = self.starts.range(..=index).next_back()?;
        Some((function, (index - start) as u32))
    }

    pub fn pin(&mut self, reason: Opaque) {
        self.pinned.get_or_insert(reason);
    }
}

/// An object whose code is still by section, with every symbol at a plain offset.
#[derive(Default)]
pub(super) struct Unsplit {
    pub object: Object,
    pub code: BTreeMap<SectionId, CodeSection>,
    pub ext: Ext,
}

/// A slot of some section.
type Position = (SectionId, usize);

impl Unsplit {
    pub fn split(mut self) -> Result<Object> {
        self.apply_ext()?;
        self.start_at_symbols()?;
        let references = self.start_at_references()?;
        let count = self.code.values().map(|section| section.starts.len()).sum();
        limits::enforce(count, limits::FUNCTIONS, "functions")?;
        let starts = self.code.values_mut().flat_map(|section| section.starts.values_mut());
        starts.enumerate().for_each(|(index, id)| *id = FuncId::new(index));
        for ((section, slot), (target_section, target_slot)) in references {
            let function = self.code[&target_section].starts[&target_slot];
            self.code.entry(section).and_modify(|code| code.slots[slot].refer_to(function));
        }
        self.cut();
        self.resolve_addresses()?;
        self.place_symbols();
        for (_, function) in self.object.functions.iter_mut() {
            if let Some(reason) = self.code[&function.section].pinned {
                function.pin(reason);
            }
        }
        gather_subprograms(&mut self.object);
        Ok(self.object)
    }

    fn apply_ext(&mut self) -> Result<()> {
        let Object { btf: Some(btf), sections, lines, core_relocs, .. } = &mut self.object else {
            return Ok(());
        };
        let by_name: HashMap<&[u8], SectionId> =
            self.code.keys().rev().map(|&id| (sections[id].name.as_bytes(), id)).collect();
        let section_of = |name: StringOffset| by_name.get(btf.bytes(name)).copied();
        let type_id = |id: u32| Some(TypeId(id)).filter(|id| id.index() < btf.types.len());
        let string = |offset: u32| {
            Some(StringOffset(offset)).filter(|_| (offset as usize) < btf.strings.len())
        };

        for_each_record(
            &self.ext.functions,
            &mut self.code,
            section_of,
            |section, [offset, ty]| {
                let slot = section.start_function(offset.into())?;
                section.types.insert(slot, type_id(ty)?);
                Some(())
            },
        )?;
        for_each_record(
            &self.ext.lines,
            &mut self.code,
            section_of,
            |section, [offset, file, text, position]| {
                let line = Line { file: string(file)?, text: string(text)?, position };
                // Compilers can leave a record after the last instruction, where it describes nothing.
                section
                    .slot_at(offset.into())
                    .into_iter()
                    .for_each(|slot| slot.line = Some(lines.push(line)));
                Some(())
            },
        )?;
        let mut interned = HashMap::new();
        for_each_record(
            &self.ext.core,
            &mut self.code,
            section_of,
            |section, [offset, root, access, kind]| {
                let reloc = CoreReloc { root: type_id(root)?, access: string(access)?, kind };
                let id = *interned.entry(reloc).or_insert_with(|| core_relocs.push(reloc));
                section
                    .slot_at(offset.into())?
                    .reloc
                    .replace(Reloc::Core(id))
                    .is_none()
                    .then_some(())
            },
        )
    }

    fn start_at_symbols(&mut self) -> Result<()> {
        for symbol in self.object.symbols.values() {
            let Place::Section { section, offset } = symbol.place else { continue };
            let Some(code) = self.code.get_mut(&section) else { continue };
            if symbol.kind == SymbolKind::Function {
                let end = offset.saturating_add(symbol.size);
                if offset % 8 != 0 || end > (code.slots.len() * RawInsn::SIZE) as u64 {
                    return Err(malformed!(
                        "the function {:?} does not lie on the instructions of its section",
                        symbol.name
                    ));
                }
                code.start_function(end);
            }
            // Old compilers give functions no symbol type.
            if symbol.kind == SymbolKind::Function || symbol.binding != Binding::Local {
                code.start_function(offset);
            }
        }
        Ok(())
    }

    /// The code section that `symbol` lies in, with its offset.
    fn place_in_code(&self, symbol: SymbolId) -> Option<(SectionId, u64)> {
        let Place::Section { section, offset } = self.object.symbols[symbol].place else {
            return None;
        };
        self.code.contains_key(&section).then_some((section, offset))
    }

    /// Finds the calls and loads that refer to code, and returns each with its target.
    fn start_at_references(&mut self) -> Result<Vec<(Position, Position)>> {
        let (mut found, mut pinned) = (Vec::new(), BTreeSet::new());
        for (&id, section) in &self.code {
            for (index, &Slot { raw, reloc, .. }) in section.slots.iter().enumerate() {
                let place = match reloc {
                    Some(Reloc::Symbol { symbol, .. }) => self.place_in_code(symbol),
                    None if raw.is_function_call() => Some((id, (index * RawInsn::SIZE) as u64)),
                    _ => None,
                };
                let Some((target, base)) = place else { continue };
                let distance =
                    if raw.is_wide() { raw.imm.into() } else { (i64::from(raw.imm) + 1) * 8 };
                if raw.is_wide() || raw.is_function_call() {
                    found.push(((id, index), target, base.wrapping_add_signed(distance)));
                } else {
                    pinned.insert(target);
                }
            }
        }
        for id in pinned {
            self.code.entry(id).and_modify(|section| section.pin(Opaque::Entangled));
        }
        let resolve = |(from, target, offset): (Position, SectionId, u64)| {
            let slot =
                self.code.get_mut(&target).and_then(|section| section.start_function(offset));
            let name = &self.object.sections[from.0].name;
            let slot = slot
                .ok_or_else(|| malformed!("slot {} of {name:?} refers to no function", from.1))?;
            Ok((from, (target, slot)))
        };
        found.into_iter().map(resolve).collect()
    }

    fn cut(&mut self) {
        for (&section, code) in &mut self.code {
            let ends = code.starts.keys().skip(1).copied().chain([code.slots.len()]);
            for (&start, end) in code.starts.keys().zip(ends) {
                let mut slots = code.slots[start..end].to_vec();
                let btf = code.types.get(&start).copied();
                // A compiler's function never runs into the next on purpose, as one in assembly may.
                if btf.is_none() && !Slot::is_self_contained(&slots) {
                    code.pinned.get_or_insert(Opaque::Entangled);
                }
                let mut line = None;
                for slot in &mut slots {
                    line = slot.line.or(line);
                    slot.line = line;
                }
                let code = Code { slots, labels: Vec::new() };
                self.object.functions.push(Function { btf, ..Function::new(section, code) });
            }
        }
    }

    fn place_symbols(&mut self) {
        let Object { symbols, functions, .. } = &mut self.object;
        // A typed symbol names a function better than an untyped one, and a global better than a local.
        let mut ranks = vec![None; functions.id_bound()];
        for (id, symbol) in
            symbols.iter_mut().filter(|(_, symbol)| symbol.kind != SymbolKind::Section)
        {
            let Place::Section { section, offset } = symbol.place else { continue };
            let Some(code) = self.code.get_mut(&section) else { continue };
            let slot = usize::try_from(offset / 8).unwrap_or(usize::MAX);
            let within = code.starts.range(..=slot).next_back();
            let Some((&start, &function)) =
                within.filter(|_| slot <= code.slots.len() && offset % 8 == 0)
            else {
                code.pin(Opaque::StraySymbol);
                continue;
            };
            if slot > start {
                symbol.place = Place::Label;
                functions[function].code.labels.push((slot - start, id));
                continue;
            }
            symbol.place = Place::Function(function);
            let size = (functions[function].code.slots.len() * RawInsn::SIZE) as u64;
            if symbol.size != 0 && symbol.size != size {
                code.pin(Opaque::StraySymbol);
            }
            let rank =
                Some((symbol.kind == SymbolKind::Function, symbol.binding != Binding::Local));
            if rank > ranks[function.index()] {
                (ranks[function.index()], functions[function].symbol) = (rank, Some(id));
            }
        }
    }
}

/// Moves the called functions of sections such as `.text.unlikely` into `.text`.
///
/// aya tells callees apart by their offset alone, so two that came to lie at the same offset of
/// different sections would be linked as one.
fn gather_subprograms(object: &mut Object) {
    let text = object.section_named(Section::TEXT);
    let called = object.functions.values().flat_map(|f| f.code.referenced_functions());
    let strays: Vec<FuncId> = called
        .filter(|&id| !object.is_program(id) && Some(object.functions[id].section) != text)
        .collect();
    let is_fixed = |(id, function): (FuncId, &Function)| function.pinned && !object.is_program(id);
    let holds_data = text.is_some_and(|id| object.sections[id].contents != Contents::Code);
    if strays.is_empty() || holds_data || object.functions.iter().any(is_fixed) {
        return;
    }
    let text = text.unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)));
    strays.into_iter().for_each(|id| object.functions[id].section = text);
}

/// Loaders skip the records of a section that is not there, and so does this.
fn for_each_record<const N: usize>(
    groups: &[Group<N>],
    code: &mut BTreeMap<SectionId, CodeSection>,
    section_of: impl Fn(StringOffset) -> Option<SectionId>,
    mut apply: impl FnMut(&mut CodeSection, [u32; N]) -> Option<()>,
) -> Result<()> {
    for group in groups {
        let Some(section) = section_of(group.section).and_then(|id| code.get_mut(&id)) else {
            continue;
        };
        for &record in &group.records {
            let fault = || {
                malformed!(
                    "the `.BTF.ext` record for offset {:#x} does not fit the code",
                    record[0]
                )
            };
            apply(section, record).ok_or_else(fault)?;
        }
    }
    Ok(())
}
