use crate::support::{Folder, ebpf_opt, fixture};

#[test]
fn lists_code_with_source_lines() {
    ebpf_opt(["dump", &fixture("xdp_ports.o")]).exits(0).prints(&[
        "port_filter:",
        "; xdp_ports.c:",
        "exit",
    ]);
}

#[test]
fn a_program_comes_with_its_callees_and_without_its_neighbours() {
    let run = Folder::with(&["functions.o"]).run("dump functions.o:by_port").exits(0);
    assert!(!run.prints(&["by_port:", "score_of:", "weigh:"]).stdout.contains("by_protocol"));
}

#[test]
fn an_unknown_program_gets_the_list_of_programs() {
    let run = Folder::with(&["functions.o"]).run("dump functions.o:by_prot");
    run.exits(2).says(&["functions.o: ", "by_protocol, by_port"]);
}

#[test]
fn a_file_name_may_hold_a_colon() {
    let folder = Folder::new();
    folder.copy("packed.o", "at-12:00.o");
    folder.run("dump at-12:00.o").exits(0).prints(&["reflect:"]);
    folder
        .run("dump at-12:00.o:reflect --dot")
        .exits(0)
        .prints(&["digraph {", "label=\"reflect\""]);
}

#[test]
fn a_diff_of_code_shows_only_the_lines_that_changed() {
    let folder = crate::support::Folder::with(&["functions.o"]);
    folder.run("diff functions.o functions.o --code").exits(0).prints(&["The code is the same."]);
    folder.run("optimize functions.o -o out.o --max-rewrites 1").exits(0);
    let text =
        folder.run("diff functions.o out.o --code").exits(0).prints(&["; ", "\n-   "]).stdout;
    assert!(text.lines().count() < 12, "{text}");
}
