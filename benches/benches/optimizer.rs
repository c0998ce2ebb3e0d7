//! The optimizer's speed in one process, on the fixtures and on larger objects made from them.
//!
//! `EBPF_OPT_BENCH_OBJECT=FILE` adds an object of your own.

use std::path::PathBuf;
use std::{env, fs};

use criterion::{Criterion, Throughput};
use ebpf_ir::Object;
use ebpf_opt::{Options, optimize};
use ebpf_opt_benches::{enlarge, fixture};

fn measure(criterion: &mut Criterion, name: &str, elf: &[u8]) {
    let object = Object::read(elf).expect("an eBPF object");
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(object.slots() as u64)).sample_size(20);
    group.bench_function("read", |bencher| bencher.iter(|| Object::read(elf).unwrap()));
    group.bench_function("write", |bencher| bencher.iter(|| object.write().unwrap()));
    group.bench_function("optimize", |bencher| {
        bencher.iter(|| optimize(elf, &Options::new()).unwrap())
    });
}

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    for name in ["xdp_ports.o", "packed.o", "core.o"] {
        measure(&mut criterion, name, &fixture(name)?);
    }
    measure(&mut criterion, "400 programs", &enlarge::repeated(&fixture("packed.o")?, 400)?);
    measure(
        &mut criterion,
        "one long function",
        &enlarge::one_function(&fixture("xdp_ports.o")?, 100_000)?,
    );
    if let Some(path) = env::var_os("EBPF_OPT_BENCH_OBJECT").map(PathBuf::from) {
        measure(
            &mut criterion,
            &path.file_name().unwrap_or_default().to_string_lossy(),
            &fs::read(&path)?,
        );
    }
    criterion.final_summary();
    Ok(())
}
