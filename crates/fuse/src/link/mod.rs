//! Merges objects into one: their code, maps, data, externs, licences and BTF.
//!
//! Each [`Part`] has maps and variables of its own, as if it had been loaded alone. Only maps that
//! are pinned by name, and what the user asks to share, become one. Any other clash of names is
//! settled in [`names`].

mod code;
mod data;
mod index;
mod license;
mod names;
mod needed;
mod sharing;
mod types;

use std::collections::{BTreeMap, HashMap, HashSet};

use ebpf_ir::btf::{Kind, SectionVariable};
use ebpf_ir::{
    Binding, CoreId, CoreReloc, FuncId, Object, Place, Remedy, Section, SectionId, Symbol,
    SymbolId, SymbolKind,
};

use self::index::{Index, Location};
use self::names::Named;
use self::needed::Needed;
use self::sharing::{Key, Sharing};
use self::types::Types;
use crate::error::{refuse, usage};
use crate::report::{Merge, NameKind, Rename};
use crate::{Result, Settings, Source};

/// libxdp's description of each program's place in a chain.
pub(crate) const RUN_CONFIG: &str = ".xdp_run_config";

/// One copy of a file.
struct Part<'a> {
    /// Its position among the files.
    file: usize,
    /// The position of the first input that uses it.
    input: usize,
    name: &'a str,
    object: &'a Object,
    index: &'a Index<'a>,
    /// The programs that are about to become part of another.
    members: Vec<FuncId>,
    /// The functions that stay under their own names.
    kept: Vec<FuncId>,
    /// The names that the user has chosen, by those that they replace.
    requested: HashMap<String, String>,
}

impl Part<'_> {
    /// What something called `name` here is to be called, unless that clashes.
    fn wanted_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.requested.get(name).map_or(name, String::as_str)
    }

    /// A static function may have neither a symbol nor a type.
    fn function_name(&self, id: FuncId) -> Option<String> {
        let (object, function) = (self.object, &self.object.functions[id]);
        let by_type = || Some(object.btf.as_ref()?.name(function.btf?).into_owned());
        function.symbol.map(|symbol| object.symbol_name(symbol).to_owned()).or_else(by_type)
    }
}

/// A function that the merged object must hold.
#[derive(Clone, Copy)]
pub(crate) struct Root {
    /// The position of the input that asks for it.
    pub input: usize,
    pub file: usize,
    pub function: FuncId,
    /// Whether it joins a chain. A program that does so twice gets a second copy of its file.
    pub is_member: bool,
}

pub(crate) struct Linked {
    pub object: Object,
    /// The new id of each root.
    pub roots: Vec<FuncId>,
    pub new_program: Option<FuncId>,
    /// Each function's input, and its name there.
    pub origins: HashMap<FuncId, (usize, String)>,
    pub report: Merge,
}

struct Linker<'a> {
    parts: &'a [Part<'a>],
    sharing: Sharing,
    needed: Needed,
    out: Object,
    types: Types,
    /// The names that have been given out, and those that some input has.
    taken: HashSet<String>,
    original_names: HashSet<&'a str>,
    names: HashMap<(usize, Named), String>,
    /// Whether the programs of the first part are still to be attached.
    keeps_entries: bool,
    is_outline: bool,
    renames: Vec<Rename>,
    sections: HashMap<String, SectionId>,
    section_symbols: HashMap<SectionId, SymbolId>,
    /// Where each part's data section starts, if it was copied whole.
    bases: HashMap<(usize, SectionId), Location>,
    items: HashMap<Key, (Location, Option<SymbolId>)>,
    externs: HashMap<&'a str, SymbolId>,
    functions: HashMap<(usize, FuncId), FuncId>,
    core_relocs: HashMap<CoreReloc, CoreId>,
    /// The entries of each BTF section.
    variables: BTreeMap<String, Vec<SectionVariable>>,
}

/// Whether the merged object gets a section of this name that is made anew.
fn is_rebuilt(section: &Section) -> bool {
    section.name == license::SECTION || section.name == RUN_CONFIG
}

fn is_struct_ops(section: &Section) -> bool {
    section.name.trim_start_matches('?').starts_with(".struct_ops")
}

