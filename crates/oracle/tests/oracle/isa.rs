//! The decoder against the encodings of RFC 9669.

use ebpf_opt_oracle::isa::{Alu, DecodeError, Op, Operand, Order, Wide, decode, encode};

/// Opcode, destination, source, offset and immediate.
type Slot = (u8, u8, u8, i16, i32);

/// Decodes the slots with an `exit` after them, and returns the first instruction.
fn first(slots: &[Slot]) -> Result<Op, DecodeError> {
    let mut bytes = Vec::new();
    for &(opcode, dst, src, offset, imm) in slots.iter().chain(&[(0x95, 0, 0, 0, 0)]) {
        bytes.extend([opcode, src << 4 | dst]);
        bytes.extend(offset.to_le_bytes());
        bytes.extend(imm.to_le_bytes());
    }
    decode(&bytes, Order::Little).map(|ops| ops[0])
}

#[test]
fn undefined_encodings_are_refused() {
    let rows: [(&str, &[Slot]); 13] = [
        ("a negation of another register", &[(0x8f, 1, 2, 0, 0)]),
        ("a negation with an immediate", &[(0x87, 1, 0, 0, 5)]),
        ("a sign extension of an immediate", &[(0xb7, 1, 0, 8, 5)]),
        ("a sign extension from 32 bits to 32", &[(0xbc, 1, 2, 32, 0)]),
        ("a long jump with a register", &[(0x06, 1, 0, 0, 0)]),
        ("a long jump with an offset", &[(0x06, 0, 0, 1, 0)]),
        ("a second slot with an opcode", &[(0x18, 1, 0, 0, 0), (0x95, 0, 0, 0, 0)]),
        ("a second slot with a register", &[(0x18, 1, 0, 0, 0), (0, 1, 0, 0, 0)]),
        ("a second slot with an offset", &[(0x18, 1, 0, 0, 0), (0, 0, 0, 1, 0)]),
        ("a map with a second immediate", &[(0x18, 1, 1, 0, 3), (0, 0, 0, 0, 8)]),
        ("a function with a second immediate", &[(0x18, 1, 4, 0, 1), (0, 0, 0, 0, 8)]),
        ("an unconditional swap with the source bit", &[(0xdf, 1, 0, 0, 16)]),
        ("an exchange that does not fetch", &[(0xdb, 1, 2, 0, 0xe0)]),
    ];
    let taken = rows.iter().filter(|(_, slots)| first(slots) != Err(DecodeError::Invalid(0)));
    assert_eq!(Vec::from_iter(taken.map(|row| row.0)), [""; 0]);
}

#[test]
fn their_defined_neighbours_are_decoded() {
    let alu = |op, wide, src| Ok(Op::Alu { op, wide, dst: 1, src });
    assert_eq!(first(&[(0x87, 1, 0, 0, 0)]), alu(Alu::Neg, true, Operand::Imm(0)));
    assert_eq!(first(&[(0xbc, 1, 2, 16, 0)]), alu(Alu::MovSigned(16), false, Operand::Reg(2)));
    assert_eq!(first(&[(0xbf, 1, 2, 32, 0)]), alu(Alu::MovSigned(32), true, Operand::Reg(2)));
    assert_eq!(first(&[(0x06, 0, 0, 0, 0)]), Ok(Op::Goto(1)));
    assert_eq!(
        first(&[(0x18, 1, 2, 0, 3), (0, 0, 0, 0, 8)]),
        Ok(Op::LoadWide { dst: 1, value: Wide::MapValue(3, 8) })
    );
}

#[test]
fn the_byte_order_places_the_registers_too() {
    let code = [Op::Alu { op: Alu::SignedDiv, wide: true, dst: 3, src: Operand::Imm(0x0102_0304) }];
    for (order, bytes) in [
        (Order::Little, [0x37, 0x03, 1, 0, 4, 3, 2, 1]),
        (Order::Big, [0x37, 0x30, 0, 1, 1, 2, 3, 4]),
    ] {
        assert_eq!(encode(&code, order), bytes);
        assert_eq!(decode(&bytes, order).unwrap(), code);
    }
}
