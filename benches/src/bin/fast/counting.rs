//! Counts the helper calls that an object's programs make, which no CPU changes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ebpf_ir::helpers::Helper;
use ebpf_ir::{
    Address, AtomicOp, Binding, Callee, Insn, Object, Op, Place, Reg, Section, Size, Symbol,
    SymbolKind, Wide,
};
use ebpf_opt_verify::Loaded;

const SECTION: &str = ".data.calls";
/// More than there are.
const HELPERS: usize = 256;

/// How often each helper was called, by name.
pub type Calls = BTreeMap<&'static str, f64>;

/// The object, with a count after each call of a helper that returns.
pub fn instrumented(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut object = Object::read(bytes)?;
    let section = object.sections.push(Section::data(SECTION, vec![0; 8 * HELPERS]));
    let symbol = object.symbols.push(Symbol {
        name: "helper_calls".to_owned(),
        kind: SymbolKind::Object,
        binding: Binding::Global,
        visibility: 0,
        place: Place::Section { section, offset: 0 },
        size: 8 * HELPERS as u64,
    });
    let count = |helper: i32| {
        [
            Op::Wide { dst: Reg::R1, value: Wide::Symbol { symbol, addend: 0 } },
            Op::mov(Reg::R2, 1),
            Op::Atomic {
                op: AtomicOp::Add,
                size: Size::B8,
                at: Address::new(Reg::R1, 8 * helper as i16),
                src: Reg::R2,
            },
        ]
    };
    for (_, function) in object.functions.iter_mut() {
        let Ok(mut cfg) = function.lift() else { continue };
        cfg.for_each_block(|_, block| {
            let counted = |insn: Insn| {
                let count = match insn.op {
                    Op::Call { callee: Callee::Helper(helper), .. } if !insn.frozen => {
                        count(helper).to_vec()
                    }
                    _ => Vec::new(),
                };
                [insn].into_iter().chain(count.into_iter().map(move |op| Insn::new(op, insn.line)))
            };
            block.insns = block.insns.drain(..).flat_map(counted).collect();
        });
        function.code = cfg.lower()?;
    }
    Ok(object.write()?)
}

/// The calls that the instrumented object counts for each of the `events` that `run` makes.
pub fn calls_in(loaded: &Loaded, events: f64, run: impl FnOnce() -> Result<()>) -> Result<Calls> {
    let counts = loaded.map(SECTION)?;
    counts.update(&[0; 4], &[0; 8 * HELPERS])?;
    run()?;
    let counts = counts.lookup(&[0; 4])?.context("no counters")?;
    let counts = counts.as_chunks().0.iter().map(|&count| u64::from_ne_bytes(count)).zip(0..);
    let named = |(count, helper)| Some((Helper::get(helper)?.name, count as f64 / events));
    Ok(counts.filter(|it| it.0 > 0).filter_map(named).collect())
}
