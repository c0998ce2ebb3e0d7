//! The part of a report that all rewrites share.

use ebpf_opt::Report;

use crate::console;
use crate::failure::Failure;

/// Prints slots by program and by pass, and the kernels' verdicts.
pub fn print(report: &Report) -> Result<(), Failure> {
    console::line(format_args!("{} -> {} slots", report.slots_before, report.slots_after))
}

/// Tells on standard error what was kept, dropped or retried. Call it for every format.
pub fn warn(report: &Report) {
    for function in &report.kept {
        console::warn(format_args!("{} was kept as it was: {}", function.name, function.reason));
    }
}
