//! What the analyses may assume about the world around a function.
//!
//! Loaders change objects, so that is little: not the contents of variables unless the user froze
//! them, not the sizes of maps, and not the type of a program in an unrecognised section.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::callers::{Callers, ProgramTypes};
use super::{Bounds, Kind, Value};
use crate::helpers::{DYNPTR_FROM_MEM, Helper, SK_RELEASE};
use crate::index::Maps;
use crate::kfuncs::{Effect, effect};
use crate::quirks::{Quirk, Quirks};
use crate::series::{Ability, Series};
use crate::{
    Binding, Callee, CoreId, CoreReloc, Endian, Entity, FuncId, MapDefinition, MapId, Object,
    Place, ProgramType, Reloc, SectionId, Size, Slot, Symbol, SymbolId, Target, Wide, btf,
    map_type,
};

/// How much of its caller's frame a callee can get at through a pointer into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// All of it, as a static function can.
    Frame,
    /// The bytes from the pointer on. The verifier confines kfuncs and global functions to those.
    Onward,
    /// As many bytes as the third argument says: one of C's memory functions, which compilers call by name.
    Counted,
}

fn reaches(object: &Object) -> HashMap<Callee, Reach> {
    let ksyms = object.btf.iter().flat_map(|btf| {
        btf.section_variables(".ksyms").iter().map(|entry| btf.bytes(btf[entry.variable].name))
    });
    let ksyms: HashSet<&[u8]> = ksyms.collect();
    let reach = |(id, symbol): (SymbolId, &Symbol)| match symbol.place {
        Place::Undefined if ksyms.contains(symbol.name.as_bytes()) => {
            Some((Callee::Extern(id), Reach::Onward))
        }
        Place::Undefined if ["memset", "memcpy", "memmove"].contains(&&*symbol.name) => {
            Some((Callee::Extern(id), Reach::Counted))
        }
        Place::Function(function)
            if symbol.binding == Binding::Global && object.is_verified_alone(function) =>
        {
            Some((Callee::Function(function), Reach::Onward))
        }
        _ => None,
    };
    object.symbols.iter().filter_map(reach).collect()
}

/// Facts about a whole object. The default knows nothing.
#[derive(Clone, Debug, Default)]
pub struct Globals {
    /// The object's byte order.
    pub endian: Endian,
    /// Its maps.
    pub maps: Maps,
    /// Where each symbol of a variable or a map points, by index.
    places: Vec<Option<(SectionId, u64)>>,
    /// Whether each section of variables is read-only.
    data: HashMap<SectionId, bool>,
    special_maps: HashSet<MapId>,
    field_offsets: Vec<bool>,
    frozen: BTreeMap<(SectionId, u64), u8>,
    callers: Callers,
    reaches: HashMap<Callee, Reach>,
    /// The symbols of `bpf_rdonly_cast`, which does nothing.
    casts: HashSet<SymbolId>,
    releases_sockets: bool,
    lacks_dynptrs: bool,
    lacks_kptrs: bool,
    aligns_values: bool,
    all_need_perfmon: bool,
}

