//! An object as sections, symbols and functions that refer to each other by id.
//!
//! Nothing here holds the offset of an instruction, so functions can be edited, added and removed
//! freely. The writer lays them out again, and with them their symbols, relocations and `.BTF.ext`.

mod copy;
mod declare;
mod imports;
mod license;
mod loading;
mod maps;
mod raw;

use std::borrow::Cow;
use std::sync::Arc;

pub use maps::{MapDefinition, MapStyle, map_type};
use object::elf;

use crate::btf::{Btf, StringOffset};
use crate::{
    Cfg, Code, CoreId, Endian, FuncId, LineId, Opaque, ProgramType, Seams, SectionId, Slot,
    SymbolId, Table, TypeId,
};

/// What a section holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The functions that name this section, in the order of their ids.
    Code,
    /// Bytes, and the pointers among them.
    Data {
        /// The initial contents.
        bytes: Vec<u8>,
        /// What a loader patches.
        relocs: Vec<DataReloc>,
    },
    /// This many zero bytes, which take no room in the file.
    Zeros(u64),
}

/// A pointer in a data section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataReloc {
    /// Where it lies in the section.
    pub offset: u64,
    /// ELF's relocation type.
    pub kind: u32,
    /// What it points to.
    pub target: DataTarget,
    /// The addend of a RELA record. That of a REL record lies in the section's bytes.
    pub addend: i64,
}

impl DataReloc {
    /// The type of an entry of a jump table, for which the file has no record.
    pub const IMPLIED: u32 = u32::MAX;
}

/// What a pointer in a data section points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataTarget {
    /// A symbol, which may be a function's.
    Symbol(SymbolId),
    /// A function, spelled as its section and an offset.
    Function(FuncId),
    /// An instruction, spelled in the same way. Its function is [kept](Function::kept). The pointer
    /// is not written once that has been removed.
    Slot {
        /// The function.
        function: FuncId,
        /// The index of the slot there.
        slot: u32,
    },
}

/// A section, other than the tables and BTF that the writer makes anew.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    /// Its name.
    pub name: String,
    /// What it holds.
    pub contents: Contents,
    /// `sh_type`.
    pub kind: u32,
    /// `sh_flags`.
    pub flags: u64,
    /// `sh_addralign`.
    pub align: u64,
    /// `sh_entsize`.
    pub entry_size: u64,
}

impl Section {
    /// The section of functions that are not programs.
    pub const TEXT: &str = ".text";
    /// The section of the tables that `gotox` jumps through.
    pub const JUMP_TABLES: &str = ".jumptables";

    /// A section for functions.
    pub fn code(name: &str) -> Section {
        Section::new(name, Contents::Code, elf::SHT_PROGBITS, elf::SHF_EXECINSTR)
    }

    /// A writable section that holds `bytes`.
    pub fn data(name: &str, bytes: Vec<u8>) -> Section {
        Section::new(
            name,
            Contents::Data { bytes, relocs: Vec::new() },
            elf::SHT_PROGBITS,
            elf::SHF_WRITE,
        )
    }

    /// A writable section of `size` zero bytes.
    pub fn zeros(name: &str, size: u64) -> Section {
        Section::new(name, Contents::Zeros(size), elf::SHT_NOBITS, elf::SHF_WRITE)
    }

    fn new(name: &str, contents: Contents, kind: u32, flags: u32) -> Section {
        let flags = u64::from(elf::SHF_ALLOC | flags);
        Section { name: name.to_owned(), contents, kind, flags, align: 8, entry_size: 0 }
    }

    /// The bytes of a data section, and none for any other.
    pub fn bytes(&self) -> &[u8] {
        if let Contents::Data { bytes, .. } = &self.contents { bytes } else { &[] }
    }

    /// The pointers in a data section, and none for any other.
    pub fn relocs(&self) -> &[DataReloc] {
        if let Contents::Data { relocs, .. } = &self.contents { relocs } else { &[] }
    }

    /// Whether the name is `family` or begins with `family.`, as `.rodata.str1.1` does.
    pub fn is_in_family(&self, family: &str) -> bool {
        self.name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Whether loaders make a map of global variables from it.
    pub fn holds_variables(&self) -> bool {
        [".data", ".bss", ".rodata"].iter().any(|family| self.is_in_family(family))
    }
}

/// Where a symbol is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the kernel or another object.
    Undefined,
    /// At a reserved section index, as a file name or a common symbol is.
    Special {
        /// `st_shndx`.
        index: u16,
        /// `st_value`.
        value: u64,
    },
    /// At a fixed offset: a map, a variable, or the symbol of a section itself.
    Section {
        /// The section.
        section: SectionId,
        /// The offset in bytes.
        offset: u64,
    },
    /// At the start of a function.
    Function(FuncId),
    /// Wherever a function's [`Code::labels`] says. If none does, the symbol is not written.
    Label,
}

