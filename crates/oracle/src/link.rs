//! A small loader: from an object to an [`Image`] that the interpreter runs.

use ebpf_ir::{
    Contents, CoreReloc, FuncId, MapDefinition, Object, RawInsn, Reloc, SectionId, map_type,
};
use ebpf_opt::KernelVersion;
use ebpf_opt_prove::loading::{Referent, context, order, referent};
use ebpf_opt_prove::question::{first_series, subject};

use crate::image::{Image, MapKind, MapSpec, Program};
use crate::isa::{DecodeError, decode};
use crate::machine::{FIELDS, KFUNCS, VIEW};

/// Why an object cannot be interpreted.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LinkError {
    #[error("{0}: {1}")]
    Code(String, DecodeError),
    #[error("{0} is not a map, a variable or a modelled kfunc")]
    Extern(String),
}

struct Linker<'a> {
    object: &'a Object,
    sections: Vec<SectionId>,
    maps: Vec<MapDefinition>,
    programs: Vec<FuncId>,
}

/// Links every program, with each CO-RE relocation left at the value it was compiled with.
pub fn link(object: &Object) -> Result<Image, LinkError> {
    link_with(object, |_, compiled| compiled)
}

/// Links every program for a series, whose BTF has the task that the interpreter models.
pub fn link_on(object: &Object, kernel: KernelVersion) -> Result<Image, LinkError> {
    let answer = |reloc: &CoreReloc| {
        let subject = subject(object, reloc)?;
        match reloc.kind {
            CoreReloc::FIELD_OFFSET => Some(FIELDS.iter().find(|field| field.0 == subject)?.1),
            CoreReloc::KERNEL_TYPE_ID => (subject == VIEW.0).then_some(VIEW.1),
            CoreReloc::ENUMERATOR_EXISTS => {
                let (major, minor) = first_series(&subject)?;
                Some((kernel >= KernelVersion::new(major, minor)).into())
            }
            _ => None,
        }
    };
    Ok(Image { kernel, ..link_with(object, |reloc, compiled| answer(reloc).unwrap_or(compiled))? })
}

/// Links every program. `core` gives a CO-RE relocation's value from the one it was compiled with.
///
/// Each section of variables becomes an array named after it. These come ahead of the other maps.
pub fn link_with(
    object: &Object,
    core: impl Fn(&CoreReloc, u64) -> u64,
) -> Result<Image, LinkError> {
    let sections = object.sections.iter().filter(|(_, section)| section.holds_variables());
    let linker = Linker {
        object,
        sections: sections.map(|(id, _)| id).collect(),
        maps: object.maps(),
        programs: object.programs().collect(),
    };
    let data = linker.sections.iter().map(|&section| linker.data(section));
    let programs = linker.programs.iter().map(|&program| linker.program(program, &core));
    Ok(Image {
        order: order(object),
        kernel: KernelVersion::default(),
        maps: data.chain(linker.maps.iter().map(|map| linker.map(map))).collect(),
        programs: programs.collect::<Result<_, _>>()?,
    })
}

