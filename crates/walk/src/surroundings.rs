//! What a loader tells the kernel about an object's maps, variables and functions.

use ebpf_ir::btf::{self, Btf};
use ebpf_ir::index::{self, Maps};
use ebpf_ir::kfuncs::{Effect, effect};
use ebpf_ir::{
    CoreReloc, Endian, FuncId, KernelTest, KernelVersion, MapDefinition, MapId, Object, Place,
    ProgramType, Size, SymbolId, Table, TypeId, map_type,
};
use rustc_hash::{FxHashMap as HashMap, FxHashSet as HashSet};

use crate::value::{Kind, Value};

/// A map, or a section of variables. A size of zero is one that the loader supplies.
#[derive(Clone, Debug, Default)]
pub(crate) struct Map {
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    /// What a map of maps holds.
    pub inner: Option<MapId>,
    /// The contents of a read-only section.
    pub contents: Option<Vec<u8>>,
    /// Whether code gets the address of its value, and not of the map.
    holds_variables: bool,
}

impl Map {
    fn new(object: &Object, map: &index::Map) -> Map {
        match *map {
            index::Map::Defined { ref definition, inner } => {
                let MapDefinition { map_type, key_size, value_size, max_entries, .. } = *definition;
                Map { map_type, key_size, value_size, max_entries, inner, ..Map::default() }
            }
            index::Map::Section(id) if object.sections[id].holds_variables() => {
                let section = &object.sections[id];
                let size = match section.contents {
                    ebpf_ir::Contents::Zeros(size) => size,
                    _ => section.bytes().len() as u64,
                };
                Map {
                    value_size: size.try_into().unwrap_or(0),
                    contents: section.is_in_family(".rodata").then(|| section.bytes().to_vec()),
                    holds_variables: true,
                    ..Map::default()
                }
            }
            _ => Map::default(),
        }
    }

    pub fn is(&self, types: &[map_type]) -> bool {
        types.iter().any(|&ty| ty as u32 == self.map_type)
    }
}

