//! What new code may ask of the kernel: kfuncs, and answers from its BTF.

use super::{Binding, CoreReloc, Object, Place, Symbol, SymbolKind};
use crate::btf::{Btf, EXTERN, Kind, Parameter, SectionVariable};
use crate::{CoreId, SymbolId, TypeId};

/// The BTF section that lists what is taken from the kernel.
const KSYMS: &str = ".ksyms";

impl Object {
    /// Adds a question about `root` for the loader. `access` is the path to a field, as in `0:2:1`.
    pub fn add_core_reloc(&mut self, root: TypeId, access: &str, kind: u32) -> CoreId {
        let access = self.btf.get_or_insert_default().add_string(access);
        self.core_relocs.push(CoreReloc { root, access, kind })
    }

    /// The symbol of a kfunc, which is declared unless the object has done so. A weak one that the
    /// kernel lacks may be called only in dead code.
    pub fn import_kfunc(
        &mut self,
        name: &str,
        binding: Binding,
        prototype: impl FnOnce(&mut Btf) -> (TypeId, Vec<Parameter>),
    ) -> SymbolId {
        let is_declared =
            |it: &(SymbolId, &Symbol)| it.1.name == name && it.1.place == Place::Undefined;
        if let Some((id, _)) = self.symbols.iter().find(is_declared) {
            return id;
        }
        let btf = self.btf.get_or_insert_default();
        let (result, parameters) = prototype(btf);
        let prototype = btf.add_type("", Kind::Prototype { result, parameters });
        let variable = btf.add_type(name, Kind::Function { prototype, linkage: EXTERN });
        let (_, variables) = btf.section_mut(KSYMS, 0);
        variables.push(SectionVariable { variable, offset: 0, size: 0 });
        self.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::NoType,
            binding,
            visibility: 0,
            place: Place::Undefined,
            size: 0,
        })
    }
}
