//! The interpreter against known answers, and the generator against the interpreter.

use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, Recipe, inputs, object};
use ebpf_opt_oracle::image::{Context, Image, Program};
use ebpf_opt_oracle::isa::{Order, decode, encode, listing};
use ebpf_opt_oracle::kernel::{Kernel, is_repeatable};
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::machine::Machine;
use ebpf_opt_verify::testing;
use proptest::prelude::*;

#[test]
fn conformance_vectors_give_their_results() {
    let Some(path) = std::env::var_os("EBPF_OPT_CONFORMANCE") else {
        return testing::skip("EBPF_OPT_CONFORMANCE names no file of vectors");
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

#[test]
fn the_kernel_accepts_generated_programs_and_agrees_with_the_interpreter() {
    const PROGRAMS: u64 = 500;
    if !testing::has_kernel() {
        return;
    }
    let (kernel, mut accepted) = (Kernel::new().unwrap(), 0);
    for number in 0..PROGRAMS {
        let image = Recipe::numbered(number).image(Order::Little);
        let program = &image.programs[0];
        let Ok((loaded, _)) = kernel.load(program, false).unwrap() else {
            continue;
        };
        accepted += 1;
        for input in inputs(&image, number).take(4).filter(|_| is_repeatable(program)) {
            let real = kernel.run(&loaded, &input).unwrap();
            let ours = Behaviour::interpreted(&image, PROGRAM, &input).unwrap().as_seen_by(&real);
            assert_eq!(real.difference(&ours), None, "{number}:\n{}", listing(&program.code));
        }
    }
    assert!(accepted > PROGRAMS * 9 / 10, "only {accepted} programs were accepted");
}

#[test]
fn a_map_on_either_side_alone_is_a_difference() {
    let image = Recipe::numbered(0).image(Order::Little);
    let all = Behaviour::interpreted(&image, PROGRAM, &inputs(&image, 0).next().unwrap()).unwrap();
    let mut fewer = all.clone();
    fewer.maps.remove("hash");
    assert!(all.difference(&fewer).is_some() && fewer.difference(&all).is_some());
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn generated_programs_decode_and_never_fault(recipe in Recipe::strategy(), big: bool) {
        let image = recipe.image(if big { Order::Big } else { Order::Little });
        let code = &image.programs[0].code;
        prop_assert_eq!(&decode(&encode(code, image.order), image.order).unwrap(), code);
        let read = ebpf_ir::Object::read(&object(&image).write().unwrap()).unwrap();
        prop_assert_eq!(link(&read).unwrap().programs[0].code.len(), code.len());
        for input in inputs(&image, recipe.style).take(4) {
            if let Err(fault) = Behaviour::interpreted(&image, PROGRAM, &input) {
                prop_assert!(false, "{fault}\n{}", listing(code));
            }
        }
    }
}
