//! Random programs on a faulty network, held to a simple model of memory and completions.
//!
//! `METAROCE_SEED` picks the programs and `PROPTEST_CASES` says how many. A failure is shrunk and
//! printed, with its packets if `METAROCE_TRACE` is set; keep it as a test in `regressions.rs`.
//! For a long run:
//!
//! ```sh
//! PROPTEST_CASES=1000000 cargo test --release -p metaroce-tests --test model -- --nocapture
//! ```
#![forbid(unsafe_code)]

mod coverage;
mod generate;
mod laps;
mod model;
mod plan;
mod program;
mod regressions;
mod run;
mod world;

use std::cell::RefCell;

use metaroce_tests::Setup;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use crate::coverage::Coverage;

const CASES: u32 = 20_000;

#[test]
fn random_programs_behave_as_the_model_says() {
    let seed = Setup::default().seed;
    println!("METAROCE_SEED={seed}");
    let mut config = Config {
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 5000,
        ..Config::default()
    };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = CASES;
    }
    let coverage = RefCell::new(Coverage::default());
    let outcome = TestRunner::new(config).run(&generate::program(), |program| {
        run::run(&program, |net| coverage.borrow_mut().add(&program, net));
        Ok(())
    });
    if let Err(TestError::Fail(_, program)) = &outcome {
        let passed = coverage.borrow().programs();
        println!("After {passed} programs that passed, the smallest that fails is\n{program:?}");
        run::run(program, |_| {});
    }
    outcome.unwrap();
    coverage.borrow().assert_reached();
}
