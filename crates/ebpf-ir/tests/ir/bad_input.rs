//! Damaged files end in an error that names the cause.

use ebpf_ir::{Error, Object, ProgramType};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{fixture, fixtures, seeded};

#[test]
fn the_cause_is_named() {
    let object = fixture("xdp_ports.o");
    assert_eq!(Object::read(b"").unwrap_err(), Error::Empty);
    assert_eq!(Object::read(b"int main() {}").unwrap_err(), Error::NotElf);

    let mut for_x86 = object.clone();
    for_x86[18] = 62;
    assert_eq!(Object::read(&for_x86).unwrap_err(), Error::OtherMachine(62));

    let raw = |bytes: &[u8]| Object::read_raw(bytes, ProgramType::Xdp).unwrap_err();
    assert!(matches!(raw(&object), Error::NotBytecode));
    assert!(matches!(raw(&[0; 12]), Error::Malformed(_)));
    assert!(matches!(raw(&[0x85, 0x10, 0, 0, 9, 0, 0, 0]), Error::Malformed(_)));
}

#[test]
fn a_file_that_is_cut_short_is_told_so() {
    let object = fixture("xdp_ports.o");
    for length in (16..object.len()).step_by(7) {
        assert!(matches!(Object::read(&object[..length]), Err(Error::Truncated(_))), "{length}");
    }
}

#[test]
fn a_damaged_file_is_refused_or_written_readably() {
    let mut fixtures = fixtures();
    fixtures.push((String::new(), fixture("input/jump_tables.o")));
    let damage = prop::collection::vec((any::<Index>(), any::<u8>()), 1..4);
    proptest!(seeded(3000), |(which in any::<Index>(), damage in damage)| {
        let mut bytes = which.get(&fixtures).1.clone();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        match Object::read(&bytes).and_then(|object| object.write()) {
            Ok(written) => prop_assert_eq!(Object::read(&written).err(), None),
            Err(error) => prop_assert!(!matches!(error, Error::Audit(_)), "{error}"),
        }
    });
}
