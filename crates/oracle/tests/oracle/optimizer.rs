//! Short slices of the campaigns, which put the real optimizer before each judge.

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use ebpf_ir::Object;
use ebpf_opt_oracle::campaign::bytecode::Judge;
use ebpf_opt_oracle::campaign::{Job, Tally, proofs, stock};
use ebpf_opt_oracle::generate::{Recipe, windows};
use ebpf_opt_oracle::kernel::Kernel;
use ebpf_opt_oracle::smt::Verdict;
use ebpf_opt_oracle::validate::unproved_steps;
use ebpf_opt_verify::testing;
use proptest::test_runner::{TestCaseError, TestRunner};

/// The passes that rewrite arithmetic, each of which the windows must set off.
const ARITHMETIC: [&str; 9] = [
    "constants",
    "branches",
    "masks",
    "narrow",
    "strength",
    "zero-extend",
    "sign-extend",
    "fold-selects",
    "skip-identities",
];

fn examine(judge: &Judge, job: Job, cases: u32) -> Tally {
    let tally = RefCell::new(Tally::default());
    // The judge has shrunk the program already, and further than dropping seeds could.
    let config = proptest::test_runner::Config { max_shrink_iters: 0, ..crate::seeded(cases) };
    let outcome = TestRunner::new(config).run(&Recipe::strategy(), |recipe| {
        let mut failure = None;
        judge.examine(&recipe, job, &mut tally.borrow_mut(), |text| failure = Some(text)).unwrap();
        failure.map_or(Ok(()), |text| Err(TestCaseError::fail(text)))
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    tally.into_inner()
}

#[test]
fn generated_programs_behave_the_same_and_every_pass_fires() {
    let mut tally = examine(&Judge::Interpreter, Job::Optimize, 1500);
    tally.add(examine(&Judge::Interpreter, Job::Fast, 200));
    // One program has no seams.
    let can_fire = |name: &str| !name.starts_with("seam-");
    for pass in ebpf_opt::passes().iter().filter(|pass| can_fire(pass.name)) {
        assert!(tally.rewrites.get(pass.name) > Some(&0), "{} never fired", pass.name);
    }
}

#[test]
fn chains_and_inlined_tail_calls_behave_the_same() {
    for job in [Job::Fuse, Job::Inline] {
        assert!(examine(&Judge::Interpreter, job, 150).checks["outputs interpreted"] > 100);
    }
}

#[test]
fn kernel_takes_and_runs_the_rewrites() {
    if testing::has_kernel() {
        let kernel = Kernel::new().unwrap();
        let (judge, cases) = if testing::in_guest() {
            (Judge::Stock(kernel), 80)
        } else {
            (Judge::Host(kernel), 250)
        };
        for job in [Job::Fuse, Job::Inline] {
            assert!(examine(&judge, job, cases / 8).checks["outputs accepted as root"] > 5);
        }
        // libbpf reads the kernel's BTF for each of these.
        assert!(examine(&judge, Job::Fast, cases / 12).checks["outputs accepted as root"] > 3);
        let tally = examine(&judge, Job::Optimize, cases);
        assert!(tally.checks["outputs accepted as root"] > u64::from(cases) * 3 / 4);
        assert!(tally.checks["outputs accepted with low capabilities"] > u64::from(cases) / 4);
    }
}

#[test]
fn stock_kernels_take_the_rewrites() {
    testing::on_stock_kernels(&["optimizer::kernel_", "costly_calls::kernel_"], |command| command);
}

#[test]
fn z3_proves_rewrites_of_arithmetic() {
    let Some(mut solver) = crate::solver() else { return };
    let mut tally = Tally::default();
    // The step shares no factor with the sizes of the alphabets.
    let rewrites = proofs::rewrites(windows().step_by(17), &mut tally);
    for pass in ARITHMETIC {
        let by_pass =
            rewrites.iter().filter(|rewrite| rewrite.passes.split('+').any(|name| name == pass));
        let sample: Vec<_> = by_pass.take(30).collect();
        assert!(!sample.is_empty(), "{pass} never fired");
        for rewrite in sample {
            let mut story = String::new();
            let verdict = rewrite.prove(&mut solver, &mut tally, |text| story = text).unwrap();
            assert_eq!(verdict, Verdict::Proved, "{story}");
        }
    }
}

#[test]
fn the_validator_refutes_no_step_on_the_fixtures() {
    let Some(_) = crate::solver() else { return };
    let (mut changed, mut proved) = (0, 0);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")).unwrap()
    {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "o") {
            continue;
        }
        let object = Object::read(&fs::read(&path).unwrap()).unwrap();
        for (function, unproved) in
            unproved_steps(&object, &Default::default(), Duration::MAX).unwrap()
        {
            changed += 1;
            proved += usize::from(unproved.is_none());
            assert!(
                !unproved.as_ref().is_some_and(|it| it.is_refuted),
                "{}:{function}: {unproved:?}",
                path.display()
            );
        }
    }
    assert!(proved * 10 > changed * 8, "{proved} of {changed}");
}

#[test]
fn a_cost_may_grow_by_half_and_200() {
    assert!(stock::weigh(1000, 1700).is_ok() && stock::weigh(1000, 1701).is_err());
}
