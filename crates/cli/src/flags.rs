//! Flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use ebpf_opt::verify::Verifier;
use ebpf_opt::{KernelVersion, Level, Options, ProgramType};

use crate::console;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Args)]
pub struct FormatFlag {
    /// How to print the report
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum FiguresFormat {
    Table,
    Json,
    /// For a pull request
    Markdown,
    /// With veristat's column names
    Csv,
}

// The flags of the commands that measure.
#[derive(Args)]
pub struct FiguresFlags {
    /// How to print the report
    #[arg(long, value_enum, default_value_t = FiguresFormat::Table)]
    pub format: FiguresFormat,
    /// The kernel for which the verifier's work is estimated [default: 6.1]
    #[arg(long, value_name = "X.Y")]
    pub kernel: Option<KernelVersion>,
    #[command(flatten)]
    verify: VerifyFlags,
    #[command(flatten)]
    constants: ConstantFlags,
}

impl FiguresFlags {
    pub fn verifier(&self) -> Option<Verifier> {
        let implied = || (!self.constants.set.is_empty()).then(|| self.verify.kernels.verifier());
        self.verify.verifier().or_else(implied).map(|verifier| self.constants.supply(verifier))
    }
}

#[derive(Args)]
pub struct ConstantFlags {
    /// Verify with this load-time value of a global variable, or of an element or field of one
    #[arg(long, value_name = "VAR=VALUE", value_parser = assignment, help_heading = "Verifier")]
    pub set: Vec<(String, String)>,
}

impl ConstantFlags {
    pub fn supply(&self, verifier: Verifier) -> Verifier {
        self.set.iter().fold(verifier, |verifier, (name, value)| verifier.set(name, value))
    }
}

#[derive(Args)]
pub struct RawFlags {
    /// The input is bare little-endian bytecode, and not an ELF object
    #[arg(long, requires = "program_type")]
    raw: bool,
    /// The program type of bare bytecode, as bpftool spells it
    #[arg(long = "type", value_name = "TYPE", requires = "raw")]
    pub program_type: Option<ProgramType>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Goal {
    /// Never trade run time for slots
    #[value(aliases = ["1", "2", "3"])]
    Speed,
    /// Take the fewest slots, even where that is slower
    #[value(aliases = ["s", "z"])]
    Size,
    /// Take the least time, by replacing helper calls. The code may grow, and may need the kernel's BTF
    /// and a loader that knows kfuncs
    Fast,
    /// Run no pass
    #[value(alias = "0")]
    None,
}

// The flags of every command that rewrites.
#[derive(Args)]
pub struct RewriteFlags {
    /// What to optimize for; -O0 to -O3, -Os and -Oz are understood too [default: speed; for fit, none]
    #[arg(short = 'O', value_name = "GOAL", value_enum, help_heading = "Optimizer")]
    goal: Option<Goal>,
    /// The oldest kernel that the output must load on. Warns of what that kernel lacks. Below 5.10,
    /// few passes apply
    /// [default: 6.1; for guard, 6.9]
    #[arg(long, value_name = "X.Y", help_heading = "Optimizer")]
    kernel: Option<KernelVersion>,
    /// Make no unaligned access, for CPUs other than x86-64 and arm64
    #[arg(long, help_heading = "Optimizer")]
    strict_alignment: bool,
    /// The loader has CAP_PERFMON, as root does, so the verifier's rules for those without do not apply
    #[arg(long, help_heading = "Optimizer")]
    privileged: bool,
    /// A number that the loader finds in the code by its value, and replaces; may be repeated
    #[arg(long, value_name = "NUMBER", value_delimiter = ',', value_parser = placeholder, allow_negative_numbers = true, help_heading = "Optimizer")]
    placeholder: Vec<u64>,
    /// Never inline or remove this function, so that it can still be traced
    #[arg(long, value_name = "FUNC", help_heading = "Optimizer")]
    keep: Vec<String>,
    /// Run only these passes; `ebpf-opt passes` lists them
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Optimizer")]
    passes: Option<Vec<String>>,
    /// Leave out these passes
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Optimizer")]
    skip: Vec<String>,
    /// Freeze a read-only variable, or an element or field of one, and remove the code that this makes dead
    #[arg(long, value_name = "VAR=VALUE", value_parser = assignment, help_heading = "Optimizer")]
    set: Vec<(String, String)>,
    /// Stop after this many rewrites, to find a wrong one by bisection
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    max_rewrites: Option<usize>,
    /// Prove that each changed function behaves as before, and keep the original of any other; needs z3
    #[arg(long, help_heading = "Optimizer")]
    prove: bool,
    /// Give up on the proof of a function after this long
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 10,
        requires = "prove",
        help_heading = "Optimizer"
    )]
    proof_timeout: u32,
    #[command(flatten)]
    verify: VerifyFlags,
}

