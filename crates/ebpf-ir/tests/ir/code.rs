//! Instructions are decoded strictly, and jumps reach their targets.

use std::collections::BTreeSet;

use ebpf_ir::{
    Block, BlockId, Cfg, Code, Condition, Endian, Insn, Op, Opaque, RawInsn, Reg, Relation, Slot,
    Terminator, Width, text,
};
use proptest::prelude::*;

use crate::seeded;

fn raw(opcode: u8, dst: u8, src: u8, offset: i16, imm: i32) -> RawInsn {
    RawInsn { opcode, dst, src, offset, imm }
}

/// A function that starts with the instruction.
fn function(first: RawInsn) -> Code {
    let second = first.is_wide().then_some(raw(0, 0, 0, 0, 7));
    let slots = [first].into_iter().chain(second).chain([raw(0x95, 0, 0, 0, 0)]);
    Code { slots: slots.map(Slot::from).collect(), labels: Vec::new() }
}

#[test]
fn newer_and_illegal_instructions_make_a_function_opaque() {
    for (what, insn) in [
        ("high multiply", raw(0x2f, 1, 2, 1, 0)),
        ("load-acquire", raw(0xdb, 1, 2, 0, 0x100)),
        ("callx", raw(0x8d, 1, 0, 0, 0)),
        ("gotox", raw(0x0d, 1, 0, 0, 0)),
        ("unwind_goto", raw(0xe5, 0, 1, 0, 0)),
        ("unwind_exit", raw(0x95, 0, 1, 0, 0)),
        ("a stack argument", raw(0x7b, 11, 1, -8, 0)),
        ("a shift by 64", raw(0x67, 1, 0, 0, 64)),
        ("a division by zero", raw(0x37, 1, 0, 0, 0)),
        ("a map by descriptor, with a second immediate", raw(0x18, 1, 1, 0, 3)),
        ("a map by index, with a second immediate", raw(0x18, 1, 5, 0, 3)),
    ] {
        let lifted = Cfg::lift(&function(insn));
        assert!(matches!(lifted, Err(Opaque::Instruction { slot: 0, .. })), "{what}");
    }
    assert_eq!(Cfg::lift(&function(raw(0x05, 0, 0, 5, 0))), Err(Opaque::Jump(0)));
    assert_eq!(Cfg::lift(&text::assemble("r0 = 0").unwrap()), Err(Opaque::NoEnd));
}

#[test]
fn whatever_is_understood_is_encoded_and_printed_exactly() {
    let mut understood = 0;
    for opcode in 0..=u8::MAX {
        for (dst, src) in [(0, 0), (1, 0), (1, 1), (0, 2), (3, 4), (10, 10), (11, 1)] {
            for offset in [0, 1, 8, 16, 32, -8] {
                for imm in [0, 1, 16, 32, 64, 0x41, 0xe1, 0xf1, -1, i32::MIN] {
                    let insn = raw(opcode, dst, src, offset, imm);
                    let code = function(insn);
                    let Ok(cfg) = Cfg::lift(&code) else { continue };
                    // A jump to the next instruction is not written, nor is `may_goto +0`.
                    if !matches!(opcode, 0x05 | 0x06 | 0xe5) {
                        assert_eq!(cfg.lower().unwrap().slots[0].raw, insn);
                        assert_eq!(text::assemble(&cfg.to_string()).unwrap().slots[0].raw, insn);
                    }
                    understood += 1;
                }
            }
        }
    }
    assert!(understood > 1000);
}

#[test]
fn a_loop_is_closed_by_a_jump() {
    let cfg: Cfg = "r0 = 0\n goto test\n body:\n r0 += 1\n test:\n if r0 < 9 goto body\n exit"
        .parse()
        .unwrap();
    assert_eq!(cfg.lower().unwrap().slots[3].raw, raw(0x05, 0, 0, 0, 0));
}

/// The mark in the first instruction that is not a `goto`, from slot `at` on.
fn landing(slots: &[Slot], mut at: usize) -> i32 {
    while matches!(slots[at].raw.opcode, 0x05 | 0x06) {
        at = at.wrapping_add_signed(1 + slots[at].raw.jump_distance().unwrap() as isize);
    }
    slots[at].raw.imm
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn bytes_round_trip(bytes: [u8; 8]) {
        for endian in [Endian::Little, Endian::Big] {
            prop_assert_eq!(RawInsn::from_bytes(bytes, endian).to_bytes(endian), bytes);
        }
    }

    #[test]
    fn far_jumps_arrive(targets in prop::collection::vec(0..=60u32, 60), long_jumps: bool) {
        let mut cfg = Cfg::default();
        cfg.long_jumps = long_jumps;
        for mark in 0..=60 {
            let (relation, width) = (Relation::Eq, Width::W64);
            let condition = Condition { relation, width, left: Reg::R1, right: (mark as i32).into() };
            let terminator = targets.get(mark as usize).map_or(Terminator::Exit, |&taken| {
                Terminator::Branch { condition, taken: BlockId(taken), next: BlockId(mark + 1) }
            });
            let body = vec![Insn::new(Op::mov(Reg::R0, mark as i32), None); 2000];
            let block = cfg.add_block(Block::new(body, terminator));
            cfg.layout.push(block);
        }
        let slots = cfg.lower().unwrap().slots;
        let mut branches = BTreeSet::new();
        for (at, slot) in slots.iter().enumerate() {
            let RawInsn { opcode, imm, offset, .. } = slot.raw;
            prop_assert!(opcode != 0x06 || long_jumps);
            if opcode == 0x15 {
                let taken = at.wrapping_add_signed(1 + offset as isize);
                prop_assert_eq!(landing(&slots, taken), targets[imm as usize] as i32);
                prop_assert_eq!(landing(&slots, at + 1), imm + 1);
                branches.insert(imm);
            } else if opcode == 0xb7 && matches!(slots[at + 1].raw.opcode, 0x05 | 0x06) {
                prop_assert_eq!(landing(&slots, at + 1), imm);
            }
        }
        prop_assert_eq!(branches.len(), 60);
    }
}
