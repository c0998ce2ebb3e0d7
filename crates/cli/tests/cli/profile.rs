//! `profile`, and the estimates of `stats` and `check`.

use ebpf_ir::text::assemble;
use serde_json::Value;

use crate::support::Folder;

/// Two paths that differ in a precise `r6`, which go on through a loop of 20 rounds.
const LOOPS: &str = "call 7; r6 = 0; if r0 == 0 goto on; r6 = 1; on:; r7 = 0; top:; r7 += 1; \
    if r7 < 20 goto top; if r6 > 1 goto top; r0 = 2; exit";

/// A folder whose `a.o` has the one program `renumber`, with no line information.
fn with_program(code: &str) -> Folder {
    let folder = Folder::new();
    folder.copy("gcc.o", "a.o");
    folder.edit("a.o", |object| {
        let program = object.programs().next().unwrap();
        object.functions[program].code = assemble(&code.replace(';', "\n")).unwrap();
    });
    folder
}

/// `by_port` of `functions.o` calls `note`, and each has a frame of this size.
fn with_frames(bytes: u32) -> Folder {
    let folder = Folder::with(&["functions.o"]);
    folder.edit("functions.o", |object| {
        let [caller, callee] = ["by_port", "note"].map(|name| object.function_named(name).unwrap());
        let frame = format!("r0 = 0\n*(u64 *)(r10 - {bytes}) = r0\n");
        object.functions[caller].code = assemble(&format!("{frame}call {callee}\nexit")).unwrap();
        object.functions[callee].code = assemble(&format!("{frame}exit")).unwrap();
    });
    folder
}

fn profile(folder: &Folder, arguments: &str) -> Value {
    folder.run(&format!("profile {arguments} --format json")).exits(0).json()["programs"].take()
}

fn sum(list: &Value) -> u64 {
    list.as_array().unwrap().iter().map(|entry| entry["processed"].as_u64().unwrap()).sum()
}

#[test]
fn functions_lines_and_instructions_each_add_up_to_the_total() {
    let folder = Folder::with(&["functions.o"]);
    let program = &profile(&folder, "functions.o:by_port")[0];
    assert_eq!((&program["name"], &program["estimated"]), (&"by_port".into(), &true.into()));
    for list in ["functions", "lines", "instructions"] {
        assert_eq!(program["processed"], sum(&program[list]), "{list}");
    }
    folder.run("profile functions.o").exits(0).prints(&["estimated for Linux 6.1", "functions.c:"]);
    folder.run("profile functions.o --format source").exits(0).prints(&["functions.c:", "return"]);
    folder.run("profile functions.o:note").exits(2).says(&["no program is called", "by_port"]);
}

#[test]
fn a_loop_and_what_keeps_its_states_apart_are_named() {
    let folder = with_program(LOOPS);
    let program = &profile(&folder, "a.o")[0];
    assert_eq!(program["loops"][0]["at"]["instruction"], 5);
    assert_eq!(program["loops"][0]["rounds"], 40);
    let by_r6 = |split: &Value| split["differs_in"] == "r6" && split["set_at"]["instruction"] == 1;
    assert!(program["splits"].as_array().unwrap().iter().any(by_r6), "{}", program["splits"]);
    folder.run("profile a.o --format source").exits(0).prints(&["r7 += 1", "a loop: 40 rounds"]);
}

#[test]
fn a_rejected_program_is_profiled_up_to_its_rejection() {
    let folder = with_program("r0 = 0; top:; r0 += 1; if r0 != 0 goto top; exit");
    let program = &profile(&folder, "a.o")[0];
    assert_eq!(program["processed"], 1_000_001);
    assert_eq!(program["loops"][0]["processed"], 999_999);
    folder.run("profile a.o").exits(0).prints(&["would probably reject it: more than a million"]);
}

#[test]
fn values_and_capabilities_change_the_estimate() {
    let folder = with_program("r0 = *(u64 *)(r10 - 8); r0 = 2; exit");
    assert_eq!(profile(&folder, "a.o")[0]["rejection"], Value::Null);
    assert_eq!(profile(&folder, "a.o --low-capabilities")[0]["rejection"]["at"]["instruction"], 0);
    let folder = Folder::with(&["verify/mixed_verdicts.o"]);
    assert_ne!(
        profile(&folder, "mixed_verdicts.o"),
        profile(&folder, "mixed_verdicts.o --set checked=false")
    );
    folder.run("profile mixed_verdicts.o --set nothing=1").exits(2).says(&["no variable"]);
}

