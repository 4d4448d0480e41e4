//! The kernels on the emulator. `engine::tests` runs whole models on it.

use std::process::Command;

use candle_core::{DType, Result};

use super::emulator::{Emulator, LIBRARY_VARIABLE, compile};
use crate::kernels::{Operation, check};

fn failures(emulator: Emulator, dtype: DType) -> Result<Vec<(Operation, String)>> {
    let outcomes = check::survey(&*super::kernels(emulator, dtype), false)?;
    assert!(outcomes.iter().any(|outcome| outcome.operation == Operation::GraphReplay));
    let failed = outcomes.into_iter().filter(|outcome| !outcome.passes());
    Ok(failed
        .map(|outcome| (outcome.operation, format!("{}: {:?}", outcome.shape, outcome.error)))
        .collect())
}

#[test]
fn every_kernel_matches_in_bf16() -> Result<()> {
    assert_eq!(failures(Emulator::default(), DType::BF16)?, []);
    Ok(())
}

#[test]
fn every_kernel_matches_in_f16() -> Result<()> {
    assert_eq!(failures(Emulator::default(), DType::F16)?, []);
    Ok(())
}

#[test]
fn a_view_moves_without_the_rest_of_its_storage() -> Result<()> {
    let gpu = Emulator::default();
    let kernels = super::kernels(gpu.clone(), DType::F16);
    let all = check::random(1, &[50, 8], 1.0)?;
    let uploaded = kernels.upload(&all.narrow(0, 20, 3)?)?;
    let row = kernels.download(&uploaded.get(1)?)?()?;
    assert_eq!(row.to_vec1::<f32>()?, all.get(21)?.to_vec1::<f32>()?);
    let traffic = gpu.take_traffic();
    assert_eq!((traffic.bytes_up, traffic.bytes_down), (3 * 8 * 4, 8 * 4));
    Ok(())
}

/// Runs the f16 test in a new process, on another build of the kernels. Returns the test's output
/// if it fails.
fn rerun(is_sanitized: bool, planted: Option<(&str, &str)>) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let flags: &[&str] = if is_sanitized { &["-fsanitize=address", "-O1"] } else { &[] };
    command.env(LIBRARY_VARIABLE, compile(folder.path(), flags, planted));
    if is_sanitized {
        // Preloaded, the sanitizer puts guard zones around the tensors that Rust allocates too.
        let runtime = Command::new("c++").arg("-print-file-name=libasan.so").output().unwrap();
        command.env("LD_PRELOAD", String::from_utf8(runtime.stdout).unwrap().trim());
        command.env("ASAN_OPTIONS", "detect_leaks=0:detect_stack_use_after_return=0");
    }
    let output = command.arg("every_kernel_matches_in_f16").output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (!printed.contains("ok. 1 passed")).then_some(printed)
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it preloads the sanitizer")]
fn address_sanitizer_finds_a_planted_error_and_no_other() {
    assert_eq!(rerun(true, None), None);
    // The planted bug reads one row of a tower too many. That row is masked, so the results stay
    // right and only the sanitizer can tell.
    let printed = rerun(true, Some(("if (row >= count ||", "if (row > count ||"))).unwrap();
    assert!(printed.contains("heap-buffer-overflow"), "{printed}");
}

#[test]
fn a_missing_barrier_is_caught() {
    let planted = ("finish_copies();\n    __syncthreads();", "finish_copies();");
    let printed = rerun(false, Some(planted)).unwrap();
    assert!(printed.contains("PrefillAttention"), "{printed}");
}
