//! Load-time values of global variables, checked against their types.
//!
//! A setting names a variable or a part of one as C does, such as `ports[1]` or `range.low`. Its
//! value is text until BTF says what type to read it as.

mod misfit;
mod number;
mod path;
mod value;

use thiserror::Error;

pub use self::misfit::Misfit;
use self::path::Part;
use crate::{DataTarget, Object, Place, Reloc, SectionId, Symbol, SymbolKind, TypeId};

/// A value for a global variable, or for a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The variable's name, and any `[index]` and `.field` after it.
    pub path: String,
    /// The value.
    pub value: String,
}

/// Why a setting does not suit an object.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("cannot set {path:?}: {cause}")]
pub struct SettingError {
    /// The setting's path.
    pub path: String,
    /// What is wrong.
    pub cause: Misfit,
}

/// The bits that a setting gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment<'a> {
    /// The variable that they lie in.
    pub variable: Variable<'a>,
    /// Where they start in it, in bytes.
    pub offset: u64,
    /// Their values, in the object's byte order.
    pub bytes: Vec<u8>,
    /// Which bits of each byte are given. Only a bitfield leaves some out.
    pub mask: Vec<u8>,
}

/// A global variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "as in its symbol")]
pub struct Variable<'a> {
    pub name: &'a str,
    pub section: SectionId,
    pub offset: u64,
    pub size: u64,
}

impl Setting {
    /// Gives `path` this value.
    pub fn new(path: impl Into<String>, value: impl ToString) -> Setting {
        Setting { path: path.into(), value: value.to_string() }
    }

    /// The variable that the path starts with. The longest name wins, since a function's static
    /// variable is called `function.variable`.
    pub fn variable<'a>(&self, object: &'a Object) -> Option<Variable<'a>> {
        let starts_path = |variable: &Variable<'_>| {
            let rest = self.path.strip_prefix(variable.name);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        let variables = object.symbols.values().filter_map(|symbol| Variable::of(object, symbol));
        variables.filter(starts_path).max_by_key(|variable| variable.name.len())
    }

    /// What the setting means in `object`.
    pub fn resolve<'a>(&self, object: &'a Object) -> Result<Assignment<'a>, SettingError> {
        let variable = self.variable(object).ok_or(Misfit::NoVariable);
        variable
            .and_then(|variable| self.assign(object, variable))
            .map_err(|cause| self.error(cause))
    }

    /// The numbers that are written in the value.
    pub fn numbers(&self) -> impl Iterator<Item = i128> {
        self.value.split([',', '[', ']', '{', '}']).filter_map(number::integer)
    }

    /// An error about this setting.
    pub fn error(&self, cause: Misfit) -> SettingError {
        SettingError { path: self.path.clone(), cause }
    }

    fn assign<'a>(
        &self,
        object: &Object,
        variable: Variable<'a>,
    ) -> Result<Assignment<'a>, Misfit> {
        let steps = &self.path[variable.name.len()..];
        let (offset, bits) = match object.btf.as_ref().zip(variable.ty(object)) {
            Some((btf, ty)) => {
                let part = Part::whole(ty).follow(btf, steps)?;
                (part.bit / 8, value::typed(btf, object.endian, part, &self.value)?)
            }
            None if steps.is_empty() => {
                (0, value::untyped(object.endian, variable.size, &self.value)?)
            }
            None => return Err(Misfit::Untyped),
        };
        let end = offset.saturating_add(bits.bytes.len() as u64);
        if end > variable.size {
            return Err(Misfit::BadType);
        }
        let place = variable.offset.saturating_add(offset)..variable.offset.saturating_add(end);
        let mut pointers = object.sections[variable.section].relocs().iter();
        if pointers.any(|at| at.offset < place.end && place.start < at.offset.saturating_add(8)) {
            return Err(Misfit::Relocated);
        }
        Ok(Assignment { variable, offset, bytes: bits.bytes, mask: bits.mask })
    }
}

impl<'a> Variable<'a> {
    fn of(object: &Object, symbol: &'a Symbol) -> Option<Variable<'a>> {
        let Place::Section { section, offset } = symbol.place else { return None };
        (symbol.kind == SymbolKind::Object && object.sections.get(section)?.holds_variables())
            .then_some(Variable { name: &symbol.name, section, offset, size: symbol.size })
    }

    fn ty(&self, object: &Object) -> Option<TypeId> {
        let btf = object.btf.as_ref()?;
        let entries = btf.section_variables(&object.sections[self.section].name).iter();
        entries.map(|entry| &btf[entry.variable]).find_map(|declared| match declared.kind {
            crate::btf::Kind::Variable { ty, .. } => {
                (btf.bytes(declared.name) == self.name.as_bytes()).then_some(ty)
            }
            _ => None,
        })
    }

    /// Whether any code or data holds its address. If none does, the compiler has probably used the
    /// initial value already, as it may that of a `const` that is not `volatile`.
    pub fn is_used(&self, object: &Object) -> bool {
        let lies_within = |symbol, addend: i64| match object.symbols[symbol].place {
            Place::Section { section, offset } if section == self.section => {
                offset.wrapping_add_signed(addend).wrapping_sub(self.offset) < self.size
            }
            _ => false,
        };
        let mut slots = object.functions.values().flat_map(|function| &function.code.slots);
        let in_code = slots.any(|slot| match slot.reloc {
            Some(Reloc::Symbol { symbol, .. }) => lies_within(symbol, slot.raw.imm.into()),
            _ => false,
        });
        let in_data = |section: &crate::Section| {
            section.relocs().iter().any(|pointer| {
                let DataTarget::Symbol(symbol) = pointer.target else { return false };
                let stored = section.bytes().get(pointer.offset as usize..);
                let stored = stored.and_then(|rest| rest.get(..8)).unwrap_or_default();
                lies_within(symbol, pointer.addend.wrapping_add(object.endian.read(stored) as i64))
            })
        };
        in_code || object.sections.values().any(in_data)
    }
}
