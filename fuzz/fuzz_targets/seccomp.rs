//! A seccomp filter in any encoding: what is read can be shown, and fuses to its equal.
#![no_main]

use ebpf_opt::seccomp::{self, Equivalence};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = seccomp::show(&[bytes]);
    if let Ok(fused) = seccomp::fuse(&[bytes]) {
        let answer = seccomp::equiv(&[bytes], &[fused.bytes]);
        assert!(!matches!(answer, Ok(Equivalence::Different(_))));
    }
});
