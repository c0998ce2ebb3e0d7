//! Bare bytecode, which reaches the passes with code that no verifier would take.
#![no_main]

use ebpf_opt::{Level, Options};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let xdp = "xdp".parse().expect("a program type");
    for level in [Level::Speed, Level::Size] {
        let options = Options::new().level(level);
        if let Ok(output) = ebpf_opt::optimize_raw(bytes, xdp, &options) {
            ebpf_ir::Object::read_raw(&output.bytes, ebpf_ir::ProgramType::Xdp).expect("bytecode");
        }
    }
});
