//! Map definitions, in BTF and in the older form of a plain struct.

use std::collections::HashMap;

/// The kernel's `enum bpf_map_type`.
pub use aya_obj::generated::bpf_map_type as map_type;

use super::{Contents, DataReloc, DataTarget, Object, Place, Section, Symbol, SymbolKind};
use crate::btf::{Btf, Kind, Member};
use crate::{SymbolId, TypeId};

/// How a map is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapStyle {
    /// By this BTF variable of `.maps`.
    Btf(TypeId),
    /// By a struct of 32-bit numbers in a section called `maps`.
    Legacy,
}

/// A map as the object defines it. A number that is left out is zero, and a loader may change any.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in a map definition")]
pub struct MapDefinition {
    /// The symbol that names it. Code refers to a static map by section and offset instead.
    pub symbol: SymbolId,
    pub style: MapStyle,
    /// A value of [`map_type`].
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
    pub key_type: Option<TypeId>,
    pub value_type: Option<TypeId>,
    /// Nonzero if the map is pinned by name. Loaders disagree on where a legacy definition says so,
    /// and it is always zero there.
    pub pinning: u32,
    /// The initial programs or inner maps, by index.
    pub initial_values: Vec<(u32, DataTarget)>,
}

impl MapDefinition {
    fn new(symbol: SymbolId, style: MapStyle) -> MapDefinition {
        MapDefinition {
            symbol,
            style,
            map_type: 0,
            key_size: 0,
            value_size: 0,
            max_entries: 0,
            flags: 0,
            key_type: None,
            value_type: None,
            pinning: 0,
            initial_values: Vec::new(),
        }
    }

    /// Whether the map is of this type.
    pub fn is(&self, ty: map_type) -> bool {
        self.map_type == ty as u32
    }

    /// `pointers` are those within the definition, which starts at `start`.
    fn read_member(&mut self, btf: &Btf, member: &Member, start: u64, pointers: &[DataReloc]) {
        let number = btf.encoded_number(member.ty).unwrap_or(0) as u32;
        let pointee = btf.pointee(member.ty);
        let size = pointee.and_then(|ty| btf.size_of(ty)).unwrap_or(0);
        match btf.bytes(member.name) {
            b"type" => self.map_type = number,
            b"key_size" => self.key_size = number,
            b"value_size" => self.value_size = number,
            b"max_entries" => self.max_entries = number,
            b"map_flags" => self.flags = number,
            b"pinning" => self.pinning = number,
            b"key" => (self.key_type, self.key_size) = (pointee, size),
            b"value" => (self.value_type, self.value_size) = (pointee, size),
            b"values" if self.initial_values.is_empty() => {
                let first = start.saturating_add(u64::from(member.offset / 8));
                let entry =
                    |p: &DataReloc| Some(((p.offset.checked_sub(first)? / 8) as u32, p.target));
                (self.value_size, self.initial_values) =
                    (4, pointers.iter().filter_map(entry).collect());
            }
            _ => {}
        }
    }
}

impl Section {
    /// Whether the section holds legacy map definitions, under any of the names that loaders know.
    pub fn holds_legacy_maps(&self) -> bool {
        let named = self.name.starts_with("maps") || self.name.ends_with("/maps");
        named && self.contents != Contents::Code
    }
}

impl Object {
    /// The maps that the object defines, in the order of their symbols. Data sections are not listed.
    pub fn maps(&self) -> Vec<MapDefinition> {
        let variables: HashMap<&[u8], TypeId> = (self.btf.iter())
            .flat_map(|btf| {
                let variables = btf.section_variables(".maps").iter();
                variables.map(|entry| (btf.bytes(btf[entry.variable].name), entry.variable))
            })
            .collect();
        let mut pointers =
            self.section_named(".maps").map_or(&[][..], |id| self.sections[id].relocs()).to_vec();
        pointers.sort_by_key(|pointer| pointer.offset);
        let definition = |(id, symbol): (SymbolId, &Symbol)| {
            let Place::Section { section, offset } = symbol.place else { return None };
            let section =
                self.sections.get(section).filter(|_| symbol.kind != SymbolKind::Section)?;
            if section.holds_legacy_maps() {
                return self.legacy_map(id, section.bytes().get(offset as usize..)?);
            }
            let btf = self.btf.as_ref().filter(|_| section.name == ".maps")?;
            let variable = *variables.get(symbol.name.as_bytes())?;
            let position =
                |offset: u64| pointers.partition_point(|pointer| pointer.offset < offset);
            let own_pointers =
                &pointers[position(offset)..position(offset.saturating_add(symbol.size))];
            let mut map = MapDefinition::new(id, MapStyle::Btf(variable));
            for member in btf.variable_members(variable)? {
                map.read_member(btf, member, offset, own_pointers);
            }
            Some(map)
        };
        self.symbols.iter().filter_map(definition).collect()
    }

    /// The maps that a map of maps is declared to hold.
    pub fn inner_map(&self, outer: &MapDefinition) -> Option<MapDefinition> {
        let (btf, MapStyle::Btf(variable)) = (self.btf.as_ref()?, outer.style) else { return None };
        let values = btf
            .variable_members(variable)?
            .iter()
            .find(|member| btf.bytes(member.name) == b"values")?;
        let Kind::Array { element, .. } = btf[btf.resolve(values.ty)].kind else { return None };
        let Kind::Struct { members, .. } = &btf[btf.resolve(btf.pointee(element)?)].kind else {
            return None;
        };
        let mut inner = MapDefinition::new(outer.symbol, outer.style);
        members.iter().for_each(|member| inner.read_member(btf, member, 0, &[]));
        Some(inner)
    }

    fn legacy_map(&self, symbol: SymbolId, bytes: &[u8]) -> Option<MapDefinition> {
        let field =
            |index: usize| Some(self.endian.read(bytes.get(index * 4..index * 4 + 4)?) as u32);
        Some(MapDefinition {
            map_type: field(0)?,
            key_size: field(1)?,
            value_size: field(2)?,
            max_entries: field(3)?,
            flags: field(4).filter(|_| self.symbols[symbol].size != 16).unwrap_or(0),
            ..MapDefinition::new(symbol, MapStyle::Legacy)
        })
    }
}
