//! Compares kernels with their portable forms, run in f32 on the CPU.

mod cache;
mod guard;
mod layers;
mod recurrence;
mod sampling;
mod survey;

use std::sync::{Arc, LazyLock};

use candle_core::{DType, Device, Result, Tensor, bail};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Arithmetic, Kernels, Operation, Rotation, moved};
pub use guard::Guard;
pub use survey::survey;

static ORACLE: LazyLock<Arc<dyn Kernels>> =
    LazyLock::new(|| super::portable(Device::Cpu, DType::F32));

/// How one operation fared on one shape.
pub struct Outcome {
    pub operation: Operation,
    pub shape: String,
    /// As [`error`] measures it.
    pub error: Result<f32>,
    pub tolerance: f32,
}

impl Outcome {
    pub fn new(
        operation: Operation,
        shape: impl ToString,
        kernels: &dyn Kernels,
        error: Result<f32>,
    ) -> Self {
        let rounded_to = match operation {
            _ if operation.is_of_layers() => kernels.activation_dtype(),
            Operation::Sampling => DType::F32,
            _ => kernels.storage_dtype(),
        };
        let is_int8 = kernels.arithmetic() == Arithmetic::Int8
            && matches!(operation, Operation::Product | Operation::TowerAttention);
        // This allows for about a dozen roundings. A wrong index or sign is off by about 1.
        let tolerance = match rounded_to {
            // A gate, or attention, has two products whose errors add up.
            _ if is_int8 => 0.25,
            DType::BF16 => 0.06,
            DType::F16 => 0.008,
            _ => 0.0002,
        };
        Self { operation, shape: shape.to_string(), error, tolerance }
    }

    pub fn passes(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }

    /// Whether the kernel may be used. Logs a warning if not.
    pub fn accept(&self) -> bool {
        let Self { operation, shape, .. } = self;
        let cause = match &self.error {
            _ if self.passes() => return true,
            Ok(error) => format!("it is off by {error}"),
            Err(error) => error.to_string(),
        };
        tracing::warn!(
            "using the slower, portable {operation:?} ({shape}), as the tuned one failed its check: {cause}"
        );
        false
    }
}

/// The largest difference, relative to the expected value's size plus the RMS of all expected
/// values. A NaN counts as an infinite error.
pub fn error(actual: &Tensor, expected: &Tensor) -> Result<f32> {
    if actual.dims() != expected.dims() {
        bail!("it gave {:?} for {:?}", actual.dims(), expected.dims());
    }
    let values = |tensor| to_host(tensor)?.flatten_all()?.to_vec1::<f32>();
    let (actual, expected) = (values(actual)?, values(expected)?);
    // `typical` has a floor, because an activation's tail is a small difference of larger numbers,
    // and so has a large relative error.
    let typical =
        (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt().max(0.004);
    let errors = actual.iter().zip(&expected).map(|(a, e)| (a - e).abs() / (e.abs() + typical));
    Ok(errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(0.0, f32::max))
}

fn worst(actual: &[Tensor], expected: &[Tensor]) -> Result<f32> {
    actual
        .iter()
        .zip(expected)
        .try_fold(0f32, |worst, (actual, expected)| Ok(worst.max(error(actual, expected)?)))
}

/// An f32 copy.
pub fn to_host(tensor: &Tensor) -> Result<Tensor> {
    moved(&tensor.force_contiguous()?, &Device::Cpu)?.to_dtype(DType::F32)
}

/// A copy that `kernels` can read, and overwrite.
fn to_kernels(tensor: &Tensor, kernels: &dyn Kernels) -> Result<Tensor> {
    kernels.upload(&tensor.copy()?.to_dtype(kernels.activation_dtype())?)
}

/// Values in ±`scale`, which is a power of two. Every float type holds them exactly, so the kernels
/// and the oracle get the same inputs.
pub fn random(seed: u64, dims: &[usize], scale: f32) -> Result<Tensor> {
    let mut levels = vec![0i8; dims.iter().product()];
    ChaCha8Rng::seed_from_u64(seed).fill(&mut levels[..]);
    let values = levels.into_iter().map(|level| f32::from(level) / 128.0 * scale);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)
}

fn random_rotation(seed: u64, rows: usize, pairs: usize) -> Result<Rotation> {
    Ok(Rotation::new(pairs, random(seed, &[rows * pairs], 4.0)?.to_vec1()?.into_iter()))
}
