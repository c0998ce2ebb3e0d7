//! The crate against real kernels: the running one, and stock ones in QEMU.

mod guest;
mod inputs;
mod running;
mod verdicts;

use std::fs;
use std::path::Path;

use ebpf_opt_verify::testing;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)).unwrap()
}

/// Each kernel words its log differently.
#[test]
fn stock_kernels_agree() {
    testing::on_stock_kernels(&["verdicts::", "running::"], |command| command);
}