impl Globals {
    /// Looks through `object`.
    pub fn new(object: &Object) -> Globals {
        let place = |id| match object.symbols.get(id).map(|symbol| (symbol.place, symbol.binding)) {
            Some((Place::Section { section, offset }, Binding::Local | Binding::Global)) => {
                Some((section, offset))
            }
            _ => None,
        };
        let holds_no_plain_memory = |map: &MapDefinition| {
            use map_type::*;
            let types =
                [BPF_MAP_TYPE_SOCKMAP, BPF_MAP_TYPE_SOCKHASH, BPF_MAP_TYPE_REUSEPORT_SOCKARRAY];
            let others =
                [BPF_MAP_TYPE_XSKMAP, BPF_MAP_TYPE_ARRAY_OF_MAPS, BPF_MAP_TYPE_HASH_OF_MAPS];
            types.into_iter().chain(others).any(|ty| map.is(ty)) || map.map_type == 0
        };
        let code = || object.functions.values().map(|function| &function.code);
        let variables = object.sections.iter().filter(|(_, section)| section.holds_variables());
        let core_relocs = (0..object.core_relocs.id_bound())
            .map(|index| object.core_relocs.get(CoreId::new(index)));
        let has_pointer_tags = |btf: &btf::Btf| {
            btf.iter().any(|(id, ty)| {
                matches!(ty.kind, btf::Kind::TypeTag(_)) && btf.name(id).contains("ptr")
            })
        };
        let reaches = reaches(object);
        let calls_out = |slot: &Slot| match slot.reloc {
            Some(Reloc::Symbol { symbol, .. }) if !slot.raw.is_wide() => {
                reaches.get(&Callee::Extern(symbol)) != Some(&Reach::Counted)
            }
            _ => slot.raw.is_kfunc_call(),
        };
        let is_bare = object.symbols.id_bound() == 0;
        let maps = Maps::new(object);
        let defined = || maps.iter().filter_map(|(id, _)| Some((id, maps.definition(id)?)));
        // A trie's value follows its key directly, and any map may lie in a map of maps.
        let may_misalign_values = |map: &MapDefinition| {
            use map_type::*;
            let types =
                [BPF_MAP_TYPE_LPM_TRIE, BPF_MAP_TYPE_ARRAY_OF_MAPS, BPF_MAP_TYPE_HASH_OF_MAPS];
            types.into_iter().any(|ty| map.is(ty))
        };
        Globals {
            endian: object.endian,
            places: (0..object.symbols.id_bound()).map(Entity::new).map(place).collect(),
            data: variables.map(|(id, section)| (id, section.is_in_family(".rodata"))).collect(),
            aligns_values: !is_bare && !defined().any(|map| may_misalign_values(map.1)),
            special_maps: defined()
                .filter(|map| holds_no_plain_memory(map.1))
                .map(|map| map.0)
                .collect(),
            maps,
            field_offsets: core_relocs
                .map(|reloc| reloc.is_some_and(|r| r.kind == CoreReloc::FIELD_OFFSET))
                .collect(),
            frozen: BTreeMap::new(),
            callers: Callers::new(object),
            lacks_dynptrs: !code()
                .any(|code| code.calls_helper(DYNPTR_FROM_MEM) || code.slots.iter().any(calls_out)),
            reaches,
            casts: (object.symbols.iter())
                .filter(|(_, it)| {
                    it.place == Place::Undefined && effect(&it.name) == Effect::CastsNumber
                })
                .map(|(id, _)| id)
                .collect(),
            releases_sockets: code().any(|code| code.calls_helper(SK_RELEASE)),
            lacks_kptrs: !is_bare && !object.btf.as_ref().is_some_and(has_pointer_tags),
            all_need_perfmon: object.programs().next().is_some()
                && object
                    .programs()
                    .all(|id| object.program_type(id).is_some_and(ProgramType::needs_perfmon)),
        }
    }

    /// Declares that the read-only bytes at this place will not be changed by the loader.
    pub fn freeze(&mut self, section: SectionId, offset: u64, bytes: &[u8]) {
        self.frozen.extend((offset..).map(|offset| (section, offset)).zip(bytes.iter().copied()));
    }

    /// The number at this place, if it is frozen.
    pub fn frozen(&self, section: SectionId, offset: u64, size: Size) -> Option<u64> {
        let byte = |index| self.frozen.get(&(section, offset.wrapping_add(index))).copied();
        let bytes: Option<Vec<u8>> = (0..size.bytes() as u64).map(byte).collect();
        Some(self.endian.read(&bytes?))
    }

    /// Whether the section keeps, for as long as the program is loaded, what the loader put there.
    pub fn is_read_only(&self, section: SectionId) -> bool {
        self.data.get(&section) == Some(&true)
    }

    /// Whether a wide load gives the address of read-only data.
    pub fn is_read_only_address(&self, wide: Wide) -> bool {
        matches!(self.value_of(wide).kind, Kind::Data(section) if self.is_read_only(section))
    }

    pub(super) fn reach(&self, callee: Callee) -> Reach {
        let resolved = matches!(callee, Callee::Kfunc { .. });
        self.reaches.get(&callee).copied().unwrap_or(if resolved {
            Reach::Onward
        } else {
            Reach::Frame
        })
    }

    pub(super) fn is_field_offset(&self, reloc: CoreId) -> bool {
        self.field_offsets.get(reloc.index()) == Some(&true)
    }

    /// Whether eight bytes of a map's value are sure to be a number, and not a kernel pointer.
    pub(super) fn values_are_scalar(&self) -> bool {
        self.lacks_kptrs
    }

    /// Whether what a lookup gives is sure to start at a multiple of eight bytes.
    pub(super) fn aligns_values(&self) -> bool {
        self.aligns_values
    }

    /// Whether the verifier may widen the caller's numbers during the call.
    pub(super) fn widens(&self, callee: Callee) -> bool {
        match callee {
            Callee::Function(function) => self.callers.widens(function),
            Callee::Extern(symbol) => !self.casts.contains(&symbol),
            Callee::Kfunc { .. } => true,
            Callee::Helper(_) => callee.helper().is_some_and(Helper::calls_back),
        }
    }

