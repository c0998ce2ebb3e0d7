//! The running kernel as a judge of objects that need a real loader, for their kfuncs and CO-RE records.

use ebpf_opt_verify::{self as verify, Error, Loaded, Options};

use super::case::Case;
use super::cost::weigh_grown;
use super::in_kernel::Trial;
use super::{Failure, Symptom, Tally, Trouble};
use crate::generate::PROGRAM;
use crate::kernel::{is_repeatable, run};

/// Loads `after` wherever the original loads. One that was made for a `privileged` loader gets only that.
pub fn compare_loaded(
    trial: Trial,
    case: &Case,
    (after, privileged): (&[u8], bool),
    tally: &mut Tally,
) -> Result<Option<Failure>, Trouble> {
    let program = &case.image.programs[0];
    let before = case.file(program).map_err(|failure| failure.detail)?;
    let checks = [
        (false, Symptom::Rejected, "outputs accepted as root"),
        (true, Symptom::RejectedWithLowCapabilities, "outputs accepted with low capabilities"),
    ];
    let levels = if privileged || program.has_loop() { 1 } else { 2 };
    for (low, symptom, check) in checks.into_iter().take(levels) {
        let options = Options::new().low_capabilities(low);
        let verdict =
            |object| Ok::<_, Error>(verify::verify(object, &options)?.programs.remove(0).verdict);
        let Some(old) = verdict(&before)?.cost().map(|cost| cost.processed) else {
            return Ok(None);
        };
        let new = verdict(after)?;
        let Some(cost) = new.cost() else {
            return Ok(new
                .failure()
                .map(|failure| symptom.with(format!("{failure}\n{}", failure.log))));
        };
        tally.count(check);
        if let (Trial::Weigh, Err(failure)) = (trial, weigh_grown(old, cost.processed)) {
            return Ok(Some(failure));
        }
        if !low && trial == Trial::Run && is_repeatable(program) {
            tally.count("outputs run in the kernel");
            let loaded = [verify::load(&before, &options)?, verify::load(after, &options)?];
            let behaviour = |it: &Loaded, input| run(it.program(PROGRAM)?, it.maps(), input);
            for input in &case.inputs {
                let expected = behaviour(&loaded[0], input)?;
                if let Some(difference) = expected.difference(&behaviour(&loaded[1], input)?) {
                    // An address differs from load to load.
                    let is_steady =
                        behaviour(&verify::load(&before, &options)?, input)? == expected;
                    return Ok(is_steady.then(|| Symptom::KernelBehaviour.with(difference)));
                }
            }
        }
    }
    Ok(None)
}
