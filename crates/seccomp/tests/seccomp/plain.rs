//! An interpreter that works on opcodes as numbers, and shares no code with the product.

use ebpf_opt_seccomp::{Abi, Call, Raw};

use crate::support::ALLOW;

/// What one filter returns, and whether the kernel's cache can follow it there.
fn run(code: &[Raw], call: &Call) -> (u32, bool) {
    let wide = [call.instruction_pointer].into_iter().chain(call.args);
    let mut data = vec![call.number, call.arch];
    data.extend(wide.flat_map(|value| [value as u32, (value >> 32) as u32]));
    let (mut a, mut x, mut scratch) = (0u32, 0u32, [None; 16]);
    let (mut pc, mut is_constant) = (0, true);
    loop {
        let Raw { code, jt, jf, k } = code[pc];
        pc += 1;
        is_constant &= matches!(
            (code, k),
            (0x20, 0 | 4) | (0x54 | 0x05 | 0x15 | 0x25 | 0x35 | 0x45 | 0x06, _)
        );
        let right = if code & 8 == 0 { k } else { x };
        let skip = |holds| usize::from(if holds { jt } else { jf });
        match code {
            0x00 => a = k,
            0x01 => x = k,
            0x20 => a = data[k as usize / 4],
            0x60 => a = scratch[k as usize].unwrap(),
            0x61 => x = scratch[k as usize].unwrap(),
            0x80 => a = 64,
            0x81 => x = 64,
            0x02 => scratch[k as usize] = Some(a),
            0x03 => scratch[k as usize] = Some(x),
            0x07 => x = a,
            0x87 => a = x,
            0x04 | 0x0c => a = a.wrapping_add(right),
            0x14 | 0x1c => a = a.wrapping_sub(right),
            0x24 | 0x2c => a = a.wrapping_mul(right),
            0x3c if x == 0 => return (0, false),
            0x34 | 0x3c => a /= right,
            0x44 | 0x4c => a |= right,
            0x54 | 0x5c => a &= right,
            0x64 | 0x6c => a <<= right % 32,
            0x74 | 0x7c => a >>= right % 32,
            0xa4 | 0xac => a ^= right,
            0x84 => a = a.wrapping_neg(),
            0x05 => pc += k as usize,
            0x15 | 0x1d => pc += skip(a == right),
            0x25 | 0x2d => pc += skip(a > right),
            0x35 | 0x3d => pc += skip(a >= right),
            0x45 | 0x4d => pc += skip(a & right != 0),
            0x06 => return (k, is_constant),
            0x16 => return (a, false),
            _ => panic!("opcode {code:#x}"),
        }
    }
}

/// The verdict of a stack, oldest filter first.
pub fn verdict(stack: &[Vec<Raw>], call: &Call) -> u32 {
    let action = |value: u32| (value & 0xffff_0000) as i32;
    let results = stack.iter().rev().map(|code| run(code, call).0);
    results.fold(ALLOW, |best, result| if action(result) < action(best) { result } else { best })
}

/// Whether the kernel would skip the stack for this call.
pub fn is_cached(stack: &[Vec<Raw>], call: &Call) -> bool {
    let is_real = Abi::all().any(|abi| abi.arch() == call.arch) && call.number < 1024;
    is_real && stack.iter().all(|code| run(code, call) == (ALLOW, true))
}