impl RewriteFlags {
    /// Whether anything was said that only the optimizer can do.
    pub fn asks_for_optimizer(&self) -> bool {
        self.goal.is_some() || self.passes.is_some() || !self.set.is_empty()
    }

    pub fn options(&self) -> Options {
        let level = match self.goal.unwrap_or(Goal::Speed) {
            Goal::Speed => Level::Speed,
            Goal::Size => Level::Size,
            Goal::Fast => Level::Fast,
            Goal::None => Level::Off,
        };
        let mut options = Options::new().level(level).strict_alignment(self.strict_alignment);
        options = self.kernel.into_iter().fold(options, Options::kernel);
        options = self.max_rewrites.into_iter().fold(options, Options::max_rewrites);
        let patience = self.prove.then_some(Duration::from_secs(self.proof_timeout.into()));
        options = patience.into_iter().fold(options, Options::prove);
        options = options.privileged(self.privileged);
        options = self.placeholder.iter().copied().fold(options, Options::placeholder);
        options = self.keep.iter().fold(options, Options::keep);
        options = self.passes.iter().fold(options, Options::passes);
        options = self.skip.iter().fold(options, Options::skip);
        options = self.set.iter().fold(options, |options, (name, value)| options.set(name, value));
        self.verify.verifier().into_iter().fold(options, Options::verify)
    }
}

// The flags of the commands that do a job of their own before they optimize.
#[derive(Args)]
pub struct TransformFlags {
    /// Run none of the optimizer's passes
    #[arg(long, conflicts_with = "set", help_heading = "Optimizer")]
    no_optimize: bool,
    #[command(flatten)]
    rewrite: RewriteFlags,
}

impl TransformFlags {
    pub fn options(&self) -> Options {
        let options = self.rewrite.options();
        if self.no_optimize { options.level(Level::Off) } else { options }
    }
}

#[derive(Args)]
pub struct VerifyFlags {
    /// Ask the running kernel's verifier; needs root, or CAP_BPF and CAP_NET_ADMIN
    #[arg(long, help_heading = "Verifier")]
    verify: bool,
    #[command(flatten)]
    kernels: KernelFlags,
}

impl VerifyFlags {
    /// Any flag about the verifier asks for one.
    pub fn verifier(&self) -> Option<Verifier> {
        self.named_verifier()
            .or_else(|| self.has_low_capabilities().then(|| self.kernels.verifier()))
    }

    /// Only the flags that name a kernel do.
    pub fn named_verifier(&self) -> Option<Verifier> {
        (self.verify || !self.kernels.kernel_image.is_empty()).then(|| self.kernels.verifier())
    }

    pub fn has_low_capabilities(&self) -> bool {
        self.kernels.low_capabilities
    }
}

#[derive(Args)]
pub struct KernelFlags {
    /// Ask this kernel, booted in QEMU, and not the running one; needs no root, and may be repeated
    #[arg(long, value_name = "FILE", help_heading = "Verifier")]
    kernel_image: Vec<PathBuf>,
    /// Boot with KVM, and not under software emulation
    #[arg(long, requires = "kernel_image", help_heading = "Verifier")]
    kvm: bool,
    /// Give up on a program that takes a guest longer than this [default: 300]
    #[arg(long, value_name = "SECONDS", requires = "kernel_image", help_heading = "Verifier")]
    guest_timeout: Option<u32>,
    /// Verify with only CAP_BPF and CAP_NET_ADMIN, which is stricter than root
    #[arg(long, help_heading = "Verifier")]
    low_capabilities: bool,
}

impl KernelFlags {
    pub fn verifier(&self) -> Verifier {
        let verifier = Verifier::new().kvm(self.kvm).low_capabilities(self.low_capabilities);
        let timeout = self.guest_timeout.map(|seconds| Duration::from_secs(seconds.into()));
        let verifier = timeout.into_iter().fold(verifier, Verifier::timeout);
        self.kernel_image.iter().fold(verifier, Verifier::image).on_progress(console::progress)
    }
}

/// Splits `VAR=VALUE`. Only the variable's type can say what the value means.
pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as VAR=VALUE")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

fn placeholder(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_lowercase();
    let number = integer::<u64>(&text).or(integer::<i64>(&text).map(|number| number as u64));
    number.filter(|&number| number != 0).ok_or("give a number other than zero, such as 0x55544d54")
}

/// Parses a decimal or `0x` hexadecimal number, if it fits.
pub fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let value = match text.to_ascii_lowercase().split_once("0x") {
        Some((sign @ ("" | "-"), hex)) => i128::from_str_radix(&format!("{sign}{hex}"), 16),
        _ => text.parse(),
    };
    value.ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_have_a_sign_in_either_base() {
        assert_eq!(["16", "0x10", "-16", "-0x10"].map(integer), [16, 16, -16, -16].map(Some));
        assert_eq!(["", "0x", "10x1", "-1", "0x100"].map(integer::<u8>), [None; 5]);
    }
}
