//! Random functions that work on the heap, against an interpreter of the unguarded code.
//!
//! Words at multiples of 16 hold pointers, and the others data. Registers are one or the other too.

use std::fmt::Write;

use ebpf_ir::{AtomicOp, Cfg, Object, Op, Operand, Terminator};
use ebpf_opt_verify::testing;
use fastrand::Rng;

use crate::support::*;

const ARENA_BYTES: u64 = 96 << 10;
const MAX_DEPTH: usize = 2;
pub const CASES_IN_GUEST: u64 = 20;

fn cases() -> u64 {
    std::env::var("EBPF_OPT_CASES").map_or(150, |count| count.parse().unwrap())
}

struct Generator {
    random: Rng,
    text: String,
    pointers: Vec<u8>,
    data: Vec<u8>,
    labels: usize,
}

impl Generator {
    /// The function gets a pointer in `r1` and a number in `r2`.
    fn function(seed: u64) -> String {
        let (mut random, mut regs) = (Rng::with_seed(seed), Vec::from_iter(0..10));
        random.shuffle(&mut regs);
        regs.truncate(random.usize(5..=12));
        let data = regs.split_off(random.usize(2..regs.len() - 1));
        let mut text = "*(u64 *)(r10 - 8) = r1\n*(u64 *)(r10 - 16) = r2\n".to_owned();
        regs.iter().for_each(|reg| text += &format!("r{reg} = *(u64 *)(r10 - 8)\n"));
        data.iter().for_each(|reg| text += &format!("r{reg} = *(u64 *)(r10 - 16)\n"));
        let mut generator = Generator { random, text, pointers: regs, data, labels: 0 };
        generator.statements(0);
        let (result, mut text) = (generator.data[0], generator.text);
        for reg in generator.data[1..].iter().chain(&generator.pointers) {
            if generator.random.u8(..3) < seed as u8 % 4 {
                writeln!(text, "r{result} += r{reg}").unwrap();
            }
        }
        text + &format!("r0 = r{result}\nexit\n")
    }

    fn statements(&mut self, depth: usize) {
        for _ in 0..self.random.usize(2..20 >> depth) {
            self.statement(depth);
        }
    }

    fn statement(&mut self, depth: usize) {
        let random = &mut self.random;
        let [p, q] = [(); 2].map(|()| *random.choice(&self.pointers).unwrap());
        let [d, e] = [(); 2].map(|()| *random.choice(&self.data).unwrap());
        let step = 16 * [0, 1, 2, -1, -60, -70, 250, 520][random.usize(..8)];
        let at =
            |offset: i32| format!("r{p} {} {}", if offset < 0 { '-' } else { '+' }, offset.abs());
        let (mask, bits) = ([3, 63, 1023][random.usize(..3)], 8 << random.u8(..4));
        self.labels += 2;
        let (label, counter) = (self.labels, 24 + depth * 8);
        let line = match random.u8(..if depth < MAX_DEPTH { 19 } else { 15 }) {
            0 | 1 => format!("r{q} = *(u64 *)({})", at(step)),
            2 => format!("*(u64 *)({}) = r{q}", at(step)),
            3 | 4 => format!("r{d} = *(u{bits} *)({})", at(step + 8)),
            5 | 6 => format!("*(u{bits} *)({}) = r{d}", at(step + 8)),
            7 => format!("lock *(u64 *)({}) += r{d}", at(step + 8)),
            8 => format!("r{p} = r{q}"),
            9 => format!("r{p} += {step}"),
            10 => {
                format!("r{d} &= {mask}\nr{d} <<= 4\nr{p} {}= r{d}", ['+', '-'][random.usize(..2)])
            }
            11 => format!("r{d} &= {mask}\nr{d} <<= 4\nr{d} += r{p}\nr{d} = *(u64 *)(r{d} + 8)"),
            12 => format!("r{d} *= 77\nr{d} ^= r{e}\nr{d} += {label}"),
            13 => format!("*(u64 *)(r10 - 8) = r{p}"),
            14 => format!("r{p} = *(u64 *)(r10 - 8)"),
            15 | 16 => {
                let test =
                    if random.bool() { format!("r{p} > r{q}") } else { format!("r{d} & 16") };
                writeln!(self.text, "if {test} goto l{label}").unwrap();
                self.statements(depth + 1);
                writeln!(self.text, "goto l{}\nl{label}:", label + 1).unwrap();
                self.statements(depth + 1);
                format!("l{}:", label + 1)
            }
            kind => {
                // The second kind of loop cannot be shown to end.
                let start =
                    if kind == 17 { "= 3".to_owned() } else { "= *(u64 *)(r10 - 16)".to_owned() };
                let keep = format!("*(u64 *)(r10 - {counter}) = r{d}");
                writeln!(self.text, "r{d} {start}\n{keep}\nl{label}:").unwrap();
                self.statements(depth + 1);
                format!(
                    "r{d} = *(u64 *)(r10 - {counter})\nr{d} += -1\n{keep}\nif r{d} != 0 goto l{label}"
                )
            }
        };
        writeln!(self.text, "{line}").unwrap();
    }
}

