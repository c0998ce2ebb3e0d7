//! The campaign on generated C, loaded by libbpf against kernels whose structures differ.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ebpf_ir::{CoreReloc, Object};
use ebpf_opt::{KernelVersion, Output, Report};
use ebpf_opt_verify::{self as verify, Error, Guest, Loaded, Verdict};
use tempfile::TempDir;

use super::{Failure, INPUTS, Settings, Symptom, Tally, Trouble, attempt, interpret, stock};
use crate::generate::c::{COMPILERS, KERNEL_TASKS, compile, kernel_source, source};
use crate::generate::{Input, PROGRAM, inputs};
use crate::image::Image;
use crate::kernel;
use crate::link::link_with;

const PATIENCE: Duration = Duration::from_secs(3600);

/// A compiled program, and how it is to be optimized.
#[derive(Clone)]
struct Sample {
    number: u64,
    compiler: (&'static str, &'static str),
    object: Vec<u8>,
    settings: Settings,
    has_loop: bool,
}

impl Sample {
    fn optimize(&self, settings: Settings) -> Result<Output<Report>, Failure> {
        attempt(|| ebpf_opt::optimize(&self.object, &settings.options()))
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, compiler: (compiler, cpu), settings, .. } = self;
        write!(f, "C program {number} ({compiler} -mcpu={cpu}, {settings})")
    }
}

/// Compiles, optimizes and compares programs.
pub struct Campaign {
    /// Holds an object with the BTF of each of [`KERNEL_TASKS`].
    kernels: TempDir,
    /// The programs that have passed here, for the stock kernels.
    samples: Vec<Sample>,
    keep: Option<PathBuf>,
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
    /// Builds the kernels' BTF. Programs that are reported go into the folder `keep`.
    pub fn new(keep: Option<PathBuf>) -> Result<Self, Trouble> {
        let campaign = Self { kernels: TempDir::new()?, samples: Vec::new(), keep };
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
        let object = match compile(&source(number), compiler) {
            Ok(object) => object,
            // A few programs need more stack, or an instruction, that the compiler does not have.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(()),
            Err(error) => return Err(format!("cannot run {}: {error}", compiler.0).into()),
        };
        tally.count("C programs compiled");
        let levels = Settings::numbered(number, KernelVersion::new(6, 12));
        let settings = levels[number as usize / COMPILERS.len() % 2];
        let has_loop = image(&object).map_err(|failure| failure.detail)?.programs[0].has_loop();
        let sample = Sample { number, compiler, object, settings, has_loop };
        let check = |settings, tally: &mut Tally| match sample.optimize(settings) {
            Ok(output) => {
                tally.count_rewrites(&output.report);
                self.compare(number, [&sample.object, &output.bytes], &output.report, tally)
            }
            Err(failure) => Ok(Some(failure)),
        };
        let Some(failure) = check(settings, tally)? else {
            self.samples.push(sample);
            return Ok(());
        };
        let fails = |settings| {
            check(settings, &mut Tally::default()).is_ok_and(|failure| failure.is_some())
        };
        let (guilty, pass) =
            settings.blame(|settings| Some(sample.optimize(settings).ok()?.report), fails);
        if tally.is_news(failure.symptom, &pass) {
            let cause = format!("after {pass}, at fuel {}", guilty.fuel.unwrap_or(0));
            report(self.describe(&sample, &cause, &failure)?);
        }
        Ok(())
    }

    fn compare(
        &self,
        number: u64,
        objects: [&[u8]; 2],
        report: &Report,
        tally: &mut Tally,
    ) -> Result<Option<Failure>, Trouble> {
        let before = image(objects[0]).map_err(|failure| failure.detail)?;
        let inputs: Vec<Input> = inputs(&before, number).take(INPUTS).collect();
        tally.count("C outputs interpreted");
        if let Err(failure) =
            image(objects[1]).and_then(|after| interpret(&before, &after, &inputs, report))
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

    /// Offers every program examined so far to a stock kernel, rewritten for that kernel or an older
    /// one, as root and with low capabilities. The caller's `main` must serve guests.
    pub fn offer(
        &self,
        image: &Path,
        tally: &mut Tally,
        mut report: impl FnMut(String),
    ) -> Result<(), Trouble> {
        let (guest, series) = (Guest::new(image).timeout(PATIENCE), stock::series(image)?);
        let name = image.file_name().unwrap_or_default().to_string_lossy();
        let mut blame = |sample: &Sample, failure: Failure, tally: &mut Tally| {
            tally.is_news(failure.symptom, &format!("an unknown pass, on {name}"));
            self.describe(sample, &format!("on {name}"), &failure).map(&mut report)
        };
        let mut pairs = Vec::new();
        for sample in &self.samples {
            let settings =
                Settings { kernel: sample.settings.kernel.min(series), ..sample.settings };
            let sample = Sample { settings, ..sample.clone() };
            match sample.optimize(settings) {
                Ok(output) => pairs.push((sample, output.bytes)),
                Err(failure) => blame(&sample, failure, tally)?,
            }
        }

        let options = verify::Options::new().target_btf(self.btf(0));
        let levels = [options.clone(), options.low_capabilities(true)];
        let mut offers = Vec::new();
        for (sample, output) in &pairs {
            // Without capabilities a loop is walked to the limit, which takes minutes in a guest.
            let levels = levels.iter().enumerate().take(if sample.has_loop { 1 } else { 2 });
            offers.extend(levels.map(|(level, options)| (sample, output, options, level == 1)));
        }
        let requests = offers.iter().flat_map(|&(sample, output, options, _)| {
            [(&sample.object[..], options), (&output[..], options)]
        });
        let answers = guest.verify(&Vec::from_iter(requests), |_| {})?;
        let answers = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
        for (&(sample, .., low), answers) in offers.iter().zip(answers.chunks(2)) {
            let [old, new] = [0, 1].map(|side| &answers[side].programs[0].verdict);
            let Some(before) = old.cost() else { continue };
            let (check, symptom) = match low {
                false => ("C programs that a stock kernel takes as root", Symptom::Rejected),
                true => (
                    "C programs that a stock kernel takes with low capabilities",
                    Symptom::RejectedWithLowCapabilities,
                ),
            };
            tally.count(check);
            let outcome = match new {
                Verdict::Accepted(after) => stock::weigh(before.processed, after.processed),
                Verdict::Rejected(failure) | Verdict::Unverifiable(failure) => Err(symptom.with(
                    format!("{} processed before; {failure}\n{}", before.processed, failure.log),
                )),
            };
            if let Err(failure) = outcome {
                blame(sample, failure, tally)?;
            }
        }
        Ok(())
    }

    /// The failure in words. If failures are kept, those words are too, beside source and object.
    fn describe(&self, sample: &Sample, cause: &str, failure: &Failure) -> io::Result<String> {
        let text = format!("{:?} {cause}: {sample}\n{}\n", failure.symptom, failure.detail);
        if let Some(folder) = &self.keep {
            let path = folder.join(sample.number.to_string());
            fs::create_dir_all(folder)?;
            fs::write(path.with_extension("c"), source(sample.number))?;
            fs::write(path.with_extension("o"), &sample.object)?;
            let mut notes =
                File::options().append(true).create(true).open(path.with_extension("txt"))?;
            notes.write_all(text.as_bytes())?;
        }
        Ok(text)
    }
}
