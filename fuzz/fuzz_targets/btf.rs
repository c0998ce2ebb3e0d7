//! BTF alone: types may form cycles, and what is read is written without loss.
#![no_main]

use ebpf_ir::Endian;
use ebpf_ir::btf::Btf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for endian in [Endian::Little, Endian::Big] {
        let Ok(btf) = Btf::read(bytes, endian) else { continue };
        for (id, _) in btf.iter() {
            let _ = (btf.name(id), btf.size_of(id), btf.signature(id), btf.encoded_number(id));
        }
        assert_eq!(Btf::read(&btf.write(endian), endian).expect("it was written by us"), btf);
    }
});
