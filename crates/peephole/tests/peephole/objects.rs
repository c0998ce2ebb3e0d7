//! Optimizes the fixtures whole.

use std::path::Path;

use ebpf_ir::setting::Setting;
use ebpf_ir::{Binding, Object, Section, Target, text};
use ebpf_opt_peephole::{Error, Level, Options, optimize, passes};

fn fixtures() -> impl Iterator<Item = (String, Object)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension() == Some("o".as_ref())).map(|path| {
        let name = path.file_name().unwrap().to_string_lossy().into_owned();
        (name, Object::read(&std::fs::read(path).unwrap()).unwrap())
    })
}

fn fixture(name: &str) -> Object {
    fixtures().find(|fixture| fixture.0 == name).unwrap().1
}

fn optimized(object: &Object, options: &Options) -> Object {
    let mut object = object.clone();
    optimize(&mut object, &Options { check: true, ..options.clone() }).unwrap();
    Object::read(&object.write().unwrap()).unwrap()
}

#[test]
fn a_second_run_changes_nothing() {
    for (name, object) in fixtures() {
        for (level, kernel) in [(Level::Speed, "6.1"), (Level::Size, "6.12"), (Level::Speed, "4.9")]
        {
            let target = Target { kernel: kernel.parse().unwrap(), ..Target::default() };
            let options = Options { level, target, ..Options::default() };
            let mut once = optimized(&object, &options);
            assert!(once.slots() <= object.slots(), "{name}");
            assert!(!optimize(&mut once, &options).unwrap().changed, "{name} for {kernel}");
        }
    }
}

#[test]
fn each_pass_works_alone_and_can_be_left_out() {
    let objects = Vec::from_iter(fixtures());
    for pass in passes().map(|pass| vec![pass.name.to_owned()]) {
        let alone = Options { only: Some(pass.clone()), ..Options::default() };
        let without = Options { skip: pass.clone(), ..Options::default() };
        for (name, object) in &objects {
            for options in [&alone, &without] {
                assert!(optimized(object, options).slots() <= object.slots(), "{pass:?} on {name}");
            }
        }
    }
}

#[test]
fn the_passes_account_for_what_went() {
    let mut object = fixture("packed.o");
    let before = object.slots();
    let report = optimize(&mut object, &Options::default()).unwrap();
    let saved: isize = report.passes.iter().map(|pass| pass.slots_saved).sum();
    assert!(saved > 0);
    assert_eq!(saved as usize, before - object.slots());
}

#[test]
fn fuel_stops_the_work_midway() {
    let object = fixture("packed.o");
    let slots = |fuel| optimized(&object, &Options { fuel, ..Options::default() }).slots();
    assert_eq!(slots(Some(0)), object.slots());
    assert!((slots(None) + 1..object.slots()).contains(&slots(Some(40))));
}

#[test]
fn fuel_is_counted_by_the_rewrite() {
    let rewrites = |object: &Object, fuel| -> usize {
        let options =
            Options { fuel: Some(fuel), level: Level::Size, check: true, ..Options::default() };
        optimize(&mut object.clone(), &options)
            .unwrap()
            .passes
            .iter()
            .map(|pass| pass.rewrites)
            .sum()
    };
    for name in ["packed.o", "functions.o", "tc_rewrite.o"] {
        let object = fixture(name);
        let all = rewrites(&object, usize::MAX);
        let counts = Vec::from_iter((1..=all).map(|fuel| (fuel, rewrites(&object, fuel))));
        assert!(counts.iter().all(|(fuel, made)| made <= fuel), "{name}");
        // A function that has only been tidied is left as it was.
        assert!(counts.iter().filter(|(fuel, made)| made == fuel).count() > all / 2, "{name}");
    }
}

#[test]
fn misspelled_names_are_errors() {
    let error = |options| optimize(&mut fixture("xdp_ports.o"), &options).unwrap_err();
    let name = || vec!["nothing".to_owned()];
    let set = |name: &str, value: i64| Options {
        set: vec![Setting::new(name, value)],
        ..Options::default()
    };
    assert!(matches!(
        error(Options { skip: name(), ..Options::default() }),
        Error::UnknownPass { .. }
    ));
    assert!(matches!(
        error(Options { keep: name(), ..Options::default() }),
        Error::UnknownFunction(_)
    ));
    assert!(matches!(error(set("nothing", 1)), Error::Setting(_)));
    assert!(matches!(error(set("closed_port", 1 << 40)), Error::Setting(_)));
}

#[test]
fn a_long_function_shrinks_as_much_as_its_parts() {
    let saved = |parts: usize| {
        let part = |part| {
            let check = |value| format!("call 7\n r6 = 9\n if r0 == {value} goto end{part}\n");
            let checks: String = (0..4).map(check).collect();
            format!("{checks} call 7\n r6 = r0\n end{part}:\n r1 = r6\n r2 = 0\n call 23\n")
        };
        let text: String = (0..parts).map(part).chain(["exit".to_owned()]).collect();
        let mut object = Object::default();
        let section = object.sections.push(Section::code("xdp"));
        object.add_function("long", Binding::Global, section, text::assemble(&text).unwrap());
        object.slots() - optimized(&object, &Options::default()).slots()
    };
    assert!(saved(3000) >= 29 * saved(100) && saved(100) > 0);
}

#[test]
fn a_function_that_goes_is_reported() {
    let behind_dead_branch =
        ["r0 = 0\n if r0 == 0 goto out\n call fn1\n out:\n exit", "call 7\n exit"];
    let calling_itself = ["r0 = 0\n exit", "call fn1\n exit"];
    for bodies in [behind_dead_branch, calling_itself] {
        let mut object = Object::default();
        for (name, body) in ["xdp", Section::TEXT].into_iter().zip(bodies) {
            let section = object.sections.push(Section::code(name));
            object.add_function(name, Binding::Local, section, text::assemble(body).unwrap());
        }
        let before = object.slots();
        let options = Options { skip: vec!["inline".into()], ..Options::default() };
        let report = optimize(&mut object, &options).unwrap();
        let saved: isize = report.passes.iter().map(|pass| pass.slots_saved).sum();
        assert_eq!((report.changed, object.slots(), saved as usize), (true, 2, before - 2));
    }
}

#[test]
fn an_address_is_hoisted_past_any_number_of_choices_at_once() {
    let choice = |n| format!("if r6 > {n} goto a{n}\n r6 ^= r7\n a{n}:\n r6 *= r7\n");
    let choices: String = (1..3000).map(choice).collect();
    let text = format!(
        "call 7\n r6 = r0\n call 7\n r7 = r0\n {choices} r1 = r6\n r2 = 0\n call 23\n exit"
    );
    let mut object = Object::default();
    let section = object.sections.push(Section::code("xdp"));
    object.add_function("long", Binding::Global, section, text::assemble(&text).unwrap());
    let options = Options { only: Some(vec!["hoist".into()]), ..Options::default() };
    assert!(optimize(&mut object, &options).unwrap().changed);
    assert!(!optimize(&mut object, &options).unwrap().changed);
}
