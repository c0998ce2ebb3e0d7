//! `stats`, `diff` and `check`, without a kernel.

use ebpf_ir::text::assemble;
use serde_json::{Value, json};

use crate::support::{Folder, command, fixture};

const CHECK: &str = "check a.o --baseline base.json";

/// Makes `a.o` a program of `slots` slots.
fn build(folder: &Folder, slots: usize) {
    folder.copy("gcc.o", "a.o");
    let code = assemble(&format!("{}exit", "r0 = 2\n".repeat(slots - 1))).unwrap();
    folder.edit("a.o", |object| {
        let program = object.programs().next().unwrap();
        object.functions[program].code = code;
    });
}

fn with_baseline(slots: usize) -> Folder {
    let folder = Folder::new();
    build(&folder, slots);
    folder.run(&format!("{CHECK} --update")).exits(0);
    folder
}

fn program(object: &str, name: &str) -> Value {
    let report =
        crate::support::ebpf_opt(["stats", &fixture(object), "--format", "json"]).exits(0).json();
    report["objects"][0]["programs"]
        .as_array()
        .unwrap()
        .iter()
        .find(|program| program["name"] == name)
        .unwrap()
        .clone()
}

#[test]
fn stats_count_callees_maps_and_tail_calls() {
    let listing = crate::support::ebpf_opt(["dump", &fixture("functions.o:by_port")]).stdout;
    let own_slots =
        |line: &str| line.strip_suffix(" slots")?.rsplit(' ').next()?.parse::<u64>().ok();
    let by_port = program("functions.o", "by_port");
    assert_eq!(by_port["slots"], listing.lines().filter_map(own_slots).sum::<u64>());
    assert_eq!(program("xdp_blocklist.o", "blocklist")["maps"], 3);
    assert_eq!(program("xdp_ports.o", "port_filter")["maps"], 3, "two, and .rodata");
    assert_eq!(program("legacy.o", "account")["maps"], 1);
    assert_eq!(program("tail_calls.o", "on_ipv4")["tail_calls"], 0);
    assert_ne!(program("tail_calls.o", "dispatch")["tail_calls"], 0);
    assert_eq!(
        program("packed.big-endian.o", "reflect")["stack_depth"],
        program("packed.o", "reflect")["stack_depth"]
    );
}

#[test]
fn stack_depth_is_that_of_the_deepest_chain() {
    let folder = Folder::with(&["functions.o"]);
    folder.edit("functions.o", |object| {
        let id = |name| object.function_named(name).unwrap();
        let frame = |bytes: u32| format!("r0 = 0\n*(u64 *)(r10 - {bytes}) = r0\n");
        let bodies = [
            (
                id("by_port"),
                format!("{}call {}\ncall {}\nexit", frame(8), id("note"), id("score_of")),
            ),
            (id("note"), format!("{}exit", frame(64))),
            (id("score_of"), format!("{}call {}\nexit", frame(40), id("weigh"))),
            (id("weigh"), format!("{}exit", frame(32))),
        ];
        for (id, body) in bodies {
            object.functions[id].code = assemble(&body).unwrap();
        }
    });
    let report = folder.run("stats functions.o --format json").exits(0).json();
    assert_eq!(report["objects"][0]["programs"][1]["stack_depth"], 8 + 40 + 32);
}

#[test]
fn the_baseline_is_sorted_and_reads_well() {
    let expected = r#"{
  "version": 2,
  "objects": {
    "a.o": {
      "renumber": {
        "slots": 50,
        "stack_depth": 0,
        "maps": 0,
        "tail_calls": 0
      }
    }
  },
  "needs": {
    "a.o": {
      "oldest_kernel": "4.8",
      "newest_features": [
        "xdp"
      ],
      "helpers": [],
      "kfuncs": [],
      "maps": {}
    }
  }
}
"#;
    assert_eq!(String::from_utf8(with_baseline(50).read("base.json")).unwrap(), expected);
}

