//! Hands the validator what the passes do to an object, or two versions that a test has made.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::time::Duration;

use ebpf_ir::{Entity, FuncId, Object};
use ebpf_opt_peephole::{Options, optimize_observed};
use ebpf_opt_prove::{Premises, Prover, Record, Unproved, Versions};

/// The name of a function, and its first step that is not proved.
pub type Verdict = (String, Option<Unproved>);

/// Optimizes an object, and judges each function that changes.
pub fn unproved_steps(
    original: &Object,
    options: &Options,
    patience: Duration,
) -> Result<Vec<Verdict>, Box<dyn Error>> {
    let (record, mut output) = (Record::new(original), original.clone());
    optimize_observed(&mut output, options, &|step| record.observe(step))?;
    let premises = Premises { oldest: options.target.kernel.numbers(), frozen: BTreeMap::new() };
    let (versions, prover) = (Versions::new(&record, &output, &premises), Prover::start(patience)?);
    let verdict = |id| Ok((original.function_name(id).into_owned(), prover.judge(&versions, id)?));
    versions.changed().map(verdict).collect()
}

/// Why the first function of `after` is not proved to be that of `before`, on Linux 6.1 and later.
pub fn unproved_change(
    before: &Object,
    after: &Object,
    replaces_calls: bool,
) -> io::Result<Option<Unproved>> {
    let (record, id) = (Record::new(before), FuncId::new(0));
    record.add(
        after,
        id,
        [before, after].map(|object| &object.functions[id].code),
        &[],
        replaces_calls,
    );
    let premises = Premises { oldest: (6, 1), frozen: BTreeMap::new() };
    Prover::start(Duration::MAX)?.judge(&Versions::new(&record, after, &premises), id)
}
