//! Every call that can be inlined is, and the program must behave as before.

use ebpf_ir::{Object, Target};
use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, Recipe, inputs, maps, object};
use ebpf_opt_oracle::image::Image;
use ebpf_opt_oracle::isa::{Order, listing};
use ebpf_opt_oracle::link::link;
use ebpf_opt_peephole::inlining::{Rules, inline_calls};

#[test]
fn inlined_calls_behave_the_same() {
    let mut calls = Vec::new();
    for number in 0..1500 {
        let programs = vec![Recipe::numbered(number).program()];
        let original =
            object(&Image { order: Order::Little, maps: maps(), programs, ..Image::default() });
        let mut inlined = original.clone();
        let rules =
            Rules { target: Target::default(), overlays: number % 2 == 0, is_boundless: false };
        calls.extend(inline_calls(&mut inlined, rules, |_| true));
        let linked = |object: &Object| link(&Object::read(&object.write().unwrap()).unwrap());
        let (before, after) = (linked(&original).unwrap(), linked(&inlined).unwrap());
        for input in inputs(&before, number).take(3) {
            let Ok(expected) = Behaviour::interpreted(&before, PROGRAM, &input) else { continue };
            let got = Behaviour::interpreted(&after, PROGRAM, &input);
            let difference =
                got.map_or_else(|fault| Some(fault.to_string()), |got| expected.difference(&got));
            assert_eq!(difference, None, "program {number}:\n{}", listing(&after.programs[0].code));
        }
    }
    assert!(calls.iter().filter(|call| call.parked > 0).count() > 10, "of {}", calls.len());
    assert!(calls.iter().filter(|call| call.growth > 0).count() > 10, "of {}", calls.len());
}