/// Who can see a symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in ELF")]
pub enum Binding {
    Local,
    Global,
    Weak,
}

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in ELF")]
pub enum SymbolKind {
    NoType,
    Object,
    Function,
    Section,
    /// Any other `st_type`.
    Other(u8),
}

/// A symbol. It is not written once its section or function has been removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Its name, which is empty for a section's symbol.
    pub name: String,
    /// What it names.
    pub kind: SymbolKind,
    /// Who can see it.
    pub binding: Binding,
    /// `st_other`.
    pub visibility: u8,
    /// Where it is.
    pub place: Place,
    /// Its size in bytes. For a function the writer updates it, unless it is zero and the symbol has no type.
    pub size: u64,
}

impl Symbol {
    /// The symbol that stands for a whole section.
    pub fn of_section(section: SectionId) -> Symbol {
        Symbol {
            name: String::new(),
            kind: SymbolKind::Section,
            binding: Binding::Local,
            visibility: 0,
            place: Place::Section { section, offset: 0 },
            size: 0,
        }
    }

    /// A local symbol that only holds a name and a number. Loaders pass over it.
    pub fn absolute(name: String, kind: SymbolKind, value: u64) -> Symbol {
        let place = Place::Special { index: object::elf::SHN_ABS, value };
        Symbol { name, kind, binding: Binding::Local, visibility: 0, place, size: 0 }
    }

    /// The number of an [absolute](Symbol::absolute) symbol.
    pub fn absolute_value(&self) -> Option<u64> {
        match self.place {
            Place::Special { index: object::elf::SHN_ABS, value } => Some(value),
            _ => None,
        }
    }
}

/// A program or subprogram, or a stretch of code that no symbol covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// The section that it is written to.
    pub section: SectionId,
    /// The symbol that names it.
    pub symbol: Option<SymbolId>,
    /// Its BTF function type.
    pub btf: Option<TypeId>,
    /// Its body.
    pub code: Code,
    /// Whether offsets into its section are kept where they cannot be updated. Such a function must
    /// keep its place and length.
    pub pinned: bool,
    /// Why its body must stay as it is, where that is not to be seen in the body itself.
    pub kept: Option<Opaque>,
    /// Where its programs meet, if it was joined from several. This is not written.
    pub seams: Option<Arc<Seams>>,
}

impl Function {
    /// A function with no symbol and no type.
    pub fn new(section: SectionId, code: Code) -> Function {
        Function { section, symbol: None, btf: None, code, pinned: false, kept: None, seams: None }
    }

    /// The function's graph, or why it must be kept as it is.
    pub fn lift(&self) -> Result<Cfg, Opaque> {
        let kept = self.kept.or(self.pinned.then_some(Opaque::Pinned));
        kept.map_or_else(|| Cfg::lift(&self.code), Err)
    }

    /// Fixes its place and its body. A reason of its own says more than one about its section.
    pub(crate) fn pin(&mut self, reason: Opaque) {
        let is_open = !Slot::is_self_contained(&self.code.slots);
        let own = self.kept.or_else(|| is_open.then(|| Cfg::lift(&self.code).err())?);
        (self.pinned, self.kept) = (true, own.or(Some(reason)));
    }
}

/// A source position. Its strings are in the object's BTF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    /// The name of the file.
    pub file: StringOffset,
    /// The text of the line.
    pub text: StringOffset,
    /// The line number times 1024, plus the column.
    pub position: u32,
}

impl Line {
    /// The line number.
    pub fn number(self) -> u32 {
        self.position >> 10
    }
}

/// A question about a type that the loader answers from the running kernel's BTF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CoreReloc {
    /// The type that it starts from.
    pub root: TypeId,
    /// The path to a field or enumerator, as in `0:2:1`.
    pub access: StringOffset,
    /// The kernel's `enum bpf_core_relo_kind`.
    pub kind: u32,
}

impl CoreReloc {
    /// The kind that asks for a field's offset in bytes.
    pub const FIELD_OFFSET: u32 = 0;
    /// The kind that asks for a type's id in the kernel's BTF.
    pub const KERNEL_TYPE_ID: u32 = 7;
    /// The kind that asks whether an enumerator exists.
    pub const ENUMERATOR_EXISTS: u32 = 10;
}

/// The fields of the ELF header that are carried through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in ELF")]
pub struct Header {
    pub machine: u16,
    pub os_abi: u8,
    pub abi_version: u8,
    pub flags: u32,
    /// Whether relocations are written as RELA records.
    pub rela: bool,
}

