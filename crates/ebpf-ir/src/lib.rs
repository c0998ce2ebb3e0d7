//! The object model, control-flow graph and analyses behind `ebpf-opt`.
//!
//! ```text
//! bytes -> Object::read -> Function::lift -> Cfg -> Cfg::lower -> Object::write -> bytes
//! ```
//!
//! An [`Object`] holds each function as [`Code`]: a list of slots, each with its relocation and source
//! line. That form takes any instruction, so what is not understood is carried through. A function that
//! is understood can be lifted to a [`Cfg`], analysed, edited, and lowered again.
//!
//! This crate is internal to `ebpf-opt`, whose library is the stable interface.

mod advice;
pub mod analysis;
pub mod btf;
mod cfg;
mod condition;
pub mod context;
pub mod dataflow;
mod effects;
mod elf;
mod encoding;
mod endian;
mod entity;
mod error;
pub mod features;
pub mod helpers;
pub mod hooks;
pub mod index;
mod insn;
mod kernel_tests;
pub mod kfuncs;
pub mod limits;
mod object;
mod program_type;
pub mod quirks;
mod reg;
pub mod resources;
pub mod series;
pub mod setting;
mod slot;
mod step;
mod target;
pub mod text;
mod version;

pub use advice::{Remedy, Warning, WarningKind};
pub use cfg::{Block, Builder, Cfg, Dominators, Loop, Opaque, Order, Seams, Terminator, Violation};
pub use condition::{Condition, Relation};
pub use effects::Role;
pub use elf::ForeignFormat;
pub use encoding::Control;
pub use endian::Endian;
pub use entity::{
    BlockId, CoreId, Entity, FuncId, LineId, MapId, SectionId, SymbolId, Table, TypeId,
};
pub use error::{Error, Result};
pub use insn::{
    Address, AluOp, AtomicOp, Callee, CoreValue, Insn, Offset, Op, Operand, Size, SwapOrder, Wide,
    Width,
};
pub use kernel_tests::KernelTest;
pub use program_type::ProgramType;
pub use reg::{Reg, RegSet};
pub use slot::{Code, RawInsn, Reloc, Slot};
pub use step::Step;
pub use target::Target;
pub use version::{KernelVersion, ParseKernelVersionError};

pub use crate::object::{
    Binding, Contents, CoreReloc, DataReloc, DataTarget, Function, Header, Line, MapDefinition,
    MapStyle, Object, Place, Section, Symbol, SymbolKind, map_type,
};
