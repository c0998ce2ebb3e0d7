//! From end to end: what a tracer adds to a loop of system calls. It is attached only in a guest.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;
use std::{env, process};

use anyhow::{Result, ensure};
use ebpf_opt_benches::statistics::median;
use ebpf_opt_verify::{Attached, Guest, GuestCommand, Options};

use crate::variants::{self, change};

/// Set in the guest, to the folder that holds the variants.
const FOLDER_VARIABLE: &str = "EBPF_OPT_ATTACHED_VARIANTS";
const ROUNDS: usize = 9;
const BATCHES: usize = 20;
const OPENS: u32 = 100;

pub fn measure(object: &Path, image: &Path, kvm: bool) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (index, bytes) in variants::of(fs::read(object)?, &Default::default())?.iter().enumerate() {
        fs::write(folder.path().join(index.to_string()), bytes)?;
    }
    let command = GuestCommand::new(env::current_exe()?).env(FOLDER_VARIABLE, folder.path());
    let ended =
        Guest::new(image).kvm(kvm).run(&command.share(folder.path()), |line| println!("{line}"))?;
    ensure!(ended.status == 0, "the guest failed");
    Ok(())
}

/// The least microseconds to open and close a file.
fn time(attached: Option<&Attached>) -> Result<f64> {
    let mut least = f64::MAX;
    for _ in 0..BATCHES {
        let start = Instant::now();
        (0..OPENS).try_for_each(|_| File::open("/init").map(drop))?;
        least = least.min(start.elapsed().as_secs_f64() * 1e6 / f64::from(OPENS));
        attached.map(|it| it.events.take()).transpose()?;
    }
    Ok(least)
}

/// Inside the guest, measures and exits. Elsewhere, returns.
pub fn serve_guest() -> Result<()> {
    let Some(folder) = env::var_os(FOLDER_VARIABLE) else { return Ok(()) };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut round = [time(None)?; 4];
        for (index, slot) in round[1..].iter_mut().enumerate() {
            let bytes = fs::read(Path::new(&folder).join(index.to_string()))?;
            *slot = time(Some(&Attached::new(&bytes, &Options::new(), &[])?))?;
        }
        rounds.push(round);
    }
    let [bare, input, usual, fast] =
        [0, 1, 2, 3].map(|it| median(rounds.iter().map(|round| round[it])));
    let [usual, fast] = [usual, fast].map(|time| change((time - bare) / (input - bare)));
    println!("| Untraced, µs | Added by the input | Default | `-O fast` |\n|--:|--:|--:|--:|");
    println!("| {bare:.2} | {:.2} | {usual} | {fast} |", input - bare);
    process::exit(0)
}
