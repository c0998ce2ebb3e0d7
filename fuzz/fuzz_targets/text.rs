//! The text form: what parses is printed as something that parses.
#![no_main]

use ebpf_ir::Cfg;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(cfg) = text.parse::<Cfg>() {
        let again: Cfg = cfg.to_string().parse().expect("printed text parses");
        // A jump over nothing but empty blocks reads back as no jump.
        assert!(again.slots() <= cfg.slots());
    }
});
