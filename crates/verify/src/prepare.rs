//! Brings an object to the point where its programs can be offered one by one: relocated, with
//! its BTF loaded and its maps created.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::{ptr, slice};

use libbpf_sys as sys;

use crate::capabilities::Lowered;
use crate::libbpf::{Object, attempt, c_string, quietly, text};
use crate::map_sizes::{self, Purpose};
use crate::trace::Log;
use crate::{Error, Map, MapShape, MapType, Options, ProgramType, SourceLine, Verdict, log};

/// Tried in order for a program whose section says nothing of its type.
const LIKELY_TYPES: [ProgramType; 4] =
    [ProgramType::SCHED_CLS, ProgramType::XDP, ProgramType::SOCKET_FILTER, ProgramType::KPROBE];
/// Longer than any section name that libbpf knows.
const LONGEST_PREFIX: usize = 32;
const NO_CONFIG: &str = "cannot tell whether it loads: the object reads CONFIG_* options, and the \
    kernel's config was not found; it belongs beside vmlinuz-X, as config-X";

pub(crate) struct Prepared {
    pub(crate) object: Object,
    /// The maps that asked to be pinned.
    pub(crate) pinned: Vec<String>,
    pub(crate) assumptions: Vec<String>,
    left_out: LeftOut,
    inner_maps: Vec<OwnedFd>,
    device: Option<u32>,
}

/// The programs and maps that stopped libbpf, each with the reason.
#[derive(Clone, Default)]
struct LeftOut {
    programs: BTreeMap<String, String>,
    maps: BTreeMap<String, String>,
}

impl LeftOut {
    /// Adds what libbpf's warnings blame, and tells whether that is anything new.
    fn blame(&mut self, warnings: &[String], object: &Object) -> bool {
        let reason = |kind: &str, name: &str| {
            let subject = format!("{kind} '{name}': ");
            warnings.iter().find_map(|warning| warning.strip_prefix(&subject))
        };
        let before = self.programs.len() + self.maps.len();
        for (name, _) in object.programs() {
            if let Some(reason) = reason("prog", &name) {
                self.programs.entry(name).or_insert_with(|| format!("libbpf: {reason}"));
            }
        }
        for (name, _) in object.maps() {
            if let Some(reason) = reason("map", &name) {
                let reason = format!("it needs map {name} (libbpf: {reason})");
                self.maps.entry(name).or_insert(reason);
            }
        }
        self.programs.len() + self.maps.len() > before
    }
}

pub(crate) fn summary(warnings: &[String]) -> String {
    if warnings.iter().any(|warning| warning.contains("failed to open system Kconfig")) {
        return NO_CONFIG.to_owned();
    }
    format!("libbpf: {}", warnings[..warnings.len().min(2)].join("; "))
}

impl Prepared {
    /// libbpf gives up on a whole object for one map or program, so that one is left out and the
    /// rest tried again. The error is why nothing of the object can be loaded.
    pub(crate) fn new(
        elf: &[u8],
        options: &Options,
        purpose: Purpose<'_>,
        shared: &[&Map],
    ) -> Result<Self, String> {
        let mut left_out = LeftOut::default();
        loop {
            let object = Object::open(elf, options.target_btf.as_deref())
                .map_err(|warnings| summary(&warnings))?;
            let mut this = Self {
                object,
                pinned: Vec::new(),
                assumptions: Vec::new(),
                left_out: left_out.clone(),
                inner_maps: Vec::new(),
                device: None,
            };
            quietly(|| {
                this.configure_maps(purpose, shared)?;
                this.configure_programs(options, purpose);
                Ok::<_, String>(())
            })
            .0?;
            // SAFETY: the object is open.
            match attempt(|| unsafe { sys::bpf_object__prepare(this.object.as_ptr()) }) {
                Ok(_) => return Ok(this),
                Err(warnings) if left_out.blame(&warnings, &this.object) => {}
                Err(warnings) => return Err(summary(&warnings)),
            }
        }
    }