#[test]
fn names_stay_text_in_a_flame_graph() {
    let folder = with_program(LOOPS);
    folder.edit("a.o", |object| {
        let symbol = object.symbol_named("renumber").unwrap();
        object.symbols[symbol].name = "<script>&\x1b".to_owned();
    });
    let run = folder.run("profile a.o --format svg").exits(0);
    let run =
        run.prints(&["<title>&lt;script&gt;&amp;\\u{1b} (~", "loop at instruction 5", "</svg>"]);
    assert!(!run.stdout.contains("<script"));
}

#[test]
fn a_stack_that_the_target_would_refuse_gets_a_warning() {
    // Linux 6.1 rounds each frame up to 32 bytes, and 6.12 to 16.
    let warning = ["by estimate, Linux 6.1 would reject by_port", "by_port 288 + note 288"];
    let folder = with_frames(264);
    folder.run("stats functions.o").exits(0).prints(&["Estimate for 6.1", "~7"]).says(&warning);
    folder.run("check functions.o --baseline b.json --update").exits(0).says(&warning);
    assert_eq!(profile(&folder, "functions.o:by_port")[0]["deepest_chain"][1]["function"], "note");
    assert_eq!(with_frames(256).run("stats functions.o").exits(0).stderr, "");
}

#[test]
fn check_holds_estimates_to_the_baseline_only_on_request() {
    const CHECK: &str = "check a.o --baseline b.json";
    let (folder, dearer) = (with_program(LOOPS), with_program(&LOOPS.replace("20", "30")));
    folder.run(&format!("{CHECK} --update")).exits(0);
    dearer.write("b.json", folder.read("b.json"));
    dearer.run(CHECK).exits(0).prints(&["1 unchanged", "largest estimate for 6.1 is ~"]);
    dearer.run(&format!("{CHECK} --budget estimate=100")).exits(1).says(&["over the budget"]);
    dearer.run(&format!("{CHECK} --max-growth estimate=1%")).exits(0).says(&["has no estimates"]);
    folder.run(&format!("{CHECK} --update --kernel 6.1")).exits(0);
    folder.run(&format!("{CHECK} --update")).exits(0);
    dearer.write("b.json", folder.read("b.json"));
    dearer.run(CHECK).exits(1).says(&["estimate on 6.1 grew"]);
}

#[cfg(feature = "verify")]
mod with_kernels {
    use ebpf_opt_verify::testing::stock_kernels;

    use super::*;

    #[test]
    fn a_real_log_gives_the_counts_by_function() {
        let folder = Folder::with(&["functions.o"]);
        for (image, series) in stock_kernels().iter().zip(["6.1", "6.12"]) {
            let real = profile(&folder, &format!("functions.o --kernel-image {}", image.display()));
            let estimates = profile(&folder, &format!("functions.o --kernel {series}"));
            for (real, estimate) in
                real.as_array().unwrap().iter().zip(estimates.as_array().unwrap())
            {
                assert_eq!(real["estimated"], false);
                assert_eq!(real["processed"], sum(&real["instructions"]));
                assert_eq!(real["functions"], estimate["functions"]);
            }
        }
    }

    #[test]
    fn a_newer_kernel_does_not_hide_what_the_target_rejects() {
        let [old, new] = &stock_kernels()[..] else { return };
        let folder = with_frames(240);
        folder.edit("functions.o", |object| {
            let callee = object.function_named("note").unwrap();
            object.functions[callee].code =
                assemble("r0 = 0\n*(u64 *)(r10 - 272) = r0\nexit").unwrap();
        });
        let verify = format!("verify functions.o --kernel-image {}", new.display());
        folder.run(&verify).exits(0).says(&["Linux 6.1 would reject by_port"]);
        let real =
            profile(&folder, &format!("functions.o:by_port --kernel-image {}", old.display()));
        assert!(real[0]["rejection"]["reason"].as_str().unwrap().contains("combined stack size"));
        assert_eq!(sum(&real[0]["functions"]), 7);
    }
}
