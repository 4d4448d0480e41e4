//! What `pti check` does not cover.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::{DType, Device, Result, Tensor};

use super::architecture::Plainest;
use super::int8::{DEPTH, Piece};
use super::paths::InstructionSet;
use super::pool::Pool;
use crate::kernels::check::{error, random};
use crate::kernels::{
    Activation, Affine, Arithmetic, Bits, Form, GROUP, Grid, Kernels, Projection, Quantized, Weight,
};

/// There is at least one, or a test of them all would pass without testing anything.
fn paths(arithmetic: Arithmetic) -> Vec<Arc<dyn Kernels>> {
    let paths = Vec::from_iter(super::available(arithmetic, 3).unwrap());
    assert!(!paths.is_empty(), "this CPU has no tuned kernels for {}", arithmetic.name());
    paths
}

#[test]
fn a_row_does_not_depend_on_its_batch() -> Result<()> {
    let floats = paths(Arithmetic::Float(DType::BF16));
    for kernels in [floats, paths(Arithmetic::Int8)].concat() {
        // Only the last two are rounded, since a row of 100 is not whole groups.
        for inputs in [100, 96, 128] {
            let x = (random(1, &[29, inputs], 1.0)? / 3.0)?;
            let part = |seed| {
                let weight =
                    Weight::Floats(random(seed, &[50, inputs], 1.0)?).rounded(Bits::Four)?;
                Result::Ok(Affine { weight, bias: None })
            };
            let linear = kernels.linear(Projection::Gated { gate: part(2)?, up: part(3)? })?;
            for (row, batched) in
                linear.forward(&x, None)?.to_vec2::<f32>()?.into_iter().enumerate()
            {
                assert_eq!(
                    linear.forward(&x.narrow(0, row, 1)?, None)?.to_vec2::<f32>()?,
                    [batched]
                );
            }
        }
    }
    Ok(())
}

/// The first rows hold the extremes, whose sums would be the first to overflow.
#[test]
fn int4_is_exact_on_inputs_that_it_can_hold() -> Result<()> {
    let (outputs, inputs) = (45, 6 * GROUP);
    let level = |index: usize| if index < inputs { 15 } else { (index * index / 7 % 16) as u8 };
    let grid = |index: usize| Grid {
        scale: (1 + index % 5) as f32 / 64.0,
        zero: (index % 33) as f32 / 2.0,
    };
    let grids = Vec::from_iter((0..outputs * inputs / GROUP).map(grid));
    let input_level = |row: usize, column: usize| match (row, column % GROUP) {
        (1, _) => -127.0,
        (0, _) | (_, 0) => 127.0,
        _ => ((row * 31 + column * column) % 255) as f32 - 127.0,
    };
    let weight = |is_transformed| {
        let levels = Vec::from_iter((0..outputs * inputs).map(level));
        Quantized::new(Form { bits: Bits::Four, is_transformed }, inputs, levels, &grids)
            .map(Weight::Quantized)
    };
    for kernels in paths(Arithmetic::Int8) {
        for is_transformed in [false, true] {
            let dense = Affine { weight: weight(is_transformed)?, bias: None };
            let linear = kernels.linear(Projection::Dense(dense, Activation::Identity))?;
            for rows in 1..=25 {
                let x = matrix(rows, inputs, input_level)?;
                let expected = x.matmul(&weight(false)?.floats()?.t()?)?;
                let x = if is_transformed { transforming_to(&x)? } else { x };
                let error = error(&linear.forward(&x, None)?, &expected)?;
                assert!(error < 1e-5, "{}: {error} for {rows} rows", kernels.name());
            }
        }
    }
    Ok(())
}

/// Rows whose transform is `levels`, which has a multiple of 64 columns.
fn transforming_to(levels: &Tensor) -> Result<Tensor> {
    let set = Plainest::detect().expect("it has tuned kernels");
    let units = Tensor::eye(DEPTH, DType::F32, &Device::Cpu)?.to_vec2::<f32>()?;
    let columns = Vec::from_iter(units.iter().map(|unit| Piece::transform(set, unit).0.to_vec()));
    let inverse = Tensor::new(columns, &Device::Cpu)?.t()?;
    levels.reshape(((), DEPTH))?.matmul(&inverse)?.reshape(levels.shape())
}

