//! The interpreter against known answers, and the generator against the interpreter.

use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, Recipe, inputs};
use ebpf_opt_oracle::image::{Context, Image, Program};
use ebpf_opt_oracle::isa::{Order, decode, encode, listing};
use ebpf_opt_oracle::machine::Machine;
use proptest::prelude::*;

#[test]
fn conformance_vectors_give_their_results() {
    let Some(path) = std::env::var_os("EBPF_OPT_CONFORMANCE") else {
        return crate::skip("conformance_vectors", "EBPF_OPT_CONFORMANCE to name their file");
    };
    let vectors = std::fs::read_to_string(path).unwrap();
    assert!(vectors.lines().count() > 300);
    for line in vectors.lines() {
        let vector: serde_json::Value = serde_json::from_str(line).unwrap();
        let text = |field: &str| vector[field].as_str().unwrap();
        let code = decode(&hex::decode(text("program")).unwrap(), Order::Little).unwrap();
        let program = Program { name: PROGRAM.into(), context: Context::Memory, code };
        let image = Image { programs: vec![program], ..Image::default() };
        let outcome = Machine::new(&image).run(PROGRAM, &hex::decode(text("memory")).unwrap());
        let expected = u64::from_str_radix(&text("r0")[2..], 16).unwrap();
        assert_eq!(outcome.map(|outcome| outcome.result), Ok(expected), "{}", text("name"));
    }
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn generated_programs_decode_and_never_fault(recipe in Recipe::strategy(), big: bool) {
        let image = recipe.image(if big { Order::Big } else { Order::Little });
        let code = &image.programs[0].code;
        prop_assert_eq!(&decode(&encode(code, image.order), image.order).unwrap(), code);
        for input in inputs(&image, recipe.style).take(4) {
            if let Err(fault) = Behaviour::interpreted(&image, PROGRAM, &input) {
                prop_assert!(false, "{fault}\n{}", listing(code));
            }
        }
    }
}
