//! A fault of the machine loses nothing and leaves nothing behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

use ebpf_ir::Binding;
use ebpf_ir::text::assemble;
use ebpf_opt_verify::testing;

use crate::support::Folder;

/// Runs `script` beside `packed.o`, and sees that nothing there changed.
#[track_caller]
fn leaves_all_alone(script: &str) -> crate::support::Run {
    let folder = Folder::with(&["packed.o"]);
    let before = folder.read("packed.o");
    let run = folder.shell(script);
    assert!(folder.read("packed.o") == before);
    assert_eq!(folder.names(), ["packed.o"]);
    run
}

#[test]
fn killed_in_mid_write() {
    // The kernel ends the process as its file passes 1 KiB.
    let run = leaves_all_alone(r#"ulimit -c 0 -f 1; exec "$0" optimize packed.o -o packed.o"#);
    assert_eq!(run.status, None);
}

#[test]
fn a_write_that_fails_half_way() {
    let run = leaves_all_alone(r#"trap "" XFSZ; ulimit -f 1; "$0" optimize packed.o -o packed.o"#);
    run.exits(2).says(&["packed.o: cannot write it: File too large"]);
}

#[test]
fn a_missing_folder() {
    let run = leaves_all_alone(r#""$0" optimize packed.o -o nowhere/out.o"#);
    run.exits(2).says(&["nowhere/out.o: cannot write it: No such file"]);
}

#[test]
fn a_full_disk_and_a_read_only_one() {
    let folder = Folder::with(&["packed.o"]);
    if folder.shell("unshare --mount true").status != Some(0) {
        return testing::skip("mounting a small disk needs root");
    }
    for (spoil, cause) in
        [("cat /dev/zero >disk/filler", "No space left"), ("mount -o remount,ro disk", "Read-only")]
    {
        let script = format!(
            r#"mkdir -p disk; mount -t tmpfs -o size=64k none disk; cp packed.o disk; touch disk/filler
            {spoil} 2>/dev/null
            "$0" optimize disk/packed.o -o disk/packed.o; status=$?
            cmp packed.o disk/packed.o && ls -A disk && exit $status"#
        );
        let run = folder.shell(&format!("unshare --mount bash -c '{script}' \"$0\""));
        assert_eq!(
            run.exits(2).says(&["disk/packed.o: cannot write it", cause]).stdout,
            "filler\npacked.o\n"
        );
    }
}

#[test]
fn an_unwritable_folder() {
    let run = leaves_all_alone(
        r#"chmod a-w .; [ "$UID" != 0 ] || drop="setpriv --bounding-set=-all"
        $drop "$0" optimize packed.o -o packed.o; status=$?; chmod u+w .; exit $status"#,
    );
    run.exits(2).says(&["packed.o: cannot write it: Permission denied"]);
}

#[test]
fn output_onto_the_input_keeps_links_and_permissions() {
    let folder = Folder::with(&["packed.o"]);
    folder.run("optimize packed.o -o expected.o").exits(0);
    fs::set_permissions(folder.path("packed.o"), Permissions::from_mode(0o640)).unwrap();
    symlink("packed.o", folder.path("link.o")).unwrap();
    folder.run("optimize link.o -o link.o").exits(0);
    assert!(folder.read("packed.o") == folder.read("expected.o"));
    assert!(folder.path("link.o").is_symlink());
    assert_eq!(folder.path("packed.o").metadata().unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(folder.names(), ["expected.o", "link.o", "packed.o"]);
}

#[test]
fn a_link_that_leads_to_no_file_stays_a_link() {
    let folder = Folder::with(&["packed.o"]);
    folder.shell("mkdir links; ln -s ../new.o links/out.o; ln -s loop.o loop.o").exits(0);
    folder.run("optimize packed.o -o links/out.o").exits(0);
    folder.run("optimize packed.o -o loop.o").exits(2).says(&["symbolic links"]);
    assert!(folder.path("links/out.o").is_symlink() && folder.path("loop.o").is_symlink());
    assert_eq!(folder.path("new.o").metadata().unwrap().permissions().mode() & 0o111, 0);
}

#[test]
fn pipes_stay_pipes() {
    let folder = Folder::with(&["packed.o"]);
    folder.run("optimize packed.o -o expected.o").exits(0);
    folder.shell(r#"mkfifo pipe; timeout 60 cat pipe >got.o & "$0" optimize <(cat packed.o) -o pipe; wait"#).exits(0);
    assert!(folder.read("got.o") == folder.read("expected.o"));
    assert!(folder.path("pipe").metadata().unwrap().file_type().is_fifo());
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    leaves_all_alone(r#""$0" stats packed.o >/dev/full"#)
        .exits(2)
        .says(&["standard output", "No space left"]);
}

#[test]
fn an_output_is_never_mixed_with_the_report() {
    for name in ["-", "/dev/stdout", "/dev/fd/1"] {
        let run = leaves_all_alone(&format!(r#""$0" optimize packed.o -o {name}"#));
        assert_eq!(run.exits(2).says(&["standard output carries the report"]).stdout, "");
    }
}

#[test]
fn where_no_thread_may_start_the_output_is_the_same() {
    let folder = Folder::with(&["gcc.o"]);
    folder.edit("gcc.o", |object| {
        let xdp = object.section_named("xdp").unwrap();
        for index in 0..4 {
            let code = assemble(&format!("{}exit", format!("r0 = {index}\n").repeat(2000)));
            object.add_function(&format!("long{index}"), Binding::Global, xdp, code.unwrap());
        }
    });
    folder.run("optimize gcc.o -o expected.o").exits(0);
    // No stack of this size can be had.
    folder.shell(r#"RUST_MIN_STACK=$((1 << 60)) "$0" optimize gcc.o -o out.o"#).exits(0);
    assert!(folder.read("out.o") == folder.read("expected.o"));
}
