//! Retries, against a kernel that rejects whatever a test tells it to.

use std::cell::RefCell;

use ebpf_ir::Object;

use super::{Memory, Origins, Rewrite, attempt, retry};
use crate::verify::{Failure, ProgramVerdict, Question, Retry, Verdict, Verification};
use crate::{ErrorKind, Options, Output, Result};

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A program's disassembly, with the functions that it calls.
fn code(object: &[u8], program: &str) -> String {
    crate::dump(object, Some(program), crate::DumpFormat::Listing).unwrap()
}

fn settle(
    input: &[u8],
    origins: Origins<'_>,
    rejects: impl Fn(&[u8], &str) -> bool,
) -> Result<Output> {
    let answer = |question: &Question<'_>| {
        let program = |program: crate::ProgramStats| {
            let failure = rejects(question.bytes, &program.name).then(|| Failure::new("no"));
            let verdict = if failure.is_some() { Verdict::Rejected } else { Verdict::Accepted };
            ProgramVerdict { failure, ..ProgramVerdict::new(&program.name, verdict) }
        };
        let programs =
            crate::stats(question.bytes).unwrap().programs.into_iter().map(program).collect();
        vec![Verification { kernel: "6.1".into(), programs, ..Verification::default() }]
    };
    let (rewrite, options) =
        (Rewrite { object: Object::read(input).unwrap(), origins }, Options::new());
    let first = attempt::run(&rewrite, &options, &[])?;
    let ask = |questions: &[Question<'_>]| Ok(questions.iter().map(answer).collect());
    Ok(retry::settle_all(&[rewrite], vec![first], &options, &ask)?.remove(0))
}

fn retries(output: &Output) -> Vec<(&str, &Retry)> {
    let programs = &output.report.verification[0].programs;
    assert!(programs.iter().all(|program| program.verdict == Verdict::Accepted));
    programs.iter().filter_map(|program| Some((&*program.name, program.retry.as_ref()?))).collect()
}

#[test]
fn a_regressed_program_loses_one_pass_if_that_is_enough() {
    let input = fixture("packed.o");
    let full = crate::optimize(&input, &Options::new()).unwrap();
    let output =
        settle(&input, Origins::Unchanged(&input), |bytes, _| bytes == full.bytes).unwrap();
    let [("reflect", Retry { skipped, kept: false, .. })] = retries(&output)[..] else {
        panic!("{:?}", output.report)
    };
    let without = crate::optimize(&input, &Options::new().skip(&skipped[0])).unwrap();
    let code = |bytes: &[u8]| Object::read(bytes).unwrap().functions;
    assert!(code(&output.bytes) == code(&without.bytes));
    assert!(output.bytes != full.bytes && output.report.slots_after < output.report.slots_before);
}

#[test]
fn at_worst_a_program_is_kept_and_the_others_stay_optimized() {
    let input = fixture("tail_calls.o");
    let rejects =
        |bytes: &[u8], name: &str| name == "dispatch" && code(bytes, name) != code(&input, name);
    let output = settle(&input, Origins::Unchanged(&input), rejects).unwrap();
    assert!(matches!(retries(&output)[..], [("dispatch", Retry { kept: true, .. })]));
    assert_eq!(code(&output.bytes, "dispatch"), code(&input, "dispatch"));
    let full = crate::optimize(&input, &Options::new()).unwrap();
    assert_eq!(code(&output.bytes, "on_ipv4"), code(&full.bytes, "on_ipv4"));
}

#[test]
fn a_kept_program_keeps_the_functions_that_it_shares() {
    let input = fixture("functions.o");
    let rejects =
        |bytes: &[u8], name: &str| name == "by_port" && code(bytes, name) != code(&input, name);
    let output = settle(&input, Origins::Unchanged(&input), rejects).unwrap();
    assert!(matches!(retries(&output)[..], [("by_port", Retry { kept: true, .. })]));
    assert_eq!(code(&output.bytes, "by_port"), code(&input, "by_port"));
}

#[test]
fn if_any_change_is_rejected_the_output_is_the_input() {
    let input = fixture("functions.dwarf.o");
    let output = settle(&input, Origins::Unchanged(&input), |bytes, _| bytes != input).unwrap();
    assert!(output.bytes == input && !output.report.changed && !output.report.dropped_dwarf);
}

#[test]
fn a_derived_program_that_never_loads_is_an_error_only_if_its_parts_do() {
    let (input, member) = (fixture("packed.o"), fixture("gcc.o"));
    let origins = || Origins::Derived {
        inputs: vec![&member],
        made_of: vec![("reflect".into(), vec![(0, "renumber".into())])],
    };
    let error = settle(&input, origins(), |_, name| name == "reflect").unwrap_err();
    assert_eq!(
        (error.kind(), error.rejected_programs()),
        (ErrorKind::Rejected, &["reflect".to_owned()][..])
    );

    let output = settle(&input, origins(), |_, _| true).unwrap();
    let program = &output.report.verification[0].programs[0];
    assert_eq!((program.verdict, program.original_fails), (Verdict::Rejected, true));
    assert_eq!(
        settle(&input, Origins::Guarded { has_code: false, unwalked: Vec::new() }, |_, _| true)
            .unwrap_err()
            .kind(),
        ErrorKind::Rejected
    );
}

#[test]
fn an_input_is_verified_once_however_often_it_is_asked_about() {
    let (memory, batches) = (Memory::default(), RefCell::new(Vec::new()));
    // Each answer gives its question's bytes for the kernel's name.
    let kernel = |questions: &[Question<'_>]| {
        let names = questions.iter().map(|question| String::from_utf8_lossy(question.bytes));
        batches.borrow_mut().push(String::from_iter(names.clone()));
        let answer = |name: std::borrow::Cow<str>| {
            vec![Verification { kernel: name.into(), ..Verification::default() }]
        };
        Ok(names.map(answer).collect())
    };
    // Letters are inputs, and digits outputs.
    for text in ["aba1a", "b2ca1", "cab"] {
        let questions = text.as_bytes().chunks(1).map(|bytes| {
            let input = bytes[0].is_ascii_alphabetic().then_some(0);
            Question { input, ..Question::about(bytes, 0) }
        });
        let answers = memory.ask(&Vec::from_iter(questions), &kernel).unwrap();
        assert_eq!(String::from_iter(answers.iter().map(|answer| &*answer[0].kernel)), text);
    }
    assert_eq!(batches.into_inner(), ["ab1", "2c1"]);
    assert_eq!(memory.recall(b"c")[0].kernel, "c");
}
