//! The judges of `-O fast`: their models against the kernel, and wrong replacements that they must see.

use ebpf_ir::{Endian, Entity, FuncId, Object, text::assemble};
use ebpf_opt::{KernelVersion, Level, Options, Output, Report};
use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::campaign::{Symptom, interpret};
use ebpf_opt_oracle::generate::{Input, PROGRAM, Recipe, inputs, maps_with_page, object};
use ebpf_opt_oracle::image::{Context, Image, Program};
use ebpf_opt_oracle::isa::Operand::Imm;
use ebpf_opt_oracle::isa::{Alu, Op, Order, Wide, decode, listing};
use ebpf_opt_oracle::kernel;
use ebpf_opt_oracle::link::link_on;
use ebpf_opt_oracle::machine::{Circumstances, helper};
use ebpf_opt_oracle::validate::unproved_change;
use ebpf_opt_peephole as peephole;
use ebpf_opt_verify::{self as verify, testing};
use fastrand::Rng;

fn image(program: Program) -> Image {
    Image { maps: maps_with_page(), programs: vec![program], ..Image::default() }
}

fn assembled(context: Context, text: &str) -> Program {
    let slots = assemble(&text.replace(" | ", "\n")).unwrap().slots;
    let bytes = Vec::from_iter(slots.iter().flat_map(|slot| slot.raw.to_bytes(Endian::Little)));
    Program { name: PROGRAM.into(), context, code: decode(&bytes, Order::Little).unwrap() }
}

fn linked(bytes: &[u8], kernel: KernelVersion) -> Image {
    link_on(&Object::read(bytes).unwrap(), kernel).unwrap()
}

fn varied_inputs(image: &Image, seed: u64) -> Vec<Input> {
    let mut rng = Rng::with_seed(seed);
    let vary = |input: Input| Input {
        circumstances: Circumstances::random(&mut rng, input.packet.len()),
        ..input
    };
    inputs(image, seed).take(6).map(vary).collect()
}

/// A slip in one instruction of an output.
type Slip = fn(Op) -> Op;

const SLIPS: [(&str, Slip); 5] = [
    ("a read across a page's end is only partly cleared", |op| match op {
        Op::Alu { op: Alu::And, wide, dst, src: Imm(4095) } => {
            Op::Alu { op: Alu::And, wide, dst, src: Imm(0) }
        }
        _ => op,
    }),
    ("the old probe takes no user's address", |op| match op {
        Op::Helper(helper::PROBE_READ) => Op::Helper(helper::PROBE_READ_KERNEL),
        _ => op,
    }),
    ("a name keeps what follows its first zero", |op| match op {
        Op::LoadWide { dst, value: Wide::Number(0x7f7f_7f7f_7f7f_7f7f) } => {
            Op::LoadWide { dst, value: Wide::Number(!0) }
        }
        _ => op,
    }),
    ("a packet ends with its linear part", |op| match op {
        Op::Helper(helper::XDP_STORE_BYTES) => {
            Op::Alu { op: Alu::Mov, wide: true, dst: 0, src: Imm(-22) }
        }
        _ => op,
    }),
    ("an updated checksum has the other zero", |op| match op {
        Op::Alu { op: Alu::Add, wide, dst, src: Imm(0xffff) } => {
            Op::Alu { op: Alu::Add, wide, dst, src: Imm(0) }
        }
        _ => op,
    }),
];

#[test]
fn the_interpreter_catches_each_wrong_replacement() {
    let (mut unseen, mut padding_is_seen) = (Vec::from(SLIPS), false);
    let options = Options::new().level(Level::Fast).privileged(true);
    for number in 0..600 {
        let bytes =
            object(&image(Recipe::numbered(number).program_of_costly_calls())).write().unwrap();
        let Output { bytes: output, report, .. } = ebpf_opt::optimize(&bytes, &options).unwrap();
        let [before, after] = [&bytes, &output].map(|it| linked(it, KernelVersion::new(6, 4)));
        let inputs = varied_inputs(&before, number);
        assert!(interpret(&before, &after, &inputs, &report).is_ok(), "{number}");
        unseen.retain(|(_, slip)| {
            let mut wrong = after.clone();
            wrong.programs[0].code.iter_mut().for_each(|op| *op = slip(*op));
            wrong == after || interpret(&before, &wrong, &inputs, &report).is_ok()
        });
        // The copy for kernels that pad a name runs on one that does not.
        let [before, after] =
            [before, after].map(|it| Image { kernel: KernelVersion::new(6, 2), ..it });
        padding_is_seen = padding_is_seen || interpret(&before, &after, &inputs, &report).is_err();
        if unseen.is_empty() && padding_is_seen {
            return;
        }
    }
    panic!("{padding_is_seen}, {:?}", Vec::from_iter(unseen.iter().map(|slip| slip.0)));
}

#[test]
fn a_direct_store_that_copies_more_clones_is_caught() {
    let [before, after] = [
        "*(u8 *)(r10 - 1) = 7 | r2 = 0 | r3 = r10 | r3 += -1 | r4 = 1 | r5 = 0 | call 9",
        "r2 = *(u32 *)(r1 + 76) | *(u8 *)(r2 + 0) = 7",
    ]
    .map(|store| {
        let text =
            format!("r2 = *(u32 *)(r1 + 0) | if r2 < 70 goto end | {store} | end: | r0 = 0 | exit");
        image(assembled(Context::Skb, &text))
    });
    let (mut inputs, report) = (Vec::from_iter(inputs(&before, 0).take(8)), Report::default());
    assert!(interpret(&before, &after, &inputs, &report).is_ok());
    inputs.iter_mut().for_each(|input| input.circumstances.is_cloned = true);
    assert_eq!(
        interpret(&before, &after, &inputs, &report).unwrap_err().symptom,
        Symptom::Unclones
    );
}

