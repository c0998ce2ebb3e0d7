//! Reading a value's text as the type that it is meant for.

use std::ops::RangeInclusive;

use super::misfit::{MAX_BYTES, Misfit, listed};
use super::number::integer;
use super::path::Part;
use crate::btf::{Btf, Kind, Type};
use crate::{Endian, TypeId};

/// The flags in the encoding of a BTF integer.
const SIGNED: u32 = 1 << 24;
const CHARACTER: u32 = 2 << 24;
const BOOL: u32 = 4 << 24;
/// Damaged BTF may have a structure contain itself.
const MAX_DEPTH: usize = 32;

/// Bytes, and which bits of them are given.
pub(super) struct Bits {
    pub bytes: Vec<u8>,
    pub mask: Vec<u8>,
    endian: Endian,
}

impl Bits {
    fn new(endian: Endian, size: u64) -> Result<Bits, Misfit> {
        let size = if size <= MAX_BYTES { size as usize } else { return Err(Misfit::TooLarge) };
        Ok(Bits { bytes: vec![0; size], mask: vec![0; size], endian })
    }

    /// A big-endian machine counts bits, as it does bytes, from the most significant.
    fn put(&mut self, start: u64, width: u32, value: i128) -> Result<(), Misfit> {
        for index in 0..width {
            let bit = start + u64::from(index);
            let (source, target) = match self.endian {
                Endian::Little => (index, bit % 8),
                Endian::Big => (width - 1 - index, 7 - bit % 8),
            };
            let byte = (bit / 8) as usize;
            *self.mask.get_mut(byte).ok_or(Misfit::BadType)? |= 1 << target;
            self.bytes[byte] |= ((value >> source.min(127)) as u8 & 1) << target;
        }
        Ok(())
    }
}

/// With no type to say whether it is signed, a number may be either.
pub(super) fn untyped(endian: Endian, size: u64, text: &str) -> Result<Bits, Misfit> {
    let value = integer(text).or(truth(text)).filter(|_| matches!(size, 1 | 2 | 4 | 8));
    let (value, width) = (value.ok_or(Misfit::Untyped)?, size as u32 * 8);
    let mut bits = Bits::new(endian, size)?;
    bits.put(0, width, within(text, value, signed_or_not(width))?)?;
    Ok(bits)
}

/// The bits of `part`, from the byte in which it starts.
pub(super) fn typed(btf: &Btf, endian: Endian, part: Part, text: &str) -> Result<Bits, Misfit> {
    let part = Part { bit: part.bit % 8, ..part };
    let size = (part.bit + width_of(btf, part)?).div_ceil(8);
    let mut writer = Writer { btf, bits: Bits::new(endian, size)? };
    writer.write(part, text, 0)?;
    Ok(writer.bits)
}

fn width_of(btf: &Btf, part: Part) -> Result<u64, Misfit> {
    let whole = || btf.size_of(part.ty).map(|size| u64::from(size) * 8);
    part.width.map(u64::from).or_else(whole).ok_or(Misfit::BadType)
}

struct Writer<'a> {
    btf: &'a Btf,
    bits: Bits,
}

