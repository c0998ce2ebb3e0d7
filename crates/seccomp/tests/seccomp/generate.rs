//! Seeded random filters, and calls that reach their corners.

use ebpf_opt_seccomp::{Abi, Call, Raw};
use fastrand::Rng;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// Loads, masks, tests of constants and constant returns, as libseccomp writes.
    Rules,
    /// Every opcode.
    Arithmetic,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn constant(rng: &mut Rng) -> u32 {
    match rng.u8(..10) {
        0 => pick(rng, &[Abi::X86_64.arch(), Abi::I386.arch()]),
        1 => pick(rng, &[0, 1 << 30, 1 << 31, u32::MAX >> 1, u32::MAX]),
        2 => 1 << rng.u32(..32),
        3 => rng.u32(..),
        _ => rng.u32(..24),
    }
}

/// Unknown actions and data that means nothing are among them. `USER_NOTIF` is not.
fn verdict(rng: &mut Rng) -> u32 {
    match rng.u8(..10) {
        0..4 => ALLOW,
        4..7 => ERRNO | rng.u32(..4),
        _ => {
            let actions =
                [KILL_PROCESS, KILL_THREAD, TRAP, TRACE, LOG, ALLOW, 0x0006_0000, 0xffff_0000];
            pick(rng, &actions) | rng.u32(..3)
        }
    }
}

pub fn filter(rng: &mut Rng, style: Style) -> Vec<Raw> {
    let slots = [rng.u32(..16), rng.u32(..16), 15];
    let mut code = Vec::new();
    if style == Style::Arithmetic && rng.bool() {
        code.extend(slots.map(|slot| op(ST, slot)));
    }
    let has_scratch = !code.is_empty();
    let end = code.len() + rng.usize(1..24);
    code.push(LD_NR);
    while code.len() < end {
        let room = end + 2 - code.len();
        let mut skip = || rng.usize(..room.min(6)) as u8;
        let (jt, jf) = (skip(), skip());
        let from_x = if style == Style::Arithmetic && rng.u8(..3) == 0 { 8 } else { 0 };
        code.push(match rng.u8(..if style == Style::Rules { 12 } else { 20 }) {
            0..3 => op(LD, pick(rng, &[0, 0, 4, 16, 16, 20, 24, 28, 56])),
            3..9 => jump(pick(rng, &[JEQ, JEQ, JGT, 0x35, JSET]) | from_x, constant(rng), jt, jf),
            9 => op(AND | from_x, constant(rng)),
            10 => op(JA, jt.into()),
            11 => ret(verdict(rng)),
            12..15 => op(pick(rng, &[0x04, 0x14, 0x24, OR, 0xa4]) | from_x, constant(rng)),
            15 => op(pick(rng, &[0x34, 0x64, 0x74]) | from_x, rng.u32(1..32)),
            16 => op(pick(rng, &[0x00, 0x01, 0x80, 0x81, 0x84, 0x87]), constant(rng)),
            17 if has_scratch => op(pick(rng, &[ST, 0x03, LD_M, LDX_M]), pick(rng, &slots)),
            _ => TAX,
        });
    }
    if style == Style::Arithmetic && rng.u8(..3) == 0 {
        // These bits reach kills, traps and errors, but not USER_NOTIF.
        let mask = pick(rng, &[0x8007_0003, 7]);
        code.extend([op(AND, mask), op(OR, pick(rng, &[ERRNO, ALLOW, 0])), RET_A]);
        // No jump may miss the mask.
        for (pc, insn) in code[..end].iter_mut().enumerate() {
            let room = (end - 1 - pc) as u8;
            (insn.jt, insn.jf) = (insn.jt.min(room), insn.jf.min(room));
            if insn.code == JA {
                insn.k = insn.k.min(room.into());
            }
        }
    } else {
        code.extend([(); 3].map(|()| ret(verdict(rng))));
    }
    code
}

pub fn stack(rng: &mut Rng, style: Style) -> Vec<Vec<Raw>> {
    let count = rng.usize(1..6);
    let mixed = |_| {
        let style = if rng.u8(..3) == 0 { Style::Rules } else { style };
        filter(rng, style)
    };
    (0..count).map(mixed).collect()
}

/// Calls made mostly of the stack's own constants and their neighbours.
pub fn calls(rng: &mut Rng, stack: &[Vec<Raw>]) -> impl Iterator<Item = Call> + use<> {
    let constants: Vec<_> = stack.iter().flatten().map(|insn| insn.k).collect();
    let mut rng = rng.fork();
    std::iter::repeat_with(move || {
        let mut word = |zeros: u8| match rng.u8(..8) {
            choice if choice < zeros => 0,
            5 => pick(&mut rng, &constants).wrapping_add(pick(&mut rng, &[1, u32::MAX])),
            6 => constant(&mut rng),
            7 => pick(&mut rng, &constants) | pick(&mut rng, &constants),
            _ => pick(&mut rng, &constants),
        };
        let (number, odd_arch) = (word(0), word(0));
        let [instruction_pointer, args @ ..] =
            [(); 7].map(|()| u64::from(word(4)) << 32 | u64::from(word(1)));
        let x86_64 = Abi::X86_64.arch();
        let arch = pick(&mut rng, &[x86_64, x86_64, Abi::I386.arch(), odd_arch]);
        Call { arch, number, instruction_pointer, args }
    })
}
