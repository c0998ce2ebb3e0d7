//! Programs that load apart, and would not as one.

use ebpf_opt::fuse::{Chain, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{ErrorKind, KernelVersion, Options, WarningKind};

use crate::outputs::fixture;

#[test]
fn inlining_stops_short_of_the_million() {
    let input = fixture("stages");
    let inliner = Inliner::new("stages.o", &input)
        .slot(Slot::new("stages", 1, "second"))
        .slot(Slot::new("stages", 2, "third"));
    let tail_calls = inliner.inline(&Options::new()).unwrap().report.tail_calls;
    let first = tail_calls.inlined.iter().find(|function| function.name == "first").unwrap();
    assert_eq!(first.targets.len(), 1, "{tail_calls:#?}");
    assert!(!tail_calls.kept.is_empty());
}

#[test]
fn a_chain_past_the_million_is_made_to_fit() {
    let input = fixture("stages");
    let chain = |files: &[&'static str]| {
        let members = files.iter().map(|file| Member::new(file, &input).program("third"));
        Chain::new(members).fuse(&Options::new())
    };
    let is_fitted = |files| {
        let warnings = chain(files).unwrap().report.warnings;
        warnings.iter().any(|warning| warning.kind == WarningKind::Fitted)
    };
    assert!(!is_fitted(&["a.o", "b.o"]));
    assert!(is_fitted(&["a.o", "b.o", "c.o", "d.o"]));
}

/// Linux 5.10 has neither `bpf_loop` nor `may_goto`, so it follows each round of these loops.
#[test]
fn a_chain_that_cannot_be_made_to_fit_is_refused_with_each_share() {
    let input = fixture("stages");
    let members =
        ["a.o", "b.o", "c.o", "d.o"].map(|file| Member::new(file, &input).program("third"));
    let error =
        Chain::new(members).fuse(&Options::new().kernel(KernelVersion::new(5, 10))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    let text = error.to_string();
    assert!(
        text.contains("more than a million") && text.matches("third 33").count() == 4,
        "{text}"
    );
}