/// `new_program` is the name and section of one that is yet to be written. It comes first in its section.
pub(crate) fn link(
    files: &[Source],
    roots: &[Root],
    new_program: Option<(&str, &str)>,
    settings: &Settings,
) -> Result<Linked> {
    let indexes: Vec<Index> = files.iter().map(|file| Index::new(file.object)).collect();
    let (mut parts, homes) = divide(files, &indexes, roots)?;
    names::request(&mut parts, (roots, &homes), &settings.renames)?;
    let license = match settings.license.as_deref() {
        Some(text) if text.contains('\0') => {
            return Err(usage!("the licence has a zero byte").with(Remedy::ChooseLicense));
        }
        Some(text) => Some(text.to_owned()),
        None => license::merge(&parts)?,
    };
    let mut linker = Linker::new(files, &parts, settings)?;
    let new_program = new_program.map(|(name, section)| linker.reserve(name, section));
    let new_program = new_program.transpose()?;
    linker.add_externs()?;
    linker.settle_names()?;
    linker.add_data()?;
    linker.add_functions()?;
    linker.add_pointers();
    linker.add_run_configs()?;
    if let Some((file, name)) = linker.types.ambiguous_node() {
        let input = parts.iter().find(|part| part.file == file).map_or(0, |part| part.input);
        return Err(refuse!(
            input,
            "struct {name} is the node of a list or a tree, and another input has a different struct {name}; the kernel finds nodes by name, so rename one"
        ));
    }
    license.iter().for_each(|text| linker.add_license(text));

    let roots =
        roots.iter().zip(homes).map(|(root, part)| linker.functions[&(part, root.function)]);
    let origin = |(&(part, old), &new): (&(usize, FuncId), &FuncId)| {
        (new, (parts[part].input, parts[part].object.function_name(old).into_owned()))
    };
    let (roots, origins) = (roots.collect(), linker.functions.iter().map(origin).collect());
    let (object, report) = linker.finish(license);
    Ok(Linked { object, roots, new_program, origins, report })
}

/// The parts, and the number of each root's part.
fn divide<'a>(
    files: &[Source<'a>],
    indexes: &'a [Index<'a>],
    roots: &[Root],
) -> Result<(Vec<Part<'a>>, Vec<usize>)> {
    let (mut parts, mut homes) = (Vec::<Part>::new(), Vec::new());
    let (mut numbers, mut uses) = (HashMap::new(), HashMap::<_, usize>::new());
    for &Root { input, file, function, is_member } in roots {
        let Source { name, object } = files[file];
        if let Some(first) = parts.first().filter(|first| first.object.endian != object.endian) {
            return Err(refuse!(
                input,
                "its byte order is not that of {}; build both for one target",
                first.name
            ));
        }
        let earlier = uses.entry((file, function)).or_default();
        let copy = if is_member { std::mem::replace(earlier, *earlier + 1) } else { 0 };
        let number = *numbers.entry((file, copy)).or_insert_with(|| {
            let index = &indexes[file];
            parts.push(Part {
                file,
                input,
                name,
                object,
                index,
                members: Vec::new(),
                kept: Vec::new(),
                requested: HashMap::new(),
            });
            parts.len() - 1
        });
        let part = &mut parts[number];
        if is_member { &mut part.members } else { &mut part.kept }.push(function);
        homes.push(number);
    }
    Ok((parts, homes))
}

impl<'a> Linker<'a> {
    fn new(files: &[Source<'a>], parts: &'a [Part<'a>], settings: &Settings) -> Result<Linker<'a>> {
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

    fn reserve(&mut self, name: &str, section: &str) -> Result<FuncId> {
        if !self.taken.insert(name.to_owned()) {
            return Err(usage!("{name} is the name of a pinned or shared map; choose another")
                .with(Remedy::ChooseName));
        }
        let section = self.section(&Section::code(section));
        Ok(self.out.add_function(name, Binding::Global, section, Default::default()))
    }

    /// For what nobody looks up: `name` if it is free, or else one that ends in the input's number.
    fn free_name(&mut self, part: &Part, name: &str) -> String {
        let (mut new, suffix) = (name.to_owned(), format!("_{}", part.input + 1));
        while (new != name && self.original_names.contains(&*new))
            || !self.taken.insert(new.clone())
        {
            new += &suffix;
        }
        new
    }

    fn report_rename(&mut self, part: &Part, kind: NameKind, from: &str, to: &str) {
        if from != to {
            let (file, from, to) = (part.name.to_owned(), from.to_owned(), to.to_owned());
            self.renames.push(Rename { input: part.input, file, kind, from, to });
        }
    }

    /// The output's section with the name of `empty`, which is added if there is none.
    fn section(&mut self, empty: &Section) -> SectionId {
        *self
            .sections
            .entry(empty.name.clone())
            .or_insert_with(|| self.out.sections.push(empty.clone()))
    }

    fn section_symbol(&mut self, section: SectionId) -> SymbolId {
        *self.section_symbols.entry(section).or_insert_with(|| {
            self.out.symbols.push(Symbol {
                name: String::new(),
                kind: SymbolKind::Section,
                binding: Binding::Local,
                visibility: 0,
                place: Place::Section { section, offset: 0 },
                size: 0,
            })
        })
    }

    fn finish(mut self, license: Option<String>) -> (Object, Merge) {
        for (name, mut variables) in std::mem::take(&mut self.variables) {
            variables.sort_by_key(|variable| variable.offset);
            // With a size, loaders take the offsets as they are. Sections of externs have none.
            let size = self.sections.get(&name).map_or(0, |&id| data::size(&self.out.sections[id]));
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
