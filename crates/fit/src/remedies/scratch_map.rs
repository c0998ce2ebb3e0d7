//! Moves a function's largest buffer from the stack into an array with an element for each CPU.
//!
//! This is the one remedy that is not exact: a run that interrupts or preempts another on the same CPU
//! shares the buffer with it. So it is tried only where the user has asked for it.

use ebpf_ir::btf::{self, Kind, Member, SectionVariable};
use ebpf_ir::helpers::MAP_LOOKUP_ELEM;
use ebpf_ir::{
    Address, AluOp, Binding, Block, Builder, Callee, Contents, FuncId, Op, Place, Reg, RegSet,
    Relation, Section, Size, Symbol, SymbolId, SymbolKind, Terminator, Wide, map_type,
};

use super::share_stack::pack;
use super::stack_objects::Objects;
use crate::attempt::{Attempt, Cost, Step};
use crate::case::Case;
use crate::edit::Edit;
use crate::truth::{Analysis, Point, Usage};

const MAPS: &str = ".maps";
/// A smaller object saves little more than the stack words that the lookup needs.
const LEAST_WORDS: usize = 8;

pub(super) fn propose(case: &Case) -> Vec<Attempt> {
    let mut functions = Vec::from_iter(
        case.trouble.deepest_chain.iter().map(|it| it.0).chain([case.trouble.site.function]),
    );
    functions.dedup();
    functions
        .into_iter()
        .filter(|_| case.settings.scratch_map)
        .filter_map(|id| move_buffer(case, id))
        .collect()
}

fn move_buffer(case: &Case, id: FuncId) -> Option<Attempt> {
    let truth = case.truth(id)?;
    let objects = Objects::new(truth, 1)?;
    let (object, words) = objects
        .words
        .iter()
        .enumerate()
        .max_by_key(|it| it.1.len())
        .filter(|it| it.1.len() >= LEAST_WORDS)?;
    let lowest = -8 - 8 * *words.last()? as i16;
    let is_lent = objects
        .frame
        .all()
        .any(|it| it.usage == Usage::Lent && words.contains(&(!it.bytes.0 as usize / 8)));
    (!is_lent).then_some(())?;
    let (mut attempt, bytes) = (case.attempt.clone(), 8 * (words.last()? - words[0] + 1));
    let name = attempt.fresh_name(&format!("{}_scratch", attempt.object.function_name(id)));
    let (map, start) =
        (add_map(&mut attempt, &name, bytes as u32)?, Point::start(truth.cfg.entry()));

    let mut edit = Edit::new(truth);
    let pointer = edit.word();
    for (&point, _) in objects.users.iter().filter(|it| *it.1 == Some(object)) {
        let mut op = truth.op(point)?;
        edit.replace(point, |writer| {
            let buffer = if let Op::Load { dst, .. } = op {
                dst
            } else {
                op.as_copy().map_or_else(|| writer.scratch(), |it| it.0)
            };
            writer.ops([Op::load(Size::B8, buffer, pointer)]);
            match op.address_mut() {
                Some(address) => *address = Address::new(buffer, address.frame_offset()? - lowest),
                None => writer.ops([Op::alu64(AluOp::Add, buffer, i32::from(-lowest))]),
            }
            op.visit_named_regs(|reg, _| *reg = if *reg == Reg::R10 { buffer } else { *reg });
            writer.ops((op.as_copy() != Some((buffer, buffer))).then_some(op));
            Some(())
        })?;
    }
    // The lookup comes before all else, when no callee-saved register is in use yet.
    let arguments = Vec::from_iter(
        (truth.live(start) & RegSet::ARGUMENTS)
            .iter()
            .filter(|&reg| truth.start(start.block).is_some_and(|it| it.reg(reg).is_some())),
    );
    let (dead_end, fifth) = (edit.dead_end(start)?, (arguments.len() > 4).then(|| edit.word()));
    let entry = edit.cfg.add_block(Block::new(Vec::new(), Terminator::Exit));
    edit.cfg.layout.insert(0, entry);
    let mut code = Builder::at(&mut edit.cfg, entry);
    code.line = truth.line(start);
    let saved = || arguments.iter().copied().zip(RegSet::CALLEE_SAVED.iter());
    code.ops(
        saved()
            .map(|(reg, home)| Op::mov(home, reg))
            .chain(fifth.map(|word| Op::store(Size::B8, word, Reg::R5))),
    );
    code.ops([
        Op::mov(Reg::R1, 0),
        Op::store(Size::B8, pointer, Reg::R1),
        Op::mov(Reg::R2, Reg::R10),
    ]);
    code.ops([
        Op::alu64(AluOp::Add, Reg::R2, i32::from(pointer.const_offset()?)),
        Op::Wide { dst: Reg::R1, value: Wide::Symbol { symbol: map, addend: 0 } },
    ]);
    code.ops([Op::call(Callee::Helper(MAP_LOOKUP_ELEM))]);
    code.branch(Reg::R0, Relation::Eq, 0, dead_end);
    code.ops([Op::store(Size::B8, pointer, Reg::R0)]);
    code.ops(
        saved()
            .map(|(reg, home)| Op::mov(reg, home))
            .chain(fifth.map(|word| Op::load(Size::B8, Reg::R5, word))),
    );
    code.end(Terminator::Jump(start.block));
    let what = format!(
        "a buffer of {bytes} bytes moves to the per-CPU map `{name}`, so the program must not nest or be preempted"
    );
    let added = edit.cfg.slots() - truth.cfg.slots();
    attempt.apply(edit, [Step::new(truth.line(start), what, Cost::Lookup(added))])?;

    let unpacked = attempt.clone();
    let analysis = Analysis::new(&unpacked.object, case.judge.program, &unpacked.private);
    pack(&analysis.truth(id)?, &mut attempt);
    attempt.steps.truncate(unpacked.steps.len());
    Some(attempt)
}

