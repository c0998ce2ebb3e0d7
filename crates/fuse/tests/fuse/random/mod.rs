//! Seeded random chains and tail-call graphs. The reference interpreter runs the members one by
//! one and the result in their place, and verifiers must accept the result if they accept the members.
//!
//! `EBPF_OPT_SEEDS=FIRST..END` tries other seeds.

mod rules;

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::{env, fs};

use ebpf_ir::text::assemble;
use ebpf_ir::{AluOp, Binding, Contents, Entity, FuncId, Object, Op, Reg, Section, Terminator};
use ebpf_opt::fuse::{Chain, Hook, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{Level, Options};
use ebpf_opt_fuse::panel::{self, COUNTS_MAP, COUNTS_PER_MEMBER, Panel};
use ebpf_opt_oracle::generate::Recipe;
use ebpf_opt_oracle::image::Image;
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::machine::{Machine, Outcome};
use ebpf_opt_verify::{self as verify, testing};
use fastrand::Rng;

use self::rules::{SLOTS, Style};
use crate::support::{describe_functions, edited, generated};

pub const FOLDER_VARIABLE: &str = "EBPF_OPT_SAMPLES";
const SHARED: [&str; 8] = [".data", ".bss", ".rodata", "array", "hash", "pairs", "ring", "jumps"];
const OUTPUT: &str = "output.o";
const PRIVILEGED_OUTPUT: &str = "privileged.o";
const PACKETS: usize = 40;

fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = env::var("EBPF_OPT_SEEDS") else { return 0..count };
    let (first, end) = text.split_once("..").expect("FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// One program, with the maps that all have.
struct Part {
    name: String,
    bytes: Vec<u8>,
}

impl Part {
    /// A rule in this style, or now and then an XDP program of any shape.
    fn new(rng: &mut Rng, style: &Style, position: usize, wild_percent: u8) -> Part {
        let is_wild = style.section == "xdp" && rng.u8(..100) < wild_percent;
        let mut recipe = Recipe::numbered(rng.u64(..));
        recipe.steps.truncate(if is_wild { 15 } else { 0 });
        let (mut object, program) = (generated(&recipe, SLOTS), FuncId::new(0));
        let (name, symbol) = (format!("part{position}"), object.functions[program].symbol.unwrap());
        object.symbols[symbol].name = name.clone();
        let section = object.functions[program].section;
        object.sections[section].name = style.section.to_owned();
        if is_wild {
            narrow_verdicts(&mut object, program);
        } else {
            let text = style.rule(rng, position);
            object.functions[program].code = assemble(&text).expect(&text);
            if rng.u8(..12) == 0 {
                move_to_subprogram(&mut object, program);
            }
        }
        Part { name, bytes: object.write().unwrap() }
    }
}

/// Makes every verdict `XDP_PASS` or `XDP_TX`, so that the chain often goes on.
fn narrow_verdicts(object: &mut Object, program: FuncId) {
    let mut cfg = object.functions[program].lift().unwrap();
    cfg.for_each_block(|_, block| {
        if block.terminator == Terminator::Exit {
            let ops = [Op::alu64(AluOp::And, Reg::R0, 1), Op::alu64(AluOp::Or, Reg::R0, 2)];
            block.insns.extend(ops.map(ebpf_ir::Insn::from));
        }
    });
    object.functions[program].code = cfg.lower().unwrap();
}

/// The caller notes the verdict, which shows that a tail call from the subprogram came back.
fn move_to_subprogram(object: &mut Object, program: FuncId) {
    let code = std::mem::take(&mut object.functions[program].code);
    let text = object.section_named(Section::TEXT).unwrap();
    let callee = object.add_function("body", Binding::Local, text, code).index();
    let caller = format!(
        "call fn{callee}\nr1 = sym1 ll\nr2 = *(u64 *)(r1 + 488)\nr2 += r0\n*(u64 *)(r1 + 488) = r2\nexit"
    );
    object.functions[program].code = assemble(&caller).unwrap();
    describe_functions(object);
}

/// Parts, and what was made of them.
struct Sample {
    seed: u64,
    parts: Vec<Part>,
    /// The parts that `jumps` holds, by index.
    slots: Vec<(u32, usize)>,
    output: Vec<u8>,
    /// Whether a cycle of tail calls became a loop.
    loops: bool,
    /// Whether it was made for a loader with `CAP_PERFMON`.
    is_privileged: bool,
}

impl Sample {
    /// The programs of `objects`, then the parts that they lack, with `jumps` filled.
    fn image(&self, first: &[u8]) -> Image {
        let mut image = link(&Object::read(first).unwrap()).unwrap();
        // Code names maps by their position, in which sections come first.
        let has_panel = image
            .maps
            .iter()
            .any(|map| [panel::SECTION, panel::READ_ONLY_SECTION].contains(&&*map.name));
        let linked = |bytes| {
            let mut object = Object::read(bytes).unwrap();
            if has_panel {
                object.sections.push(Section::data(panel::SECTION, vec![0; 8]));
            }
            link(&object).unwrap()
        };
        for part in &self.parts {
            if image.programs.iter().all(|program| program.name != part.name) {
                image.programs.extend(linked(&part.bytes).programs);
            }
        }
        let entry = |&(index, part): &(u32, usize)| {
            let at = image.programs.iter().position(|p| p.name == self.parts[part].name).unwrap();
            (index.to_le_bytes().to_vec(), (at as u32).to_le_bytes().to_vec())
        };
        let initial = self.slots.iter().map(entry).collect();
        image.maps.iter_mut().find(|map| map.name == "jumps").unwrap().initial = initial;
        image
    }

    /// Runs `program` of the output, and `reference` on the parts, on the same packets. Returns the
    /// output's counters, if it has any.
    fn compare(
        &self,
        program: &str,
        mut reference: impl FnMut(&mut Machine, &[u8]) -> Outcome,
    ) -> Option<Vec<u8>> {
        let (before, after) = (self.image(&self.parts[0].bytes), self.image(&self.output));
        let (mut before, mut after) = (Machine::new(&before), Machine::new(&after));
        // Shared variables stay where the first part has them, and the others' room is unused.
        let contents = |machine: &Machine| {
            let mut maps = machine.maps();
            maps.retain(|name, _| {
                !["jumps", COUNTS_MAP, panel::SECTION, panel::READ_ONLY_SECTION].contains(&&**name)
            });
            for value in maps.values_mut().flat_map(|map| map.values_mut()) {
                value.truncate(value.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1));
            }
            maps
        };
        let mut rng = Rng::with_seed(self.seed);
        for packet in (0..PACKETS).map(|_| rules::packet(&mut rng)) {
            let expected = Ok(reference(&mut before, &packet));
            let found = after.run(program, &packet);
            if found != expected || contents(&after) != contents(&before) {
                let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(self.seed.to_string());
                self.save(&folder);
                let place = format!("{program} in {}, on {packet:?}", folder.display());
                assert_eq!(found, expected, "{place}");
                assert_eq!(contents(&after), contents(&before), "{place}");
            }
        }
        after.maps().remove(COUNTS_MAP).map(|map| map.into_values().flatten().collect())
    }

    fn save(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        fs::write(
            folder.join(if self.is_privileged { PRIVILEGED_OUTPUT } else { OUTPUT }),
            &self.output,
        )
        .unwrap();
        for part in &self.parts {
            fs::write(folder.join(format!("{}.o", part.name)), &part.bytes).unwrap();
        }
    }
}

fn options(rng: &mut Rng) -> Options {
    Options::new().level([Level::Speed, Level::Speed, Level::Size, Level::Off][rng.usize(..4)])
}

fn slots<'a>(parts: &'a [Part], slots: &[(u32, usize)]) -> Vec<Slot<'a>> {
    let slot = |&(index, part): &(u32, usize)| {
        let Part { name, bytes } = &parts[part];
        Slot::new("jumps", index, name).from_file(name, bytes)
    };
    slots.iter().map(slot).collect()
}

