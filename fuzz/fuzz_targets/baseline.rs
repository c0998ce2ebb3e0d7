//! The baseline of `check`.
#![no_main]

use ebpf_opt::check::{Baseline, Limits};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(baseline) = Baseline::parse(bytes) {
        let _ = baseline.compare(&baseline, &Limits::default());
    }
});