/// Defines a per-CPU array of one element, as `SEC(".maps")` does.
fn add_map(attempt: &mut Attempt, name: &str, value_size: u32) -> Option<SymbolId> {
    let fields = [
        ("type", map_type::BPF_MAP_TYPE_PERCPU_ARRAY as u32),
        ("max_entries", 1),
        ("key_size", 4),
        ("value_size", value_size),
    ];
    let (size, index, object) =
        (8 * fields.len() as u32, attempt.number_type(), &mut attempt.object);
    let section = object
        .section_named(MAPS)
        .unwrap_or_else(|| object.sections.push(Section::data(MAPS, Vec::new())));
    let Contents::Data { bytes, .. } = &mut object.sections[section].contents else { return None };
    let offset = bytes.len().next_multiple_of(8) as u32;
    bytes.resize((offset + size) as usize, 0);
    let btf = object.btf.get_or_insert_default();
    let member = |((field, length), position): ((&str, u32), u32)| {
        let array = btf.add_type("", Kind::Array { element: index, index, length });
        Member {
            name: btf.add_string(field),
            ty: btf.add_type("", Kind::Pointer(array)),
            offset: 64 * position,
        }
    };
    let members = fields.into_iter().zip(0..).map(member).collect();
    let ty = btf.add_type("", Kind::Struct { size, members });
    let variable = btf.add_type(name, Kind::Variable { ty, linkage: btf::GLOBAL });
    let known = btf
        .iter()
        .find(|it| matches!(it.1.kind, Kind::Section { .. }) && btf.name(it.0) == MAPS)
        .map(|it| it.0);
    let described = known
        .unwrap_or_else(|| btf.add_type(MAPS, Kind::Section { size: 0, variables: Vec::new() }));
    let Kind::Section { size: total, variables } = &mut btf[described].kind else { return None };
    // A section without a size has its offsets filled in by the loader.
    variables.push(SectionVariable {
        variable,
        offset: if *total == 0 { 0 } else { offset },
        size,
    });
    *total = if *total == 0 { 0 } else { offset + size };
    let place = Place::Section { section, offset: offset.into() };
    Some(object.symbols.push(Symbol {
        name: name.to_owned(),
        kind: SymbolKind::Object,
        binding: Binding::Global,
        visibility: 0,
        place,
        size: size.into(),
    }))
}
