//! Fusing and inlining, through the library. Tests named `stock_…` also run on Linux 6.1 and 6.12.

mod fitting;
mod hooks;
mod limits;
mod merging;
mod names;
mod neighbours;
mod passes;
mod random;
mod rules;
mod speculation;
mod support;
mod tail_calls;

use std::env;

use ebpf_opt_verify::testing;

/// `EBPF_OPT_GUEST_TESTS` picks among the tests by name.
#[test]
fn in_guests() {
    let samples = tempfile::tempdir().unwrap();
    random::save_samples(samples.path());
    let outputs = tempfile::tempdir().unwrap();
    neighbours::save_outputs(outputs.path());
    let filter = env::var("EBPF_OPT_GUEST_TESTS").unwrap_or("stock_".to_owned());
    testing::on_stock_kernels(&[&filter], |command| {
        let command = command.tool("ip").tool("xdp-loader").share(support::libxdp_objects());
        let command =
            command.share(outputs.path()).env(neighbours::FOLDER_VARIABLE, outputs.path());
        command.share(samples.path()).env(random::FOLDER_VARIABLE, samples.path())
    });
}
