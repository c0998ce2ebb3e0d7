//! Makes the copies of a tracer that are attached side by side see the same events at the same times.
//!
//! ```text
//! if (!gate) return 0;      all copies share the gate, so they start and stop as one
//! clocks += STEP;           each copy has its own, which only its runs move
//! ```

use ebpf_ir::{
    Address, AtomicOp, Block, Builder, Contents, FuncId, Object, Op, Reg::*, Relation, Section,
    Size, Symbol, Terminator, Wide,
};

use super::world::{self, World};

pub(super) const SECTION: &str = ".data.gate";
/// Nanoseconds. That is long enough for tracers that look only at slow operations to see some.
const STEP: i32 = 3_000_017;

/// `object` with the gate in `programs`, unless one cannot be edited.
pub(super) fn gated(object: &Object, programs: &[FuncId], seed: u64) -> Option<Vec<u8>> {
    let mut object = object.clone();
    let world = world::add_stubs(&mut object);
    let section = object.section_named(world::SECTION)?;
    object.sections[section].contents =
        Contents::Data { bytes: World::new(seed).advance(), relocs: Vec::new() };
    let section = object.sections.push(Section::data(SECTION, vec![0; 8]));
    let gate = object.symbols.push(Symbol::of_section(section));
    let address = |symbol| Op::Wide { dst: R2, value: Wide::Symbol { symbol, addend: 0 } };
    for &id in programs {
        let mut cfg = object.functions[id].lift().ok()?;
        let line = cfg.insns().find_map(|insn| insn.line);
        let body = std::mem::take(&mut cfg.layout);
        let start = cfg.insert_block(None, Block::new(Vec::new(), Terminator::Exit));
        let mut code = Builder::at(&mut cfg, start);
        code.line = line;
        let open = code.label();
        code.ops([address(gate), Op::load(Size::B8, R2, Address::new(R2, 0))]);
        code.branch(R2, Relation::Ne, 0, open);
        code.ops([Op::mov(R0, 0)]);
        code.begin(open);
        let advance = |clock| Op::Atomic {
            op: AtomicOp::Add,
            size: Size::B8,
            at: Address::new(R2, 8 * clock),
            src: R3,
        };
        code.ops(
            [address(world), Op::mov(R3, STEP)].into_iter().chain((0..world::CLOCKS).map(advance)),
        );
        code.end(Terminator::Jump(body[0]));
        cfg.layout.extend(body);
        object.functions[id].code = cfg.lower().ok()?;
    }
    object.write().ok()
}

/// How often the programs of a copy have run, whose section of clocks now holds `contents`.
pub(super) fn runs(contents: &[u8], seed: u64) -> u64 {
    let clock = |bytes: &[u8]| bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
    clock(contents).wrapping_sub(clock(&World::new(seed).advance())) / STEP as u64
}
