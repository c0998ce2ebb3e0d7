//! Loading an object to run it.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};

use libbpf_sys as sys;

use crate::adapt::{Variable, adapt};
use crate::capabilities::Lowered;
use crate::libbpf::{attempt, c_string};
use crate::map_sizes::Purpose;
use crate::prepare::{Prepared, summary};
use crate::program::not_loaded;
use crate::{Error, Map, Options, Program, ProgramType, check_kernel};

/// The key of the one value in a map of global data.
const DATA_KEY: [u8; 4] = [0; 4];

/// An object's programs and maps, in the kernel.
#[derive(Debug)]
pub struct Loaded {
    programs: Vec<Program>,
    maps: Vec<Map>,
    variables: BTreeMap<String, Variable>,
}

/// Loads an ELF object as libbpf does, program arrays included, but pins nothing.
pub fn load(object: &[u8], options: &Options) -> Result<Loaded, Error> {
    load_sharing(object, options, &[])
}

/// As [`load`], using each of `shared` in place of the object's own map of that name.
pub fn load_sharing(object: &[u8], options: &Options, shared: &[&Map]) -> Result<Loaded, Error> {
    load_prepared(object, options, shared).map(|(loaded, _)| loaded)
}

/// The same, with libbpf's own object.
pub(crate) fn load_prepared(
    object: &[u8],
    options: &Options,
    shared: &[&Map],
) -> Result<(Loaded, Prepared), Error> {
    let purpose = Purpose::Running(options);
    let adapted = adapt(object, options, purpose, shared)?;
    check_kernel()?;
    if let Some(name) = adapted.unset.unknown.into_iter().next() {
        return Err(Error::NotFound { kind: "variable", name });
    }
    let elf = adapted.elf.map_err(Error::Object)?;
    let prepare = || Prepared::new(&elf, options, purpose, shared).map_err(Error::Object);
    let find_culprit = |prepared: &mut Prepared, only_untyped: bool| {
        for (name, program) in prepared.object.programs().collect::<Vec<_>>() {
            // SAFETY: the program belongs to `prepared`.
            let (kind, is_wanted) =
                unsafe { (sys::bpf_program__type(program), sys::bpf_program__autoload(program)) };
            let is_untyped = kind == sys::BPF_PROG_TYPE_UNSPEC;
            if prepared.is_left_out(&name) || (is_wanted && (is_untyped || !only_untyped)) {
                let (_, verdict) = prepared.judge(&name, options)?;
                if !verdict.is_accepted() {
                    return Err(not_loaded(name, &verdict));
                }
            }
        }
        Ok(())
    };

    let mut prepared = prepare()?;
    // Judging a program is what settles its type.
    find_culprit(&mut prepared, true)?;
    let lowered = Lowered::when(options.low_capabilities)?;
    // SAFETY: the object is prepared.
    let loaded = attempt(|| unsafe { sys::bpf_object__load(prepared.object.as_ptr()) });
    drop(lowered);
    if let Err(warnings) = loaded {
        find_culprit(&mut prepare()?, false)?;
        return Err(Error::Object(summary(&warnings)));
    }

    let mut loaded =
        Loaded { programs: Vec::new(), maps: adapted.legacy_maps, variables: adapted.variables };
    loaded.take_from(&prepared)?;
    for (name, value) in &adapted.unset.zeroed {
        let mut bytes = loaded.variable(name)?;
        let misfit = Error::Size { what: format!("variable {name}"), size: bytes.len() };
        value.write(&mut bytes).ok_or(misfit)?;
        loaded.set_variable(name, &bytes)?;
    }
    Ok((loaded, prepared))
}

/// # Safety
/// `fd` is negative, or open during the call.
unsafe fn duplicate(fd: i32) -> Result<Option<OwnedFd>, Error> {
    // SAFETY: as the caller promises.
    let copy = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned());
    copy.transpose().map_err(Error::during("keep a descriptor"))
}

impl Loaded {
    /// Copies the descriptors, so that libbpf's object can go.
    fn take_from(&mut self, prepared: &Prepared) -> Result<(), Error> {
        let object = &prepared.object;
        // SAFETY: every pointer and descriptor belongs to `object`, and names are terminated.
        unsafe {
            for (name, program) in object.programs() {
                if let Some(fd) = duplicate(sys::bpf_program__fd(program))? {
                    let program_type = ProgramType(sys::bpf_program__type(program));
                    self.programs.push(Program { fd, name, program_type });
                }
            }
            for (name, map) in object.maps().filter(|&(_, map)| sys::bpf_map__autocreate(map)) {
                // libbpf puts the object's name before the name of a standard data section.
                let is_section = |section: &&str| {
                    sys::bpf_object__find_map_by_name(object.as_ptr(), c_string(section).as_ptr())
                        == map
                };
                let name = [".data", ".rodata", ".bss", ".kconfig"]
                    .into_iter()
                    .find(is_section)
                    .unwrap_or(&name);
                if let Some(fd) = duplicate(sys::bpf_map__fd(map))? {
                    self.maps.push(Map::adopt(
                        fd,
                        name,
                        prepared.pinned.iter().any(|pinned| pinned == name),
                    )?);
                }
            }
        }
        Ok(())
    }

    /// The programs, in the object's order.
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// The maps, those of global data included.
    pub fn maps(&self) -> &[Map] {
        &self.maps
    }

    /// The program called `name`.
    pub fn program(&self, name: &str) -> Result<&Program, Error> {
        let found = self.programs.iter().find(|program| program.name() == name);
        found.ok_or_else(|| Error::NotFound { kind: "program", name: name.to_owned() })
    }

    /// The map called `name`.
    pub fn map(&self, name: &str) -> Result<&Map, Error> {
        let found = self.maps.iter().find(|map| map.name() == name);
        found.ok_or_else(|| Error::NotFound { kind: "map", name: name.to_owned() })
    }

    /// Each global variable's name, with the name of the map that holds it.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().map(|(name, variable)| (name.as_str(), variable.section.as_str()))
    }

    /// The present value of a global variable.
    pub fn variable(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (_, data, range) = self.locate(name)?;
        Ok(data[range].to_vec())
    }

    /// Changes a writable global variable. No program should be running meanwhile.
    pub fn set_variable(&self, name: &str, value: &[u8]) -> Result<(), Error> {
        let (map, mut data, range) = self.locate(name)?;
        if value.len() != range.len() {
            return Err(Error::Size { what: format!("variable {name}"), size: range.len() });
        }
        data[range].copy_from_slice(value);
        map.update(&DATA_KEY, &data)
    }

    fn locate(&self, name: &str) -> Result<(&Map, Vec<u8>, std::ops::Range<usize>), Error> {
        let missing = || Error::NotFound { kind: "variable", name: name.to_owned() };
        let variable = self.variables.get(name).ok_or_else(missing)?;
        let map = self.map(&variable.section)?;
        let range = variable.offset..variable.offset.saturating_add(variable.size);
        let data =
            map.lookup(&DATA_KEY)?.filter(|data| range.end <= data.len()).ok_or_else(missing)?;
        Ok((map, data, range))
    }
}
