//! Holds the optimizer and the walk to real verifiers.

mod comparisons;
mod fast;
mod joined;
mod outputs;
mod programs;
mod quirks;
mod rejections;

use ebpf_ir::KernelVersion;
use ebpf_opt_verify::{self as kernel, testing};

/// The series that this test runs under.
fn running_kernel() -> KernelVersion {
    kernel::kernel_release().parse().unwrap()
}

#[test]
fn stock_kernels() {
    testing::on_stock_kernels(&["in_guest"], |command| command);
}

#[test]
fn oldest_and_newest_kernels() {
    let newest: &[&str] = &["quirks::in_guest", "fast::in_guest"];
    for (series, filters) in [("5.10", &newest[..1]), ("6.18", newest)] {
        testing::on_stock_kernel(series, filters, |command| command);
    }
}
