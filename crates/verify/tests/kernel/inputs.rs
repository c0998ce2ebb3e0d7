use ebpf_opt_verify::testing::has_kernel;
use ebpf_opt_verify::{Error, Options, verify};

use crate::fixture;

fn refusal(object: &[u8], options: &Options) -> String {
    let error = verify(object, options).unwrap_err();
    assert!(!error.is_no_kernel());
    error.to_string()
}

#[test]
fn unusable_input_is_named() {
    let (object, options) = (fixture("xdp_ports.o"), Options::new());
    assert_eq!(refusal(b"int main;", &options), "not an ELF file");
    assert!(refusal(&object[..object.len() / 2], &options).contains("cut short"));
    let native = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    assert!(refusal(&native, &options).contains("another machine"));
    assert!(
        refusal(&object, &Options::new().only("absent")).contains("no program named \"absent\"")
    );
    for too_large in [65_536, -32_769] {
        assert!(
            refusal(&object, &Options::new().set("closed_port", too_large))
                .contains("takes 2 bytes")
        );
    }
}

#[test]
fn damage_gives_an_answer_and_no_crash() {
    if !has_kernel() {
        return;
    }
    let (mut refused, mut judged) = (0, 0);
    for name in ["legacy.o", "verify/loader_choices.o"] {
        let object = fixture(name);
        for position in (0..object.len()).step_by(5) {
            let mut damaged = object.clone();
            damaged[position] ^= 1 << (position % 8);
            match verify(&damaged, &Options::new()) {
                Ok(_) => judged += 1,
                Err(Error::Object(_)) => refused += 1,
                Err(error) => panic!("{name} at {position}: {error}"),
            }
        }
    }
    assert!(refused > 0 && judged > 0);
}
