//! Running the `ebpf-opt` executable, as users do.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Optimizer {
    pub executable: PathBuf,
    /// Passed to every `optimize`.
    pub flags: Vec<String>,
}

impl Optimizer {
    pub fn command(&self, input: &Path, output: &Path) -> Command {
        let mut command = Command::new(&self.executable);
        command.arg("optimize").arg(input).arg("-o").arg(output).args(&self.flags);
        command
    }

    /// The optimized bytes, and what the command printed.
    pub fn optimize(&self, input: &Path, flags: &[&str]) -> Result<(Vec<u8>, Vec<u8>)> {
        let folder = tempfile::tempdir()?;
        let output = folder.path().join("output");
        let ended = self.command(input, &output).args(flags).output();
        let ended = ended.with_context(|| {
            format!("{}: build it, or pass --optimizer", self.executable.display())
        })?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        ensure!(
            ended.status.success(),
            "{}: {}: {}",
            input.display(),
            ended.status,
            complaint.trim()
        );
        Ok((fs::read(output)?, ended.stdout))
    }
}
