//! What the merged object calls each map, variable and function.
//!
//! Control planes find these by name. If one of two maps called `stats` kept that name, the other's
//! tools would read it in silence, so neither does: they become `firewall_stats` and `balancer_stats`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use super::data;
use super::linker::{Linker, Named};
use super::part::{Part, Root};
use crate::describe::identifier;
use crate::error::{list, usage};
use crate::report::NameKind;
use crate::{Error, MAX_NAME_BYTES, NewName, Result, Unsettled, answers_to};

/// The kernel keeps this much of a map's name.
const KERNEL_NAME_BYTES: usize = 15;
const MAX_LABEL_BYTES: usize = 32;

struct Claim {
    part: usize,
    named: Named,
    kind: NameKind,
    /// Its name in the input.
    old: String,
}

/// Notes in each part the names that the user has chosen. `homes` are the parts of `roots`.
pub(super) fn request(
    parts: &mut [Part],
    (roots, homes): (&[Root], &[usize]),
    requests: &[NewName],
) -> Result<()> {
    for NewName { member, from, to } in requests {
        let refuse = |cause: String| usage!("cannot rename {from:?} of {member:?}: {cause}");
        if *to != identifier(to) || to.len() > MAX_NAME_BYTES {
            return Err(refuse(format!(
                "{to:?} is not a C identifier of at most {MAX_NAME_BYTES} bytes"
            )));
        }
        let is_meant = |(root, home): &(&Root, &usize)| {
            let Part { name, object, .. } = parts[**home];
            answers_to(member, root.input, name, &object.function_name(root.function))
        };
        let meant: Vec<usize> = roots.iter().zip(homes).filter(is_meant).map(|at| *at.1).collect();
        if meant.is_empty() {
            let files = list(parts.iter().map(|part| part.name));
            return Err(refuse(format!(
                "there is no such input; give a program, a position from 1, or one of {files}"
            )));
        }
        for home in meant {
            let part = &mut parts[home];
            let items = || part.index.items.values();
            if items().all(|item| item.name != from) && part.object.function_named(from).is_none() {
                let maps = list(items().filter(|item| item.map.is_some()).map(|item| item.name));
                return Err(refuse(format!(
                    "{} has no map, variable or function of that name; its maps are {maps}",
                    part.name
                )));
            }
            if part.requested.insert(from.clone(), to.clone()).is_some_and(|other| other != *to) {
                return Err(refuse("it is given two new names".to_owned()));
            }
        }
    }
    Ok(())
}

