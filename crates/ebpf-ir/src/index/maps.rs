//! Everything of an object that a loader makes a map of.

use std::collections::{HashMap, HashSet};

use crate::{
    Entity, MapDefinition, MapId, Object, Place, Reloc, SectionId, Slot, SymbolId, Table, map_type,
};

impl MapId {
    /// Any map of which nothing is known.
    pub const UNKNOWN: MapId = MapId(0);
}

/// Where a map comes from.
#[derive(Clone, Debug)]
pub enum Map {
    /// A definition in the object.
    Defined {
        /// What it says.
        definition: MapDefinition,
        /// What a lookup gives, if this is a map of maps.
        inner: Option<MapId>,
    },
    /// A whole section, such as one of variables.
    Section(SectionId),
    /// All values of the kernel's configuration.
    Kconfig,
    /// A definition that is in another object, or cannot be read.
    Undescribed,
}

/// What a symbol's address is counted from.
#[derive(Clone, Copy, Debug)]
enum Base {
    /// A section of definitions, in which each offset is another map.
    Definitions(SectionId, u64),
    Within(MapId, u64),
}

/// The maps of an object. They outlast changes to its code.
#[derive(Clone, Debug, Default)]
pub struct Maps {
    maps: Table<MapId, Map>,
    /// By symbol.
    bases: Vec<Option<Base>>,
    defined_at: HashMap<(SectionId, u64), MapId>,
}

impl Maps {
    /// Looks through `object`.
    pub fn new(object: &Object) -> Maps {
        let mut maps = Maps::default();
        maps.maps.push(Map::Undescribed);
        maps.add_symbols(object);
        object.maps().into_iter().for_each(|definition| maps.define(object, definition));
        for slot in object.functions.values().flat_map(|function| &function.code.slots) {
            if let Some((symbol, addend)) = address_in(slot)
                && let Some(Base::Definitions(section, offset)) = maps.base(symbol)
            {
                let place = maps.defined_at.entry((section, offset.wrapping_add(addend)));
                place.or_insert_with(|| maps.maps.push(Map::Undescribed));
            }
        }
        maps
    }

    fn add_symbols(&mut self, object: &Object) {
        let declared_in = |section| -> HashSet<&[u8]> {
            let names = object.btf.iter().flat_map(|btf| {
                let variables = btf.section_variables(section).iter();
                variables.map(|entry| btf.bytes(btf[entry.variable].name))
            });
            names.collect()
        };
        let (settings, foreign) = (declared_in(".kconfig"), declared_in(".maps"));
        let (mut sections, mut kconfig) = (HashMap::new(), None);
        self.bases = vec![None; object.symbols.id_bound()];
        for (id, symbol) in object.symbols.iter() {
            let mut add = |map| self.maps.push(map);
            self.bases[id.index()] = Some(match symbol.place {
                Place::Section { section, offset } => match object.sections.get(section) {
                    Some(home) if home.name == ".maps" || home.holds_legacy_maps() => {
                        Base::Definitions(section, offset)
                    }
                    Some(_) => {
                        let map = sections.entry(section);
                        Base::Within(*map.or_insert_with(|| add(Map::Section(section))), offset)
                    }
                    None => continue,
                },
                Place::Undefined if settings.contains(symbol.name.as_bytes()) => {
                    Base::Within(*kconfig.get_or_insert_with(|| add(Map::Kconfig)), 0)
                }
                Place::Undefined if foreign.contains(symbol.name.as_bytes()) => {
                    Base::Within(add(Map::Undescribed), 0)
                }
                _ => continue,
            });
        }
    }

    fn define(&mut self, object: &Object, definition: MapDefinition) {
        let Some(Base::Definitions(section, offset)) = self.base(definition.symbol) else { return };
        let holds_maps = definition.is(map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS)
            || definition.is(map_type::BPF_MAP_TYPE_HASH_OF_MAPS);
        let inner = holds_maps.then(|| match object.inner_map(&definition) {
            Some(definition) => self.maps.push(Map::Defined { definition, inner: None }),
            None => MapId::UNKNOWN,
        });
        self.defined_at
            .insert((section, offset), self.maps.push(Map::Defined { definition, inner }));
    }

    fn base(&self, symbol: SymbolId) -> Option<Base> {
        *self.bases.get(symbol.index())?
    }

    /// The map that a symbol's address leads to, and the offset within it.
    pub fn addressed(&self, symbol: SymbolId, addend: u64) -> Option<(MapId, u64)> {
        Some(match self.base(symbol)? {
            Base::Definitions(section, offset) => {
                (*self.defined_at.get(&(section, offset.wrapping_add(addend)))?, 0)
            }
            Base::Within(map, offset) => (map, offset.wrapping_add(addend)),
        })
    }

    /// The map that a loader puts into this slot.
    pub fn loaded_by(&self, slot: &Slot) -> Option<MapId> {
        let (symbol, addend) = address_in(slot)?;
        Some(self.addressed(symbol, addend)?.0)
    }

    /// What the object says of a map that it defines.
    pub fn definition(&self, id: MapId) -> Option<&MapDefinition> {
        if let Map::Defined { definition, .. } = self.maps.get(id)? {
            Some(definition)
        } else {
            None
        }
    }

    /// Every map, in the order of the ids.
    pub fn iter(&self) -> impl Iterator<Item = (MapId, &Map)> {
        self.maps.iter()
    }
}

impl std::ops::Index<MapId> for Maps {
    type Output = Map;

    fn index(&self, id: MapId) -> &Map {
        &self.maps[id]
    }
}

fn address_in(slot: &Slot) -> Option<(SymbolId, u64)> {
    let Some(Reloc::Symbol { symbol, .. }) = slot.reloc else { return None };
    slot.raw.is_wide().then_some((symbol, slot.raw.imm as u64))
}
