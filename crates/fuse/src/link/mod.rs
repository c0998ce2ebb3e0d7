//! Merges objects into one: their code, maps, data, externs, licences and BTF.
//!
//! Each [`Part`](part::Part) has maps and variables of its own, as if it had been loaded alone. Only
//! maps that are pinned by name, and what the user asks to share, become one. Any other clash of
//! names is settled in [`names`].

mod code;
mod data;
mod index;
mod license;
mod linker;
mod names;
mod needed;
mod part;
mod sections;
mod sharing;
mod types;

use std::collections::HashMap;

use ebpf_ir::{FuncId, Object, Remedy};

use self::index::Index;
use self::linker::Linker;
pub(crate) use self::part::Root;
use self::part::divide;
pub(crate) use self::sections::RUN_CONFIG;
use crate::error::{refuse, usage};
use crate::report::Merge;
use crate::{Result, Settings, Source};

pub(crate) struct Linked {
    pub object: Object,
    /// The new id of each root.
    pub roots: Vec<FuncId>,
    pub new_program: Option<FuncId>,
    /// Each function's input, and its name there.
    pub origins: HashMap<FuncId, (usize, String)>,
    pub report: Merge,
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
