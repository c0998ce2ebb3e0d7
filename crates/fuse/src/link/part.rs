//! Divides the functions to be merged among copies of their files.

use std::collections::HashMap;

use ebpf_ir::{FuncId, Object};

use super::index::Index;
use crate::error::refuse;
use crate::{Result, Source};

/// One copy of a file.
pub(super) struct Part<'a> {
    /// Its position among the files.
    pub file: usize,
    /// The position of the first input that uses it.
    pub input: usize,
    pub name: &'a str,
    pub object: &'a Object,
    pub index: &'a Index<'a>,
    /// The programs that are about to become part of another.
    pub members: Vec<FuncId>,
    /// The functions that stay under their own names.
    pub kept: Vec<FuncId>,
    /// The names that the user has chosen, by those that they replace.
    pub requested: HashMap<String, String>,
}

impl Part<'_> {
    /// What something called `name` here is to be called, unless that clashes.
    pub fn wanted_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.requested.get(name).map_or(name, String::as_str)
    }

    /// A static function may have neither a symbol nor a type.
    pub fn function_name(&self, id: FuncId) -> Option<String> {
        let (object, function) = (self.object, &self.object.functions[id]);
        let by_type = || Some(object.btf.as_ref()?.name(function.btf?).into_owned());
        function.symbol.map(|symbol| object.symbol_name(symbol).to_owned()).or_else(by_type)
    }
}

/// A function that the merged object must hold.
#[derive(Clone, Copy)]
pub(crate) struct Root {
    /// The position of the input that asks for it.
    pub input: usize,
    pub file: usize,
    pub function: FuncId,
    /// Whether it joins a chain. A program that does so twice gets a second copy of its file.
    pub is_member: bool,
}

/// The parts, and the number of each root's part.
pub(super) fn divide<'a>(
    files: &[Source<'a>],
    indexes: &'a [Index<'a>],
    roots: &[Root],
) -> Result<(Vec<Part<'a>>, Vec<usize>)> {
    let (mut parts, mut homes) = (Vec::<Part>::new(), Vec::new());
    let (mut numbers, mut uses) = (HashMap::new(), HashMap::<_, usize>::new());
    for &Root { input, file, function, is_member } in roots {
        let Source { name, object } = files[file];
        if let Some(first) = parts.first().filter(|first| first.object.endian != object.endian) {
            return Err(refuse!(
                input,
                "its byte order is not that of {}; build both for one target",
                first.name
            ));
        }
        let earlier = uses.entry((file, function)).or_default();
        let copy = if is_member { std::mem::replace(earlier, *earlier + 1) } else { 0 };
        let number = *numbers.entry((file, copy)).or_insert_with(|| {
            let index = &indexes[file];
            parts.push(Part {
                file,
                input,
                name,
                object,
                index,
                members: Vec::new(),
                kept: Vec::new(),
                requested: HashMap::new(),
            });
            parts.len() - 1
        });
        let part = &mut parts[number];
        if is_member { &mut part.members } else { &mut part.kept }.push(function);
        homes.push(number);
    }
    Ok((parts, homes))
}
