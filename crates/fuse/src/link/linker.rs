//! The merged object while it is being built, which each step of the merge adds to.

use std::collections::{BTreeMap, HashMap, HashSet};

use ebpf_ir::btf::{Kind, SectionVariable};
use ebpf_ir::{
    Binding, CoreId, CoreReloc, FuncId, Object, Remedy, Section, SectionId, Symbol, SymbolId,
};

use super::index::Location;
use super::needed::Needed;
use super::part::Part;
use super::sections;
use super::sharing::{Key, Sharing};
use super::types::Types;
use crate::error::usage;
use crate::report::{Merge, NameKind, Rename};
use crate::{Result, Settings, Source};

/// Something of a part that has a name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Named {
    Item(Location),
    Function(FuncId),
    /// A section that cannot be laid end to end with its namesakes.
    Section(SectionId),
}

pub(super) struct Linker<'a> {
    pub parts: &'a [Part<'a>],
    pub sharing: Sharing,
    pub needed: Needed,
    pub out: Object,
    pub types: Types,
    /// The names that have been given out, and those that some input has.
    pub taken: HashSet<String>,
    pub original_names: HashSet<&'a str>,
    pub names: HashMap<(usize, Named), String>,
    /// Whether the programs of the first part are still to be attached.
    pub keeps_entries: bool,
    pub is_outline: bool,
    pub separates_variables: bool,
    pub renames: Vec<Rename>,
    pub sections: HashMap<String, SectionId>,
    section_symbols: HashMap<SectionId, SymbolId>,
    /// Where each part's data section starts, if it was copied whole.
    pub bases: HashMap<(usize, SectionId), Location>,
    pub items: HashMap<Key, (Location, Option<SymbolId>)>,
    pub externs: HashMap<&'a str, SymbolId>,
    pub functions: HashMap<(usize, FuncId), FuncId>,
    pub core_relocs: HashMap<CoreReloc, CoreId>,
    /// The entries of each BTF section.
    pub variables: BTreeMap<String, Vec<SectionVariable>>,
}

impl<'a> Linker<'a> {
    pub fn new(
        files: &[Source<'a>],
        parts: &'a [Part<'a>],
        settings: &Settings,
    ) -> Result<Linker<'a>> {
        let sharing = Sharing::new(parts, &settings.share)?;
        let objects = || files.iter().map(|file| file.object);
        let symbols = objects().flat_map(|object| object.symbols.values());
        let sections = objects().flat_map(|object| object.sections.values());
        let sections = sections.map(|section| section.name.as_str());
        Ok(Linker {
            parts,
            needed: Needed::new(parts, &sharing),
            taken: sharing.owners.keys().cloned().collect(),
            sharing,
            out: Object {
                endian: parts[0].object.endian,
                had_dwarf: objects().any(|object| object.had_dwarf),
                ..Object::default()
            },
            types: Types::join(&objects().map(|object| object.btf.as_ref()).collect::<Vec<_>>()),
            original_names: symbols.map(|symbol| symbol.name.as_str()).chain(sections).collect(),
            names: HashMap::new(),
            keeps_entries: parts[0].members.is_empty(),
            is_outline: settings.is_outline,
            separates_variables: settings.separates_variables,
            renames: Vec::new(),
            sections: HashMap::new(),
            section_symbols: HashMap::new(),
            bases: HashMap::new(),
            items: HashMap::new(),
            externs: HashMap::new(),
            functions: HashMap::new(),
            core_relocs: HashMap::new(),
            variables: BTreeMap::new(),
        })
    }

    pub fn reserve(&mut self, name: &str, section: &str) -> Result<FuncId> {
        if !self.taken.insert(name.to_owned()) {
            return Err(usage!("{name} is the name of a pinned or shared map; choose another")
                .with(Remedy::ChooseName));
        }
        let section = self.section(&Section::code(section));
        Ok(self.out.add_function(name, Binding::Global, section, Default::default()))
    }

    /// For what nobody looks up: `name` if it is free, or else one that ends in the input's number.
    pub fn free_name(&mut self, part: &Part, name: &str) -> String {
        let (mut new, suffix) = (name.to_owned(), format!("_{}", part.input + 1));
        while (new != name && self.original_names.contains(&*new))
            || !self.taken.insert(new.clone())
        {
            new += &suffix;
        }
        new
    }

    pub fn report_rename(&mut self, part: &Part, kind: NameKind, from: &str, to: &str) {
        if from != to {
            let (file, from, to) = (part.name.to_owned(), from.to_owned(), to.to_owned());
            self.renames.push(Rename { input: part.input, file, kind, from, to });
        }
    }

    /// The output's section with the name of `empty`, which is added if there is none.
    pub fn section(&mut self, empty: &Section) -> SectionId {
        *self
            .sections
            .entry(empty.name.clone())
            .or_insert_with(|| self.out.sections.push(empty.clone()))
    }

    pub fn section_symbol(&mut self, section: SectionId) -> SymbolId {
        let add = || self.out.symbols.push(Symbol::of_section(section));
        *self.section_symbols.entry(section).or_insert_with(add)
    }

    pub fn finish(mut self, license: Option<String>) -> (Object, Merge) {
        for (name, mut variables) in std::mem::take(&mut self.variables) {
            variables.sort_by_key(|variable| variable.offset);
            // With a size, loaders take the offsets as they are. Sections of externs have none.
            let size =
                self.sections.get(&name).map_or(0, |&id| sections::size(&self.out.sections[id]));
            self.types.btf.add_type(&name, Kind::Section { size: size as u32, variables });
        }
        for (file, from, to) in self.types.separate_namesakes() {
            if let Some(part) = self.parts.iter().find(|part| part.file == file) {
                self.report_rename(part, NameKind::Type, &from, &to);
            }
        }
        let has_btf = self.parts.iter().any(|part| part.object.btf.is_some());
        self.out.btf = has_btf.then_some(self.types.btf);

        let mut seen: HashSet<(usize, FuncId)> =
            self.needed.functions.iter().map(|&(part, id)| (self.parts[part].file, id)).collect();
        let programs =
            self.parts.iter().flat_map(|part| part.object.programs().map(move |id| (part, id)));
        let dropped = programs.filter(|(part, id)| seen.insert((part.file, *id)));
        let report = Merge {
            dropped_programs: dropped
                .map(|(part, id)| part.object.function_name(id).into_owned())
                .collect(),
            renames: self.renames,
            shared: self.sharing.shared.into_iter().collect(),
            license,
        };
        (self.out, report)
    }
}
