//! `fit`: what it mends, what it leaves alone, and what it refuses.

use ebpf_opt_verify::testing;

use crate::support::Folder;

/// Each program of `fixtures/fit/`, the flags that it needs, and the remedy that it must get.
const CASES: &[(&str, &str, &str)] = &[
    ("call_that_never_returns", "", "end-function"),
    ("calls_in_loop", "", "global-function"),
    ("ctx_field_choice", "", "context-field"),
    ("fields_appended", "", "converge"),
    ("index_checked_on_copy", "", "restate-range"),
    ("isa_v4", "", "older-isa"),
    ("lost_on_the_way", "", "test-null-first"),
    ("packet_pointer_rebuilt", "", "restate-length"),
    ("parse_headers", "", "converge"),
    ("pointer_complement", "", "pointer-bits"),
    ("pointer_or", "", "pointer-bits"),
    ("rule_loop", "", "callback"),
    ("scan_text", "", "callback"),
    ("stack_one_frame", "--scratch-map", "scratch-map"),
    ("stack_two_frames", "", "inline"),
    ("tail_call_beside_subprogram", "--kernel 5.4", "inline"),
    ("tail_call_then_more", "", "split-frame"),
    ("tail_call_under_big_frame", "", "inline"),
    ("unused_fetch_add", "--kernel 5.10", "older-isa"),
];

fn folder_with(names: &[&str]) -> Folder {
    let folder = Folder::new();
    names.iter().for_each(|name| folder.copy(&format!("fit/{name}.o"), &format!("{name}.o")));
    folder
}

#[test]
fn rejected_programs_load_once_they_are_made_to_fit() {
    let folder = folder_with(&Vec::from_iter(CASES.iter().map(|case| case.0)));
    for (name, flags, remedy) in CASES {
        let flags = format!("--privileged {flags}");
        let line = format!("{name}.c:");
        folder
            .run(format!("fit {name}.o -o {name}.fit {flags}").trim_end())
            .exits(0)
            .prints(&[remedy, &line]);
        folder
            .run(format!("fit {name}.fit -o again {flags}").trim_end())
            .exits(0)
            .prints(&["fits as it is"]);
        assert!(folder.read("again") == folder.read(&format!("{name}.fit")), "{name}");
    }
    let outputs = Vec::from_iter(CASES.iter().map(|case| format!("{}.fit", case.0))).join(" ");
    for image in testing::stock_kernels().into_iter().filter(|it| !it.ends_with("vmlinuz-5.10")) {
        folder.run(&format!("verify {outputs} --kernel-image {}", image.display())).exits(0);
    }
}

#[test]
fn unsafe_programs_stay_rejected_and_the_line_is_named() {
    let folder = folder_with(&["unsafe"]);
    for (program, words) in [
        ("index_past_end", ["may truly be so", "text->out[ctx->rx_queue_index"]),
        ("cursor_past_end", ["may truly be so", "text->out[kept++]"]),
        ("packet_past_check", ["no earlier check", "p[20 + p[0] + 6]"]),
        ("no_test_for_null", ["may truly be NULL", "unsafe.c:"]),
        ("endless", ["may never end", "ebpf-opt guard"]),
        ("stack_past_top", ["may truly be so", "line, 96"]),
        ("callee_past_top", ["may truly be so", "sizeof(body) + 8"]),
    ] {
        for kernel in ["6.1", "6.12"] {
            let line = format!(
                "fit unsafe.o -o out --privileged --scratch-map --kernel {kernel} --program {program}"
            );
            folder.run(&line).exits(1).says(&words).says(&[program, "What to do"]);
        }
    }
    for kernel in ["6.1", "6.12"] {
        let line =
            format!("fit unsafe.o -o out --privileged --kernel {kernel} --program lent_past_top");
        folder.run(&line).exits(1).says(&["lent_past_top cannot be made to fit"]);
    }
    assert_eq!(folder.names(), ["unsafe.o"]);
}

#[test]
fn a_buffer_moves_into_a_map_only_when_that_is_asked_for() {
    let folder = folder_with(&["stack_one_frame"]);
    folder.run("fit stack_one_frame.o -o out").exits(1).says(&["512 bytes", "--scratch-map"]);
}

#[test]
fn a_loop_gets_may_goto_where_the_target_has_it() {
    let folder = folder_with(&["scan_text"]);
    let run =
        folder.run("fit scan_text.o -o out --kernel 6.12 --privileged --format json").exits(0);
    let change = &run.json()["changes"][0];
    assert_eq!(
        (&change["remedy"], &change["cost"]["each_round"]),
        (&"may-goto".into(), &true.into())
    );
}

#[test]
fn a_budget_is_met_or_the_least_work_is_named() {
    let folder = folder_with(&["fields_appended"]);
    folder.run("fit fields_appended.o -o loads --privileged").exits(0);
    let run = folder.run("fit loads -o out --privileged --budget 9000 --format json").exits(0);
    let program = &run.json()["programs"][0];
    assert!(
        program["processed_before"].as_u64() > Some(9000)
            && program["processed_after"].as_u64() <= Some(9000)
    );
    folder.run("fit out -o less --privileged --budget 100").exits(1).says(&["the budget is 100"]);
    folder.run("fit out -o less --budget 0").exits(2);
}

#[test]
fn what_needs_privilege_says_so() {
    let folder = folder_with(&["pointer_complement"]);
    folder
        .run("fit pointer_complement.o -o out")
        .exits(0)
        .says(&["only with CAP_PERFMON", "--privileged"]);
}

#[test]
fn the_running_kernel_confirms_the_output() {
    if testing::has_kernel() {
        let folder = folder_with(&["ctx_field_choice"]);
        folder
            .run("fit ctx_field_choice.o -o out --verify")
            .exits(0)
            .prints(&["context-field", "accepts 1 of 1"]);
    }
}