    fn configure_maps(&mut self, purpose: Purpose<'_>, shared: &[&Map]) -> Result<(), String> {
        for (name, map) in self.object.maps() {
            // SAFETY: the map and its inner map belong to an object that is open and not prepared.
            unsafe {
                if !sys::bpf_map__pin_path(map).is_null() {
                    sys::bpf_map__set_pin_path(map, ptr::null());
                    self.pinned.push(name.clone());
                }
                if self.left_out.maps.contains_key(&name) {
                    sys::bpf_map__set_autocreate(map, false);
                } else if let Some(other) = shared.iter().find(|other| other.name() == name) {
                    attempt(|| sys::bpf_map__reuse_fd(map, other.as_fd().as_raw_fd()))
                        .map_err(|warnings| summary(&warnings))?;
                } else if !sys::bpf_map__is_internal(map) {
                    let declared = shape_of(map);
                    let shape =
                        map_sizes::complete(&name, declared, purpose, &mut self.assumptions);
                    if shape != declared {
                        sys::bpf_map__set_key_size(map, shape.key_size);
                        sys::bpf_map__set_value_size(map, shape.value_size);
                        sys::bpf_map__set_max_entries(map, shape.max_entries);
                        sys::bpf_map__set_map_flags(map, shape.flags);
                    }
                    // libbpf's setters crash on an inner map, so one without a size is replaced.
                    let inner = sys::bpf_map__inner_map(map);
                    if !inner.is_null() && sys::bpf_map__max_entries(inner) == 0 {
                        let shape = map_sizes::complete(
                            &format!("{name}.inner"),
                            shape_of(inner),
                            purpose,
                            &mut self.assumptions,
                        );
                        if let Ok(fd) = crate::map::create(shape, None) {
                            sys::bpf_map__set_inner_map_fd(map, fd.as_raw_fd());
                            self.inner_maps.push(fd);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn configure_programs(&mut self, options: &Options, purpose: Purpose<'_>) {
        for (name, program) in self.object.programs() {
            // SAFETY: the program belongs to an object that is open and not prepared.
            unsafe {
                if let Some((_, target)) = options.attach_targets.iter().find(|(of, _)| *of == name)
                    && sys::bpf_program__set_attach_target(program, 0, c_string(target).as_ptr())
                        != 0
                {
                    self.left_out
                        .programs
                        .insert(name.clone(), format!("this kernel has no function {target}"));
                }
                // A section named `?...` is optional: it is verified, but only run when asked for.
                let is_wanted = sys::bpf_program__autoload(program)
                    || matches!(purpose, Purpose::Verifying)
                    || !options.only.is_empty();
                let is_possible = !self.left_out.programs.contains_key(&name);
                sys::bpf_program__set_autoload(
                    program,
                    is_wanted && is_possible && options.selects(&name),
                );
            }
        }
    }

    /// Binds each XDP program to the network device with this index, as its metadata kfuncs need.
    pub(crate) fn bind_to_device(&mut self, index: u32) {
        self.device = Some(index);
    }

    pub(crate) fn has_map_of_programs(&self) -> bool {
        // SAFETY: the maps belong to an open object.
        self.object.maps().any(|(_, map)| unsafe { shape_of(map) }.map_type.holds_programs())
    }

    pub(crate) fn is_left_out(&self, program: &str) -> bool {
        self.left_out.programs.contains_key(program)
    }

    /// Offers one program to the verifier. A type that had to be guessed stays set.
    pub(crate) fn judge(
        &mut self,
        name: &str,
        options: &Options,
    ) -> Result<(Option<ProgramType>, Verdict), Error> {
        if let Some(reason) = self.left_out.programs.get(name) {
            return Ok((None, Verdict::unverifiable(reason)));
        }
        let Some((_, program)) = self.object.programs().find(|(other, _)| other == name) else {
            return Ok((None, Verdict::unverifiable("libbpf does not see it as a program")));
        };
        let _lowered = Lowered::when(options.low_capabilities)?;
        // SAFETY: the program belongs to `self.object`, which is prepared and not loaded.
        unsafe {
            let declared = ProgramType(sys::bpf_program__type(program));
            if declared.0 != sys::BPF_PROG_TYPE_UNSPEC {
                return Ok((Some(declared), self.offer(program)));
            }
            let section = text(sys::bpf_program__section_name(program)).unwrap_or_default();
            let named =
                options.program_type.map(|kind| (kind, 0)).or_else(|| type_by_prefix(&section));
            let candidates =
                named.map_or(LIKELY_TYPES.map(|kind| (kind, 0)).to_vec(), |named| vec![named]);
            let mut failures = Vec::new();
            for (kind, attach_type) in candidates {
                sys::bpf_program__set_type(program, kind.0);
                sys::bpf_program__set_expected_attach_type(program, attach_type);
                let verdict = self.offer(program);
                if named.is_some() || verdict.is_accepted() {
                    let assumption = format!("section {section} holds {kind} programs");
                    if !self.assumptions.contains(&assumption) {
                        self.assumptions.push(assumption);
                    }
                    return Ok((Some(kind), verdict));
                }
                failures.extend(verdict.failure().map(|failure| (kind, failure.clone())));
            }
            // The type that took the verifier furthest is the likeliest.
            let (kind, mut failure) = failures
                .into_iter()
                .rev()
                .max_by_key(|(_, failure)| log::processed(&failure.log))
                .expect("every candidate failed");
            failure.reason =
                format!("section {section} names no program type; as {kind}: {}", failure.reason);
            Ok((None, Verdict::Unverifiable(failure)))
        }
    }

    /// The first `limit` bytes of the full log of a program that has been judged.
    pub(crate) fn trace(&self, name: &str, options: &Options, limit: usize) -> Result<Log, Error> {
        let found = self.object.programs().find(|(other, _)| other == name);
        let (_, program) = found.ok_or(Error::NotFound { kind: "program", name: name.into() })?;
        let _lowered = Lowered::when(options.low_capabilities)?;
        // SAFETY: the program belongs to `self.object`, and a clone's descriptor is new.
        Ok(unsafe { log::trace(|options| self.load(program, options), limit) })
    }

    /// # Safety
    /// `program` belongs to `self.object`.
    unsafe fn load(
        &self,
        program: *mut sys::bpf_program,
        options: &mut sys::bpf_prog_load_opts,
    ) -> i32 {
        // SAFETY: the object is prepared.
        unsafe {
            let is_xdp = sys::bpf_program__type(program) == sys::BPF_PROG_TYPE_XDP;
            if let Some(device) = self.device.filter(|_| is_xdp) {
                options.prog_ifindex = device;
                options.prog_flags =
                    sys::bpf_program__flags(program) | sys::BPF_F_XDP_DEV_BOUND_ONLY;
            }
            sys::bpf_program__clone(program, options)
        }
    }

    /// # Safety
    /// `program` belongs to `self.object`.
    unsafe fn offer(&self, program: *mut sys::bpf_program) -> Verdict {
        // SAFETY: as the caller promises, and a clone's descriptor is new.
        let answer = unsafe { log::ask(|options| self.load(program, options)) };
        let missing = answer.missing_map.and_then(|index| self.object.maps().nth(index));
        if let Some(reason) = missing.and_then(|(name, _)| self.left_out.maps.get(&name)) {
            return Verdict::unverifiable(reason);
        }
        let mut verdict = answer.verdict;
        // Without its arena a program fails at its first cast, which may come before any use of the map.
        let lacks_arena =
            verdict.failure().is_some_and(|failure| failure.reason.contains("associated arena"));
        if let Some(reason) = self.left_out.maps.values().next().filter(|_| lacks_arena) {
            return Verdict::unverifiable(reason);
        }
        if let Verdict::Rejected(failure) = &mut verdict
            && let Some(instruction) = failure.stopped_at
        {
            // SAFETY: as the caller promises.
            failure.source = unsafe { self.source_line(program, instruction) };
        }
        verdict
    }

    /// # Safety
    /// `program` belongs to `self.object`.
    unsafe fn source_line(
        &self,
        program: *mut sys::bpf_program,
        instruction: u32,
    ) -> Option<SourceLine> {
        // SAFETY: libbpf gives the records with their count, or null if they have another size.
        // It checks string offsets itself.
        unsafe {
            let (records, btf) =
                (sys::bpf_program__line_info(program), sys::bpf_object__btf(self.object.as_ptr()));
            if records.is_null() || btf.is_null() {
                return None;
            }
            let records =
                slice::from_raw_parts(records, sys::bpf_program__line_info_cnt(program) as usize);
            // Line 0 marks code that the compiler made up.
            let line = |record: &sys::bpf_line_info| record.line_col >> 10;
            let record = records
                .iter()
                .rfind(|record| record.insn_off <= instruction && line(record) != 0)?;
            Some(SourceLine {
                file: text(sys::btf__name_by_offset(btf, record.file_name_off))?,
                line: line(record),
                text: text(sys::btf__name_by_offset(btf, record.line_off))?.trim().to_owned(),
            })
        }
    }
}

/// The program and attach type of a section such as `xdp1`, `xdp/tail` or `tc_mark`, which older
/// loaders knew by how the name starts.
fn type_by_prefix(section: &str) -> Option<(ProgramType, u32)> {
    let boundaries =
        section.char_indices().take(LONGEST_PREFIX).filter(|(_, next)| !next.is_ascii_alphabetic());
    let ends: Vec<_> = boundaries.map(|(end, _)| end).collect();
    ends.into_iter().rev().find_map(|end| {
        let (prefix, mut kind, mut attach_type) = (c_string(&section[..end]), 0, 0);
        // SAFETY: the name is terminated, and the results are plain numbers.
        let (status, _) = quietly(|| unsafe {
            sys::libbpf_prog_type_by_name(prefix.as_ptr(), &mut kind, &mut attach_type)
        });
        (status == 0).then_some((ProgramType(kind), attach_type))
    })
}

/// # Safety
/// `map` belongs to an open object.
unsafe fn shape_of(map: *const sys::bpf_map) -> MapShape {
    // SAFETY: as the caller promises.
    unsafe {
        MapShape {
            map_type: MapType(sys::bpf_map__type(map)),
            key_size: sys::bpf_map__key_size(map),
            value_size: sys::bpf_map__value_size(map),
            max_entries: sys::bpf_map__max_entries(map),
            flags: sys::bpf_map__map_flags(map),
        }
    }
}
