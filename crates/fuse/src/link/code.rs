//! Copies functions and externs, and points their relocations at the merged object.

use std::collections::HashMap;

use ebpf_ir::btf::SectionVariable;
use ebpf_ir::{
    Binding, Code, CoreReloc, FuncId, Function, Line, LineId, Opaque, Place, Reloc, Slot, Symbol,
    SymbolId, SymbolKind,
};

use super::linker::{Linker, Named};
use super::part::Part;
use crate::Result;
use crate::describe::identifier;
use crate::error::{refuse, usage};

/// The kinds of CO-RE relocation whose placeholder is the id of a type.
const TYPE_ID_KINDS: [u32; 2] = [6, 7];

/// What two declarations of one extern must agree on: a variable's size, or a function's arity.
fn outline(part: &Part, name: &str) -> Option<(Option<u32>, Option<usize>)> {
    let (btf, id) = (part.object.btf.as_ref()?, part.index.externs.get(name.as_bytes())?.0);
    Some((btf.size_of(id), btf.signature(id).map(|signature| signature.1.len())))
}

impl Linker<'_> {
    pub(super) fn add_externs(&mut self) -> Result<()> {
        let mut first_users: HashMap<&str, &Part> = HashMap::new();
        for &(number, id) in &self.needed.externs {
            let part = &self.parts[number];
            let symbol = &part.object.symbols[id];
            let name = symbol.name.as_str();
            if let Some(&first) = first_users.get(name) {
                if outline(first, name) != outline(part, name) {
                    return Err(refuse!(
                        part.input,
                        "it declares the extern {name} differently from {}; make them agree",
                        first.name
                    ));
                }
                // The chain does not load if any member cannot do without it.
                if symbol.binding != Binding::Weak {
                    self.out.symbols[self.externs[name]].binding = symbol.binding;
                }
                continue;
            }
            if !self.taken.insert(name.to_owned()) {
                return Err(usage!(
                    "{name} is an extern of {}, so nothing else can have that name",
                    part.name
                ));
            }
            first_users.insert(name, part);
            self.externs.insert(name, self.out.symbols.push(symbol.clone()));
            if let (Some(btf), Some(&(ty, listing))) =
                (&part.object.btf, part.index.externs.get(name.as_bytes()))
            {
                let variable = self.types.declare(part.file, btf, ty, name);
                if let Some((section, size)) = listing {
                    let entries = self.variables.entry(btf.name(section).into_owned()).or_default();
                    entries.push(SectionVariable { variable, offset: 0, size });
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_functions(&mut self) -> Result<()> {
        let mut functions: Vec<_> = self.needed.functions.iter().copied().collect();
        // The members, which are about to go, come last.
        functions.sort_by_key(|key| !self.needed.referenced.contains(key));
        for &(number, id) in &functions {
            self.declare_function(number, id)?;
        }
        let mut lines = HashMap::new();
        for (number, id) in functions {
            let mut slots = self.parts[number].object.functions[id].code.slots.clone();
            for slot in &mut slots {
                self.relocate(number, slot).ok_or_else(|| {
                    let part = &self.parts[number];
                    let name = part.object.function_name(id);
                    refuse!(part.input, "{name} refers to something that is neither a function, a map, a variable nor an extern")
                })?;
                let key = |line| (self.parts[number].file, line);
                slot.line = slot
                    .line
                    .map(key)
                    .map(|key| *lines.entry(key).or_insert_with(|| self.line(number, key.1)));
            }
            self.out.functions[self.functions[&(number, id)]].code.slots = slots;
        }
        Ok(())
    }

    fn declare_function(&mut self, number: usize, id: FuncId) -> Result<()> {
        let part = &self.parts[number];
        let (object, function) = (part.object, &part.object.functions[id]);
        // A member is copied, and of what points into it only jump tables can be copied too.
        if function.pinned
            || function.kept == Some(Opaque::AddressWithin) && part.members.contains(&id)
        {
            let (name, why) = (object.function_name(id), function.kept.unwrap_or(Opaque::Pinned));
            return Err(refuse!(part.input, "{name} cannot be moved: {why}"));
        }
        let section = self.section(&object.sections[function.section]);
        let empty = Function::new(section, Code::default());
        let new = self.out.functions.push(Function { kept: function.kept, ..empty });
        self.functions.insert((number, id), new);
        let typed = function.btf.zip(object.btf.as_ref());
        let Some(old_name) = part.function_name(id) else { return Ok(()) };
        let settled = self.names.get(&(number, Named::Function(id))).cloned();
        let name = settled.unwrap_or_else(|| self.free_name(part, &old_name));
        // A symbol's name need not be an identifier, as that of a type must.
        self.out.functions[new].btf = typed.map(|(ty, btf)| {
            let name = if name == old_name { btf.name(ty) } else { identifier(&name).into() };
            self.types.declare(part.file, btf, ty, &name)
        });
        let symbol = function.symbol.map(|id| Symbol {
            name,
            place: Place::Function(new),
            ..object.symbols[id]
        });
        self.out.functions[new].symbol = symbol.map(|symbol| self.out.symbols.push(symbol));
        Ok(())
    }

    fn line(&mut self, number: usize, id: LineId) -> LineId {
        let object = self.parts[number].object;
        let line = object.lines[id];
        let mut string =
            |offset| self.types.string(object.btf.as_ref().map_or(&[], |btf| btf.bytes(offset)));
        self.out.lines.push(Line { file: string(line.file), text: string(line.text), ..line })
    }

    fn relocate(&mut self, number: usize, slot: &mut Slot) -> Option<()> {
        let part = &self.parts[number];
        match &mut slot.reloc {
            Some(Reloc::Placeholder) | None => {}
            Some(Reloc::Function(function)) => *function = self.functions[&(number, *function)],
            Some(Reloc::Symbol { symbol, .. }) => {
                let addend;
                (*symbol, addend) = self.symbol(number, *symbol, slot.raw.imm as u64)?;
                slot.raw.imm = addend as i32;
            }
            Some(Reloc::Core(id)) => {
                let old = part.object.core_relocs[*id];
                let access = self.types.string(part.object.btf.as_ref()?.bytes(old.access));
                let new = CoreReloc { root: self.types.id(part.file, old.root), access, ..old };
                if TYPE_ID_KINDS.contains(&old.kind) {
                    slot.raw.imm = new.root.0 as i32;
                }
                *id =
                    *self.core_relocs.entry(new).or_insert_with(|| self.out.core_relocs.push(new));
            }
        }
        Some(())
    }

    /// What stands for `symbol` plus `addend`: an item's own symbol if the input used one, and
    /// otherwise that of the section.
    pub(super) fn symbol(
        &mut self,
        number: usize,
        id: SymbolId,
        addend: u64,
    ) -> Option<(SymbolId, u64)> {
        let part = &self.parts[number];
        let symbol = &part.object.symbols[id];
        let Place::Section { section, offset } = symbol.place else {
            return Some((*self.externs.get(symbol.name.as_str())?, addend));
        };
        let (is_own, address) = (symbol.kind != SymbolKind::Section, offset.wrapping_add(addend));
        let start = part.index.covering((section, if is_own { offset } else { address }));
        let item = start.and_then(|start| {
            Some((start.1, self.items.get(&self.sharing.resolve((number, start)))?))
        });
        let (home, address) = match item {
            Some((start, &(_, Some(symbol)))) if is_own => {
                return Some((symbol, address.wrapping_sub(start)));
            }
            Some((start, &((home, base), _))) => {
                (home, base.wrapping_add(address.wrapping_sub(start)))
            }
            None => self
                .bases
                .get(&(number, section))
                .map(|&(home, base)| (home, base.wrapping_add(address)))?,
        };
        Some((self.section_symbol(home), address))
    }
}
