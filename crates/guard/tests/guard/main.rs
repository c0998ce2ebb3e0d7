//! Guarded programs at work. Tests whose names begin with `kernel_` also run under Linux 6.12.

mod cache;
mod cancellation;
#[path = "../../../../examples/guard/expiry.rs"]
mod expiry;
mod generated;
mod heap;
mod network;
mod reports;
mod stores;
mod support;

use ebpf_opt_verify::testing;

/// Newer kernels add clean-up of their own, so only this one checks that the pads release everything.
#[test]
fn stock_kernel() {
    testing::on_stock_kernel("6.12", &["::kernel_"], |command| {
        command.tool("ip").share(support::FIXTURES)
    });
}
