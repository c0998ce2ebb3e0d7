//! Makes an object that was written for another loader into one that libbpf opens.
//!
//! This reads the ELF by itself rather than through the optimizer's object model, so that a fault
//! in that model cannot hide from the verifier. Only relocated instructions change.

mod elf;
mod legacy_maps;
mod references;
mod types;

use std::collections::{BTreeMap, BTreeSet};

use object::elf::{STB_GLOBAL, STB_LOCAL, STT_FUNC, STT_NOTYPE, STT_OBJECT};

use self::elf::Elf;
use self::types::Types;
use crate::log::POISONED_BY_LINKER;
use crate::map_sizes::Purpose;
use crate::options::Value;
use crate::{Error, Map, Options};

/// An object, ready for libbpf.
pub(crate) struct Adapted {
    /// The ELF file, or why no program of it can be loaded here.
    pub(crate) elf: Result<Vec<u8>, String>,
    pub(crate) programs: Vec<Entry>,
    pub(crate) variables: BTreeMap<String, Variable>,
    /// The maps of legacy definitions, whose descriptors the code now holds.
    pub(crate) legacy_maps: Vec<Map>,
    pub(crate) assumptions: Vec<String>,
    pub(crate) unset: Unset,
}

/// The load-time values that have no place in the file.
#[derive(Default)]
pub(crate) struct Unset {
    /// Those of variables in `.bss`, to set once it is a map. The verifier assumes nothing of them.
    pub(crate) zeroed: Vec<(String, Value)>,
    /// The names that are no variable.
    pub(crate) unknown: Vec<String>,
}

/// An entry point.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) section: String,
}

