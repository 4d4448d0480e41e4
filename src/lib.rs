//! An OpenAI-compatible server for vision-language models, with Prefill-Time Intervention.
//!
//! The product's interfaces are HTTP and the command line. The library offers only [`run`].

mod api;
mod bench;
mod caption;
mod cli;
mod engine;
mod eval;
mod executor;
mod fit;
mod grammar;
mod hub;
mod kernels;
mod labels;
mod methods;
mod model;
mod prompt;
mod service;
mod steering;
mod storage;
mod support;
mod tune;
mod values;
mod verify;

pub use cli::run;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
