//! Seccomp filters in each encoding. Whatever is read must be written back, shown and fused.
#![no_main]

use ebpf_opt::seccomp::{self, Encoding, Equivalence};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(raw) = seccomp::encode(bytes, Encoding::Raw) else { return };
    for encoding in [Encoding::Base64, Encoding::Text] {
        let saved = seccomp::encode(&raw, encoding).expect("what was read");
        assert_eq!(seccomp::encode(&saved, Encoding::Raw).expect("what was written"), raw);
    }
    seccomp::show(&[&raw]).expect("one filter");
    // Two copies mean what one does, and take the paths that one filter alone would not.
    match seccomp::fuse(&[&raw, &raw]) {
        Ok(fused) => {
            let found = seccomp::equiv(&[&raw], &[&fused.bytes]).expect("two filters");
            assert!(!matches!(found, Equivalence::Different(_)), "{found:?}");
        }
        Err(error) => assert!(!error.to_string().contains("its own check"), "{error}"),
    }
});
