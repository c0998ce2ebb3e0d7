//! An object on its way to fit, with an account of what has been done to it.

use std::collections::BTreeSet;

use ebpf_ir::btf::{self, Kind, Parameter};
use ebpf_ir::{Binding, Code, FuncId, LineId, Object, Section, TypeId};

use crate::edit::Edit;

/// What a change costs at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// About this many more instructions, each time that a run passes the place.
    Instructions(usize),
    /// About this many more in each round of a loop.
    EachRound(usize),
    /// A call, and about this many more instructions, in each round.
    CallEachRound(usize),
    /// So many calls, and about so many more instructions, in each call of the function.
    Calls(usize, usize),
}

/// One rewrite.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub remedy: &'static str,
    pub line: Option<LineId>,
    pub what: String,
    pub cost: Cost,
}

impl Step {
    /// The search fills in the remedy.
    pub fn new(line: Option<LineId>, what: impl Into<String>, cost: Cost) -> Step {
        Step { remedy: "", line, what: what.into(), cost }
    }
}

#[derive(Clone)]
pub(crate) struct Attempt {
    pub object: Object,
    /// The functions that were static, and are global only so as to be verified once.
    pub private: BTreeSet<FuncId>,
    pub steps: Vec<Step>,
}

impl Attempt {
    /// A copy in which an edit is finished.
    pub fn with(&self, edit: Edit, steps: impl IntoIterator<Item = Step>) -> Option<Attempt> {
        let mut attempt = self.clone();
        attempt.apply(edit, steps)?;
        Some(attempt)
    }

    pub fn apply(&mut self, edit: Edit, steps: impl IntoIterator<Item = Step>) -> Option<()> {
        let id = edit.truth.id;
        self.object.functions[id].code = edit.finish()?;
        self.steps.extend(steps);
        Some(())
    }

    /// A name that starts with `stem`, is one in C, and is no symbol's.
    pub fn fresh_name(&self, stem: &str) -> String {
        let stem = stem.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let names =
            (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}_{number}") });
        names.into_iter().find(|name| self.object.symbol_named(name).is_none()).unwrap_or_default()
    }

    /// Adds a static function that takes two numbers, as far as its type says.
    pub fn add_callback(&mut self, name: &str, code: Code) -> FuncId {
        let object = &mut self.object;
        let section = object
            .section_named(Section::TEXT)
            .unwrap_or_else(|| object.sections.push(Section::code(Section::TEXT)));
        let id = object.add_function(name, Binding::Local, section, code);
        let number = self.number_type();
        self.describe(id, &[number; 2], btf::STATIC);
        id
    }

    pub fn number_type(&mut self) -> TypeId {
        self.object
            .btf
            .get_or_insert_default()
            .add_type("long", Kind::Int { size: 8, encoding: 1 << 24 | 64 })
    }

    /// Gives a function a type with these parameters. The kernel wants all functions to have one, or none.
    pub fn describe(&mut self, id: FuncId, parameters: &[TypeId], linkage: u32) {
        let result = self.number_type();
        let untyped = self.object.functions.iter().filter(|it| it.1.btf.is_none() && it.0 != id);
        let others = Vec::from_iter(untyped.map(|it| (it.0, &[][..], btf::STATIC)));
        for (id, parameters, linkage) in others.into_iter().chain([(id, parameters, linkage)]) {
            let name = self
                .object
                .function_name(id)
                .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            let btf = self.object.btf.get_or_insert_default();
            let named = |(&ty, number): (&TypeId, usize)| Parameter {
                name: btf.add_string(format!("argument{number}")),
                ty,
            };
            let parameters = parameters.iter().zip(1..).map(named).collect();
            let prototype = btf.add_type("", Kind::Prototype { result, parameters });
            // Linkers refuse two descriptions of one function.
            match self.object.functions[id].btf {
                Some(own) => btf[own].kind = Kind::Function { prototype, linkage },
                None => {
                    self.object.functions[id].btf =
                        Some(btf.add_type(&name, Kind::Function { prototype, linkage }))
                }
            }
        }
    }
}
