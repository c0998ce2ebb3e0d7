//! For test suites: skipping by name, and running tests again under stock kernels.
//!
//! ```no_run
//! use ebpf_opt_verify::testing;
//!
//! mod kernel {
//!     #[test]
//!     fn loads() {
//!         if !ebpf_opt_verify::testing::has_kernel() {
//!             return;
//!         }
//!         // ...
//!     }
//! }
//!
//! #[test]
//! fn stock_kernels() {
//!     testing::on_stock_kernels(&["kernel::"], |command| command);
//! }
//! ```
#![allow(clippy::test_attr_in_doctest, reason = "the example is about writing tests")]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, io, thread};

use crate::{Error, Guest, GuestCommand, check_kernel};

/// The folder of the stock kernels' images, which `scripts/get-kernels` fills.
const KERNELS_VARIABLE: &str = "EBPF_OPT_KERNELS";
const GUEST_VARIABLE: &str = "EBPF_OPT_IN_GUEST";
/// Other series for [`on_stock_kernels`] to boot, with commas between them.
const SERIES_VARIABLE: &str = "EBPF_OPT_SERIES";
const USUAL_SERIES: &str = "6.1,6.12";

/// Says on standard error that the current test is skipped, and why.
///
/// # Panics
/// With `CI=true`, where nothing may be skipped.
pub fn skip(reason: &str) {
    let thread = thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(env::var("CI").as_deref() != Ok("true"), "{test} may not be skipped in CI: {reason}");
    // The test harness hides what the printing macros write, but not this.
    let _ = writeln!(io::stderr(), "skipped {test}: {reason}");
}

/// Whether programs can be loaded here. If not, the test is [skipped](skip) and should return.
#[must_use]
pub fn has_kernel() -> bool {
    check_kernel().inspect_err(|error| skip(&error.to_string())).is_ok()
}

/// Whether this test was started by [`on_stock_kernels`].
pub fn in_guest() -> bool {
    env::var_os(GUEST_VARIABLE).is_some()
}

/// The images of Debian's 6.1 and 6.12, or of the series in `EBPF_OPT_SERIES`. If there are none,
/// the test is [skipped](skip).
pub fn stock_kernels() -> Vec<PathBuf> {
    images(env::var(SERIES_VARIABLE).as_deref().unwrap_or(USUAL_SERIES))
}

fn images(series: &str) -> Vec<PathBuf> {
    let Some(folder) = env::var_os(KERNELS_VARIABLE) else {
        skip(&format!("{KERNELS_VARIABLE} is not set; scripts/test sets it"));
        return Vec::new();
    };
    let image = |series: &str| Path::new(&folder).join(format!("vmlinuz-{}", series.trim()));
    series.split(',').map(image).collect()
}

/// Runs this executable's tests whose names contain one of `filters`, ignored ones included, under
/// each stock kernel. `prepare` adds what they need besides the workspace's `fixtures/`.
///
/// # Panics
/// If a test fails or is skipped there, or if none ran.
pub fn on_stock_kernels(filters: &[&str], prepare: impl FnOnce(GuestCommand) -> GuestCommand) {
    if !in_guest() {
        boot(&stock_kernels(), filters, prepare);
    }
}

/// As [`on_stock_kernels`], under only the one of this series: `5.10`, `6.1-early`, `6.1`, `6.12`
/// or `6.18`.
pub fn on_stock_kernel(
    series: &str,
    filters: &[&str],
    prepare: impl FnOnce(GuestCommand) -> GuestCommand,
) {
    if !in_guest() {
        boot(&images(series), filters, prepare);
    }
}

fn boot(images: &[PathBuf], filters: &[&str], prepare: impl FnOnce(GuestCommand) -> GuestCommand) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
    let command = GuestCommand::new(env::current_exe().expect("the test's own path"))
        .args(filters.iter().chain(&["--include-ignored", "--test-threads=1"]))
        .env(GUEST_VARIABLE, "1")
        .env("CI", "true")
        .share(fixtures);
    let command = &prepare(command);
    let results = thread::scope(|scope| {
        let boot = |image| scope.spawn(move || Guest::new(image).run(command, |_| {}));
        let boots: Vec<_> = images.iter().map(boot).collect();
        boots
            .into_iter()
            .map(|boot| boot.join().expect("the launcher does not panic"))
            .collect::<Vec<_>>()
    });
    for (image, result) in images.iter().zip(results) {
        match result {
            Err(error @ Error::NoQemu) => return skip(&error.to_string()),
            Err(error) => panic!("{}: {error}", image.display()),
            Ok(ended) => assert!(
                ended.status == 0 && !ended.output.contains("running 0 tests"),
                "under {}:\n{}",
                image.display(),
                ended.output
            ),
        }
    }
}
