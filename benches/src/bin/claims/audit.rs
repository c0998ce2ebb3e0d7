//! Compares the analysis with a log.
//!
//! The analysis claims what holds on every path, so whatever the log prints on any path must lie within
//! the claim. Only what is printed is compared, at the place where it is printed: the verifier also
//! changes linked registers in silence, and drops dead ones. It prints each register that it reads.

use std::collections::{HashMap, HashSet};

use ebpf_ir::analysis::{Bounds, Environment, FRAME_BYTES, Flow, Globals, Kind, State, Value};
use ebpf_ir::{
    Address, Cfg, Entity, FuncId, KernelVersion, Object, Op, Order, Reg, RegSet, Relation, Size,
    Target, Width,
};
use ebpf_opt_verify::trace::{Event, Log};

use crate::shown::{self, Holder, Number, Shown};

/// How many claims have been compared.
#[derive(Default)]
pub struct Compared {
    pub bounds: u64,
    pub links: u64,
    pub spills: u64,
    pub kinds: u64,
}

pub struct Audit<'a> {
    object: &'a Object,
    globals: Globals,
    target: Target,
    /// The state before each slot, and the registers that may still be read there.
    states: HashMap<FuncId, HashMap<usize, (State, RegSet)>>,
    compared: &'a mut Compared,
    reported: HashSet<(FuncId, usize, Holder)>,
    /// Each claim that a log did not bear out, once, in the order in which they were met.
    pub findings: Vec<String>,
}

impl<'a> Audit<'a> {
    pub fn new(object: &'a Object, kernel: KernelVersion, compared: &'a mut Compared) -> Audit<'a> {
        Audit {
            object,
            globals: Globals::new(object),
            // What is made for an old kernel must load on this one too.
            target: Target {
                kernel: kernel.min(Target::default().kernel),
                privileged: true,
                ..Target::default()
            },
            states: HashMap::new(),
            compared,
            reported: HashSet::new(),
            findings: Vec::new(),
        }
    }

    pub fn read(&mut self, program: FuncId, log: &Log) {
        let mut sites = Vec::new();
        for id in self.object.linked_functions(program) {
            sites.extend((0..self.object.functions[id].code.slots.len()).map(|slot| (id, slot)));
            if !self.states.contains_key(&id) {
                self.states.insert(id, self.analyse(id));
            }
        }
        let mut printed = Vec::new();
        for event in log.events() {
            match event {
                Event::State(state) => printed.push(state),
                Event::Resumed { .. } | Event::Root => printed.clear(),
                Event::Instruction { index, .. } | Event::Pruned { index } => {
                    for state in printed.drain(..) {
                        sites
                            .get(index as usize)
                            .into_iter()
                            .for_each(|&site| self.compare(site, state));
                    }
                }
            }
        }
    }

    fn analyse(&self, id: FuncId) -> HashMap<usize, (State, RegSet)> {
        let function = &self.object.functions[id];
        let (Ok(cfg), Ok(starts)) = (function.lift(), Cfg::first_slots(&function.code)) else {
            return HashMap::new();
        };
        let environment = Environment::new(self.object, &self.globals, id, self.target);
        let live = live_registers(&cfg, &starts, function.code.slots.len());
        let (mut states, mut next) = (HashMap::new(), starts.clone());
        Flow::walk(&cfg, &Order::new(&cfg), &environment, |block, op, state| {
            let slot = &mut next[block.index()];
            // A block that runs into the next has no slot for its terminator.
            if starts.get(block.index() + 1) != Some(slot) {
                states.insert(*slot, (state.clone(), live[*slot]));
            }
            *slot += op.map_or(0, Op::slots);
        });
        states
    }

    fn compare(&mut self, (function, slot): (FuncId, usize), printed: &str) {
        let Some((state, live)) = self.states[&function].get(&slot) else { return };
        let environment = Environment::new(self.object, &self.globals, function, self.target);
        let mut numbers = [None; Reg::COUNT];
        for (holder, text) in shown::holders(printed) {
            let shown = Shown::parse(holder, text);
            let (name, value) = match holder {
                Holder::Reg(reg) => ("", Some(state[reg])),
                // No program that loads fills a register from these.
                Holder::Stack(_) if text.starts_with("dynptr_") || text.starts_with("iter_") => {
                    continue;
                }
                Holder::Stack(offset) => {
                    let fill = Op::load(Size::B8, Reg::R0, Address::new(Reg::R10, offset));
                    ("a spill of ", state.result(&fill, &environment))
                }
            };
            let Some(value) = value else { continue };
            let is_bounded = value.bounds() != Bounds::ANY;
            match holder {
                Holder::Stack(_) if is_bounded || value.is_pointer() => self.compared.spills += 1,
                Holder::Reg(_) if is_bounded => self.compared.bounds += 1,
                _ => self.compared.kinds += u64::from(value.is_scalar() || value.is_pointer()),
            }
            let mut unshown = unshown(&value, shown).map(|claim| format!("{name}{claim}"));
            if let (Holder::Reg(reg), Shown::Number(number)) = (holder, shown) {
                numbers[reg.index()] = Some(number);
                for other in (state.copies(reg) & *live).iter().filter(|_| live.contains(reg)) {
                    let Some(theirs) = numbers[other.index()] else { continue };
                    self.compared.links += 1;
                    if !are_linked(number, theirs) {
                        unshown = unshown.or(Some(format!("a link to r{}", other.index())));
                    }
                }
            }
            if let Some(claim) = unshown
                && self.reported.insert((function, slot, holder))
            {
                let function = self.object.function_name(function);
                self.findings.push(format!(
                    "before {function}+{slot}, the analysis claims {claim} for {holder:?}; the log has {printed}"
                ));
            }
        }
    }
}

