//! The encoding of `.BTF`.

use super::{Btf, Kind, Member, Parameter, SectionVariable, StringOffset, Type};
use crate::endian::Words;
use crate::error::malformed;
use crate::{Endian, Error, Result, TypeId, limits};

const HEADER_SIZE: u32 = 24;

/// The magic number, version 1 and no flags, which both BTF sections begin with.
pub(super) fn preamble(endian: Endian) -> Vec<u8> {
    let mut bytes = vec![0, 0, 1, 0];
    endian.write(0xeb9f, &mut bytes[..2]);
    bytes
}

/// The fields of a section's header after its length, and the body that follows.
pub(super) fn split_header<'a>(
    bytes: &'a [u8],
    endian: Endian,
    section: &'static str,
) -> Result<(Words<'a>, Words<'a>)> {
    let mut body = Words { rest: bytes, endian, section };
    if body.take(4)?.rest[..3] != preamble(endian)[..3] {
        return Err(malformed!("`{section}` has the wrong magic number or version"));
    }
    let length = body.word()? as usize;
    Ok((body.take(length.saturating_sub(8))?, body))
}

impl Btf {
    /// Parses a `.BTF` section.
    pub fn read(bytes: &[u8], endian: Endian) -> Result<Btf> {
        Btf::parse(bytes, endian)?.checked()
    }

    /// As [`Btf::read`], but gives nothing for the BTF of `-gline-tables-only`. That holds only
    /// functions, with a stray number for each prototype, and libbpf loads the object without it.
    pub(crate) fn read_section(bytes: &[u8], endian: Endian) -> Result<Option<Btf>> {
        let btf = Btf::parse(bytes, endian)?;
        let is_function = |ty: &Type| matches!(ty.kind, Kind::Function { .. });
        let has_no_types = btf.types.len() > 1 && btf.types[1..].iter().all(is_function);
        if has_no_types { Ok(None) } else { btf.checked().map(Some) }
    }

    fn parse(bytes: &[u8], endian: Endian) -> Result<Btf> {
        limits::enforce(bytes.len(), limits::BTF_BYTES, "bytes of BTF")?;
        let (mut header, body) = split_header(bytes, endian, ".BTF")?;
        let (mut words, strings) = (header.part_of(&body)?, header.part_of(&body)?.rest);
        if strings.first() != Some(&0) || strings.last() != Some(&0) {
            return Err(malformed!("the strings of `.BTF` do not begin and end with a zero byte"));
        }
        let mut btf = Btf { strings: strings.to_vec(), ..Btf::default() };
        while !words.rest.is_empty() {
            limits::enforce(btf.types.len(), limits::BTF_TYPES, "BTF types")?;
            btf.types.push(read_type(&mut words)?);
        }
        Ok(btf)
    }

    fn checked(mut self) -> Result<Btf> {
        let count = self.types.len();
        for (id, ty) in self.types.iter_mut().enumerate() {
            let mut in_range = true;
            ty.visit_types(|target| in_range &= (target.0 as usize) < count);
            ty.visit_strings(|name| in_range &= (name.0 as usize) < self.strings.len());
            if !in_range {
                return Err(malformed!(
                    "BTF type {id} refers to a type or string that does not exist"
                ));
            }
        }
        Ok(self)
    }

    /// Encodes a `.BTF` section.
    pub fn write(&self, endian: Endian) -> Vec<u8> {
        self.write_with_strings(endian, &[])
    }

    /// Encodes a `.BTF` section whose strings go on with `more`.
    pub(crate) fn write_with_strings(&self, endian: Endian, more: &[u8]) -> Vec<u8> {
        let mut words = Vec::new();
        self.types.iter().skip(1).for_each(|ty| write_type(ty, &mut words));
        let (types, strings) = (words.len() as u32 * 4, (self.strings.len() + more.len()) as u32);
        let mut out = preamble(endian);
        endian.push_words(&mut out, &[HEADER_SIZE, 0, types, types, strings]);
        endian.push_words(&mut out, &words);
        out.extend_from_slice(&self.strings);
        out.extend_from_slice(more);
        out
    }
}

/// Reads `count` records of `N` words. The count is the file's claim, so nothing is reserved for it.
fn records<const N: usize, T>(
    words: &mut Words,
    count: u32,
    make: fn([u32; N]) -> T,
) -> Result<Vec<T>> {
    let record = |_| {
        let mut fields = [0; N];
        for field in &mut fields {
            *field = words.word()?;
        }
        Ok(make(fields))
    };
    (0..count).map(record).collect()
}