#[test]
fn the_baseline_does_not_depend_on_the_working_folder() {
    let folder = Folder::new();
    folder.copy("packed.o", "x86/a.o");
    folder.copy("gcc.o", "arm/a.o");
    folder.copy("functions.o", "arm/b.o");
    folder.run("check x86/a.o arm/a.o arm/b.o --baseline one.json --update").exits(0);
    let arguments = "check b.o ./a.o ../x86/a.o --baseline ../two.json --update".split(' ');
    assert!(
        command()
            .args(arguments)
            .current_dir(folder.path("arm"))
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(folder.read("one.json"), folder.read("two.json"));
    folder.run("check arm/a.o --baseline one.json").exits(0).prints(&["1 unchanged, 3 removed"]);
}

#[test]
fn growth_fails_past_its_allowance() {
    let folder = with_baseline(50);
    let saved = folder.read("base.json");
    folder.run(CHECK).exits(0).prints(&["1 unchanged"]);
    build(&folder, 55);
    folder
        .run(CHECK)
        .exits(1)
        .prints(&["renumber", "+5 (+10.0%)"])
        .says(&["a.o: renumber: slots grew from 50 to 55"]);
    for (allowance, status) in [
        ("4", 1),
        ("5", 0),
        ("9.9%", 1),
        ("10%", 0),
        ("maps=9", 1),
        ("slots=5,0", 0),
        ("any,slots=0", 1),
    ] {
        folder.run(&format!("{CHECK} --max-growth {allowance}")).exits(status);
    }
    build(&folder, 40);
    folder.run(CHECK).exits(0).prints(&["-10 (-20.0%)"]);
    assert_eq!(folder.read("base.json"), saved);
}

#[test]
fn budgets_hold_for_old_and_new_programs() {
    let folder = with_baseline(50);
    folder.copy("xdp_ports.o", "new.o");
    folder.run(&format!("{CHECK} --budget slots=50")).exits(0);
    folder
        .run(&format!("{CHECK} --budget slots=49"))
        .exits(1)
        .says(&["renumber: slots is 50, over the budget of 49"]);
    folder
        .run(&format!("{CHECK} new.o --budget maps=2"))
        .exits(1)
        .says(&["new.o: port_filter: maps is 3"]);
    folder.run(&format!("{CHECK} --budget processed=9")).exits(2).says(&["--verify"]);
    folder.run(&format!("{CHECK} --budget speed=9")).exits(2).says(&["stack_depth"]);
}

#[test]
fn added_and_removed_programs_are_reported() {
    let folder = with_baseline(50);
    folder.copy("packed.o", "a.o");
    folder
        .run(CHECK)
        .exits(0)
        .prints(&["reflect", "renumber", "1 added, 1 removed"])
        .says(&["nothing was compared"]);
}

#[test]
fn each_format_tells_the_same() {
    let folder = with_baseline(50);
    build(&folder, 55);
    let run = |format: &str| folder.run(&format!("{CHECK} --format {format}")).exits(1);
    let report = run("json").json();
    let figure = json!({"metric": "slots", "kernel": null, "before": 50, "after": 55});
    assert_eq!(report["passed"], false);
    assert_eq!(
        report["programs"][0]["violations"],
        json!([{"kind": "grew", "figure": figure, "allowed": {"by": 0}}])
    );
    run("markdown")
        .prints(&["| `a.o` | `renumber` | `slots` | 50 | 55 | +5 (+10.0%) | grew too much |"]);
    run("csv").prints(&[
        ",prog_size_base,prog_size_comp,prog_size_diff,",
        "\na.o,renumber,,,,,,50,55,5,",
    ]);
    folder
        .run("stats a.o --format csv")
        .prints(&["file_name,prog_name,verdict,total_insns,", "\na.o,renumber,,,,,55,,xdp,"]);
    folder.copy("packed.o", "b,c.o");
    let for_veristat = folder.run("stats ./a.o ./b,c.o --veristat").exits(0);
    for_veristat.prints(&[
        "file_name,prog_name,verdict,total_insns\na.o,renumber,",
        "\nb_c.o,reflect,success,",
    ]);
}

#[test]
fn a_bad_baseline_is_refused_and_kept() {
    const NO_FIGURES: &str = r#""kernels": {"6.1": {"verdict": "accepted"}}"#;
    let folder = with_baseline(50);
    let good = String::from_utf8(folder.read("base.json")).unwrap();
    for (text, cause) in [
        (good[..40].to_owned(), "damaged: EOF"),
        (String::new(), "damaged"),
        (good.replace("\"slots\": 50,", "<<<<<<< HEAD"), "line 6"),
        (good.replace("\"slots\"", "\"slot\""), "unknown field `slot`"),
        (good.replace("50", "-50"), "-50"),
        (good.replace("\"slots\"", &format!("{NO_FIGURES}, \"slots\"")), "lacks `processed`"),
        ("[".repeat(100_000), "damaged"),
        (r#"{"version": 3, "programs": []}"#.to_owned(), "version 3"),
        (r#"{"version": 2, "objects": {"a.o": {}}}"#.to_owned(), "lacks `needs`"),
    ] {
        folder.write("base.json", &text);
        folder.run(CHECK).exits(2).says(&["base.json: ", cause]);
        assert_eq!(folder.read("base.json"), text.as_bytes());
        folder.run(&format!("{CHECK} --update")).exits(0).says(&["is replaced"]);
        assert_eq!(folder.read("base.json"), good.as_bytes());
    }
    folder.run("check a.o --baseline none.json").exits(2).says(&["none.json: ", "--update"]);
    folder.run("check a.o --baseline a.o --update").exits(2).says(&["not a baseline"]);
}

#[test]
fn a_baseline_saved_on_windows_reads_the_same() {
    let folder = with_baseline(50);
    let text = String::from_utf8(folder.read("base.json")).unwrap();
    folder.write("base.json", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    folder.run(CHECK).exits(0).prints(&["1 unchanged"]);
}

#[test]
fn diff_reports_growth_and_does_not_fail_on_it() {
    let folder = Folder::new();
    build(&folder, 50);
    folder.write("old.o", folder.read("a.o"));
    build(&folder, 60);
    folder.run("diff old.o a.o").exits(0).prints(&["renumber", "+10 (+20.0%)"]);
    folder.run("diff a.o a.o").exits(0).prints(&["1 unchanged"]);
}
