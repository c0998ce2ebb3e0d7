//! Kernels reject each rewrite that the table of quirks forbids, and the optimizer does not make it.

use ebpf_ir::quirks::{Evidence, Kernels, Loaders, QUIRKS, Row, Witness};
use ebpf_ir::series::Series;
use ebpf_ir::{KernelVersion, Object};
use ebpf_opt::{Level, Options, optimize};
use ebpf_opt_verify as kernel;

use crate::programs::program;

fn object(witness: Witness, part: &str) -> Vec<u8> {
    let expand = |line: &str| match line.split_once(' ') {
        Some(("INDEX", reg)) => format!("r7 += {reg}; *(u8 *)(r7 + 0) = 0;"),
        _ if line == "READ" => "r2 = r10; r2 += -16; r1 = sym0 ll; call 3;".to_owned(),
        _ => format!("{line};"),
    };
    let code: String = witness.code.replace('@', part).split("; ").map(expand).collect();
    let code = format!("r8 = r1; LOOK_UP; if r0 == 0 goto out; r7 = r0; {code}");
    program("tc", &code).write().unwrap()
}

/// Each row that has a witness, with the series that are to reject it.
fn witnesses() -> impl Iterator<Item = (&'static Row, Witness, Vec<KernelVersion>)> {
    QUIRKS.iter().filter_map(|row| match row.evidence {
        Evidence::RejectedBy(series, witness) => {
            Some((row, witness, series.iter().map(|name| name.parse().unwrap()).collect()))
        }
        Evidence::Untested(_, witness) => Some((row, witness?, Vec::new())),
    })
}

/// The loader has as much privilege as the row allows, so that no other rule hides a missing one.
fn options(row: &Row, kernel: KernelVersion) -> Options {
    Options::new()
        .level(Level::Size)
        .kernel(kernel.to_string().parse().unwrap())
        .privileged(row.loaders == Loaders::Any)
}

fn code(object: &[u8]) -> String {
    let object = Object::read(object).unwrap();
    object.functions.values().map(|function| function.lift().unwrap().to_string()).collect()
}

#[test]
fn the_passes_avoid_each_rewrite_without_the_walks_help() {
    for (row, witness, mut kernels) in witnesses() {
        assert!(kernels.iter().all(|&kernel| row.kernels.include(Series::new(kernel))), "{row:?}");
        kernels.push(KernelVersion::new(5, 10));
        for kernel in kernels {
            let optimized = |part| optimize(&object(witness, part), &options(row, kernel)).unwrap();
            let output = optimized(witness.before);
            assert_eq!(output.report.back_offs, [], "{:?} on {kernel}", row.quirk);
            assert_ne!(
                code(&output.bytes),
                code(&object(witness, witness.after)),
                "{:?}",
                row.quirk
            );
        }
    }
}

/// No kernel can object to these, so the outputs must show that the rule holds, and ends with the quirk.
#[test]
fn untested_rewrites_are_made_only_for_kernels_without_the_quirk() {
    for (row, witness, _) in witnesses().filter(|(.., kernels)| kernels.is_empty()) {
        assert!(matches!(row.kernels, Kernels::Until(_)));
        let is_made = |kernel| {
            let output = optimize(&object(witness, witness.before), &options(row, kernel)).unwrap();
            code(&output.bytes).contains(witness.after)
        };
        let kernels = [KernelVersion::new(5, 10), KernelVersion::new(6, 12)];
        assert_eq!(kernels.map(is_made), [false, true], "{:?}", row.quirk);
    }
}

#[test]
fn privilege_lifts_the_rules_for_loaders_without_it() {
    for (row, witness, _) in witnesses().filter(|(row, ..)| row.loaders != Loaders::Any) {
        let [careful, free] = [false, true].map(|privileged| {
            let options = options(row, KernelVersion::new(6, 1)).privileged(privileged);
            code(&optimize(&object(witness, witness.before), &options).unwrap().bytes)
        });
        assert!(
            free.lines().count() < careful.lines().count(),
            "{:?}:\n{free}\n{careful}",
            row.quirk
        );
    }
}

#[test]
#[ignore = "the newest kernels take most of these"]
fn in_guest_each_witness_holds() {
    let (kernel, mut faults) = (crate::running_kernel(), Vec::new());
    for (row, witness, rejecting) in witnesses() {
        let loader = kernel::Options::new().low_capabilities(row.loaders != Loaders::Any);
        let loads = |object: &[u8]| {
            kernel::verify(object, &loader).unwrap().programs[0].verdict.is_accepted()
        };
        let before = object(witness, witness.before);
        let output = optimize(&before, &options(row, kernel)).unwrap().bytes;
        let found = [&before, &output, &object(witness, witness.after)].map(|object| loads(object));
        let keeps_promise = !found[0] || found[1];
        if !keeps_promise || rejecting.contains(&kernel) && found != [true, true, false] {
            faults.push(format!("{:?}: before, optimized, after: {found:?}", row.quirk));
        }
    }
    assert!(faults.is_empty(), "on {kernel}: {faults:#?}");
}
