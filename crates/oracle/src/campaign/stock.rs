//! The stock kernels as judges. A guest is slow, so bytecode is rewritten outside it.

use std::path::Path;

use ebpf_opt::KernelVersion;

use super::bytecode::Judge;
use super::case::Case;
pub use super::cost::weigh;
use super::in_kernel::{Trial, compare_in};
use super::loaded_objects::compare_loaded;
use super::{Failure, Job, Settings, Tally, Trouble};
use crate::generate::Recipe;
use crate::isa::{Order, decode, encode};
use crate::kernel::Kernel;

/// A recipe's number with the distinct outputs for it, and whether each is for a privileged loader.
pub type Prepared = (u64, Vec<(Vec<u8>, bool)>);

/// The series of an image that is named as in `vmlinuz-6.1` or `vmlinuz-6.1-early`.
pub fn series(image: &Path) -> Result<KernelVersion, Trouble> {
    let name = image.file_name().unwrap_or_default().to_string_lossy();
    let series = name.split('-').nth(1).ok_or_else(|| format!("{name} names no series"))?;
    Ok(series.parse()?)
}

/// Rewrites a recipe as [`Judge::examine`] would under the given kernel.
pub fn prepare(
    number: u64,
    job: Job,
    kernel: KernelVersion,
    tally: &mut Tally,
    mut report: impl FnMut(String),
) -> Prepared {
    let recipe = Recipe::numbered(number);
    let (case, mut outputs) = (Case::new(&recipe, job, false), Vec::new());
    for settings in Settings::for_job(job, recipe.style, kernel) {
        match case.rewrite(settings) {
            Ok(outcome) => {
                tally.count("outputs");
                let code = encode(&outcome.image.programs[0].code, Order::Little);
                outputs.push((
                    if case.needs_loader { outcome.bytes } else { code },
                    settings.privileged,
                ));
            }
            Err(Failure { symptom, detail }) => {
                if tally.is_news(symptom, &format!("{job:?}")) {
                    report(format!(
                        "program {number}: {symptom:?} in {job:?}, {settings}: {detail}"
                    ));
                }
            }
        }
    }
    outputs.dedup();
    (number, outputs)
}

/// Has the running kernel load and weigh each prepared output. `report` hears of failures.
pub fn load(
    kernel: &Kernel,
    job: Job,
    (number, outputs): &Prepared,
    tally: &mut Tally,
    mut report: impl FnMut(String),
) -> Result<(), Trouble> {
    let recipe = Recipe::numbered(*number);
    let case = Case::new(&recipe, job, false);
    tally.count("programs");
    for (output, privileged) in outputs {
        let failure = if case.needs_loader {
            compare_loaded(Trial::Weigh, &case, (output, *privileged), tally)?
        } else {
            let after = case.with_output(decode(output, Order::Little)?);
            compare_in(kernel, Trial::Weigh, &case, &after, tally)?
        };
        let Some(failure) = failure else { continue };
        // Each load of such an object takes a guest too long to shrink it there.
        if case.needs_loader {
            tally.is_news(failure.symptom, "an unknown pass");
            report(format!("{:?}: {}", failure.symptom, failure.detail));
            break;
        }
        // The judge finds the pass, and shrinks the program. The failure counts even if it cannot.
        let mut details = Tally { failures: tally.failures.clone(), ..Tally::default() };
        Judge::Stock(Kernel::new()?).examine(&recipe, job, &mut details, &mut report)?;
        if details.failures != tally.failures {
            tally.failures = details.failures;
        } else if tally.is_news(failure.symptom, "an unknown pass") {
            report(format!("{:?}: {}", failure.symptom, failure.detail));
        }
        break;
    }
    Ok(())
}
