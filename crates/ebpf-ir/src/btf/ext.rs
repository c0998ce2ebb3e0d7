//! The encoding of `.BTF.ext`: three tables of records, each grouped by section.

use super::StringOffset;
use super::codec::{preamble, split_header};
use crate::endian::Words;
use crate::error::malformed;
use crate::{Endian, Result, limits};

const HEADER_SIZE: u32 = 32;

/// The records of one section. The first word of each is the byte offset of its instruction.
pub(crate) struct Group<const N: usize> {
    pub section: StringOffset,
    pub records: Vec<[u32; N]>,
}

#[derive(Default)]
pub(crate) struct Ext {
    /// Offset and function type.
    pub functions: Vec<Group<2>>,
    /// Offset, file name, source text, and line and column.
    pub lines: Vec<Group<4>>,
    /// Offset, root type, access string and kind.
    pub core: Vec<Group<4>>,
}

impl Ext {
    pub fn read(bytes: &[u8], endian: Endian) -> Result<Ext> {
        let (mut header, body) = split_header(bytes, endian, ".BTF.ext")?;
        let functions = read_table(header.part_of(&body)?)?;
        let lines = read_table(header.part_of(&body)?)?;
        // The header grew these two fields when CO-RE came.
        let core =
            if header.rest.len() >= 8 { read_table(header.part_of(&body)?)? } else { Vec::new() };
        Ok(Ext { functions, lines, core })
    }

    pub fn write(&self, endian: Endian) -> Vec<u8> {
        let tables =
            [write_table(&self.functions), write_table(&self.lines), write_table(&self.core)];
        let mut out = preamble(endian);
        endian.push_words(&mut out, &[HEADER_SIZE]);
        let mut offset = 0;
        for table in &tables {
            let length = table.len() as u32 * 4;
            endian.push_words(&mut out, &[offset, length]);
            offset += length;
        }
        tables.iter().for_each(|table| endian.push_words(&mut out, table));
        out
    }
}

fn read_table<const N: usize>(mut words: Words) -> Result<Vec<Group<N>>> {
    let mut groups = Vec::new();
    if words.rest.is_empty() {
        return Ok(groups);
    }
    let mut total = 0;
    let record_size = words.word()? as usize;
    while !words.rest.is_empty() {
        if record_size < N * 4 {
            return Err(malformed!("`.BTF.ext` has records of only {record_size} bytes"));
        }
        let (section, count) = (StringOffset(words.word()?), words.word()?);
        let mut records = Vec::new();
        limits::enforce(groups.len() + 1, limits::SECTIONS, "sections in BTF")?;
        for _ in 0..count {
            total += 1;
            limits::enforce(total, limits::SLOTS, "records in a table of `.BTF.ext`")?;
            let (mut record, mut fields) = (words.take(record_size)?, [0; N]);
            for field in &mut fields {
                *field = record.word()?;
            }
            records.push(fields);
        }
        groups.push(Group { section, records });
    }
    Ok(groups)
}

/// libbpf refuses a group without records, and a table without groups unless its length is zero.
fn write_table<const N: usize>(groups: &[Group<N>]) -> Vec<u32> {
    let mut words = Vec::new();
    for group in groups.iter().filter(|group| !group.records.is_empty()) {
        words.extend(words.is_empty().then_some(N as u32 * 4));
        words.extend([group.section.0, group.records.len() as u32]);
        words.extend_from_slice(group.records.as_flattened());
    }
    words
}