fn read_type(words: &mut Words) -> Result<Type> {
    let (name, info, size) = (StringOffset(words.word()?), words.word()?, words.word()?);
    let (count, ty) = (info & 0xff_ffff, TypeId(size));
    let member =
        |[name, ty, offset]: [u32; 3]| Member { name: StringOffset(name), ty: TypeId(ty), offset };
    let kind = match info >> 24 & 0x7f {
        1 => Kind::Int { size, encoding: words.word()? },
        2 => Kind::Pointer(ty),
        3 => Kind::Array {
            element: TypeId(words.word()?),
            index: TypeId(words.word()?),
            length: words.word()?,
        },
        4 => Kind::Struct { size, members: records(words, count, member)? },
        5 => Kind::Union { size, members: records(words, count, member)? },
        6 => Kind::Enum {
            size,
            values: records(words, count, |[name, value]| (StringOffset(name), value))?,
        },
        7 => Kind::Forward,
        8 => Kind::Typedef(ty),
        9 => Kind::Volatile(ty),
        10 => Kind::Const(ty),
        11 => Kind::Restrict(ty),
        12 => Kind::Function { prototype: ty, linkage: count },
        13 => {
            let parameter =
                |[name, ty]: [u32; 2]| Parameter { name: StringOffset(name), ty: TypeId(ty) };
            Kind::Prototype { result: ty, parameters: records(words, count, parameter)? }
        }
        14 => Kind::Variable { ty, linkage: words.word()? },
        15 => {
            let variable = |[ty, offset, size]: [u32; 3]| SectionVariable {
                variable: TypeId(ty),
                offset,
                size,
            };
            Kind::Section { size, variables: records(words, count, variable)? }
        }
        16 => Kind::Float { size },
        17 => Kind::DeclTag { target: ty, component: words.word()? as i32 },
        18 => Kind::TypeTag(ty),
        19 => {
            let value = |[name, low, high]: [u32; 3]| {
                (StringOffset(name), u64::from(high) << 32 | u64::from(low))
            };
            Kind::Enum64 { size, values: records(words, count, value)? }
        }
        unknown => {
            return Err(Error::Unsupported(format!("BTF kind {unknown}; is the file damaged?")));
        }
    };
    Ok(Type { name, kind, flag: info >> 31 == 1 })
}

fn write_type(ty: &Type, words: &mut Vec<u32>) {
    let head = |kind: u32, count: usize, size: u32| {
        [ty.name.0, u32::from(ty.flag) << 31 | kind << 24 | count as u32, size].into_iter()
    };
    let member = |member: &Member| [member.name.0, member.ty.0, member.offset];
    match &ty.kind {
        // Only the first type is `void`, and it is not written. A stray one keeps its id as a pointer.
        Kind::Void => words.extend(head(2, 0, 0)),
        Kind::Int { size, encoding } => words.extend(head(1, 0, *size).chain([*encoding])),
        Kind::Pointer(target) => words.extend(head(2, 0, target.0)),
        Kind::Array { element, index, length } => {
            words.extend(head(3, 0, 0).chain([element.0, index.0, *length]))
        }
        Kind::Struct { size, members } => {
            words.extend(head(4, members.len(), *size).chain(members.iter().flat_map(member)))
        }
        Kind::Union { size, members } => {
            words.extend(head(5, members.len(), *size).chain(members.iter().flat_map(member)))
        }
        Kind::Enum { size, values } => {
            words.extend(head(6, values.len(), *size));
            words.extend(values.iter().flat_map(|&(name, value)| [name.0, value]));
        }
        Kind::Forward => words.extend(head(7, 0, 0)),
        Kind::Typedef(target) => words.extend(head(8, 0, target.0)),
        Kind::Volatile(target) => words.extend(head(9, 0, target.0)),
        Kind::Const(target) => words.extend(head(10, 0, target.0)),
        Kind::Restrict(target) => words.extend(head(11, 0, target.0)),
        Kind::Function { prototype, linkage } => {
            words.extend(head(12, *linkage as usize, prototype.0))
        }
        Kind::Prototype { result, parameters } => {
            words.extend(head(13, parameters.len(), result.0));
            words
                .extend(parameters.iter().flat_map(|parameter| [parameter.name.0, parameter.ty.0]));
        }
        Kind::Variable { ty, linkage } => words.extend(head(14, 0, ty.0).chain([*linkage])),
        Kind::Section { size, variables } => {
            words.extend(head(15, variables.len(), *size));
            words.extend(variables.iter().flat_map(|v| [v.variable.0, v.offset, v.size]));
        }
        Kind::Float { size } => words.extend(head(16, 0, *size)),
        Kind::DeclTag { target, component } => {
            words.extend(head(17, 0, target.0).chain([*component as u32]))
        }
        Kind::TypeTag(target) => words.extend(head(18, 0, target.0)),
        Kind::Enum64 { size, values } => {
            words.extend(head(19, values.len(), *size));
            words.extend(
                values
                    .iter()
                    .flat_map(|&(name, value)| [name.0, value as u32, (value >> 32) as u32]),
            );
        }
    }
}
