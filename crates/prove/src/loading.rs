//! What a loader makes of an object's sections and symbols.

use ebpf_ir::{Endian, FuncId, MapDefinition, Object, Place, ProgramType, SectionId, SymbolId};

use crate::function::Context;
use crate::isa::Order;

/// The byte order of an object.
pub fn order(object: &Object) -> Order {
    if object.endian == Endian::Big { Order::Big } else { Order::Little }
}

/// What a function's section says of its context.
pub fn context(object: &Object, function: FuncId) -> Context {
    match object.program_type(function) {
        Some(ProgramType::Xdp) => Context::Xdp,
        Some(program_type) if program_type.has_skb_context() => Context::Skb,
        _ => Context::Memory,
    }
}

/// What a wide load's symbol stands for.
#[allow(missing_docs)]
pub enum Referent {
    /// An index into the object's maps.
    Map(usize),
    Data(SectionId, u32),
    Extern,
}

/// What the symbol `id` and an addend stand for, among an object's `maps`.
pub fn referent(object: &Object, maps: &[MapDefinition], id: SymbolId, addend: i32) -> Referent {
    let Place::Section { section, offset } = object.symbols[id].place else {
        return Referent::Extern;
    };
    let offset = offset.wrapping_add_signed(addend.into());
    let is_here = |map: &MapDefinition| {
        object.symbols[map.symbol].place == Place::Section { section, offset }
    };
    maps.iter().position(is_here).map_or(Referent::Data(section, offset as u32), Referent::Map)
}