impl Writer<'_> {
    fn write(&mut self, part: Part, text: &str, depth: usize) -> Result<(), Misfit> {
        let btf = self.btf;
        match btf[btf.resolve(part.ty)].kind {
            _ if depth == MAX_DEPTH => Err(Misfit::BadType),
            Kind::Array { element, length, .. } => self.array(part, element, length, text, depth),
            Kind::Struct { .. } | Kind::Union { .. } => {
                let mut fields = part.fields(btf).unwrap_or_default();
                fields.retain(|(_, field)| btf.size_of(field.ty) != Some(0));
                match &fields[..] {
                    // A wrapper, such as Rust's cells are, stands for what it holds.
                    [(_, only)] => self.write(*only, text, depth + 1),
                    _ => Err(Misfit::WholeStructure(listed(fields.iter().map(|field| &field.0)))),
                }
            }
            _ => {
                let width @ 1..=128 = width_of(btf, part)? else { return Err(Misfit::BadType) };
                let value = scalar(btf, &btf[btf.resolve(part.ty)], width as u32, text.trim())?;
                self.bits.put(part.bit, width as u32, value)
            }
        }
    }

    /// Elements that are not given become zero, as in C.
    fn array(
        &mut self,
        part: Part,
        element: TypeId,
        length: u32,
        text: &str,
        depth: usize,
    ) -> Result<(), Misfit> {
        let btf = self.btf;
        let width = u32::try_from(width_of(btf, part)?).map_err(|_| Misfit::BadType)?;
        self.bits.put(part.bit, width, 0)?;
        let enclosed = |open, close| text.trim().strip_prefix(open)?.strip_suffix(close);
        let list = enclosed('[', ']').or(enclosed('{', '}'));
        let element = btf.resolve(element);
        if let (None, Kind::Int { size: 1, encoding }) = (list, &btf[element].kind)
            && encoding & BOOL == 0
        {
            let bytes = string(text, encoding & CHARACTER != 0 || btf.name(element) == "char")?;
            if bytes.len() >= length as usize {
                return Err(Misfit::LongText { given: bytes.len(), length });
            }
            let mut places = (part.bit..).step_by(8).zip(bytes);
            return places.try_for_each(|(bit, byte)| self.bits.put(bit, 8, byte.into()));
        }
        let items = items(list.unwrap_or(text));
        if list.is_none() && items.len() < 2 {
            return Err(Misfit::WholeArray);
        } else if items.len() > length as usize {
            return Err(Misfit::LongList { given: items.len(), length });
        }
        let mut items = (0..).zip(items);
        items.try_for_each(|(index, item)| self.write(part.element(btf, index)?, item, depth + 1))
    }
}

fn scalar(btf: &Btf, ty: &Type, width: u32, text: &str) -> Result<i128, Misfit> {
    let no_number = || Misfit::NoNumber(text.to_owned());
    let number = || {
        let term = |term| {
            integer(term).or(truth(term)).or(character(term)).or_else(|| any_enumerator(btf, term))
        };
        combination(text, term).ok_or_else(no_number)
    };
    match ty.kind {
        Kind::Int { encoding, .. } if encoding & BOOL != 0 => {
            let value = truth(text).or(integer(text).filter(|value| matches!(value, 0 | 1)));
            value.ok_or_else(|| Misfit::NoBool(text.to_owned()))
        }
        Kind::Int { encoding, .. } => within(text, number()?, range(width, encoding & SIGNED != 0)),
        Kind::Pointer(_) => within(text, number()?, range(width, false)),
        Kind::Enum { .. } | Kind::Enum64 { .. } => {
            within(text, of_enum(btf, ty, text)?, signed_or_not(width))
        }
        Kind::Float { size: 4 } => {
            Ok(text.parse::<f32>().map_err(|_| no_number())?.to_bits().into())
        }
        Kind::Float { size: 8 } => {
            Ok(text.parse::<f64>().map_err(|_| no_number())?.to_bits().into())
        }
        _ => Err(Misfit::BadType),
    }
}

/// Enumerators by name, or the number of one. An enum of flags also takes any sum of them.
fn of_enum(btf: &Btf, ty: &Type, text: &str) -> Result<i128, Misfit> {
    let known = enumerators(btf, ty);
    let values = || known.iter().map(|&(_, value)| value);
    let flags = values().fold(0, |all, value| all | value);
    // 0, 1 and 2 are more likely a count.
    let are_flags = values().all(|value| value.count_ones() <= 1) && flags.count_ones() > 2;
    let by_number = |number: i128| {
        // Compilers before clang 15 mark no enum as signed.
        let is_named =
            values().any(|value| value == number || number < 0 && value == number + (1 << 32));
        (is_named || are_flags && number & !flags == 0).then_some(number)
    };
    let term = |term: &str| {
        let named = known.iter().find(|(name, _)| *name == term.as_bytes());
        named.map(|&(_, value)| value).or_else(|| by_number(integer(term).or(truth(term))?))
    };
    combination(text, term).ok_or_else(|| {
        let describe = |(name, value): &(&[u8], i128)| format!("{} ({value})", name.escape_ascii());
        Misfit::NoEnumerator { value: text.to_owned(), known: listed(known.iter().map(describe)) }
    })
}

