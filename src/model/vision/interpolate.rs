//! Resizes a grid of vectors as PyTorch's `interpolate` does.

use candle_core::{DType, Result, Tensor};

use super::Grid;

#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    /// PyTorch's `align_corners`: the corner samples keep their places.
    BilinearAligned,
    /// PyTorch's `antialias`: the filter widens when the grid shrinks, so that every sample counts.
    BilinearAntialiased,
    Bicubic,
}

/// `x` is `[rows × columns, width]`. The sums are in f32.
pub fn interpolate(x: &Tensor, from: Grid, to: Grid, filter: Filter) -> Result<Tensor> {
    // Resizes the first dimension, and swaps it with the second.
    let pass = |x: Tensor, from: usize, to: usize, other: usize| {
        let weights = (0..to).flat_map(|index| filter.weights(index, from, to));
        let weights = Tensor::from_iter(weights, x.device())?.reshape((to, from))?;
        weights
            .matmul(&x.reshape((from, ()))?)?
            .reshape((to, other, ()))?
            .transpose(0, 1)?
            .contiguous()
    };
    let down = pass(x.to_dtype(DType::F32)?, from.0, to.0, from.1)?;
    pass(down, from.1, to.1, to.0)?.flatten_to(1)?.to_dtype(x.dtype())
}

impl Filter {
    /// The weight of each of the `from` input samples in output `index`, out of `to` outputs.
    fn weights(self, index: usize, from: usize, to: usize) -> Vec<f32> {
        let scale = from as f64 / to as f64;
        let centre = match self {
            Self::BilinearAligned => (index * (from - 1)) as f64 / (to - 1).max(1) as f64,
            _ => (index as f64 + 0.5) * scale - 0.5,
        };
        let reach = if matches!(self, Self::BilinearAntialiased) { scale.max(1.0) } else { 1.0 };
        let mut weights = vec![0.0; from];
        for sample in (centre - 2.0 * reach) as i64 - 1..=(centre + 2.0 * reach) as i64 {
            let distance = (sample as f64 - centre).abs() / reach;
            let edge = sample.clamp(0, from as i64 - 1);
            // Past the edge, the last sample repeats. Only the antialiased filter leaves it out.
            weights[edge as usize] += match self {
                Self::Bicubic => cubic(distance),
                Self::BilinearAntialiased if edge != sample => 0.0,
                _ => (1.0 - distance).max(0.0),
            };
        }
        let total: f64 = weights.iter().sum();
        weights.iter().map(|weight| (weight / total) as f32).collect()
    }
}

/// Keys's kernel, with PyTorch's slope.
fn cubic(x: f64) -> f64 {
    const A: f64 = -0.75;
    match x {
        ..1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
        ..2.0 => A * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}
