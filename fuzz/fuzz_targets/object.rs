//! ELF, BTF and BTF.ext: whatever is read can be shown, optimized, and read again.
#![no_main]

use ebpf_opt::{DumpFormat, Options};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = ebpf_opt::dump(bytes, None, DumpFormat::default());
    let _ = ebpf_opt::stats(bytes);
    if let Ok(output) = ebpf_opt::optimize(bytes, &Options::new()) {
        ebpf_ir::Object::read(&output.bytes).expect("the output is an object");
    }
});