fn has_counters(seed: u64) -> bool {
    seed % 5 < 2
}

/// The position that is switched off, where a chain has switches. A short chain has no such member.
fn switched_off(seed: u64, members: usize) -> Option<usize> {
    (1..3).contains(&(seed % 5)).then_some(seed as usize % 4 + usize::from(members == 1))
}

fn switch_off(object: &mut Object, member: usize) {
    let section = object.section_named(panel::SECTION).unwrap();
    let Contents::Data { bytes, .. } = &mut object.sections[section].contents else { panic!() };
    bytes.get_mut(Panel::switch(member)).into_iter().for_each(|switch| *switch = 1);
}

/// A chain, its hook, and for each member a verdict that `--continue-on` adds.
fn chain(seed: u64) -> (Sample, Hook, Vec<Option<i32>>) {
    let rng = &mut Rng::with_seed(seed);
    let (hook, section, verdicts): (_, _, &[i32]) = match rng.u8(..8) {
        0 => (Hook::Tc, "tc", &[3, -1, 0, 2, 99]),
        1 => (Hook::Tcx, "tc", &[-1, -1, 0, 2, 3]),
        2 | 3 => (Hook::Cgroup, "cgroup_skb/egress", &[1, 1, 0, 2, 3]),
        _ => (Hook::Xdp, "xdp", &[2, 2, 2, 1, 3, 31]),
    };
    let mut style = Style::new(rng, section, verdicts);
    let count = if rng.u8(..8) == 0 { rng.usize(9..20) } else { rng.usize(1..6) };
    let wild_percent = [0, 0, 30, 100][rng.usize(..4)];
    // A target makes no tail call of its own, so no run comes near the budget that members share.
    let has_target = rng.u8(..4) == 0;
    let target = has_target.then(|| Part::new(rng, &style, count, 0));
    let mut part = |position| {
        style.tail_calls = has_target && rng.bool();
        Part::new(rng, &style, position, wild_percent)
    };
    let parts = Vec::from_iter((0..count).map(&mut part).chain(target));
    let filled =
        Vec::from_iter((0..SLOTS).filter(|_| has_target && rng.bool()).map(|at| (at, count)));
    let extra = |_| (hook != Hook::Cgroup && rng.bool()).then(|| verdicts[rng.usize(2..5)]);
    let extras = Vec::from_iter((0..count).map(extra));

    let members = parts[..count].iter().map(|part| Member::new(&part.name, &part.bytes));
    let mut chain = SHARED
        .into_iter()
        .fold(Chain::new(members).hook(hook).share_tail_calls(true), Chain::share);
    for (part, extra) in parts.iter().zip(&extras) {
        let verdicts = |extra: i32| [verdicts[0], extra].map(|verdict| verdict.to_string());
        chain = extra.iter().fold(chain, |chain, &v| chain.continue_on(&part.name, verdicts(v)));
    }
    if rng.bool() {
        chain = slots(&parts, &filled).into_iter().fold(chain.inline_tail_calls(true), Chain::slot);
        chain = if rng.bool() { chain.closed("jumps") } else { chain };
    }
    let chain = chain.counters(has_counters(seed)).switches(switched_off(seed, count).is_some());
    let mut output =
        chain.fuse(&options(rng)).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    if let Some(member) = switched_off(seed, count) {
        output.bytes = edited(&output.bytes, |object| switch_off(object, member));
    }
    (
        Sample {
            seed,
            slots: filled,
            output: output.bytes,
            parts,
            loops: false,
            is_privileged: false,
        },
        hook,
        extras,
    )
}