/// The result, unless the function strays from the arena, which starts at `base`.
fn interpret(cfg: &Cfg, base: u64, arena: &mut [u8], arguments: [u64; 2]) -> Option<u64> {
    let (mut regs, mut stack, mut block) = ([0; 11], [0; 64], cfg.entry());
    (regs[1], regs[2], regs[10]) = (arguments[0], arguments[1], 64);
    let value = |regs: &[u64; 11], operand| match operand {
        Operand::Reg(reg) => regs[reg.index()],
        other => other.imm().unwrap() as u64,
    };
    loop {
        for op in cfg[block].insns.iter().map(|insn| insn.op) {
            if let Op::Alu { op, width, dst, src } = op {
                regs[dst.index()] = op.apply(width, regs[dst.index()], value(&regs, src));
                continue;
            }
            let (at, size) = op.access().unwrap();
            let address = regs[at.base.index()].wrapping_add(at.const_offset().unwrap() as u64);
            let bytes = match at.frame_offset() {
                Some(_) => &mut stack[address as usize..],
                None => arena.get_mut(address.checked_sub(base)? as usize..)?,
            };
            let (bytes, mut old) = (bytes.get_mut(..size.bytes())?, [0; 8]);
            old[..bytes.len()].copy_from_slice(bytes);
            let old = u64::from_le_bytes(old);
            let new = match op {
                Op::Store { src, .. } => value(&regs, src),
                Op::Atomic { op: AtomicOp::Add, src, .. } => old.wrapping_add(regs[src.index()]),
                _ => old,
            };
            op.pure_result().into_iter().for_each(|dst| regs[dst.index()] = old);
            bytes.copy_from_slice(&new.to_le_bytes()[..size.bytes()]);
        }
        block = match cfg[block].terminator {
            Terminator::Branch { condition: it, taken, .. }
                if it.relation.holds(it.width, regs[it.left.index()], value(&regs, it.right)) =>
            {
                taken
            }
            Terminator::Exit => return Some(regs[0]),
            other => other.fall_through().unwrap(),
        };
    }
}

pub fn guarded_case(seed: u64) -> Vec<u8> {
    let (mut object, ways) = (Object::read(&only("pointers", "crowded")).unwrap(), each_way());
    let id = object.function_named("add_up").unwrap();
    let code = &mut object.functions[id].code;
    let line = code.slots[0].line;
    *code = Generator::function(seed).parse::<Cfg>().unwrap().lower().unwrap();
    code.slots.iter_mut().for_each(|slot| slot.line = line);
    passing(&object.write().unwrap()).guard(&ways[seed as usize % ways.len()]).unwrap().bytes
}

#[test]
fn kernel_agrees_with_an_interpreter_on_random_functions() {
    need_kernel!();
    let (count, mut compared) = (if testing::in_guest() { CASES_IN_GUEST } else { cases() }, 0);
    for seed in 0..count {
        let text = Generator::function(seed);
        let cfg: Cfg = text.parse().unwrap();
        let bytes = prepared(&seed.to_string()).unwrap_or_else(|| guarded_case(seed));
        let loaded = ebpf_opt_verify::load(&bytes, &Default::default());
        let loaded = loaded.unwrap_or_else(|error| panic!("seed {seed}: {error:?}\n{text}"));
        let (program, mut random) = (Running { bytes, loaded }, Rng::with_seed(seed));
        let heap = program.heap();
        let base = heap.malloc(ARENA_BYTES as usize).unwrap().unwrap();
        let pointer = |random: &mut Rng| base + random.u64(ARENA_BYTES / 48..ARENA_BYTES / 32) * 16;
        let words = (0..ARENA_BYTES / 16).flat_map(|_| [pointer(&mut random), random.u64(..)]);
        let mut arena = Vec::from_iter(words.flat_map(u64::to_le_bytes));
        heap.write(base, &arena).unwrap();
        for rounds in [1, 2, 5] {
            let start = pointer(&mut random);
            let Some(result) = interpret(&cfg, base, &mut arena, [start, rounds]) else { break };
            assert_eq!(program.call("crowded", start, rounds), result, "seed {seed}:\n{text}");
            assert!(heap.read(base, arena.len()).unwrap() == arena, "seed {seed}:\n{text}");
            compared += 1;
        }
    }
    assert!(compared > count * 2, "only {compared} runs stayed in the arena");
}