impl Linker<'_> {
    fn data(&self, section: SectionId) -> MapSpec {
        let section = &self.object.sections[section];
        let (size, initial) = match &section.contents {
            Contents::Zeros(size) => (*size as usize, Vec::new()),
            _ => (section.bytes().len(), vec![(vec![0; 4], section.bytes().to_vec())]),
        };
        MapSpec { initial, ..MapSpec::new(&section.name, MapKind::Array, size, 1) }
    }

    fn map(&self, map: &MapDefinition) -> MapSpec {
        use map_type::*;
        let kinds = [
            (BPF_MAP_TYPE_ARRAY, MapKind::Array),
            (BPF_MAP_TYPE_PERCPU_ARRAY, MapKind::Array),
            (BPF_MAP_TYPE_PROG_ARRAY, MapKind::Programs),
            (BPF_MAP_TYPE_RINGBUF, MapKind::Stream),
            (BPF_MAP_TYPE_PERF_EVENT_ARRAY, MapKind::Stream),
        ];
        let order = order(self.object);
        let initial = map.initial_values.iter().filter_map(|&(index, target)| {
            let function = self.object.pointed_function(target)?;
            let program = self.programs.iter().position(|&program| program == function)?;
            Some((order.word(index), order.word(program as u32)))
        });
        MapSpec {
            name: self.object.symbol_name(map.symbol).into(),
            kind: kinds
                .into_iter()
                .find(|kind| map.is(kind.0))
                .map_or(MapKind::Hash, |kind| kind.1),
            key_size: map.key_size as usize,
            value_size: map.value_size as usize,
            max_entries: map.max_entries as usize,
            initial: initial.collect(),
        }
    }

    fn program(
        &self,
        root: FuncId,
        core: &impl Fn(&CoreReloc, u64) -> u64,
    ) -> Result<Program, LinkError> {
        let object = self.object;
        let (mut slots, mut starts) = (Vec::new(), Vec::new());
        for function in object.reachable_functions(root) {
            starts.push((function, slots.len()));
            slots.extend(&object.functions[function].code.slots);
        }
        let mut code: Vec<RawInsn> = slots.iter().map(|slot: &ebpf_ir::Slot| slot.raw).collect();
        for (at, slot) in slots.iter().enumerate() {
            match slot.reloc {
                Some(Reloc::Placeholder) | None => {}
                Some(Reloc::Function(callee)) => {
                    let start = starts.iter().find(|start| start.0 == callee).expect("reachable").1;
                    code[at].imm = start as i32 - at as i32 - 1;
                    code[at].src = if slot.raw.is_wide() { 4 } else { 1 };
                }
                Some(Reloc::Core(id)) => {
                    patch(&mut code[at..], |old| core(&object.core_relocs[id], old))
                }
                Some(Reloc::Symbol { symbol, .. }) if !slot.raw.is_wide() => {
                    let name = object.symbol_name(symbol);
                    let id = KFUNCS.iter().position(|known| *known == name);
                    code[at].imm = id.ok_or_else(|| LinkError::Extern(name.into()))? as i32;
                    code[at].src = 2;
                }
                Some(Reloc::Symbol { symbol, .. }) => {
                    let resolved = match referent(object, &self.maps, symbol, slot.raw.imm) {
                        Referent::Map(index) => Some((1, self.sections.len() + index, 0)),
                        Referent::Data(section, offset) => self
                            .sections
                            .iter()
                            .position(|&id| id == section)
                            .map(|map| (2, map, offset)),
                        Referent::Extern => None,
                    };
                    let unknown = || LinkError::Extern(object.symbol_name(symbol).into());
                    let (kind, map, offset) = resolved.ok_or_else(unknown)?;
                    (code[at].src, code[at].imm, code[at + 1].imm) =
                        (kind, map as i32, offset as i32);
                }
            }
        }
        let bytes: Vec<u8> = code.iter().flat_map(|raw| raw.to_bytes(object.endian)).collect();
        let name = object.function_name(root).into_owned();
        let code =
            decode(&bytes, order(object)).map_err(|error| LinkError::Code(name.clone(), error))?;
        Ok(Program { name, context: context(object, root), code })
    }
}

/// Changes the field of the first instruction that a CO-RE relocation fills in.
fn patch(code: &mut [RawInsn], value: impl FnOnce(u64) -> u64) {
    match code[0].opcode & 7 {
        0 => {
            let new = value(u64::from(code[1].imm as u32) << 32 | u64::from(code[0].imm as u32));
            (code[0].imm, code[1].imm) = (new as i32, (new >> 32) as i32);
        }
        1..=3 => code[0].offset = value(code[0].offset as u64) as i16,
        _ => code[0].imm = value(code[0].imm as u64) as i32,
    }
}
