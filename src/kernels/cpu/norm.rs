//! Norms, a band of rows to each task.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::math;
use super::memory::{Output, values};
use super::paths::Path;
use super::pool::Pool;
use crate::kernels::{Norm, NormWeights};

const BAND_ROWS: usize = 32;

pub struct RowNorm<P> {
    path: P,
    pool: Arc<Pool>,
    scale: Vec<f32>,
    bias: Option<Vec<f32>>,
    eps: f32,
}

impl<P: Path> RowNorm<P> {
    pub fn new(
        path: P,
        pool: Arc<Pool>,
        NormWeights { scale, bias, eps }: NormWeights,
    ) -> Result<Self> {
        let vector = |tensor: Tensor| tensor.to_dtype(DType::F32)?.to_vec1();
        Ok(Self { path, pool, scale: vector(scale)?, bias: bias.map(vector).transpose()?, eps })
    }
}

impl<P: Path> Norm for RowNorm<P> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let input = &*values::<f32>(x)?;
        let width = self.scale.len();
        if x.dim(1)? != width {
            bail!("{x:?} does not fit a norm of {width}");
        }
        let output = Output::new(x.dim(0)?, width);
        self.pool.run_each(input.chunks(BAND_ROWS * width).enumerate(), |(band, rows)| {
            let mut row = vec![0.0; width];
            self.path.vectorized(
                #[inline(always)]
                || {
                    for (index, values) in rows.chunks(width).enumerate() {
                        row.copy_from_slice(values);
                        match &self.bias {
                            Some(bias) => math::layer_norm(&mut row, &self.scale, bias, self.eps),
                            None => math::rms_norm(&mut row, &self.scale, self.eps),
                        }
                        // SAFETY: each task has a band of its own.
                        unsafe { output.write(band * BAND_ROWS + index, 0, &row) };
                    }
                },
            );
        });
        // SAFETY: the bands cover every row.
        unsafe { output.into_tensor() }
    }
}
