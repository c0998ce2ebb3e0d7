//! What an input defines, arranged for look-up.

use std::collections::{BTreeMap, HashMap};

use ebpf_ir::btf::Kind;
use ebpf_ir::{
    MapDefinition, MapStyle, Object, Place, SectionId, Symbol, SymbolId, SymbolKind, TypeId,
};

/// Where aya and iproute2 both keep a legacy definition's `pinning`.
const LEGACY_PINNING: std::ops::Range<usize> = 24..28;

/// A map or a variable.
pub(super) struct Item<'a> {
    pub name: &'a str,
    /// A static variable may have lost its symbol.
    pub symbol: Option<SymbolId>,
    pub size: u64,
    pub btf: Option<TypeId>,
    pub map: Option<MapDefinition>,
}

/// A section, and an offset into it.
pub(super) type Location = (SectionId, u64);

/// The BTF section that lists an extern, and its size there.
type Listing = (TypeId, u32);

pub(super) struct Index<'a> {
    pub items: BTreeMap<Location, Item<'a>>,
    /// The BTF of each extern, and where it is listed.
    pub externs: HashMap<&'a [u8], (TypeId, Option<Listing>)>,
}

impl Item<'_> {
    pub fn is_pinned(&self) -> bool {
        self.map.as_ref().is_some_and(|map| map.pinning != 0)
    }
}

impl<'a> Index<'a> {
    pub fn new(object: &'a Object) -> Index<'a> {
        let mut index = Index { items: BTreeMap::new(), externs: HashMap::new() };
        let mut located = HashMap::new();
        for (id, symbol) in object.symbols.iter() {
            let &Symbol { place: Place::Section { section, offset }, kind, size, .. } = symbol
            else {
                continue;
            };
            if kind != SymbolKind::Section && !symbol.name.is_empty() {
                let item =
                    Item { name: &symbol.name, symbol: Some(id), size, btf: None, map: None };
                index.items.entry((section, offset)).or_insert(item);
                located.insert((section, symbol.name.as_bytes()), offset);
            }
        }
        index.add_types(object, &located);
        index.add_maps(object);
        index
    }

    fn add_types(&mut self, object: &'a Object, located: &HashMap<(SectionId, &[u8]), u64>) {
        let Some(btf) = &object.btf else { return };
        let mut listed = HashMap::new();
        let sections =
            object.sections.iter().rev().map(|(id, section)| (section.name.as_bytes(), id));
        let sections = HashMap::<_, _>::from_iter(sections);
        for (id, ty) in btf.iter() {
            let Kind::Section { variables, .. } = &ty.kind else { continue };
            let section = sections.get(btf.bytes(ty.name)).copied();
            for entry in variables {
                listed.insert(entry.variable, (id, entry.size));
                let name = btf.bytes(btf[entry.variable].name);
                let (Some(section), Kind::Variable { linkage: 0 | 1, .. }, Ok(name)) =
                    (section, &btf[entry.variable].kind, str::from_utf8(name))
                else {
                    continue;
                };
                let offset = located.get(&(section, name.as_bytes())).copied();
                let size = entry.size.into();
                let item = Item { name, symbol: None, size, btf: None, map: None };
                let item = self
                    .items
                    .entry((section, offset.unwrap_or(entry.offset.into())))
                    .or_insert(item);
                (item.btf, item.size) = (Some(entry.variable), item.size.max(size));
            }
        }
        for (id, ty) in btf.iter() {
            if let Kind::Function { linkage: 2, .. } | Kind::Variable { linkage: 2, .. } = ty.kind {
                self.externs.insert(btf.bytes(ty.name), (id, listed.get(&id).copied()));
            }
        }
    }

    fn add_maps(&mut self, object: &Object) {
        for mut map in object.maps() {
            let Place::Section { section, offset } = object.symbols[map.symbol].place else {
                continue;
            };
            let bytes = object.sections[section].bytes();
            let next =
                self.items.range((section, offset.saturating_add(1))..=(section, u64::MAX)).next();
            let end = next.map_or(u64::MAX, |(at, _)| at.1).min(bytes.len() as u64);
            let Some(item) = self.items.get_mut(&(section, offset)) else { continue };
            // Old compilers give symbols no size.
            let room = end.saturating_sub(offset);
            item.size = if item.size == 0 { room } else { item.size.min(room) };
            if map.style == MapStyle::Legacy && item.size >= LEGACY_PINNING.end as u64 {
                map.pinning = object.endian.read(&bytes[offset as usize..][LEGACY_PINNING]) as u32;
            }
            item.map = Some(map);
        }
    }

    pub fn in_section(&self, section: SectionId) -> impl Iterator<Item = (u64, &Item<'a>)> {
        self.items.range((section, 0)..=(section, u64::MAX)).map(|(at, item)| (at.1, item))
    }

    /// Where the item that covers `location` starts.
    pub fn covering(&self, (section, offset): Location) -> Option<Location> {
        let (&start, item) = self.items.range((section, 0)..=(section, offset)).next_back()?;
        (offset - start.1 < item.size.max(1)).then_some(start)
    }
}
