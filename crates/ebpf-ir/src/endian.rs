//! Byte order, and a cursor that reads numbers in it.

use crate::Result;
use crate::error::malformed;

/// The byte order of an object, and so of the machine that runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Endian {
    /// `bpfel`.
    #[default]
    Little,
    /// `bpfeb`.
    Big,
}

impl Endian {
    /// The number in up to eight bytes.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> u64 {
        let shift_in = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        match self {
            Endian::Little => bytes.iter().rev().fold(0, shift_in),
            Endian::Big => bytes.iter().fold(0, shift_in),
        }
    }

    /// Fills up to eight bytes with the low part of `value`.
    #[inline]
    pub fn write(self, value: u64, bytes: &mut [u8]) {
        match self {
            Endian::Little => bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]),
            Endian::Big => bytes.copy_from_slice(&value.to_be_bytes()[8 - bytes.len()..]),
        }
    }

    pub(crate) fn push_words(self, out: &mut Vec<u8>, words: &[u32]) {
        for &word in words {
            let mut bytes = [0; 4];
            self.write(word.into(), &mut bytes);
            out.extend(bytes);
        }
    }
}

/// Reads the 32-bit words of a section, and names the section when they run out.
pub(crate) struct Words<'a> {
    pub rest: &'a [u8],
    pub endian: Endian,
    pub section: &'static str,
}

impl<'a> Words<'a> {
    pub fn take(&mut self, length: usize) -> Result<Words<'a>> {
        let split = self.rest.split_at_checked(length);
        let (taken, rest) = split.ok_or_else(|| malformed!("`{}` ends too soon", self.section))?;
        self.rest = rest;
        Ok(Words { rest: taken, ..*self })
    }

    pub fn word(&mut self) -> Result<u32> {
        Ok(self.endian.read(self.take(4)?.rest) as u32)
    }

    /// Reads an offset and a length, and returns that part of `body`.
    pub fn part_of(&mut self, body: &Words<'a>) -> Result<Words<'a>> {
        let mut body = Words { ..*body };
        let (offset, length) = (self.word()?, self.word()?);
        body.take(if length == 0 { 0 } else { offset as usize })?;
        body.take(length as usize)
    }
}