fn enumerators<'a>(btf: &'a Btf, ty: &Type) -> Vec<(&'a [u8], i128)> {
    let narrow = |value: u32| if ty.flag { i128::from(value as i32) } else { value.into() };
    let wide = |value: u64| if ty.flag { i128::from(value as i64) } else { value.into() };
    match &ty.kind {
        Kind::Enum { values, .. } => values.iter().map(|v| (btf.bytes(v.0), narrow(v.1))).collect(),
        Kind::Enum64 { values, .. } => values.iter().map(|v| (btf.bytes(v.0), wide(v.1))).collect(),
        _ => Vec::new(),
    }
}

/// An integer takes an enumerator of any enum, unless two disagree on it.
fn any_enumerator(btf: &Btf, name: &str) -> Option<i128> {
    let all = btf.types.iter().flat_map(|ty| enumerators(btf, ty));
    let mut values = all.filter(|(known, _)| *known == name.as_bytes()).map(|(_, value)| value);
    values.next().filter(|&first| values.all(|other| other == first))
}

/// `A|B`, or one term.
fn combination<'a>(text: &'a str, term: impl Fn(&'a str) -> Option<i128>) -> Option<i128> {
    term(text).or_else(|| text.split('|').try_fold(0, |all, one| Some(all | term(one.trim())?)))
}

fn range(width: u32, is_signed: bool) -> RangeInclusive<i128> {
    let unused = 128 - width;
    match is_signed {
        true => i128::MIN >> unused..=i128::MAX >> unused,
        false => 0..=i128::MAX >> unused.saturating_sub(1),
    }
}

fn signed_or_not(width: u32) -> RangeInclusive<i128> {
    *range(width, true).start()..=*range(width, false).end()
}

fn within(text: &str, value: i128, range: RangeInclusive<i128>) -> Result<i128, Misfit> {
    let (least, most) = (*range.start(), *range.end());
    let misfit = || Misfit::OutOfRange { value: text.to_owned(), least, most };
    range.contains(&value).then_some(value).ok_or_else(misfit)
}

fn truth(text: &str) -> Option<i128> {
    text.trim().to_lowercase().parse::<bool>().ok().map(i128::from)
}

fn character(text: &str) -> Option<i128> {
    let [b'\'', byte, b'\''] = *text.as_bytes() else { return None };
    Some(byte.into())
}

/// Text without quotes is taken as it is, unless it could be meant as a number, or as the bytes of
/// an address.
fn string(text: &str, is_for_chars: bool) -> Result<Vec<u8>, Misfit> {
    if let Some(quoted) = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        return unescape(quoted.as_bytes()).ok_or(Misfit::Escape);
    }
    let is_numbers = text.split(',').all(|item| integer(item).is_some());
    let is_address = text.contains([':', '.', '-'])
        && text.chars().all(|c| c.is_ascii_hexdigit() || ":.-".contains(c));
    match is_numbers || is_address && !is_for_chars {
        true => Err(Misfit::DoubtfulText(text.to_owned())),
        false => Ok(text.into()),
    }
}

fn unescape(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let digit = |digit: &u8| char::from(*digit).to_digit(16);
        let (byte, rest) = match text {
            [] => return Some(bytes),
            [b'\\', b'x', high, low, rest @ ..] => ((digit(high)? << 4 | digit(low)?) as u8, rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'0', rest @ ..] => (0, rest),
            [b'\\', byte @ (b'\\' | b'"'), rest @ ..] => (*byte, rest),
            [b'\\', ..] => return None,
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        text = rest;
    }
}

/// Splits a list at the commas that lie outside inner lists and quotes.
fn items(list: &str) -> Vec<&str> {
    let (mut depth, mut is_quoted, mut is_escaped) = (0, false, false);
    let separates = |c: char| {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            _ => return c == ',' && depth == 0,
        }
        false
    };
    list.trim().split_terminator(separates).map(str::trim).collect()
}