/// What a prototype says of an argument or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Passed {
    Number,
    Context,
    /// A pointer to this many bytes, or with `None` to `void`.
    Memory {
        size: Option<u32>,
        is_nullable: bool,
    },
    Dynptr,
    /// A pointer to something of the kernel's.
    Foreign,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Prototype {
    pub parameters: Vec<Passed>,
    pub returns_pointer: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Kfunc {
    /// Unknown for one that BTF does not describe.
    pub prototype: Option<Prototype>,
    pub effect: Effect,
}

/// The facts about one object that all its programs share. They outlast changes to its code.
pub struct Surroundings {
    pub(crate) endian: Endian,
    pub(crate) maps: Table<MapId, Map>,
    pub(crate) kfuncs: HashMap<SymbolId, Kfunc>,
    /// The functions that are verified on their own.
    pub(crate) global_functions: HashMap<FuncId, Prototype>,
    pub(crate) values_may_hold_pointers: bool,
    pub(crate) core_relocs: Table<ebpf_ir::CoreId, CoreReloc>,
    /// The relocations that test the kernel's age, each with the first that passes.
    pub(crate) kernel_tests: HashMap<ebpf_ir::CoreId, KernelVersion>,
    index: Maps,
    /// The loader of infrared decoders with classic maps puts a variable's value where code takes its address.
    inlines_variables: bool,
    /// The symbols that the object defines in a section.
    placed: HashSet<SymbolId>,
}

impl Surroundings {
    /// Looks through `object`.
    pub fn new(object: &Object) -> Surroundings {
        let placed = object.symbols.iter().filter(|it| matches!(it.1.place, Place::Section { .. }));
        let has_tags =
            |btf: &Btf| btf.iter().any(|(_, ty)| matches!(ty.kind, btf::Kind::TypeTag(_)));
        let mut surroundings = Surroundings {
            endian: object.endian,
            maps: Table::default(),
            kfuncs: HashMap::default(),
            global_functions: HashMap::default(),
            values_may_hold_pointers: object.btf.as_ref().is_some_and(has_tags),
            core_relocs: object.core_relocs.clone(),
            kernel_tests: (object.core_relocs.iter())
                .filter_map(|(id, _)| Some((id, KernelTest::of(object, id)?.since)))
                .collect(),
            index: Maps::new(object),
            inlines_variables: object.section_named(".maps").is_none()
                && object
                    .programs()
                    .all(|id| object.probable_type(id) == Some(ProgramType::LircMode2)),
            placed: placed.map(|(id, _)| id).collect(),
        };
        for (_, map) in surroundings.index.iter() {
            surroundings.maps.push(Map::new(object, map));
        }
        surroundings.add_functions(object);
        surroundings
    }

    fn add_functions(&mut self, object: &Object) {
        let described: HashMap<&[u8], TypeId> = (object.btf.iter())
            .flat_map(|btf| {
                let functions =
                    btf.iter().filter(|(_, ty)| matches!(ty.kind, btf::Kind::Function { .. }));
                functions.map(|(id, ty)| (btf.bytes(ty.name), id))
            })
            .collect();
        let mut tags = HashMap::default();
        if let Some(btf) = &object.btf {
            for (_, ty) in btf.iter() {
                if let btf::Kind::DeclTag { target, component } = ty.kind {
                    tags.entry((target, component)).or_insert(btf.bytes(ty.name));
                }
            }
        }
        let prototype = |function: TypeId| {
            let btf = object.btf.as_ref()?;
            let (result, parameters) = btf.signature(function)?;
            let passed = |(parameter, index): (&btf::Parameter, i32)| {
                passed(btf, parameter.ty, tags.get(&(function, index)).copied())
            };
            Some(Prototype {
                parameters: parameters.iter().zip(0..5).map(passed).collect(),
                returns_pointer: btf.pointee(result).is_some(),
            })
        };
        for (id, symbol) in object.symbols.iter() {
            match symbol.place {
                Place::Undefined => {
                    let prototype =
                        described.get(symbol.name.as_bytes()).and_then(|&ty| prototype(ty));
                    self.kfuncs.insert(id, Kfunc { prototype, effect: effect(&symbol.name) });
                }
                Place::Function(function)
                    if object.is_verified_alone(function) && !object.is_program(function) =>
                {
                    self.global_functions.extend(
                        object.functions[function]
                            .btf
                            .and_then(prototype)
                            .map(|prototype| (function, prototype)),
                    );
                }
                _ => {}
            }
        }
    }

    /// What a load of a symbol's address gives.
    pub(crate) fn address(&self, symbol: SymbolId, addend: u64) -> Value {
        match self.index.addressed(symbol, addend) {
            _ if !self.placed.contains(&symbol) => Value::EXTERN,
            Some((map, _)) if self.maps[map].holds_variables && self.inlines_variables => {
                Value::EXTERN
            }
            Some((map, offset)) if self.maps[map].holds_variables => {
                Value { offset: offset as i32, ..Value::pointer(Kind::MapValue(map)) }
            }
            Some((map, _)) if self.index.definition(map).is_some() => {
                Value::pointer(Kind::Map(map))
            }
            _ => Value::GUESS,
        }
    }

    /// The number at this place of a read-only section.
    pub(crate) fn read_only(&self, map: MapId, offset: i64, size: Size) -> Option<u64> {
        let contents = self.maps[map].contents.as_ref()?;
        Some(self.endian.read(contents.get(usize::try_from(offset).ok()?..)?.get(..size.bytes())?))
    }
}

fn passed(btf: &Btf, ty: TypeId, tag: Option<&[u8]>) -> Passed {
    let Some(pointee) = btf.pointee(ty) else { return Passed::Number };
    let name = btf.name(btf.resolve(pointee));
    match tag {
        Some(b"arg:ctx") => Passed::Context,
        Some(b"arg:trusted" | b"arg:untrusted" | b"arg:arena") => Passed::Foreign,
        _ if ProgramType::with_context(&name).is_some() => Passed::Context,
        _ if name == "bpf_dynptr" => Passed::Dynptr,
        _ => Passed::Memory {
            size: btf.size_of(pointee).filter(|&size| size > 0),
            is_nullable: tag != Some(b"arg:nonnull"),
        },
    }
}
