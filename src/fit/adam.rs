//! The directions while they are learned, and the steps that change them.

use serde::{Deserialize, Serialize};

use crate::kernels::CacheShape;
use crate::steering::{MOST_WEIGHT, length};

const MEAN_DECAY: f32 = 0.8;
const SQUARE_DECAY: f32 = 0.99;

/// A longer gradient is shortened to this, so that one odd lesson cannot undo the rest.
const LONGEST_GRADIENT: f32 = 30.0;

/// Kingma and Ba's optimiser, over the four weighted tensors of a direction file.
#[derive(Deserialize, Serialize)]
pub struct Adam {
    pub weights: Vec<f32>,
    mean_gradient: Vec<f32>,
    mean_square: Vec<f32>,
    steps: i32,
}

impl Adam {
    /// Starts from zero directions, which shift nothing.
    pub fn new(shape: CacheShape) -> Self {
        let zeros = vec![0.0; 4 * shape.dims().iter().product::<usize>()];
        Self { weights: zeros.clone(), mean_gradient: zeros.clone(), mean_square: zeros, steps: 0 }
    }

    pub fn fits(&self, shape: CacheShape) -> bool {
        let count = Self::new(shape).weights.len();
        [&self.weights, &self.mean_gradient, &self.mean_square]
            .iter()
            .all(|values| values.len() == count)
    }

    /// `pairs` is how many pairs of a key's values RoPE rotates.
    pub fn step(&mut self, gradient: &[f32], rate: f32, shape: CacheShape, pairs: usize) {
        let gradient_length = length(gradient);
        if !gradient_length.is_finite() {
            return tracing::warn!(
                "skipping a gradient that overflowed. If many do, try another --dtype"
            );
        }
        let shortening = (LONGEST_GRADIENT / gradient_length).min(1.0);
        self.steps += 1;
        // Both means start at zero, and so are too small by these factors.
        let mean_bias = 1.0 - MEAN_DECAY.powi(self.steps);
        let square_bias = 1.0 - SQUARE_DECAY.powi(self.steps);
        for index in (0..gradient.len()).filter(|&index| is_learned(index, shape, pairs)) {
            let slope = gradient[index] * shortening;
            let mean = &mut self.mean_gradient[index];
            let square = &mut self.mean_square[index];
            *mean = MEAN_DECAY * *mean + (1.0 - MEAN_DECAY) * slope;
            *square = SQUARE_DECAY * *square + (1.0 - SQUARE_DECAY) * slope * slope;
            let spread = (*square / square_bias).sqrt() + 1e-8;
            self.weights[index] -= rate * (*mean / mean_bias) / spread;
        }
        for head in self.weights.chunks_mut(shape.head_dim) {
            // Stay just under the limit, so that rounding cannot make a file that is refused when
            // read.
            let shortening = (0.99 * MOST_WEIGHT / length(head)).min(1.0);
            head.iter_mut().for_each(|weight| *weight *= shortening);
        }
    }
}

/// RoPE spins the first half of a key's pairs quickly with position. A direction among those would
/// mean something else after a prompt of another length, so they stay zero.
fn is_learned(index: usize, shape: CacheShape, pairs: usize) -> bool {
    let tensor = index / shape.dims().iter().product::<usize>();
    let is_key = tensor.is_multiple_of(2);
    let in_head = index % shape.head_dim;
    let is_fast = in_head < 2 * pairs && in_head % pairs < pairs / 2;
    !(is_key && is_fast)
}
