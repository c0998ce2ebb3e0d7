//! The files that `fuse` and `inline` are given.

use ebpf_ir::Object;
use ebpf_opt_fuse::{Inputs, NewName, Selection, Settings, Source};

use crate::{Error, ErrorKind, Options, Result, input};

/// An object, and which of its programs is meant.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Member<'a> {
    pub(crate) file: &'a str,
    pub(crate) bytes: &'a [u8],
    pub(crate) program: Option<&'a str>,
}

impl<'a> Member<'a> {
    /// The only program of an object. Reports call the object `file`. Members with the same `file`
    /// and the same bytes come from one object, and go on sharing its maps and variables.
    pub fn new(file: &'a str, bytes: &'a [u8]) -> Member<'a> {
        Member { file, bytes, program: None }
    }

    /// Chooses among several programs, by name or by section.
    pub fn program(self, name: &'a str) -> Member<'a> {
        Member { program: Some(name), ..self }
    }
}

/// What a loader puts in one slot of a program array.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Slot<'a> {
    pub(crate) map: &'a str,
    pub(crate) index: u32,
    pub(crate) program: &'a str,
    pub(crate) file: Option<Member<'a>>,
}

impl<'a> Slot<'a> {
    /// Slot `index` of `map` holds the program with this name or section.
    pub fn new(map: &'a str, index: u32, program: &'a str) -> Slot<'a> {
        Slot { map, index, program, file: None }
    }

    /// Takes the program from another object, which reports call `file`.
    pub fn from_file(self, file: &'a str, bytes: &'a [u8]) -> Slot<'a> {
        Slot { file: Some(Member::new(file, bytes)), ..self }
    }
}

/// What the user says of the inputs' maps, names and licences.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    pub share: Vec<String>,
    pub renames: Vec<NewName>,
    pub closed: Vec<String>,
    pub license: Option<String>,
    pub separates_variables: bool,
}

/// The members, then the files that slots name, each read once.
pub(crate) struct Files<'a> {
    objects: Vec<(Member<'a>, Object)>,
    selections: Vec<Selection<'a>>,
    slots: Vec<ebpf_opt_fuse::Slot>,
}

impl<'a> Files<'a> {
    pub fn read(members: &[Member<'a>], slots: &[Slot<'a>]) -> Result<Files<'a>> {
        let mut files = Files { objects: Vec::new(), selections: Vec::new(), slots: Vec::new() };
        members.iter().try_for_each(|&member| files.add(member).map(drop))?;
        for slot in slots {
            let input = slot.file.map(|file| files.add(file)).transpose()?;
            let (map, program) = (slot.map.to_owned(), slot.program.to_owned());
            files.slots.push(ebpf_opt_fuse::Slot { map, index: slot.index, program, input });
        }
        Ok(files)
    }

    fn add(&mut self, member: Member<'a>) -> Result<usize> {
        let position = self.selections.len();
        let is_same = |(other, _): &(Member, Object)| {
            other.file == member.file && other.bytes == member.bytes
        };
        let file = self.objects.iter().position(is_same).unwrap_or(self.objects.len());
        if file == self.objects.len() {
            self.objects.push((member, input::read(member.bytes, position)?));
        }
        self.selections.push(Selection { file, program: member.program });
        Ok(position)
    }

    /// Hides from the analyses of members the numbers that a loader will replace.
    pub fn with_placeholders(mut self, options: &Options) -> Files<'a> {
        self.objects
            .iter_mut()
            .for_each(|(_, object)| object.mark_placeholders(&options.placeholders));
        self
    }

    pub fn inputs(&self) -> Inputs<'_> {
        let files =
            self.objects.iter().map(|(member, object)| Source { name: member.file, object });
        Inputs { files: files.collect(), selections: self.selections.clone() }
    }

    /// The bytes of each input.
    pub fn contents(&self) -> Vec<&'a [u8]> {
        self.selections.iter().map(|selection| self.objects[selection.file].0.bytes).collect()
    }

    pub fn settings(&self, choices: &Choices, options: &Options) -> Settings {
        let Choices { share, renames, closed, license, separates_variables } = choices.clone();
        Settings {
            target: options.target(),
            share,
            renames,
            license,
            keep: options.keep.clone(),
            slots: self.slots.clone(),
            closed,
            separates_variables,
            ..Settings::default()
        }
    }
}

pub(crate) fn convert(error: ebpf_opt_fuse::Error) -> Error {
    use ebpf_opt_fuse::Error::*;
    match error {
        Input(position, _) => Error::new(ErrorKind::Input, error).at(position),
        Unsettled(position, cause) => Error::new(ErrorKind::Input, cause).at(position),
        Remediable(error, remedy) => convert(*error).with(remedy),
        Usage(_) => Error::new(ErrorKind::Usage, error),
        Limit { .. } | Encoding(_) => Error::new(ErrorKind::Rejected, error),
    }
}

/// Fails if the code that joins the programs holds a placeholder's number, since the loader would replace that too.
pub(crate) fn check_placeholders(joined: &Object, options: &Options) -> Result<()> {
    let is_held = |number: &&u64| {
        joined
            .functions
            .values()
            .any(|function| !function.code.slots_holding(&[**number]).is_empty())
    };
    options.placeholders.iter().find(is_held).map_or(Ok(()), |number| {
        let message = format!(
            "the code that joins the programs needs the number {number:#x}, which the loader would take \
             for its placeholder; give the loader a rarer number"
        );
        Err(Error::new(ErrorKind::Usage, message))
    })
}