impl Linker<'_> {
    /// Names all that stays. Pinned and shared items, externs and the new program have their names.
    pub(super) fn settle_names(&mut self) -> Result<()> {
        let mut namesakes: BTreeMap<String, Vec<Claim>> = BTreeMap::new();
        for claim in self.claims() {
            let wanted = self.parts[claim.part].wanted_name(&claim.old).to_owned();
            match claim.named {
                Named::Item(at) if self.sharing.is_joined((claim.part, at), &wanted) => {
                    self.give(&claim, wanted)
                }
                _ => namesakes.entry(wanted).or_default().push(claim),
            }
        }
        let mut losers = self.clashing_sections();
        for (name, mut claims) in namesakes {
            if let Some(keeper) = self.keeper(&name, &claims)? {
                self.give(&claims.remove(keeper), name);
            }
            losers.extend(claims);
        }
        self.derive_names(losers);
        self.renames.sort_by_key(|rename| rename.input);
        Ok(())
    }

    fn claims(&self) -> Vec<Claim> {
        let mut claims = Vec::new();
        for (number, part) in self.parts.iter().enumerate() {
            let items = part.index.items.iter().filter(|(at, _)| self.is_copied(number, at.0));
            claims.extend(items.map(|(&at, item)| Claim {
                part: number,
                named: Named::Item(at),
                kind: if item.map.is_some() { NameKind::Map } else { NameKind::Variable },
                old: item.name.to_owned(),
            }));
        }
        // Members that nothing else leads to are about to lose their names.
        let staying = self.needed.functions.iter().filter(|f| self.needed.referenced.contains(f));
        claims.extend(staying.filter_map(|&(part, id)| {
            let old = self.parts[part].function_name(id)?;
            Some(Claim { part, named: Named::Function(id), kind: NameKind::Function, old })
        }));
        claims
    }

    /// The kernel takes only one lock or timer in a map, and maps none of them into memory.
    fn clashing_sections(&self) -> Vec<Claim> {
        let sections = || {
            self.parts.iter().enumerate().flat_map(|(number, part)| {
                let all = part.object.sections.iter();
                all.filter(|(_, section)| section.holds_variables()).map(move |s| (number, s))
            })
        };
        let counts = tally(sections().map(|(_, (_, section))| &section.name));
        sections()
            .filter(|&(part, (id, section))| {
                self.separates_variables && !section.is_in_family(".rodata")
                    || counts[&section.name] > 1 && data::holds_managed(&self.parts[part], id)
            })
            .map(|(part, (id, section))| Claim {
                part,
                named: Named::Section(id),
                kind: NameKind::Section,
                old: section.name.clone(),
            })
            .collect()
    }

    /// Which of the claims to `name` gets it, if any does.
    fn keeper(&self, name: &str, claims: &[Claim]) -> Result<Option<usize>> {
        let is_chosen = |claim: &Claim| self.parts[claim.part].requested.contains_key(&claim.old);
        let is_taken = self.taken.contains(name);
        if let Some(position) = claims.iter().position(is_chosen) {
            let Claim { part, old, .. } = &claims[position];
            // To choose the name that it has is to ask that the others give way.
            let has_rival = match old == name {
                true => claims[position + 1..].iter().any(is_chosen),
                false => claims.len() > 1,
            };
            if is_taken || has_rival {
                let file = self.parts[*part].name;
                return Err(usage!(
                    "cannot call {old} of {file} {name}: something else has that name"
                ));
            }
            return Ok(Some(position));
        }
        if is_taken {
            return self.check_pinned_namesake(name, claims).map(|()| None);
        }
        // Where no new program is made, the loader goes on attaching those of the first input.
        let is_entry = |claim: &Claim| {
            let is_program = |id| self.parts[0].object.is_program(id);
            self.keeps_entries
                && claim.part == 0
                && matches!(claim.named, Named::Function(id) if is_program(id))
        };
        let is_one_part = claims.iter().all(|claim| claim.part == claims[0].part);
        Ok(claims.iter().position(is_entry).or(is_one_part.then_some(0)))
    }

    /// A map that is pinned by name cannot give way, since it would no longer find its contents.
    fn check_pinned_namesake(&self, name: &str, claims: &[Claim]) -> Result<()> {
        let owner = self.sharing.owners.get(name).map(|key| &self.parts[key.0]);
        let rival = claims.iter().find(|claim| claim.kind == NameKind::Map);
        match owner.zip(rival) {
            Some((owner, rival)) if !owner.requested.contains_key(name) && !self.is_outline => {
                let (name, pinned_by) = (name.to_owned(), owner.name.to_owned());
                let cause = Unsettled::PinnedNamesake { name, pinned_by };
                Err(Error::Unsettled(self.parts[rival.part].input, cause))
            }
            _ => Ok(()),
        }
    }

    /// Puts the part's label in front. Names that the kernel could not tell apart all get a digest
    /// too, so that none depends on which came first.
    fn derive_names(&mut self, mut claims: Vec<Claim>) {
        if self.separates_variables {
            self.name_sections_after_files(&mut claims);
        }
        let labels = labels(self.parts, true);
        let existing = self.original_names.iter().copied().chain(self.taken.iter().map(|n| &**n));
        let mut used: HashSet<String> =
            existing.flat_map(|name| [name.to_owned(), shortened(name)]).collect();
        let plain = |claim: &Claim| claim.spelled(&labels[claim.part]);
        let counts = tally(claims.iter().map(|claim| claim.significant(&plain(claim))));
        claims.sort_by_cached_key(plain);
        for claim in claims {
            let label = &labels[claim.part];
            let digested = (0..).map(|salt| {
                let digest = digest(&format!("{label} {} {salt}", claim.old));
                claim.spelled(&match claim.kind {
                    NameKind::Section => format!("{digest:06x}"),
                    _ => format!("{label:.6}_{digest:06x}"),
                })
            });
            let plain = Some(plain(&claim)).filter(|name| counts[&claim.significant(name)] == 1);
            let mut candidates = plain.into_iter().chain(digested);
            let name = candidates.find(|name| !used.contains(&claim.significant(name)));
            let name = name.expect("there are more digests than symbols");
            used.extend([shortened(&name), name.clone()]);
            self.give(&claim, name);
        }
    }

    /// These names must outlast a change of the other members, so they neither give way to a program's
    /// namesake nor get a digest. Only a claim whose name is taken, or is another's in a skeleton, is left.
    fn name_sections_after_files(&mut self, claims: &mut Vec<Claim>) {
        let labels = labels(self.parts, false);
        let wanted = |claim: &Claim| claim.spelled(&labels[claim.part]);
        let existing = self.original_names.iter().copied().chain(self.taken.iter().map(|n| &**n));
        let mut fields = tally(claims.iter().map(|claim| field_name(&wanted(claim))));
        existing.for_each(|name| *fields.entry(field_name(name)).or_default() += 1);
        claims.retain(|claim| {
            let name = wanted(claim);
            let is_free = claim.kind == NameKind::Section && fields[&field_name(&name)] == 1;
            if is_free {
                self.give(claim, name);
            }
            !is_free
        });
    }

    fn give(&mut self, claim: &Claim, name: String) {
        self.report_rename(&self.parts[claim.part], claim.kind, &claim.old, &name);
        self.taken.insert(name.clone());
        self.names.insert((claim.part, claim.named), name);
    }
}

