//! BTF: the types, and the strings that they and `.BTF.ext` share.

mod codec;
pub(crate) mod ext;

use std::ffi::CStr;

use crate::{Entity, TypeId};

/// Fields that the kernel manages, and of which it allows few in one map.
pub const MANAGED_FIELDS: [&str; 7] = [
    "bpf_spin_lock",
    "bpf_res_spin_lock",
    "bpf_timer",
    "bpf_wq",
    "bpf_task_work",
    "bpf_list_head",
    "bpf_rb_root",
];

/// Chains of typedefs, qualifiers and arrays are followed this far, as in libbpf. A cycle ends there too.
const MAX_DEPTH: usize = 32;

/// The offset of a string in [`Btf::strings`]. Zero is the empty string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StringOffset(pub u32);

/// A field of a struct or union.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the format")]
pub struct Member {
    pub name: StringOffset,
    pub ty: TypeId,
    /// In bits. If the struct's flag is set, the top byte is a bitfield's size.
    pub offset: u32,
}

/// A parameter of a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the format")]
pub struct Parameter {
    pub name: StringOffset,
    pub ty: TypeId,
}

/// Where a variable lies in its section.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the format")]
pub struct SectionVariable {
    pub variable: TypeId,
    /// Compilers leave this zero for global variables; loaders then take it from the symbol of the same name.
    pub offset: u32,
    pub size: u32,
}

/// The linkage of a function or variable that is private to its object.
pub const STATIC: u32 = 0;
/// The linkage of a function or variable that others can see.
pub const GLOBAL: u32 = 1;
/// The linkage of a function or variable that is defined elsewhere.
pub const EXTERN: u32 = 2;

/// What a type is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the format")]
pub enum Kind {
    Void,
    Int {
        size: u32,
        encoding: u32,
    },
    Pointer(TypeId),
    Array {
        element: TypeId,
        index: TypeId,
        length: u32,
    },
    Struct {
        size: u32,
        members: Vec<Member>,
    },
    Union {
        size: u32,
        members: Vec<Member>,
    },
    Enum {
        size: u32,
        values: Vec<(StringOffset, u32)>,
    },
    Forward,
    Typedef(TypeId),
    Volatile(TypeId),
    Const(TypeId),
    Restrict(TypeId),
    Function {
        prototype: TypeId,
        linkage: u32,
    },
    Prototype {
        result: TypeId,
        parameters: Vec<Parameter>,
    },
    Variable {
        ty: TypeId,
        linkage: u32,
    },
    /// `size` is zero until a linker or loader has filled in the variables' offsets.
    Section {
        size: u32,
        variables: Vec<SectionVariable>,
    },
    Float {
        size: u32,
    },
    DeclTag {
        target: TypeId,
        component: i32,
    },
    TypeTag(TypeId),
    Enum64 {
        size: u32,
        values: Vec<(StringOffset, u64)>,
    },
}

/// One type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// Its name, often empty.
    pub name: StringOffset,
    /// What it is.
    pub kind: Kind,
    /// The format's `kind_flag`, whose meaning depends on the kind.
    pub flag: bool,
}

impl Type {
    /// Visits each reference to another type.
    pub fn visit_types(&mut self, mut visit: impl FnMut(&mut TypeId)) {
        use Kind::*;
        match &mut self.kind {
            Void | Int { .. } | Enum { .. } | Enum64 { .. } | Forward | Float { .. } => {}
            Pointer(ty) | Typedef(ty) | Volatile(ty) | Const(ty) | Restrict(ty) | TypeTag(ty) => {
                visit(ty)
            }
            Function { prototype: ty, .. } | Variable { ty, .. } | DeclTag { target: ty, .. } => {
                visit(ty)
            }
            Array { element, index, .. } => [element, index].into_iter().for_each(visit),
            Struct { members, .. } | Union { members, .. } => {
                members.iter_mut().for_each(|m| visit(&mut m.ty))
            }
            Prototype { result, parameters } => {
                visit(result);
                parameters.iter_mut().for_each(|parameter| visit(&mut parameter.ty));
            }
            Section { variables, .. } => variables.iter_mut().for_each(|v| visit(&mut v.variable)),
        }
    }

    /// Visits each reference to a string.
    pub fn visit_strings(&mut self, mut visit: impl FnMut(&mut StringOffset)) {
        use Kind::*;
        visit(&mut self.name);
        match &mut self.kind {
            Struct { members, .. } | Union { members, .. } => {
                members.iter_mut().for_each(|m| visit(&mut m.name))
            }
            Enum { values, .. } => values.iter_mut().for_each(|value| visit(&mut value.0)),
            Enum64 { values, .. } => values.iter_mut().for_each(|value| visit(&mut value.0)),
            Prototype { parameters, .. } => parameters.iter_mut().for_each(|p| visit(&mut p.name)),
            _ => {}
        }
    }
}

/// The contents of `.BTF`. Every type id and string offset in it is in range, but types may form cycles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Btf {
    /// The types by id, starting with `void`.
    pub types: Vec<Type>,
    /// Strings, each ending in a zero byte.
    pub strings: Vec<u8>,
}

impl Default for Btf {
    fn default() -> Btf {
        Btf {
            types: vec![Type { name: StringOffset(0), kind: Kind::Void, flag: false }],
            strings: vec![0],
        }
    }
}

impl std::ops::Index<TypeId> for Btf {
    type Output = Type;

