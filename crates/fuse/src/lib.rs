//! Fuses chains of programs, and turns tail calls into jumps.
//!
//! ```text
//! objects -> link -> inline -> chain -> one object
//! ```
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod body;
mod chain;
mod constants;
mod describe;
mod error;
mod hook;
mod inline;
mod limits;
mod link;
pub mod panel;
pub mod report;
mod survey;
mod timestamps;

use ebpf_ir::{FuncId, Object, Remedy, Target};

pub use crate::chain::{ChainOptions, Fused, MAX_MEMBERS, Semantics, fuse};
pub use crate::error::{Error, Result, Unsettled};
use crate::error::{list, refuse};
pub use crate::hook::Hook;
pub use crate::inline::{Inlined, inline};

/// The longest name that every kernel takes for a function or a variable.
const MAX_NAME_BYTES: usize = 120;

/// A file that was read.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// What messages call it.
    pub name: &'a str,
    /// What it holds.
    pub object: &'a Object,
}

/// A file, and perhaps one of its programs.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    /// Its position among the files.
    pub file: usize,
    /// The program's name or section. It can be left out if the file has only one.
    pub program: Option<&'a str>,
}

/// What the user named. Errors and reports count inputs by their position in `selections`.
#[derive(Clone, Debug, Default)]
pub struct Inputs<'a> {
    /// Each file once, however often it is named.
    pub files: Vec<Source<'a>>,
    /// The inputs.
    pub selections: Vec<Selection<'a>>,
}

/// A name that the user gives to a map, a variable or a function.
#[derive(Clone, Debug)]
pub struct NewName {
    /// The input that has it: a program, a file, both, or a position from 1.
    pub member: String,
    /// Its name there.
    pub from: String,
    /// Its name in the output.
    pub to: String,
}

/// What a loader puts in a slot of a program array.
#[derive(Clone, Debug)]
pub struct Slot {
    /// The array.
    pub map: String,
    /// The index.
    pub index: u32,
    /// The program's name or section.
    pub program: String,
    /// The input that has the program, unless that is the object itself or a member.
    pub input: Option<usize>,
}

/// What both fusing and inlining can be told.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where the output must load.
    pub target: Target,
    /// The maps, variables and sections that become one with their namesakes.
    pub share: Vec<String>,
    /// The names that the user has chosen.
    pub renames: Vec<NewName>,
    /// The output's licence.
    pub license: Option<String>,
    /// Functions that stay although nothing leads to them.
    pub keep: Vec<String>,
    /// The contents of program arrays, beyond what the objects say.
    pub slots: Vec<Slot>,
    /// The program arrays that hold nothing but their known contents.
    pub closed: Vec<String>,
    /// For a function of the output, how many tail-call targets it may take in at most.
    pub target_limits: std::collections::BTreeMap<String, usize>,
    /// Whether each input keeps its writable variables in sections of its own.
    pub separates_variables: bool,
    /// Whether only the report is wanted, so that nothing is [`Unsettled`].
    pub is_outline: bool,
    /// Whether a chain may need more stack or nested calls than kernels allow, for the caller to mend.
    pub defers_frames: bool,
}

impl Inputs<'_> {
    fn object(&self, input: usize) -> &Object {
        self.files[self.selections[input].file].object
    }

    /// The program that an input selects.
    fn program(&self, input: usize) -> Result<FuncId> {
        let object = self.object(input);
        let programs = || list(object.programs().map(|id| object.function_name(id)));
        let Some(name) = self.selections[input].program else {
            return match object.programs().collect::<Vec<_>>()[..] {
                [only] => Ok(only),
                [] => {
                    Err(refuse!(input, "it has no program; put a function in a section with SEC()"))
                }
                _ => Err(refuse!(input, "it has several programs; choose one of {}", programs())
                    .with(Remedy::ChooseProgram)),
            };
        };
        program_named(object, name)
            .ok_or_else(|| refuse!(input, "no program is called {name:?}; it has {}", programs()))
    }
}

/// Whether `name` is the program of the input at `position`, its file, both, or that position from 1.
fn answers_to(name: &str, position: usize, file: &str, program: &str) -> bool {
    let base_name = file.rsplit(['/', '\\']).next().unwrap_or_default();
    let is_file = |name: &str| [file, base_name, base_name.trim_end_matches(".o")].contains(&name);
    name == program
        || is_file(name)
        || name.parse() == Ok(position + 1)
        || name.rsplit_once(':').is_some_and(|(file, name)| is_file(file) && name == program)
}

/// The program with this name, or else the only one in the section with this name.
fn program_named(object: &Object, name: &str) -> Option<FuncId> {
    let mut in_section =
        object.programs().filter(|&id| object.sections[object.functions[id].section].name == name);
    let by_name = object.programs().find(|&id| object.function_name(id) == name);
    by_name.or_else(|| in_section.next().filter(|_| in_section.next().is_none()))
}