/// By slot. New verifiers give no link to a register that is not read again.
fn live_registers(cfg: &Cfg, starts: &[usize], slots: usize) -> Vec<RegSet> {
    let (mut live, mut has_grown) = (vec![RegSet::EMPTY; slots + 1], true);
    while std::mem::take(&mut has_grown) {
        for &id in cfg.layout.iter().rev() {
            let (block, start) = (&cfg[id], starts[id.index()]);
            let before = live[start];
            let mut slot = start + block.insns.iter().map(|insn| insn.op.slots()).sum::<usize>();
            let successors = block.terminator.successors().map(|next| live[starts[next.index()]]);
            live[slot] = successors.fold(block.terminator.uses(), |all, regs| all | regs);
            for insn in block.insns.iter().rev() {
                let after = live[slot];
                slot -= insn.op.slots();
                live[slot] = (after - insn.op.defs()) | insn.op.uses();
            }
            has_grown |= live[start] != before;
        }
    }
    live
}

/// What is claimed of `value` and does not follow from the log.
fn unshown(value: &Value, shown: Shown<'_>) -> Option<String> {
    let is = |wanted: &str| matches!(shown, Shown::Pointer { kind, .. } if kind == wanted);
    let holds = match (value.kind, shown) {
        (_, Shown::Number(number)) if value.is_scalar() => {
            let bounds = value.bounds();
            return (!lies_within(number, bounds)).then(|| format!("{bounds:x?}"));
        }
        (_, Shown::Pointer { .. }) if value.is_scalar() => false,
        (Kind::Frame, Shown::Pointer { frame_offset: Some(offset), .. }) => {
            let offset = (offset + i64::from(FRAME_BYTES)) as u64;
            (value.offset().min()..=value.offset().max()).contains(&offset)
        }
        (Kind::Frame, _) => is("fp"),
        (Kind::Context, _) => is("ctx"),
        (Kind::Data(_), _) => is("map_value"),
        _ => true,
    };
    (!holds).then(|| format!("the kind {:?} at {:x?}", value.kind, value.offset()))
}

fn lies_within(number: Number<'_>, bounds: Bounds) -> bool {
    let has_other_ones =
        bounds.compare(Relation::Overlaps, Width::W64, Bounds::constant(!number.ones));
    bounds.min() <= number.min
        && number.max <= bounds.max()
        && (number.ones | number.unknown) & !bounds.possible_ones() == 0
        && has_other_ones != Some(true)
}

/// Equal constants need no link.
fn are_linked(one: Number<'_>, other: Number<'_>) -> bool {
    one == other && (one.id.is_some() || one.unknown == 0)
}

#[cfg(test)]
mod tests {
    use ebpf_ir::{Binding, Section, text};
    use ebpf_opt_verify::{Options, kernel_release, read_logs, testing};

    use super::*;

    fn object(code: &str) -> Object {
        let mut object = Object::default();
        let section = object.sections.push(Section::code("xdp"));
        let code = text::assemble(&format!("call 7;{code};r0 = 0;exit").replace(';', "\n"));
        object.add_function("program", Binding::Global, section, code.unwrap());
        object
    }

    /// Holds the analysis of one program to the log of another.
    fn findings(analysed: &str, loaded: &str) -> Vec<String> {
        let (analysed, mut compared) = (object(analysed), Compared::default());
        let mut audit = Audit::new(&analysed, kernel_release().parse().unwrap(), &mut compared);
        let program = analysed.programs().next().unwrap();
        let bytes = object(loaded).write().unwrap();
        read_logs(&bytes, &Options::new(), 1 << 20, |_, log| audit.read(program, log)).unwrap();
        audit.findings
    }

    #[test]
    #[ignore = "the newest kernels do not print every link"]
    fn in_guest_each_kind_of_false_claim_is_found() {
        for (code, claimed, real, finding) in [
            ("r0 &= @", "7", "15", "program+2, the analysis claims Bounds"),
            ("r0 &= 15; r0 |= @", "1", "2", "program+3, the analysis claims Bounds"),
            ("if r0 > @ goto out; r1 = 0; out:", "7", "8", "program+2, the analysis claims Bounds"),
            (
                "if r0 < @ goto on; exit; on:; r1 = 0",
                "7",
                "8",
                "program+3, the analysis claims Bounds",
            ),
            (
                "r6 = r0; call 7; r1 = @; if r1 > r0 goto out; r1 += r0; out:",
                "r0",
                "r6",
                "a link to r0",
            ),
            ("r1 = 5; r2 = 6; *(u64 *)(r10 - 8) = @", "r1", "r2", "a spill of Bounds"),
        ] {
            let [claimed, real] = [claimed, real].map(|filling| code.replace('@', filling));
            assert_eq!(findings(&claimed, &claimed), [""; 0]);
            let found = findings(&claimed, &real);
            assert!(found.iter().any(|it| it.contains(finding)), "{code}: {found:?}");
        }
    }

    #[test]
    fn stock_kernels() {
        testing::on_stock_kernels(&["in_guest"], |command| command);
    }
}
