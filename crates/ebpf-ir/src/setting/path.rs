//! Following `[index]` and `.field` through a variable's type.

use std::borrow::Cow;
use std::collections::HashSet;

use super::misfit::{Misfit, listed};
use super::number::integer;
use crate::TypeId;
use crate::btf::{Btf, Kind, Member};

/// A variable, or an element or field within it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub ty: TypeId,
    /// Where it starts, in bits.
    pub bit: u64,
    /// A bitfield's width.
    pub width: Option<u32>,
}

impl Part {
    pub(super) fn whole(ty: TypeId) -> Part {
        Part { ty, bit: 0, width: None }
    }

    pub(super) fn follow(mut self, btf: &Btf, mut steps: &str) -> Result<Part, Misfit> {
        while !steps.is_empty() {
            (self, steps) = if let Some(rest) = steps.strip_prefix('[') {
                let (index, rest) = rest.split_once(']').ok_or(Misfit::Syntax)?;
                (self.element(btf, integer(index).ok_or(Misfit::Syntax)?)?, rest)
            } else {
                let rest = steps.strip_prefix('.').ok_or(Misfit::Syntax)?;
                let (name, rest) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
                (self.field(btf, name)?, rest)
            };
        }
        Ok(self)
    }

    pub(super) fn element(self, btf: &Btf, index: i128) -> Result<Part, Misfit> {
        let Kind::Array { element, length, .. } = btf[btf.resolve(self.ty)].kind else {
            return Err(Misfit::NoArray);
        };
        let index = u32::try_from(index).ok().filter(|&index| index < length);
        let index = index.ok_or(Misfit::PastTheEnd(length))?;
        let start = btf.size_of(element).and_then(|size| size.checked_mul(index));
        let bit = self.bit + 8 * u64::from(start.ok_or(Misfit::BadType)?);
        Ok(Part { ty: element, bit, width: None })
    }

    fn field(self, btf: &Btf, name: &str) -> Result<Part, Misfit> {
        let fields = self.fields(btf).ok_or(Misfit::NoStructure)?;
        let found = fields.iter().find(|(known, _)| known == name).map(|&(_, field)| field);
        found.ok_or_else(|| Misfit::NoField {
            name: name.to_owned(),
            known: listed(fields.iter().map(|(name, _)| name)),
        })
    }

    /// The named fields of a structure or union, with those of its anonymous members.
    pub(super) fn fields(self, btf: &Btf) -> Option<Vec<(Cow<'_, str>, Part)>> {
        let (mut fields, mut open) = (Vec::new(), self.members(btf)?);
        // Damaged BTF may have a structure contain itself.
        let mut entered = HashSet::new();
        while let Some((name, member)) = open.pop() {
            if !name.is_empty() {
                fields.push((name, member));
            } else if entered.insert(member.ty) {
                open.extend(member.members(btf).unwrap_or_default());
            }
        }
        fields.reverse();
        Some(fields)
    }

    fn members(self, btf: &Btf) -> Option<Vec<(Cow<'_, str>, Part)>> {
        let ty = &btf[btf.resolve(self.ty)];
        let (Kind::Struct { members, .. } | Kind::Union { members, .. }) = &ty.kind else {
            return None;
        };
        let part = |member: &Member| {
            let (bit, width) = match ty.flag {
                true => (member.offset & 0xff_ffff, member.offset >> 24),
                false => (member.offset, 0),
            };
            let (bit, width) = (self.bit + u64::from(bit), (width != 0).then_some(width));
            (btf.string(member.name), Part { ty: member.ty, bit, width })
        };
        Some(members.iter().map(part).collect())
    }
}