impl Claim {
    fn spelled(&self, label: &str) -> String {
        let old = &self.old;
        match (self.kind, old.strip_prefix('.').and_then(|name| name.split_once('.'))) {
            // cilium/ebpf and older skeletons know no `.bss.*`.
            (NameKind::Section, _) if old == ".bss" => format!(".data.{label}.bss"),
            (NameKind::Section, Some((family, rest))) => format!(".{family}.{label}.{rest}"),
            (NameKind::Section, None) => format!("{old}.{label}"),
            _ => format!("{label}_{old}"),
        }
    }

    /// As much of a new name as must differ from all others.
    fn significant(&self, name: &str) -> String {
        match self.kind {
            NameKind::Map | NameKind::Section => shortened(name),
            _ => name.to_owned(),
        }
    }
}

/// What a skeleton calls the map of a section.
fn field_name(name: &str) -> String {
    name.trim_start_matches('.').replace('.', "_")
}

/// What both the kernel and a skeleton keep of a map's name.
fn shortened(name: &str) -> String {
    field_name(&String::from_iter(name.chars().take(KERNEL_NAME_BYTES)))
}

/// 24 bits of FNV-1a, which unlike the standard library's hash is the same in every release.
fn digest(text: &str) -> u32 {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = text.bytes().fold(0x811c_9dc5, step);
    (hash >> 24 ^ hash) & 0xff_ffff
}

fn tally<T: Eq + std::hash::Hash>(values: impl Iterator<Item = T>) -> HashMap<T, usize> {
    let mut counts = HashMap::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts
}

/// For each part, the first of its program, its file's name and its file's path that no other has.
/// Parts that are alike in all of those are numbered.
fn labels(parts: &[Part], by_program: bool) -> Vec<String> {
    let choices = |part: &Part| {
        let path = part.name.trim_end_matches(".o");
        let file = Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path);
        let program = part.members.iter().map(|&id| part.object.function_name(id)).min();
        [program.as_deref().filter(|_| by_program).unwrap_or(file), file, path].map(|text| {
            let label = identifier(text);
            identifier(&label[label.len().saturating_sub(MAX_LABEL_BYTES)..])
        })
    };
    let choices: Vec<_> = parts.iter().map(choices).collect();
    let counts = tally(choices.iter().flat_map(|labels| labels.iter().enumerate()));
    let mut repeats = HashMap::new();
    let label = |labels: &[String; 3]| match labels.iter().enumerate().find(|at| counts[at] == 1) {
        Some((_, label)) => label.clone(),
        None => {
            let number = repeats.entry(labels[0].clone()).and_modify(|n| *n += 1).or_insert(1);
            format!("{}_{number}", labels[0])
        }
    };
    choices.iter().map(label).collect()
}
