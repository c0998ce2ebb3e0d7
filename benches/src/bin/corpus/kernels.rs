//! Verifying many objects on one kernel, remembering each answer by what was asked.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ebpf_opt::KernelVersion;
use ebpf_opt_verify::{Error, Guest, Options, Report, kernel_release, verify};

/// A report, or why the object could not be read.
pub type Answer = Result<Report, String>;

pub struct Kernel {
    pub name: String,
    guest: Option<Guest>,
    /// The folder of this kernel's remembered answers.
    cache: Option<PathBuf>,
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

impl Kernel {
    /// `name` is `host`, or the `X` of an image `vmlinuz-X` in `images`.
    pub fn new(name: &str, images: Option<&Path>, cache: Option<&Path>) -> Result<Self> {
        let (guest, identity) = match (name, images) {
            ("host", _) => (None, kernel_release().into_bytes()),
            (_, None) => {
                bail!(
                    "no image for {name}: run `scripts/get-kernels DIR {name}` and pass --images DIR"
                )
            }
            (_, Some(images)) => {
                let image = images.join(format!("vmlinuz-{name}"));
                let bytes = fs::read(&image).with_context(|| image.display().to_string())?;
                (Some(Guest::new(image)), bytes)
            }
        };
        let cache = cache.map(|cache| cache.join(digest(identity)));
        cache.as_ref().map(fs::create_dir_all).transpose()?;
        Ok(Self { name: name.to_owned(), guest, cache })
    }

    /// The version that an image's name starts with, as in `6.1-early`.
    pub fn series(&self) -> Option<KernelVersion> {
        self.name.split('-').next()?.parse().ok()
    }

    /// The answer to each job that is there.
    pub fn verify<'a>(
        &self,
        jobs: impl Iterator<Item = Option<(&'a [u8], Options)>>,
    ) -> Result<Vec<Option<Answer>>> {
        let jobs: Vec<_> = jobs.collect();
        let entry = |(object, options): &(&[u8], Options)| {
            Some(self.cache.as_ref()?.join(digest((object, serde_json::to_vec(options).ok()?))))
        };
        let recall =
            |job: &Option<_>| serde_json::from_slice(&fs::read(entry(job.as_ref()?)?).ok()?).ok();
        let mut answers: Vec<Option<Answer>> = jobs.iter().map(recall).collect();
        let open = jobs.iter().zip(&mut answers).filter(|(_, answer)| answer.is_none());
        let open: Vec<_> = open.filter_map(|(job, answer)| Some((job.as_ref()?, answer))).collect();
        let asked: Vec<_> = open.iter().map(|((object, options), _)| (*object, options)).collect();
        for ((job, place), result) in open.into_iter().zip(self.ask(&asked)?) {
            let answer = match result {
                Err(error) if error.is_no_kernel() => return Err(error.into()),
                result => result.map_err(|error| error.to_string()),
            };
            if let Some(entry) = entry(job) {
                fs::write(entry, serde_json::to_vec(&answer)?)?;
            }
            *place = Some(answer);
        }
        Ok(answers)
    }

    fn ask(&self, jobs: &[(&[u8], &Options)]) -> Result<Vec<Result<Report, Error>>, Error> {
        match &self.guest {
            Some(guest) if !jobs.is_empty() => guest.verify(jobs, |done| {
                if done % 100 == 0 {
                    eprintln!("{}: {done} of {} objects", self.name, jobs.len());
                }
            }),
            _ => Ok(jobs.iter().map(|(object, options)| verify(object, options)).collect()),
        }
    }
}