    /// Whether no stack word can hold a finished dynptr, which a store may overwrite and a helper may not.
    pub(super) fn lacks_dynptrs(&self) -> bool {
        self.lacks_dynptrs
    }

    /// Whether a lookup in an unidentified map gives plain memory. A socket would have to be released.
    pub(super) fn lookups_are_plain(&self) -> bool {
        !self.releases_sockets
    }

    /// What a wide load puts in its register.
    pub fn value_of(&self, wide: Wide) -> Value {
        match wide {
            Wide::Int(value) => Value::constant(value),
            Wide::Core(_) => Value::of(Kind::Scalar),
            Wide::Function(_) => Value::of(Kind::Unknown),
            Wide::Symbol { symbol, addend } => {
                let Some(&Some((section, offset))) = self.places.get(symbol.index()) else {
                    return Value::of(Kind::Unknown);
                };
                if self.data.contains_key(&section) {
                    return Value::pointer(
                        Kind::Data(section),
                        Bounds::constant(offset.wrapping_add(addend)),
                    );
                }
                self.maps.addressed(symbol, addend).map_or(
                    Value::of(Kind::Unknown),
                    |(id, offset)| {
                        let kind = Kind::Map { id, plain: !self.special_maps.contains(&id) };
                        Value::pointer(kind, Bounds::constant(offset))
                    },
                )
            }
            // A map by descriptor or by index, then a map's value by either.
            Wide::Pseudo { source: source @ (1 | 5), value } => {
                let kind = Kind::Map { id: MapId::UNKNOWN, plain: self.lookups_are_plain() };
                // A descriptor is not the index with the same number.
                Value::pointer(kind, Bounds::constant(value ^ u64::from(source == 5) << 31))
            }
            Wide::Pseudo { source: 2 | 6, value } => {
                Value::pointer(Kind::Memory, Bounds::constant(value >> 32))
            }
            Wide::Pseudo { .. } => Value::of(Kind::Unknown),
        }
    }
}

/// Facts about one function's surroundings.
#[derive(Clone, Copy, Debug)]
pub struct Environment<'a> {
    /// Facts about its object.
    pub globals: &'a Globals,
    /// Whether unaligned access is forbidden.
    pub strict_alignment: bool,
    /// Whether only the kernel calls it, with the context in `r1`.
    pub is_entry: bool,
    /// The type of the program that it is, if that is known.
    pub program_type: Option<ProgramType>,
    /// The types of program that it may run in.
    pub runs_in: ProgramTypes,
    /// Whether the verifier may require its result to lie in a range, as it may any subprogram's.
    pub has_checked_result: bool,
    oldest: Series,
    quirks: Quirks,
    /// Whether [`Quirk::Speculation`] can do harm here. See [`super::speculates`].
    pub(super) speculates: bool,
    /// Whether the value of a repeatable instruction may go on to have a constant added, and be tested.
    pub(super) offsets_repeatable: bool,
}

impl<'a> Environment<'a> {
    /// The surroundings of a function of the object that `globals` describes.
    pub fn new(
        object: &Object,
        globals: &'a Globals,
        id: FuncId,
        target: Target,
    ) -> Environment<'a> {
        let is_root = object.is_program(id) && !globals.callers.is_called(id);
        let program_type = object.program_type(id).filter(|_| is_root);
        // Neither x86-64 nor arm64 is big-endian.
        let strict_alignment = target.strict_alignment || object.endian == Endian::Big;
        // A global subprogram may be linked into an object with other kinds of program.
        let callers_are_privileged = globals.all_need_perfmon && object.is_static(id);
        let privileged = target.privileged
            || program_type.map_or(callers_are_privileged, ProgramType::needs_perfmon);
        Environment {
            globals,
            strict_alignment,
            runs_in: globals.callers.program_types(id),
            is_entry: is_root && program_type != Some(ProgramType::Ext),
            program_type,
            has_checked_result: (object.likely_type(id).filter(|_| is_root))
                .is_none_or(|ty| ty.greatest_result().is_some()),
            oldest: Series::first_release(target.kernel),
            quirks: Quirks::of(Target { privileged, ..target }),
            speculates: false,
            offsets_repeatable: true,
        }
    }

    /// Whether every kernel that it must load on takes instructions that need this ability.
    pub fn may_emit(&self, ability: Ability) -> bool {
        self.oldest.has(ability)
    }

    pub(super) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.has(quirk)
    }
}