impl Default for Header {
    fn default() -> Header {
        Header { machine: elf::EM_BPF, os_abi: 0, abi_version: 0, flags: 0, rela: false }
    }
}

/// A compiled eBPF object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Object {
    /// Its byte order.
    pub endian: Endian,
    /// Its ELF header.
    pub header: Header,
    /// Its sections.
    pub sections: Table<SectionId, Section>,
    /// Its symbols.
    pub symbols: Table<SymbolId, Symbol>,
    /// Its functions.
    pub functions: Table<FuncId, Function>,
    /// Its types.
    pub btf: Option<Btf>,
    /// The source positions that slots refer to.
    pub lines: Table<LineId, Line>,
    /// The CO-RE relocations that slots refer to.
    pub core_relocs: Table<CoreId, CoreReloc>,
    /// Whether the file had DWARF. That is not read and not written, as moved code makes it wrong.
    pub had_dwarf: bool,
}

impl Object {
    /// The first section with this name.
    pub fn section_named(&self, name: &str) -> Option<SectionId> {
        self.sections.iter().find(|(_, section)| section.name == name).map(|(id, _)| id)
    }

    /// The first symbol with this name.
    pub fn symbol_named(&self, name: &str) -> Option<SymbolId> {
        self.symbols.iter().find(|(_, symbol)| symbol.name == name).map(|(id, _)| id)
    }

    /// The first function that [`Object::function_name`] calls by this name.
    pub fn function_named(&self, name: &str) -> Option<FuncId> {
        self.functions.iter().map(|(id, _)| id).find(|&id| self.function_name(id) == name)
    }

    /// A symbol's name, or its section's if it has none.
    pub fn symbol_name(&self, id: SymbolId) -> &str {
        let symbol = &self.symbols[id];
        match symbol.place {
            Place::Section { section, .. } if symbol.name.is_empty() => {
                &self.sections[section].name
            }
            _ => &symbol.name,
        }
    }

    /// A function's name. One without a symbol is named after its section.
    pub fn function_name(&self, id: FuncId) -> Cow<'_, str> {
        let function = &self.functions[id];
        let section = &self.sections[function.section].name;
        match function.symbol {
            Some(symbol) => self.symbol_name(symbol).into(),
            None if self.is_program(id) => section.into(),
            None => format!("{section}:{id}").into(),
        }
    }

    /// Adds a function with a symbol of its own.
    pub fn add_function(
        &mut self,
        name: &str,
        binding: Binding,
        section: SectionId,
        code: Code,
    ) -> FuncId {
        let id = self.functions.push(Function::new(section, code));
        self.functions[id].symbol = Some(self.symbols.push(Symbol {
            name: name.to_owned(),
            kind: SymbolKind::Function,
            binding,
            visibility: 0,
            place: Place::Function(id),
            size: 0,
        }));
        id
    }

    /// Whether a loader may load the function as a program: it lies outside `.text` and `.text.*`.
    pub fn is_program(&self, id: FuncId) -> bool {
        !self.sections[self.functions[id].section].is_in_family(Section::TEXT)
    }

    /// The programs, in order.
    pub fn programs(&self) -> impl Iterator<Item = FuncId> {
        self.functions.iter().map(|(id, _)| id).filter(|&id| self.is_program(id))
    }

    /// The type that the function's section gives it.
    pub fn program_type(&self, id: FuncId) -> Option<ProgramType> {
        ProgramType::of_section(&self.sections[self.functions[id].section].name)
    }

    /// Whether the function is private to the object, so that nothing can replace it at link or run time.
    pub fn is_static(&self, id: FuncId) -> bool {
        self.functions[id]
            .symbol
            .is_none_or(|symbol| self.symbols[symbol].binding == Binding::Local)
    }

    /// `root` and every function that it leads to by calls and callbacks, in order of discovery.
    pub fn reachable_functions(&self, root: FuncId) -> Vec<FuncId> {
        let (mut found, mut seen) = (vec![root], std::collections::HashSet::from([root]));
        let mut next = 0;
        while let Some(&function) = found.get(next) {
            found.extend(
                self.functions[function].code.referenced_functions().filter(|&f| seen.insert(f)),
            );
            next += 1;
        }
        found
    }

    /// The function that a pointer in a data section points to, if it points to one.
    pub fn pointed_function(&self, target: DataTarget) -> Option<FuncId> {
        match target {
            DataTarget::Function(function) => Some(function),
            DataTarget::Slot { .. } => None,
            DataTarget::Symbol(symbol) => match self.symbols[symbol].place {
                Place::Function(function) => Some(function),
                _ => None,
            },
        }
    }

    /// The slots of all functions.
    pub fn slots(&self) -> usize {
        self.functions.values().map(|function| function.code.slots.len()).sum()
    }
}
