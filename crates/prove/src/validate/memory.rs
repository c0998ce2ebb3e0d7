//! Symbolic memory outside the frame: a version, and the writes made since.

use std::collections::BTreeMap;

use super::terms::{Atom, CONTEXT, FRAME, OUTSIDE_FRAME, Sum, Targets, Terms, Word};

/// Writes at constant distances from one another, whose order does not matter.
#[derive(Clone, PartialEq)]
struct Group {
    base: Vec<(Word, u64)>,
    targets: Targets,
    bytes: BTreeMap<u64, Word>,
}

#[derive(Clone, PartialEq)]
pub struct Memory {
    pub version: Word,
    /// The context changes less often than the rest.
    pub context_version: Word,
    groups: Vec<Group>,
}

/// What an address may point into. One of unknown origin may point anywhere but the frame.
pub fn targets(terms: &Terms, address: &Sum) -> Targets {
    match address.terms.iter().fold(0, |all, term| all | terms.targets(term.0)) {
        0 => OUTSIDE_FRAME,
        targets => targets,
    }
}

impl Memory {
    pub fn new(version: Word) -> Self {
        Self { version, context_version: version, groups: Vec::new() }
    }

    /// Forgets the writes, and takes a new version. The context does so only if it may have changed.
    pub fn renew(&mut self, version: Word, changes_context: bool) {
        let context_version = if changes_context { version } else { self.context_version };
        *self = Self { context_version, ..Self::new(version) };
    }

    pub fn may_have_written_context(&self) -> bool {
        self.groups.iter().any(|group| group.targets & CONTEXT != 0)
    }

    pub fn is_written(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn load(&self, terms: &mut Terms, address: Sum, loaded: Targets) -> Word {
        let reach = targets(terms, &address) & !FRAME;
        let mut obscuring = Vec::new();
        for group in self.groups.iter().rev() {
            if group.base == address.terms {
                if let Some(&byte) = group.bytes.get(&address.constant) {
                    if obscuring.is_empty() {
                        return byte;
                    }
                    obscuring.push(byte);
                    break;
                }
            } else if group.targets & reach != 0 {
                obscuring.extend(group.words(terms));
            }
        }
        let mut version = if reach == CONTEXT { self.context_version } else { self.version };
        if !obscuring.is_empty() {
            obscuring.push(version);
            version = terms.atom(Atom::Vague("written memory", obscuring), 64, 0);
        }
        terms.atom(Atom::Byte(version, address), 8, loaded)
    }

    pub fn store(&mut self, terms: &Terms, address: Sum, byte: Word) {
        let targets = targets(terms, &address) & !FRAME;
        let last_alias = self.groups.iter().rposition(|group| group.targets & targets != 0);
        if let Some(at) = last_alias.filter(|&at| self.groups[at].base == address.terms) {
            self.groups[at].bytes.insert(address.constant, byte);
        } else {
            let bytes = BTreeMap::from([(address.constant, byte)]);
            self.groups.push(Group { base: address.terms, targets, bytes });
        }
    }

    /// The address and value of each byte written, in an order that both sides tend to share.
    pub fn writes(&self) -> Vec<(Sum, Word)> {
        let mut ordered: Vec<&Group> = Vec::new();
        for group in &self.groups {
            let stays_ahead = |other: &&Group| {
                other.targets & group.targets != 0 || other.targets < group.targets
            };
            ordered.insert(ordered.iter().rposition(stays_ahead).map_or(0, |at| at + 1), group);
        }
        let writes = ordered.into_iter().flat_map(|group| {
            let address = |constant| Sum { terms: group.base.clone(), constant };
            group.bytes.iter().map(move |(&offset, &byte)| (address(offset), byte))
        });
        writes.collect()
    }
}

impl Group {
    fn words(&self, terms: &mut Terms) -> Vec<Word> {
        let mut words =
            vec![terms.number(self.base.len() as u64), terms.number(self.bytes.len() as u64)];
        let base = self.base.iter().map(|&(word, multiple)| (multiple, word));
        for (number, word) in base.chain(self.bytes.iter().map(|(&at, &byte)| (at, byte))) {
            words.extend([terms.number(number), word]);
        }
        words
    }
}
