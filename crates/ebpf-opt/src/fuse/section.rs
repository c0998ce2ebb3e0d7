//! Moves a fused program into the section where its loader looks for it.

use ebpf_ir::{Contents, ProgramType, Section};

use crate::{Error, ErrorKind, Result, input};

pub(super) fn moved(bytes: &[u8], program: &str, name: &str) -> Result<Vec<u8>> {
    let refuse = |cause: &str| {
        Err(Error::new(ErrorKind::Usage, format!("the section cannot be called {name:?}: {cause}")))
    };
    let mut object = input::read(bytes, 0)?;
    let id = input::function(&object, program)?;
    let (old, wanted) = (object.functions[id].section, Section::code(name));
    let existing = object.section_named(name);
    if name.is_empty() || name.starts_with('.') || name.contains(char::is_control) {
        return refuse("give a name without control characters, that does not start with a dot");
    }
    if Section::data(name, Vec::new()).holds_legacy_maps()
        || ["license", "version"].contains(&name)
        || existing.is_some_and(|section| object.sections[section].contents != Contents::Code)
    {
        return refuse("loaders expect data there");
    }
    if ProgramType::of_section(name).is_some() && existing != Some(old) {
        return refuse("loaders would take the program for another type, or attach it otherwise");
    }
    let is_shared = object.functions.iter().any(|(other, it)| other != id && it.section == old);
    match existing {
        None if !is_shared => object.sections[old].name = wanted.name,
        _ => {
            object.functions[id].section = existing.unwrap_or_else(|| object.sections.push(wanted))
        }
    }
    if object.functions.values().all(|function| function.section != old) {
        object.sections.remove(old);
    }
    object.write().map_err(|cause| Error::new(ErrorKind::Usage, cause))
}