/// The error in the product of two matrices, which are given as their transforms.
fn int8_error(kernels: &dyn Kernels, x: &Tensor, weight: &Tensor) -> Result<f32> {
    let dense = Affine { weight: transforming_to(weight)?.into(), bias: None };
    let linear = kernels.linear(Projection::Dense(dense, Activation::Identity))?;
    error(&linear.forward(&transforming_to(x)?, None)?, &x.matmul(&weight.t()?)?)
}

/// A matrix of these levels, whose rows are scaled by different powers of two.
fn matrix(rows: usize, columns: usize, level: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let value = |index: usize| {
        let row = index / columns;
        level(row, index % columns) / f32::from(64u16 << (row % 3))
    };
    Tensor::from_iter((0..rows * columns).map(value), &Device::Cpu)?.reshape((rows, columns))
}

/// Every path can hold these values, so this is far stricter than the check's tolerance.
#[test]
fn int8_is_exact_on_values_that_it_can_hold() -> Result<()> {
    let weight_level = |row: usize, column: usize| match column == row % DEPTH {
        true => [127.0, -127.0][row % 2],
        false => ((row * 31 + column * column) % 41) as f32 - 20.0,
    };
    let input_level = |row: usize, column: usize| match (column + 5 * row + column / DEPTH) % 13 {
        0 => [64.0, -64.0][(row + column / 7) % 2],
        _ => 0.0,
    };
    for kernels in paths(Arithmetic::Int8) {
        for (inputs, outputs) in [(64, 1), (128, 32), (448, 45)] {
            let weight = matrix(outputs, inputs, weight_level)?;
            for rows in 1..=25 {
                let error = int8_error(&*kernels, &matrix(rows, inputs, input_level)?, &weight)?;
                let name = kernels.name();
                assert!(error < 1e-5, "{name}: {error} for {rows} x {inputs} x {outputs}");
            }
        }
    }
    Ok(())
}

/// A sum is largest where both sides point the same way. One that wrapped would be off by about 1.
#[test]
fn int8_sums_never_overflow() -> Result<()> {
    // Row `n` has `n + 1` equal values in each piece.
    let rows = matrix(DEPTH, 3 * DEPTH, |row, column| f32::from(column % DEPTH <= row))?;
    for kernels in paths(Arithmetic::Int8) {
        for (input_sign, weight_sign) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)] {
            let error = int8_error(&*kernels, &(&rows * input_sign)?, &(&rows * weight_sign)?)?;
            assert!(error < 0.04, "{}: {error}", kernels.name());
        }
    }
    Ok(())
}

#[test]
fn int8_keeps_a_nan_in_its_own_row() -> Result<()> {
    let x = matrix(2, 128, |row, column| if (row, column) == (0, 70) { f32::NAN } else { 1.0 })?;
    for kernels in paths(Arithmetic::Int8) {
        let dense = Affine { weight: random(1, &[3, 128], 1.0)?.into(), bias: None };
        let y =
            kernels.linear(Projection::Dense(dense, Activation::Identity))?.forward(&x, None)?;
        let y = y.to_vec2::<f32>()?;
        assert!(y[0].iter().all(|y| y.is_nan()) && y[1].iter().all(|y| y.is_finite()), "{y:?}");
    }
    Ok(())
}

/// The check's tolerance is for the worst value, and would let a small slip in all of them pass.
#[test]
fn int8_attention_is_close_on_average_whatever_the_means() -> Result<()> {
    let windows = [130, 5, 64];
    let means = random(1, &[1, 3 * 2 * 72], 0.5)?;
    let qkv = random(2, &[windows.iter().sum(), 3 * 2 * 72], 1.0)?.broadcast_add(&means)?;
    let attend =
        |kernels: &dyn Kernels| kernels.window_attention(2, 72)?.forward(&qkv, &windows, None);
    let expected = attend(&*crate::kernels::portable(Device::Cpu, DType::F32))?;
    let mean_size = |values: &Tensor| values.abs()?.mean_all()?.to_scalar::<f32>();
    for kernels in paths(Arithmetic::Int8) {
        let error = mean_size(&(attend(&*kernels)? - &expected)?)? / mean_size(&expected)?;
        assert!(error < 0.01, "{}: {error}", kernels.name());
    }
    Ok(())
}

#[test]
fn the_pool_runs_each_task_once() {
    let pool = Pool::new(4).unwrap();
    for tasks in (0..40).cycle().take(2000) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }
}

#[test]
#[should_panic(expected = "a kernel panicked")]
fn a_panic_in_a_task_reaches_the_caller() {
    Pool::new(2).unwrap().run(8, |task| assert_ne!(task, 5));
}
