//! Adds counts by instruction up to functions, loops and lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use ebpf_ir::{FuncId, Object, text};
use ebpf_opt_walk::{self as walk, Count, Holder, Site};

use super::loops::Loops;
use super::report::{
    Frame, FunctionWork, InstructionWork, LineWork, LoopWork, Nest, ProgramProfile, Split,
};
use crate::estimate::{Location, Source, source_lines};

/// Loops that lie deeper than this within one function are not told apart from each other.
const MAX_NESTING: usize = 16;

/// What is known of one function's slots.
struct Body {
    lines: Vec<Option<ebpf_ir::Line>>,
    loops: Loops,
    processed: Vec<u64>,
    with_callees: u64,
}

/// A profile that has only its lists of work.
pub(super) fn work(object: &Object, program: FuncId, counts: &[Count]) -> ProgramProfile {
    let functions = object.linked_functions(program);
    let body = |&id: &FuncId| {
        let code = &object.functions[id].code;
        // A walk may run one slot past the end.
        let processed = vec![0; code.slots.len() + 1];
        let lines = source_lines(object, id).collect();
        (id, Body { lines, loops: Loops::of(code), processed, with_callees: 0 })
    };
    let mut bodies: HashMap<_, _> = functions.iter().map(body).collect();
    let (mut profile, mut loops) = (ProgramProfile::default(), BTreeMap::<Site, u64>::new());
    for Count { calls, site, processed } in counts {
        let mut nests = Vec::new();
        for &Site { function, slot } in calls.iter().chain([site]) {
            let Some(body) = bodies.get_mut(&function) else { continue };
            body.with_callees += processed;
            nests.push(Nest::Function(object.function_name(function).into_owned()));
            let headers = Vec::from_iter(body.loops.around(slot).take(MAX_NESTING));
            for &header in headers.iter().rev() {
                *loops.entry(Site { function, slot: header }).or_default() += processed;
                let place = body.source(object, header).map(|source| source.place());
                let place = place.unwrap_or_else(|| format!("instruction {header}"));
                nests.push(Nest::Loop(format!("loop at {place}")));
            }
        }
        let Some(body) = bodies.get_mut(&site.function) else { continue };
        body.processed[site.slot] += processed;
        nests.extend(body.source(object, site.slot).map(|source| Nest::Line(source.to_string())));
        *profile.nests.entry(nests).or_default() += processed;
    }

    let mut lines = BTreeMap::new();
    for id in functions {
        let (name, body) = (object.function_name(id).into_owned(), &bodies[&id]);
        for (instruction, text) in text::instructions(object, id) {
            let processed = body.processed[instruction];
            if let Some(Source { file, line, text }) = body.source(object, instruction) {
                lines.entry((file, line)).or_insert((text, 0)).1 += processed;
            }
            let function = name.clone();
            profile.instructions.push(InstructionWork { function, instruction, text, processed });
        }
        profile.functions.push(FunctionWork {
            name,
            slots: body.lines.len(),
            processed: body.processed.iter().sum(),
            with_callees: body.with_callees,
        });
    }
    let line = |((file, line), (text, processed))| LineWork { file, line, text, processed };
    profile.lines = lines.into_iter().map(line).collect();
    profile.loops = Vec::from_iter(loops.into_iter().map(|(header, processed)| LoopWork {
        at: Location::of(object, header),
        rounds: bodies[&header.function].processed[header.slot],
        processed,
    }));
    profile.functions.sort_by_key(|function| Reverse(function.processed));
    profile.loops.sort_by_key(|work| Reverse(work.processed));
    profile.lines.sort_by_key(|line| Reverse(line.processed));
    profile
}

impl Body {
    fn source(&self, object: &Object, slot: usize) -> Option<Source> {
        Source::of(object, (*self.lines.get(slot)?)?)
    }
}

pub(super) fn split(object: &Object, split: &walk::Split) -> Split {
    Split {
        at: Location::of(object, split.site),
        differs_in: match split.holder {
            Holder::Reg(reg) => format!("r{}", reg.index()),
            Holder::StackWord(word) => format!("fp-{}", 8 * (u32::from(word) + 1)),
        },
        set_at: split.set_at.map(|site| Location::of(object, site)),
        paths: split.paths,
    }
}

pub(super) fn frames(object: &Object, chain: &[(FuncId, u32)]) -> Vec<Frame> {
    let frame = |&(id, bytes)| Frame { function: object.function_name(id).into_owned(), bytes };
    chain.iter().map(frame).collect()
}