#[test]
fn kernel_agrees_with_the_models_of_packets_and_checksums() {
    if !testing::has_kernel() {
        return;
    }
    let (series, mut compared) = (verify::kernel_release().parse().unwrap(), 0);
    let probes = [helper::PROBE_READ_KERNEL, helper::PROBE_READ_USER].map(Op::Helper);
    for number in 0..if testing::in_guest() { 60 } else { 600 } {
        let program = Recipe::numbered(number).program_of_costly_calls();
        let reads_elsewhere = program.code.iter().any(|op| probes.contains(op));
        if reads_elsewhere || program.context == Context::Memory || !kernel::is_repeatable(&program)
        {
            continue;
        }
        let image = Image { kernel: series, ..image(program) };
        let loaded = match verify::load(&object(&image).write().unwrap(), &verify::Options::new()) {
            Err(verify::Error::NotLoaded { failure, .. }) if !failure.log.is_empty() => continue,
            other => other.unwrap(),
        };
        for mut input in inputs(&image, number).take(4) {
            // libbpf has frozen it.
            input.entries.retain(|entry| entry.0 != ".rodata");
            let real =
                kernel::run(loaded.program(PROGRAM).unwrap(), loaded.maps(), &input).unwrap();
            let ours = Behaviour::interpreted(&image, PROGRAM, &input).unwrap().as_seen_by(&real);
            assert_eq!(
                real.difference(&ours),
                None,
                "{number}:\n{}",
                listing(&image.programs[0].code)
            );
        }
        compared += 1;
    }
    assert!(compared > 10, "only {compared} programs were compared");
}

/// A call, and a slip in its replacement: an immediate, and what it becomes.
const REPLACED: [(&str, Context, &str, [i32; 2]); 9] = [
    ("the bytes that are pulled", Context::Skb, "r2 = 54 | call 39", [54, 53]),
    (
        "a test that two loads share",
        Context::Xdp,
        "r7 = r1 | r2 = 12 | r3 = r6 | r4 = 2 | call 189 | r1 = *(u16 *)(r6 + 0) | if r1 != 8 goto end | r1 = r7 | r2 = 26 | r3 = r6 | r4 = 8 | call 189 | end:",
        [34, 33],
    ),
    (
        "a page's end",
        Context::Memory,
        "r3 = *(u64 *)(r1 + 0) | r1 = r6 | r2 = 12 | call 113",
        [4084, 4085],
    ),
    (
        "the mask of a page",
        Context::Memory,
        "r3 = *(u64 *)(r1 + 0) | r1 = r6 | r2 = 16 | call 4",
        [4095, 2047],
    ),
    ("the half of an id", Context::Memory, "call 15 | *(u64 *)(r6 + 0) = r0", [32, 31]),
    ("a name's second word", Context::Memory, "r1 = r6 | r2 = 16 | call 16", [63, 62]),
    (
        "the length of a joint read",
        Context::Memory,
        "r7 = *(u64 *)(r1 + 0) | r1 = r6 | r2 = 8 | r3 = r7 | call 112 | r1 = r6 | r1 += 8 | r2 = 4 | r3 = r7 | r3 += 8 | call 112",
        [12, 11],
    ),
    ("a packet's bound", Context::Xdp, "r2 = 26 | r3 = r6 | r4 = 4 | call 189", [30, 29]),
    (
        "a checksum's fold",
        Context::Skb,
        "r3 = 0 | r4 = *(u32 *)(r6 + 0) | r2 = 24 | r5 = 0 | call 10",
        [16, 15],
    ),
];

#[test]
fn the_validator_proves_each_replacement_and_no_slip_in_it() {
    let Some(_) = crate::solver() else { return };
    let rows = peephole::passes().filter(|pass| pass.replaces_calls());
    let only = Some(rows.map(|pass| pass.name.to_owned()).collect());
    let mut options =
        peephole::Options { level: peephole::Level::Fast, only, ..Default::default() };
    options.target.privileged = true;
    for (name, context, call, [right, wrong]) in REPLACED {
        let mut program = assembled(context, &format!("{call} | r0 = 0 | exit"));
        program.code.iter_mut().filter_map(Op::target_mut).for_each(|target| *target += 1);
        program.code.insert(0, Op::LoadWide { dst: 6, value: Wide::MapValue(0, 0) });
        let before = object(&image(program));
        let mut after = before.clone();
        peephole::optimize(&mut after, &options).unwrap();
        let unproved = unproved_change(&before, &after, true).unwrap();
        assert!(unproved.is_none(), "{name}: {unproved:?}");
        let slots = after.functions[FuncId::new(0)].code.slots.iter_mut();
        let slips = slots.filter(|slot| slot.raw.imm == right).map(|slot| slot.raw.imm = wrong);
        assert!(slips.count() > 0, "{name}");
        assert!(unproved_change(&before, &after, true).unwrap().is_some(), "{name}");
    }
}
