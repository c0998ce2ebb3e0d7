//! Running the passes under the validator, and giving up the functions that it does not prove.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use ebpf_ir::{FuncId, Object};
use ebpf_opt_peephole::{self as peephole, parallel};
use ebpf_opt_prove::{Premises, Prover, Record, Versions};

use crate::{Error, ErrorKind, Options, Proof, Result, UnprovedFunction};

fn no_solver(cause: io::Error) -> Error {
    let message = match cause.kind() {
        io::ErrorKind::NotFound => "a proof needs z3, and there is none on PATH; install it".into(),
        _ => format!("a proof needs z3, which failed: {cause}"),
    };
    Error::new(ErrorKind::NoSolver, message)
}

fn usage(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Usage, cause)
}

/// A byte is frozen once all its bits are given.
fn premises(object: &Object, settings: &peephole::Options) -> Result<Premises> {
    let mut given = BTreeMap::<_, (u8, u8)>::new();
    for setting in &settings.set {
        let assignment = setting.resolve(object).map_err(usage)?;
        let start = assignment.variable.offset + assignment.offset;
        for (at, (byte, mask)) in (start..).zip(assignment.bytes.iter().zip(&assignment.mask)) {
            let (value, bits) = given.entry((assignment.variable.section, at)).or_default();
            (*value, *bits) = (*value & !mask | byte, *bits | mask);
        }
    }
    let frozen = given.into_iter().filter(|(_, (_, bits))| *bits == u8::MAX);
    let oldest = settings.target.kernel.numbers();
    Ok(Premises { oldest, frozen: frozen.map(|(place, (value, _))| (place, value)).collect() })
}

/// The verdict on each function of `original` that has changed.
fn judge(prover: &Prover, original: &Object, versions: &Versions) -> Result<Proof> {
    let slots = |id: FuncId| original.functions[id].code.slots.len();
    let verdicts = parallel::by_size(versions.changed().collect(), slots, true, |id| {
        prover.judge(versions, id)
    });
    let mut proof = Proof::default();
    for (id, verdict) in verdicts {
        let name = original.function_name(id).into_owned();
        match verdict.map_err(no_solver)? {
            None => proof.proved.push(name),
            Some(why) => proof.unproved.push(UnprovedFunction {
                name,
                reason: why.to_string(),
                refuted: why.is_refuted,
            }),
        }
    }
    Ok(proof)
}

/// Runs the passes, and adds to `proof` if the options ask for one.
pub(super) fn optimize(
    object: &mut Object,
    mut settings: peephole::Options,
    options: &Options,
    proof: &mut Option<Proof>,
) -> Result<peephole::Report> {
    let Some(patience) = options.proof_time else {
        return peephole::optimize(object, &settings).map_err(usage);
    };
    let (prover, proof) =
        (Prover::start(patience).map_err(no_solver)?, proof.get_or_insert_default());
    // What one function gives up may change its callers, so all is done again.
    loop {
        let (record, mut output) = (Record::new(object), object.clone());
        let report =
            peephole::optimize_observed(&mut output, &settings, &|step| record.observe(step))
                .map_err(usage)?;
        let premises = premises(object, &settings)?;
        let Proof { proved, unproved, .. } =
            judge(&prover, object, &Versions::new(&record, &output, &premises))?;
        if unproved.is_empty() {
            proof.proved.extend(proved);
            *object = output;
            return Ok(report);
        } else if let Some(changed) = unproved.iter().find(|it| settings.leave.contains(&it.name)) {
            let message = format!(
                "{} changed although it was to be left alone, which is a bug in ebpf-opt",
                changed.name
            );
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        settings.leave.extend(unproved.iter().map(|function| function.name.clone()));
        proof.unproved.extend(unproved);
    }
}

/// Compares an object with what was made of it in one step. Nothing is given up.
pub(crate) fn compare(
    before: &Object,
    after: &Object,
    patience: Duration,
    options: &Options,
) -> Result<Proof> {
    let premises = Premises { oldest: options.target().kernel.numbers(), frozen: BTreeMap::new() };
    let (prover, record) = (Prover::start(patience).map_err(no_solver)?, Record::new(before));
    judge(&prover, before, &Versions::new(&record, after, &premises))
}
