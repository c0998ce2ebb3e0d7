//! What the search for features looks up in an object.

use std::collections::HashSet;

use crate::btf::Btf;
use crate::{FuncId, Object, Place, SymbolId};

/// What is looked up once for all functions.
pub(super) struct Facts<'a> {
    pub object: &'a Object,
    pub kernel_symbols: HashSet<&'a [u8]>,
    kconfig: HashSet<&'a [u8]>,
    /// The names of the structs that programs take.
    pub contexts: HashSet<&'a [u8]>,
}

impl<'a> Facts<'a> {
    pub fn new(object: &'a Object) -> Facts<'a> {
        let names = |section| {
            let of_btf = |btf: &'a Btf| {
                btf.section_variables(section)
                    .iter()
                    .map(|entry| btf.bytes(btf[entry.variable].name))
            };
            object.btf.iter().flat_map(of_btf).collect()
        };
        let contexts = object.programs().flat_map(|id| pointees(object, id).take(1)).collect();
        Facts { object, kernel_symbols: names(".ksyms"), kconfig: names(".kconfig"), contexts }
    }

    /// Whether the loader fixes the contents of this symbol before the verifier sees them.
    pub fn is_read_only(&self, id: SymbolId) -> bool {
        let symbol = &self.object.symbols[id];
        match symbol.place {
            Place::Section { section, .. } => self.object.sections[section].is_in_family(".rodata"),
            _ => self.kconfig.contains(symbol.name.as_bytes()),
        }
    }

    pub fn is_variable(&self, id: SymbolId) -> bool {
        match self.object.symbols[id].place {
            Place::Section { section, .. } => self.object.sections[section].holds_variables(),
            _ => self.is_read_only(id),
        }
    }
}

/// The names of the types that a function's arguments point to.
pub(super) fn pointees(object: &Object, id: FuncId) -> impl Iterator<Item = &[u8]> {
    object.btf.iter().zip(object.functions[id].btf).flat_map(|(btf, ty)| {
        let parameters = btf.signature(ty).map_or(&[][..], |signature| signature.1);
        let pointees = parameters.iter().take(5).filter_map(|parameter| btf.pointee(parameter.ty));
        pointees.map(|ty| btf.bytes(btf[btf.resolve(ty)].name))
    })
}
