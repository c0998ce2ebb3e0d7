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
fn a_member_outside_its_structure_is_refused() {
    let mut object = fixture("struct_ops.o");
    // `name` is the last member of `tcp_congestion_ops`, and the only one at bit 192.
    let ends = object.windows(4).enumerate().filter(|(_, word)| **word == 192u32.to_le_bytes());
    let refusals =
        ends.map(|(position, _)| position).collect::<Vec<_>>().into_iter().filter(|&position| {
            object[position + 3] = 0x7f;
            let answer = verify(&object, &Options::new());
            object[position + 3] = 0;
            answer.is_err_and(|error| error.to_string().contains("outside its structure"))
        });
    assert_eq!(refusals.count(), 1);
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