    fn index(&self, id: TypeId) -> &Type {
        &self.types[id.index()]
    }
}

impl std::ops::IndexMut<TypeId> for Btf {
    fn index_mut(&mut self, id: TypeId) -> &mut Type {
        &mut self.types[id.index()]
    }
}

impl Btf {
    /// The string at `offset`. Source lines need not be UTF-8.
    pub fn bytes(&self, offset: StringOffset) -> &[u8] {
        let tail = self.strings.get(offset.0 as usize..).unwrap_or_default();
        CStr::from_bytes_until_nul(tail).unwrap_or_default().to_bytes()
    }

    /// The string at `offset`, as text.
    pub fn string(&self, offset: StringOffset) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(offset))
    }

    /// The name of a type.
    pub fn name(&self, id: TypeId) -> std::borrow::Cow<'_, str> {
        self.string(self[id].name)
    }

    /// Appends a string.
    pub fn add_string(&mut self, text: impl AsRef<[u8]>) -> StringOffset {
        let text = text.as_ref();
        if text.is_empty() {
            return StringOffset(0);
        }
        let offset = StringOffset(self.strings.len() as u32);
        self.strings.extend(text.iter().chain(&[0]));
        offset
    }

    /// Appends a type.
    pub fn add_type(&mut self, name: &str, kind: Kind) -> TypeId {
        let name = self.add_string(name);
        self.types.push(Type { name, kind, flag: false });
        TypeId::new(self.types.len() - 1)
    }

    /// The types with their ids.
    pub fn iter(&self) -> impl Iterator<Item = (TypeId, &Type)> {
        self.types.iter().enumerate().map(|(index, ty)| (TypeId::new(index), ty))
    }

    /// The type behind any typedefs, qualifiers and tags.
    pub fn resolve(&self, mut id: TypeId) -> TypeId {
        use Kind::*;
        for _ in 0..MAX_DEPTH {
            let (Typedef(next) | Volatile(next) | Const(next) | Restrict(next) | TypeTag(next)) =
                self[id].kind
            else {
                break;
            };
            id = next;
        }
        id
    }

    /// The size of a type or variable in bytes, if it has one.
    pub fn size_of(&self, mut id: TypeId) -> Option<u32> {
        use Kind::*;
        let mut count = 1u32;
        for _ in 0..MAX_DEPTH {
            match self[self.resolve(id)].kind {
                Int { size, .. } | Float { size } | Enum { size, .. } | Enum64 { size, .. } => {
                    return count.checked_mul(size);
                }
                Struct { size, .. } | Union { size, .. } => return count.checked_mul(size),
                Pointer(_) => return count.checked_mul(8),
                Array { element, length, .. } => {
                    (id, count) = (element, count.checked_mul(length)?)
                }
                Variable { ty, .. } => id = ty,
                _ => break,
            }
        }
        None
    }

    /// The result and parameters of a function type.
    pub fn signature(&self, function: TypeId) -> Option<(TypeId, &[Parameter])> {
        let Kind::Function { prototype, .. } = self[function].kind else { return None };
        let Kind::Prototype { result, parameters } = &self[prototype].kind else { return None };
        Some((*result, parameters))
    }

    /// The variables of the data section with this name.
    pub fn section_variables(&self, section: &str) -> &[SectionVariable] {
        let found = self.types.iter().find_map(|ty| match &ty.kind {
            Kind::Section { variables, .. } if self.bytes(ty.name) == section.as_bytes() => {
                Some(variables)
            }
            _ => None,
        });
        found.map_or(&[], Vec::as_slice)
    }

    /// The size and the variables of the data section with this name. If there is none, one of `size` is added.
    pub(crate) fn section_mut(
        &mut self,
        name: &str,
        size: u32,
    ) -> (&mut u32, &mut Vec<SectionVariable>) {
        let is_named = |ty: &Type| {
            matches!(ty.kind, Kind::Section { .. }) && self.bytes(ty.name) == name.as_bytes()
        };
        let known = self.iter().find(|it| is_named(it.1)).map(|it| it.0);
        let id =
            known.unwrap_or_else(|| self.add_type(name, Kind::Section { size, variables: vec![] }));
        match &mut self[id].kind {
            Kind::Section { size, variables } => (size, variables),
            _ => unreachable!("a section was found or added"),
        }
    }

    /// The fields of a variable whose type is a struct, as map definitions and `.xdp_run_config` are.
    pub fn variable_members(&self, variable: TypeId) -> Option<&[Member]> {
        let Kind::Variable { ty, .. } = self[variable].kind else { return None };
        let Kind::Struct { members, .. } = &self[self.resolve(ty)].kind else { return None };
        Some(members)
    }

    /// What a pointer type points to, which is how `__type(name, T)` encodes `T`.
    pub fn pointee(&self, id: TypeId) -> Option<TypeId> {
        if let Kind::Pointer(target) = self[self.resolve(id)].kind { Some(target) } else { None }
    }

    /// The number that `__uint(name, N)` or `__ulong(name, N)` encodes as a type.
    pub fn encoded_number(&self, id: TypeId) -> Option<u64> {
        match &self[self.resolve(self.pointee(id).unwrap_or(id))].kind {
            Kind::Array { length, .. } => Some(u64::from(*length)),
            Kind::Enum { values, .. } => values.first().map(|value| value.1.into()),
            Kind::Enum64 { values, .. } => values.first().map(|value| value.1),
            _ => None,
        }
    }
}