/// Programs that call each other at random.
fn graph(seed: u64) -> Sample {
    let rng = &mut Rng::with_seed(seed);
    let mut style = Style::new(rng, "xdp", &[2, 1, 3]);
    let wild_percent = [0, 0, 30, 100][rng.usize(..4)];
    let count = rng.usize(1..7);
    let part = |position| {
        style.tail_calls = position == 0 || rng.u8(..4) > 0;
        Part::new(rng, &style, position, wild_percent)
    };
    let parts = Vec::from_iter((0..count).map(part));
    let mut filled = Vec::new();
    for index in 0..SLOTS {
        filled.extend((rng.u8(..4) > 0).then(|| (index, rng.usize(..count))));
    }
    let inliner =
        SHARED.into_iter().fold(Inliner::new(&parts[0].name, &parts[0].bytes), Inliner::share);
    let inliner = slots(&parts, &filled).into_iter().fold(inliner, Inliner::slot);
    let inliner = if rng.bool() { inliner.closed("jumps") } else { inliner };
    let is_privileged = rng.bool();
    let options = options(rng).privileged(is_privileged);
    let output = inliner.inline(&options).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    let loops = output.report.warnings.iter().any(|warning| warning.contains("CAP_PERFMON"));
    Sample { seed, slots: filled, output: output.bytes, parts, loops, is_privileged }
}

