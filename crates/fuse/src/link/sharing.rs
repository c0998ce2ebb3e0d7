//! Which maps and variables of different parts become one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ebpf_ir::{MapDefinition, MapStyle, Remedy, map_type};

use super::index::{Item, Location};
use super::part::Part;
use super::sections::is_rebuilt;
use crate::Result;
use crate::error::{list, refuse, usage};

/// An item of the part with this number.
pub(super) type Key = (usize, Location);

#[derive(Default)]
pub(super) struct Sharing {
    /// For each item that is not copied, the one that stands for it.
    pub replacements: HashMap<Key, Key>,
    /// The items that keep their names, whatever else is called so.
    pub owners: BTreeMap<String, Key>,
    pub shared: BTreeSet<String>,
}

type Definition<'a> = (Key, &'a Part<'a>, &'a Item<'a>);

impl Sharing {
    pub fn new(parts: &[Part], requested: &[String]) -> Result<Sharing> {
        let mut namesakes: BTreeMap<&str, Vec<Definition>> = BTreeMap::new();
        let mut unused: BTreeSet<&str> = requested.iter().map(String::as_str).collect();
        let mut arenas = Vec::new();
        for (number, part) in parts.iter().enumerate() {
            for (&location, item) in &part.index.items {
                let section = &part.object.sections[location.0];
                let wanted = part.wanted_name(item.name);
                let asks = |name: &String| name == wanted || *name == section.name;
                let is_requested = requested.iter().any(asks);
                unused.retain(|&name| name != wanted && name != section.name);
                let definition = ((number, location), part, item);
                // libbpf fills these by name.
                let is_loaders = item.map.is_some() && item.name.starts_with("__bpf_usdt_");
                if (is_requested || item.is_pinned() || is_loaders) && !is_rebuilt(section) {
                    namesakes.entry(wanted).or_default().push(definition);
                }
                if item.map.as_ref().is_some_and(|map| map.is(map_type::BPF_MAP_TYPE_ARENA)) {
                    arenas.push(definition);
                }
            }
        }
        if let Some(name) = unused.first() {
            let maps = parts.iter().flat_map(|part| part.index.items.values());
            let maps: BTreeSet<_> =
                maps.filter(|item| item.map.is_some()).map(|item| item.name).collect();
            return Err(usage!(
                "cannot share {name}: no map or variable has that name; the maps are {}",
                list(maps)
            )
            .with(Remedy::Share));
        }
        let mut sharing = Sharing::default();
        for (name, definitions) in namesakes {
            sharing.join(name, &definitions)?;
        }
        arenas.retain(|arena| !sharing.replacements.contains_key(&arena.0));
        if let [(_, first, one), (_, second, other), ..] = arenas[..] {
            return Err(refuse!(
                second.input,
                "it has the arena {}, and {} has {}; an object can have only one, so give them one name and share it",
                other.name,
                first.name,
                one.name,
            ).with(Remedy::Share));
        }
        Ok(sharing)
    }

    fn join(&mut self, name: &str, definitions: &[Definition]) -> Result<()> {
        let rank = |(_, _, item): &&Definition| {
            (!item.is_pinned(), item.map.as_ref().is_none_or(|map| map.initial_values.is_empty()))
        };
        let Some(kept) = definitions.iter().min_by_key(rank) else { return Ok(()) };
        self.owners.insert(name.to_owned(), kept.0);
        for other in definitions.iter().filter(|other| other.0 != kept.0) {
            if let Some(difference) = difference(other, kept) {
                let (how, way_out) = match other.2.is_pinned() {
                    true => ("is pinned by name", "make them agree, or rename one in its source"),
                    false => ("is to be shared", "make them agree, or keep them apart"),
                };
                let error = refuse!(
                    other.1.input,
                    "{name} {how} but differs from the {name} of {}: {difference}; {way_out}",
                    kept.1.name,
                );
                return Err(if other.2.is_pinned() {
                    error
                } else {
                    error.with(Remedy::LeaveOutSharing)
                });
            }
            self.replacements.insert(other.0, kept.0);
            self.shared.insert(name.to_owned());
        }
        Ok(())
    }

    /// Whether the item is the owner of `name`, or has become one with it.
    pub fn is_joined(&self, key: Key, name: &str) -> bool {
        self.owners.get(name) == Some(&self.resolve(key))
    }

    pub fn resolve(&self, key: Key) -> Key {
        self.replacements.get(&key).copied().unwrap_or(key)
    }
}

/// The numbers that the kernel compares when it reuses a pinned map.
fn numbers(part: &Part, map: &MapDefinition) -> [(&'static str, u64); 6] {
    let extra = || {
        let (MapStyle::Btf(variable), Some(btf)) = (map.style, &part.object.btf) else {
            return None;
        };
        let fields = btf.variable_members(variable)?;
        btf.encoded_number(fields.iter().find(|field| btf.bytes(field.name) == b"map_extra")?.ty)
    };
    [
        ("type", map.map_type.into()),
        ("key size", map.key_size.into()),
        ("value size", map.value_size.into()),
        ("max_entries", map.max_entries.into()),
        ("map_flags", map.flags.into()),
        ("map_extra", extra().unwrap_or(0)),
    ]
}

fn difference(one: &Definition, kept: &Definition) -> Option<String> {
    let same_file = one.1.file == kept.1.file;
    match (&one.2.map, &kept.2.map) {
        (Some(map), Some(kept_map)) => {
            let mut pairs = numbers(one.1, map).into_iter().zip(numbers(kept.1, kept_map));
            let differing = pairs.find(|(here, there)| here != there);
            let text = differing
                .map(|((what, here), (_, there))| format!("its {what} is {here}, not {there}"));
            let fills_it_too = !same_file && !map.initial_values.is_empty();
            text.or(fills_it_too.then(|| "it has initial values of its own".to_owned()))
        }
        (None, None) if one.2.size != kept.2.size => {
            Some(format!("it has {} bytes, not {}", one.2.size, kept.2.size))
        }
        (None, None) => {
            let contents = |&((_, (section, offset)), part, item): &Definition| {
                let section = &part.object.sections[section];
                let bytes = section.bytes().iter().skip(offset as usize).take(item.size as usize);
                let nonzero: Vec<_> =
                    bytes.copied().enumerate().filter(|byte| byte.1 != 0).collect();
                (section.is_in_family(".rodata"), nonzero)
            };
            let (here, there) = (contents(one), contents(kept));
            let what = if here.0 == there.0 {
                "its initial value differs"
            } else {
                "only one is read-only"
            };
            (here != there).then(|| what.to_owned())
        }
        _ => Some("only one is a map".to_owned()),
    }
}
