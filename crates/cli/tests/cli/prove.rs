use serde_json::{Value, json};

use crate::support::{Folder, Run, command};

fn report(folder: &Folder, line: &str) -> Value {
    folder.run(&format!("{line} --format json")).exits(0).json()["objects"][0].take()
}

#[test]
fn a_proved_output_is_the_usual_one() {
    let folder = Folder::with(&["functions.o", "packed.o", "xdp_ports.o"]);
    for line in [
        "functions.o",
        "functions.o -O size",
        "functions.o -O fast",
        "packed.o",
        "xdp_ports.o --set closed_port=53",
    ] {
        let usual = report(&folder, &format!("optimize {line} -o usual.o"));
        let proof = report(
            &folder,
            &format!("optimize {line} -o proved.o --prove --proof-timeout 600"),
        )["proof"]
            .take();
        assert!(usual["proof"].is_null() && proof["proved"][0].is_string(), "{line}: {proof}");
        assert_eq!(proof["unproved"], json!([]), "{line}");
        assert!(folder.read("usual.o") == folder.read("proved.o"), "{line}");
    }
    folder.run("optimize packed.o -o out.o --prove").exits(0).prints(&["Proved", "Not covered"]);
}

#[test]
fn a_function_that_is_not_decided_in_time_stays_as_it_was() {
    let folder = Folder::with(&["packed.o"]);
    let line = "optimize packed.o -o out.o --prove --proof-timeout 0";
    folder.run(line).exits(0).prints(&["Proved 0 of", "Kept as it was", "in time"]);
    assert!(folder.read("out.o") == folder.read("packed.o"));
}

#[test]
fn without_z3_nothing_is_written() {
    let folder = Folder::with(&["packed.o"]);
    let mut command = command();
    command.args(["optimize", "packed.o", "-o", "out.o", "--prove"]).current_dir(folder.root());
    Run::of(command.env("PATH", folder.root())).exits(3).says(&["z3", "PATH"]);
    assert_eq!(folder.names(), ["packed.o"]);
}
