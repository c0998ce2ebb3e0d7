//! Every call that can be inlined is, and the program must behave as before.

use ebpf_ir::{Entity, FuncId, Object, Target};
use ebpf_opt_oracle::behaviour::Behaviour;
use ebpf_opt_oracle::generate::{PROGRAM, Recipe, inputs, maps, object};
use ebpf_opt_oracle::image::Image;
use ebpf_opt_oracle::isa::{Order, listing};
use ebpf_opt_oracle::link::link;
use ebpf_opt_oracle::validate::unproved_change;
use ebpf_opt_peephole::inlining::{Rules, inline_calls};
use fastrand::Rng;

const STORE_REGISTER: u8 = 0x63;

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

#[test]
fn the_validator_proves_inlined_calls_and_no_slip_in_them() {
    let Some(_) = crate::solver() else { return };
    let (mut proved, mut caught) = (0, 0);
    for number in 0..400 {
        let mut recipe = Recipe::numbered(number);
        recipe.steps.truncate(4);
        let original = object(&recipe.image(Order::Little));
        let mut inlined = original.clone();
        let rules = Rules { target: Target::default(), overlays: true, is_boundless: false };
        if inline_calls(&mut inlined, rules, |_| true).is_empty()
            || unproved_change(&original, &inlined, false).unwrap().is_some()
        {
            continue;
        }
        proved += 1;
        let slots = &mut inlined.functions[FuncId::new(0)].code.slots;
        let stores = Vec::from_iter(
            slots.iter_mut().filter(|slot| slot.raw.opcode & 0xe7 == STORE_REGISTER),
        );
        let Some(store) = Rng::with_seed(number).choice(stores) else { continue };
        store.raw.offset ^= 8;
        let [before, after] = [&original, &inlined].map(|object| link(object).unwrap());
        let differs = |input| {
            let [a, b] =
                [&before, &after].map(|image| Behaviour::interpreted(image, PROGRAM, &input));
            b.is_ok() && a != b
        };
        if inputs(&before, number).take(4).any(differs) {
            assert!(unproved_change(&original, &inlined, false).unwrap().is_some(), "{number}");
            caught += 1;
        }
    }
    assert!(proved > 10 && caught > 3, "{proved} proved, {caught} caught");
}
