//! Programs that load apart, and would not as one.

use ebpf_opt::fuse::{Chain, Member};
use ebpf_opt::inline::{Inliner, Slot};
use ebpf_opt::{ErrorKind, Options};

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
fn a_chain_past_the_million_is_refused_with_each_share() {
    let input = fixture("stages");
    let chain = |files: &[&'static str]| {
        let members = files.iter().map(|file| Member::new(file, &input).program("third"));
        Chain::new(members).fuse(&Options::new())
    };
    chain(&["a.o", "b.o"]).unwrap();
    let error = chain(&["a.o", "b.o", "c.o", "d.o"]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    let text = error.to_string();
    assert!(
        text.contains("more than a million") && text.matches("third 33").count() == 4,
        "{text}"
    );
}