#[test]
fn a_fused_chain_does_what_its_members_do() {
    let (mut runs, mut complete_runs) = (0, 0);
    for (sample, hook, extras) in seeds(250).map(chain) {
        let mut counts = vec![0u64; extras.len() * COUNTS_PER_MEMBER];
        let counted = sample.compare("fused", |machine, packet| {
            let result = match hook {
                Hook::Cgroup => 1,
                Hook::Xdp => 2,
                _ => u32::MAX.into(),
            };
            let mut all =
                Outcome { result, packet: packet.to_vec(), context: vec![], events: vec![] };
            runs += 1;
            for (position, (part, &extra)) in sample.parts.iter().zip(&extras).enumerate() {
                let is_last = position + 1 == extras.len();
                complete_runs += usize::from(is_last);
                if switched_off(sample.seed, extras.len()) == Some(position) {
                    continue;
                }
                let own = machine.run(&part.name, &all.packet).unwrap();
                let verdict = own.result as i32;
                let count = if (-1..=8).contains(&verdict) { verdict + 1 } else { 10 };
                counts[position * COUNTS_PER_MEMBER + count as usize] += 1;
                // The result if the chain goes on. The kernel judges the last verdict itself.
                let onward = match hook {
                    Hook::Cgroup => {
                        Some(all.result & own.result & 1 | (all.result | own.result) & 2)
                    }
                    Hook::Xdp => {
                        ([2, 31].contains(&verdict) || extra == Some(verdict)).then_some(2)
                    }
                    Hook::Tcx => {
                        (verdict == -1 || extra == Some(verdict)).then_some(u32::MAX.into())
                    }
                    _ if is_last
                        && !has_counters(sample.seed)
                        && extra.is_none_or(|extra| extra == 99) =>
                    {
                        None
                    }
                    _ => (![0, 2].contains(&verdict) || extra == Some(verdict))
                        .then_some(u32::MAX.into()),
                };
                let events = [all.events, own.events].concat();
                all = Outcome { result: onward.unwrap_or(own.result), events, ..own };
                if onward.is_none() {
                    break;
                }
            }
            all
        });
        let expected = Vec::from_iter(counts.iter().flat_map(|count| count.to_le_bytes()));
        assert_eq!(counted, has_counters(sample.seed).then_some(expected), "seed {}", sample.seed);
    }
    assert!(
        complete_runs * 2 > runs,
        "only {complete_runs} of {runs} runs reached the last member"
    );
}

#[test]
fn inlined_programs_do_what_tail_calls_do() {
    let mut cycles = 0;
    for sample in seeds(150).map(graph) {
        cycles += usize::from(sample.loops);
        for entry in sample.slots.iter().map(|slot| slot.1).chain([0]) {
            let name = &sample.parts[entry].name;
            sample.compare(name, |machine, packet| machine.run(name, packet).unwrap());
        }
    }
    assert!(cycles > 0, "no graph had a cycle");
}

/// Writes samples for [`stock_verifiers_accept_the_results`], as making them in a guest is slow.
pub fn save_samples(folder: &Path) {
    for seed in seeds(10) {
        chain(seed).0.save(&folder.join(format!("chain-{seed}")));
        graph(seed).save(&folder.join(format!("graph-{seed}")));
    }
}

#[test]
#[ignore = "needs a guest"]
fn stock_verifiers_accept_the_results() {
    let Some(folder) = env::var_os(FOLDER_VARIABLE).filter(|_| testing::in_guest()) else { return };
    let (mut offered, mut accepted, mut failures) = (0, [0, 0], Vec::new());
    for sample in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        // A guest that stays silent is taken to have hung.
        io::stderr().write_all(b".\n").unwrap();
        offered += 1;
        let is_privileged = sample.join(PRIVILEGED_OUTPUT).exists();
        let output = sample.join(if is_privileged { PRIVILEGED_OUTPUT } else { OUTPUT });
        for low in [false, true].into_iter().filter(|&low| !(low && is_privileged)) {
            let failure = |path: &Path| {
                let options = verify::Options::new().low_capabilities(low);
                let report = verify::verify(&fs::read(path).unwrap(), &options).unwrap();
                report.programs.iter().find_map(|program| program.verdict.failure().cloned())
            };
            let Some(rejection) = failure(&output) else {
                accepted[usize::from(low)] += 1;
                continue;
            };
            let mut parts = fs::read_dir(&sample).unwrap().map(|entry| entry.unwrap().path());
            if parts.all(|part| part == output || failure(&part).is_none()) {
                let (name, log) = (sample.display(), &rejection.log);
                failures.push(format!("{name}, low capabilities {low}: {rejection}\n{log}"));
            }
        }
    }
    assert!(
        failures.is_empty(),
        "{accepted:?} of {offered} accepted, but:\n{}",
        failures.join("\n")
    );
    assert!(
        accepted[0] * 2 > offered && accepted[1] > 0,
        "only {accepted:?} of {offered} were judged"
    );
}
