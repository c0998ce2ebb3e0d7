//! Code as people read it.

use ebpf_ir::text;

use crate::{Result, input};

/// How [`dump`] shows code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DumpFormat {
    /// Disassembly with source lines.
    #[default]
    Listing,
    /// Control-flow graphs in Graphviz's language.
    Dot,
}

/// Shows every function of an ELF object, or one `program` with the functions that it calls.
pub fn dump(object: &[u8], program: Option<&str>, format: DumpFormat) -> Result<String> {
    let object = input::read(object, 0)?;
    let functions = match program {
        Some(name) => {
            object.reachable_functions(input::function(&object, name).map_err(|e| e.at(0))?)
        }
        None => object.functions.iter().map(|(id, _)| id).collect(),
    };
    Ok(match format {
        DumpFormat::Listing => {
            Vec::from_iter(functions.iter().map(|&id| text::listing(&object, id))).join("\n")
        }
        DumpFormat::Dot => text::dot(&object, &functions),
    })
}