/// Where a global variable lives.
#[derive(Debug)]
pub(crate) struct Variable {
    pub(crate) section: String,
    index: usize,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

/// `shared` are maps to use in place of the object's own of the same name.
pub(crate) fn adapt(
    bytes: &[u8],
    options: &Options,
    purpose: Purpose<'_>,
    shared: &[&Map],
) -> Result<Adapted, Error> {
    let mut elf = Elf::parse(bytes)?;
    let mut assumptions = Vec::new();
    let (mut programs, marked) = mark_programs(&mut elf);
    if let Some(name) =
        options.only.iter().find(|&name| programs.iter().all(|entry| entry.name != *name))
    {
        return Err(Error::NotFound { kind: "program", name: name.clone() });
    }
    programs.retain(|entry| options.selects(&entry.name));
    if marked {
        assumptions.push("the loader takes programs that are not global functions".to_owned());
    }
    let variables = variables(&elf);
    let unset = set_values(&mut elf, &variables, options)?;

    let legacy = if elf.is_native() {
        legacy_maps::create(&mut elf, purpose, shared, &mut assumptions)
    } else {
        Err("the object is for the other byte order".to_owned())
    };
    let (elf, legacy_maps) = match legacy {
        Ok((maps, descriptors)) => {
            let declared = mend_types(&mut elf, &mut assumptions)?;
            // An invalid call only fails the programs that can reach it.
            let helper = if options.stub_undefined_functions {
                libbpf_sys::BPF_FUNC_get_prandom_u32
            } else {
                POISONED_BY_LINKER
            };
            references::resolve(&mut elf, &descriptors, &declared, helper);
            if !maps.is_empty() {
                assumptions.push("the loader takes legacy map definitions".to_owned());
            }
            // libbpf would pass an empty licence on, but this object is not meant for libbpf.
            let has_licence = elf.sections.iter().any(|section| section.name == "license");
            if (marked || !maps.is_empty()) && !has_licence {
                elf.add_section("license", b"GPL\0");
                assumptions.push("the loader declares the GPL".to_owned());
            }
            (Ok(elf.finish()), maps)
        }
        Err(reason) => (Err(reason), Vec::new()),
    };
    Ok(Adapted { elf, programs, variables, legacy_maps, assumptions, unset })
}

/// Gives each program the global, sized function symbol that libbpf finds it by, and tells
/// whether any lacked one. Old compilers emit bare labels, and Cilium and Falco static functions.
fn mark_programs(elf: &mut Elf) -> (Vec<Entry>, bool) {
    let (mut programs, mut changed) = (Vec::new(), false);
    for section in 0..elf.sections.len() {
        let size = elf.data(section).len() as u64;
        if !elf.is_code(section) || size == 0 {
            continue;
        }
        let name = elf.sections[section].name.clone();
        let is_library = name == ".text";
        let labels = elf.symbols_in(section);
        let offset = |elf: &Elf, symbol: usize| elf.place(&elf.symbols[symbol]).1;
        let mut functions = labels.clone();
        functions.retain(|&symbol| {
            let entry = &elf.symbols[symbol].entry;
            entry.st_type() == STT_FUNC
                || (entry.st_type() == STT_NOTYPE && entry.st_bind() != STB_LOCAL)
        });
        if functions.is_empty() && !is_library {
            let first = labels.first().copied().filter(|&symbol| offset(elf, symbol) == 0);
            functions.push(first.unwrap_or_else(|| elf.add_symbol(&name, section)));
        }
        for (position, &symbol) in functions.iter().enumerate() {
            let start = offset(elf, symbol);
            let mut later = functions[position..].iter().map(|&next| offset(elf, next));
            let end = later.find(|&next| next > start).unwrap_or(size);
            let (endian, symbol) = (elf.endian, &mut elf.symbols[symbol]);
            let before = (symbol.entry.st_info, symbol.entry.st_size);
            let binding = match symbol.entry.st_bind() {
                STB_LOCAL if !is_library => STB_GLOBAL,
                binding => binding,
            };
            symbol.entry.set_st_info(binding, STT_FUNC);
            if symbol.entry.st_size.get(endian) == 0 {
                symbol.entry.st_size.set(endian, end.saturating_sub(start));
            }
            // libbpf takes `.text.unlikely` for a section of programs, but it holds subprograms.
            if !is_library && !name.starts_with(".text.") {
                changed |= before != (symbol.entry.st_info, symbol.entry.st_size);
                programs.push(Entry { name: symbol.name.clone(), section: name.clone() });
            }
        }
    }
    (programs, changed)
}

/// Takes the name from each field that libbpf would refuse, which makes it pass over the field.
/// Returns the functions and variables that the BTF declares.
fn mend_types(elf: &mut Elf, assumptions: &mut Vec<String>) -> Result<BTreeSet<String>, Error> {
    let Some(section) = elf.sections.iter().position(|section| section.name == ".BTF") else {
        return Ok(BTreeSet::new());
    };
    let Some(types) = Types::parse(elf.data(section)) else { return Ok(BTreeSet::new()) };
    if !types.members_fit() {
        return Err(Error::Object(
            "its BTF is damaged: a member lies outside its structure".to_owned(),
        ));
    }
    let fields = types.foreign_pinning_fields();
    if !fields.is_empty() {
        assumptions.push("the loader has kinds of pinning of its own".to_owned());
    }
    for field in fields {
        if let Some(name) = elf.data_mut(section, field as u64, 4) {
            name.fill(0);
        }
    }
    Ok(types.declared())
}

fn variables(elf: &Elf) -> BTreeMap<String, Variable> {
    let found = elf.symbols.iter().filter_map(|symbol| {
        let (index, offset) = elf.place(symbol);
        let section = elf.sections.get(index)?.name.clone();
        let is_data = [".rodata", ".data", ".bss"].iter().any(|kind| section.starts_with(kind));
        let size = symbol.entry.st_size.get(elf.endian) as usize;
        (is_data && symbol.entry.st_type() == STT_OBJECT).then(|| {
            (symbol.name.clone(), Variable { section, index, offset: offset as usize, size })
        })
    });
    found.collect()
}

/// Writes the load-time values into the file.
fn set_values(
    elf: &mut Elf,
    variables: &BTreeMap<String, Variable>,
    options: &Options,
) -> Result<Unset, Error> {
    let mut unset = Unset::default();
    for (name, value) in &options.values {
        let Some(&Variable { index, offset, size, .. }) = variables.get(name) else {
            unset.unknown.push(name.clone());
            continue;
        };
        let misfit = || Error::Size { what: format!("variable {name}"), size };
        match elf.data_mut(index, offset as u64, size) {
            Some(place) => value.write(place).ok_or_else(misfit)?,
            None => unset.zeroed.push((name.clone(), value.clone())),
        }
    }
    Ok(unset)
}
