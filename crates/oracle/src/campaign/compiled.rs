//! The campaign on generated C, loaded by libbpf against kernels whose structures differ.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ebpf_ir::{CoreReloc, Object};
use ebpf_opt::KernelVersion;
use ebpf_opt_verify::{self as verify, Error, Guest, Loaded};
use tempfile::TempDir;

use super::{Failure, INPUTS, Settings, Symptom, Tally, Trouble, attempt, interpret};
use crate::generate::c::{COMPILERS, KERNEL_TASKS, compile, kernel_source, source};
use crate::generate::{Input, PROGRAM, inputs};
use crate::image::Image;
use crate::kernel;
use crate::link::link_with;

/// An object and its rewrite, kept for the stock kernels.
struct Rewritten {
    title: String,
    objects: [Vec<u8>; 2],
}

/// Compiles, optimizes and compares programs.
pub struct Campaign {
    /// Holds an object with the BTF of each of [`KERNEL_TASKS`].
    kernels: TempDir,
    rewritten: Vec<Rewritten>,
}

/// Links as if every field lay further on than it was compiled to.
fn image(bytes: &[u8]) -> Result<Image, Failure> {
    let moved = |core: &CoreReloc, value| {
        if core.kind == CoreReloc::FIELD_OFFSET { value + 24 } else { value }
    };
    let object = Object::read(bytes).map_err(|error| Symptom::Error.with(error))?;
    link_with(&object, moved).map_err(|error| Symptom::Error.with(error))
}

impl Campaign {
    /// Builds the kernels' BTF.
    pub fn new() -> Result<Self, Trouble> {
        let campaign = Self { kernels: TempDir::new()?, rewritten: Vec::new() };
        for (index, members) in KERNEL_TASKS.into_iter().enumerate() {
            fs::write(campaign.btf(index), compile(&kernel_source(members), COMPILERS[3])?)?;
        }
        Ok(campaign)
    }

    fn btf(&self, index: usize) -> PathBuf {
        self.kernels.path().join(index.to_string())
    }

    /// Checks the program with this number. `report` hears of each new kind of failure.
    pub fn examine(
        &mut self,
        number: u64,
        tally: &mut Tally,
        mut report: impl FnMut(String),
    ) -> Result<(), Trouble> {
        let compiler = COMPILERS[number as usize % COMPILERS.len()];
        tally.count("C programs");
        let before = match compile(&source(number), compiler) {
            Ok(object) => object,
            // A few programs need more stack, or an instruction, that the compiler does not have.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(()),
            Err(error) => return Err(format!("cannot run {}: {error}", compiler.0).into()),
        };
        tally.count("C programs compiled");
        let settings = Settings::numbered(number, KernelVersion::new(6, 1))
            [number as usize / COMPILERS.len() % 2];
        let title = format!("C program {number} ({} -mcpu={}, {settings})", compiler.0, compiler.1);
        let optimize =
            |settings: Settings| attempt(|| ebpf_opt::optimize(&before, &settings.options()));
        let check = |settings, tally: &mut Tally| match optimize(settings) {
            Ok(output) => self.compare(number, [&before, &output.bytes], tally),
            Err(failure) => Ok(Some(failure)),
        };
        if let Some(Failure { symptom, detail }) = check(settings, tally)? {
            let fails = |settings| {
                check(settings, &mut Tally::default()).is_ok_and(|failure| failure.is_some())
            };
            let (guilty, pass) =
                settings.blame(|settings| Some(optimize(settings).ok()?.report), fails);
            if tally.is_news(symptom, &pass) {
                report(format!(
                    "{symptom:?} after {pass}, at fuel {}: {title}\n{detail}",
                    guilty.fuel.unwrap_or(0)
                ));
            }
        } else if let Ok(output) = optimize(settings) {
            tally.count_rewrites(&output.report);
            self.rewritten.push(Rewritten { title, objects: [before, output.bytes] });
        }
        Ok(())
    }

    fn compare(
        &self,
        number: u64,
        objects: [&[u8]; 2],
        tally: &mut Tally,
    ) -> Result<Option<Failure>, Trouble> {
        let before = image(objects[0]).map_err(|failure| failure.detail)?;
        let inputs: Vec<Input> = inputs(&before, number).take(INPUTS).collect();
        tally.count("C outputs interpreted");
        if let Err(failure) =
            image(objects[1]).and_then(|after| interpret(&before, &after, &inputs))
        {
            return Ok(Some(failure));
        }
        let checks = [
            "C outputs run with fields as compiled",
            "C outputs run with fields moved",
            "C outputs run with fields resized",
            "C outputs run with a field missing",
        ];
        for (index, check) in checks.into_iter().enumerate() {
            let options = verify::Options::new().target_btf(self.btf(index));
            let [old, new] = match objects.map(|object| verify::load(object, &options)) {
                [Ok(old), Ok(new)] => [old, new],
                [Ok(_), Err(Error::NotLoaded { failure, .. })] => {
                    return Ok(Some(Symptom::Rejected.with(format!("{check}: {}", failure.log))));
                }
                [Err(Error::NotLoaded { .. }), _] => continue,
                [Err(error), _] | [_, Err(error)] => return Err(error.into()),
            };
            tally.count(check);
            for input in &inputs {
                let run =
                    |loaded: &Loaded| kernel::run(loaded.program(PROGRAM)?, loaded.maps(), input);
                if let Some(difference) = run(&old)?.difference(&run(&new)?) {
                    return Ok(Some(
                        Symptom::KernelBehaviour.with(format!("{check}: {difference}")),
                    ));
                }
            }
        }
        Ok(None)
    }

    /// Offers every program examined so far to a stock kernel, as root and with low capabilities.
    /// The caller's `main` must serve guests.
    pub fn offer(
        &self,
        image: &Path,
        tally: &mut Tally,
        mut report: impl FnMut(String),
    ) -> Result<(), Trouble> {
        let guest = Guest::new(image).timeout(std::time::Duration::from_secs(3600));
        for (low, symptom) in
            [(false, Symptom::Rejected), (true, Symptom::RejectedWithLowCapabilities)]
        {
            let options = verify::Options::new().low_capabilities(low);
            let objects = self.rewritten.iter().flat_map(|pair| &pair.objects);
            let requests: Vec<_> = objects.map(|object| (&object[..], &options)).collect();
            let answers =
                guest.verify(&requests, |_| {})?.into_iter().collect::<Result<Vec<_>, _>>()?;
            for (pair, answers) in self.rewritten.iter().zip(answers.chunks(2)) {
                let [old, new] = [0, 1].map(|side| &answers[side].programs[0].verdict);
                match new.failure() {
                    None => tally.count("C outputs accepted by a stock kernel, as root or not"),
                    Some(failure) if old.is_accepted() => {
                        tally.is_news(symptom, "an unknown pass");
                        report(format!(
                            "{symptom:?} on {}: {}\n{}",
                            answers[0].kernel, pair.title, failure.log
                        ));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(())
    }
}
