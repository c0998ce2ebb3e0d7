//! What fusing and inlining tell their caller.

use std::fmt;

use serde::Serialize;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NameKind {
    /// A map.
    Map,
    /// A global or static variable.
    Variable,
    /// A program or subprogram.
    Function,
    /// A section, which loaders may turn into a map of the same name.
    Section,
    /// A BTF type.
    Type,
}

impl fmt::Display for NameKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Something that has a new name in the output, because another input uses the old one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rename {
    /// The position, from 0, of the input that it came with.
    pub input: usize,
    /// That input's name.
    pub file: String,
    /// What it is.
    pub kind: NameKind,
    /// Its name in the input.
    pub from: String,
    /// Its name in the output.
    pub to: String,
}

/// How the inputs' maps, variables and programs were joined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Merge {
    /// What loaders must now look up under another name.
    pub renames: Vec<Rename>,
    /// The maps and variables that several inputs define, and that are now one.
    pub shared: Vec<String>,
    /// The programs of the inputs that the output has no use for.
    pub dropped_programs: Vec<String>,
    /// The output's licence.
    pub license: Option<String>,
}

/// How a member's code stands in the fused program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// In line, in the frame that such members share.
    Flat,
    /// As a function that the fused program calls.
    Subprogram,
}

/// One member of a fused chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemberReport {
    /// Its position, from 0, among the inputs.
    pub input: usize,
    /// The name of its file.
    pub file: String,
    /// The name of its program.
    pub program: String,
    /// Its slots before fusion, with the functions that it calls.
    pub slots: usize,
    /// The verdicts after which the next member runs, in words.
    pub continues_on: String,
    /// How its code stands in the fused program.
    pub layout: Layout,
    /// Why it is not flat.
    pub reason: Option<String>,
}

/// A slot of a program array whose program is now reached by a jump. Changing the slot at run time
/// no longer has any effect on the calls that were inlined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FrozenSlot {
    /// The array.
    pub map: String,
    /// The index.
    pub index: u32,
    /// The program, or none if calls to the slot always fall through.
    pub program: Option<String>,
}

/// A tail call that is still one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct KeptCall {
    /// The function of the input that makes it.
    pub function: String,
    /// The array, if it is known.
    pub map: Option<String>,
    /// Why it was kept.
    pub reason: String,
}

/// A program or subprogram in which tail calls became jumps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InlinedFunction {
    /// Its name.
    pub name: String,
    /// The programs whose code it now holds.
    pub targets: Vec<String>,
    /// How many tail calls went.
    pub calls: usize,
    /// Whether it counts calls, to stop after 33 as the kernel does.
    pub counts_calls: bool,
}

/// What became of the tail calls.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TailCalls {
    /// Where calls became jumps.
    pub inlined: Vec<InlinedFunction>,
    /// The slots that can no longer be changed at run time.
    pub frozen_slots: Vec<FrozenSlot>,
    /// The calls that remain.
    pub kept: Vec<KeptCall>,
}
