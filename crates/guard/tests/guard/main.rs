//! Guarded programs at work. Tests whose names begin with `kernel_` also run under Linux 6.12.

mod addresses;
mod cache;
mod cancellation;
mod disabled;
#[path = "../../../../examples/guard/expiry.rs"]
mod expiry;
mod frames;
mod generated;
mod heap;
mod library;
mod network;
mod ordinary;
mod redis;
mod redis_commands;
mod reports;
mod selects;
mod servers;
mod sizes;
mod stores;
mod streams;
mod support;
mod verdicts;

use ebpf_opt_verify::testing;

/// Newer kernels add clean-up of their own, so only this one checks that the pads release everything.
#[test]
fn stock_kernel() {
    // Guarding under emulation would take most of the time.
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes| std::fs::write(folder.path().join(name), bytes).unwrap();
    let others = ["sketches", "loops", "holding", "pointers", "locked", "selects"];
    let faults = ["firewall", "slow", "null", "addresses", "library", "settings", "sizes"];
    let stores = stores::STORES.iter().chain(&stores::OTHER_COMPILERS);
    for name in stores.chain(&others).chain(&faults) {
        write(name, support::guarded(name).bytes);
    }
    write("memcached", streams::guarded_server("memcached"));
    (0..generated::CASES_IN_GUEST)
        .for_each(|seed| write(&seed.to_string(), generated::guarded_case(seed)));
    write("frames", frames::GUARDED.clone());
    ordinary::GUARDED.iter().for_each(|(name, bytes)| write(name, bytes.clone()));
    let tests = ["verdicts::kernel_", "ordinary::kernel_", "frames::kernel_"];
    testing::on_stock_kernel("6.18", &tests, |command| {
        command.share(support::FIXTURES).share(folder.path()).env(support::PREPARED, folder.path())
    });
    testing::on_stock_kernel("6.12", &["::kernel_"], |command| {
        command
            .tool("ip")
            .share(support::FIXTURES)
            .share(folder.path())
            .env(support::PREPARED, folder.path())
    });
}
