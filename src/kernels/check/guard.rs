//! The check at start. Each operation is tried on each shape that a model asks for, and one that
//! fails is replaced by its portable form.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};

use super::cache::{CacheCase, cache};
use super::recurrence::recurrence;
use super::sampling::sampling;
use super::{Outcome, layers};
use crate::kernels::devices::portable_beside;
use crate::kernels::{
    Arithmetic, CacheShape, Gate, Kernels, KvCache, Linear, Lookup, Norm, NormWeights, Operation,
    Pending, PixelValues, Projection, Recurrence, RecurrenceWeights, Sampler, WindowAttention,
};

pub struct Guard {
    tuned: Arc<dyn Kernels>,
    portable: Arc<dyn Kernels>,
    /// For each shape that has been tried, the operations that failed.
    failures: Mutex<HashMap<String, Vec<Operation>>>,
}

impl Guard {
    pub fn new(tuned: Arc<dyn Kernels>) -> Self {
        let portable = portable_beside(&*tuned);
        Self { tuned, portable, failures: Mutex::default() }
    }

    fn failures(&self, shape: String, check: impl FnOnce() -> Vec<Operation>) -> Vec<Operation> {
        let mut failures = self.failures.lock().expect("loading ends if a check panics");
        let timed = |shape: &String| {
            let start = Instant::now();
            let failed = check();
            tracing::debug!(took = ?start.elapsed(), "checked {shape}");
            failed
        };
        failures.entry(shape).or_insert_with_key(timed).clone()
    }

    fn passes(&self, shape: String, check: impl FnOnce(&dyn Kernels) -> Outcome) -> bool {
        let failed = || {
            let outcome = check(&*self.tuned);
            Vec::from_iter((!outcome.accept()).then_some(outcome.operation))
        };
        self.failures(shape, failed).is_empty()
    }

    fn choose(&self, shape: String, check: impl FnOnce(&dyn Kernels) -> Outcome) -> &dyn Kernels {
        if self.passes(shape, check) { &*self.tuned } else { &*self.portable }
    }

    /// Whether any operation of the decoder's layers was replaced. If so, graphs are turned off,
    /// since a graph can hold only tuned kernels.
    fn has_portable_layers(&self) -> bool {
        let failures = self.failures.lock().expect("loading ends if a check panics");
        failures.values().flatten().any(|failed| failed.is_of_layers())
    }
}

impl Kernels for Guard {
    fn name(&self) -> &'static str {
        self.tuned.name()
    }

    fn device(&self) -> &Device {
        self.tuned.device()
    }

    fn storage_dtype(&self) -> DType {
        self.tuned.storage_dtype()
    }

    fn activation_dtype(&self) -> DType {
        self.tuned.activation_dtype()
    }

    fn arithmetic(&self) -> Arithmetic {
        self.tuned.arithmetic()
    }

    fn spare_rows(&self) -> usize {
        self.tuned.spare_rows()
    }

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        self.tuned.upload(tensor)
    }

    fn download(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        self.tuned.download(tensor)
    }

    fn normalize_pixels(&self, pixels: &[u8], table: &PixelValues) -> Result<Tensor> {
        self.tuned.normalize_pixels(pixels, table)
    }

    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>> {
        let tuned = self.tuned.linear(weights.clone());
        // A GPU has another kernel for more quantised rows than a graph holds.
        let has_second_kernel = weights.quantized().is_some() && self.device().is_cuda();
        let rows: &[usize] = if has_second_kernel { &[1, 13, 257] } else { &[1, 13] };
        let check = |kernels: &dyn Kernels| layers::product(kernels, &tuned, &weights, rows);
        if self.passes(format!("products of {}", layers::describe(&weights)), check) {
            return tuned;
        }
        self.portable.linear(weights)
    }

    fn norm(&self, weights: NormWeights) -> Result<Box<dyn Norm>> {
        let width = weights.scale.elem_count();
        let has_bias = weights.bias.is_some();
        let check = |kernels: &dyn Kernels| layers::norm(kernels, width, has_bias, 3);
        self.choose(format!("norms of {width}, bias {has_bias}"), check).norm(weights)
    }

    fn window_attention(&self, heads: usize, head_dim: usize) -> Result<Box<dyn WindowAttention>> {
        let check =
            |kernels: &dyn Kernels| layers::tower_attention(kernels, heads, head_dim, &[70, 5]);
        self.choose(format!("a tower's {heads} heads of {head_dim}"), check)
            .window_attention(heads, head_dim)
    }

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>> {
        let shape = weights.shape;
        self.choose(format!("{shape:?}"), |kernels| recurrence(kernels, shape)).recurrence(weights)
    }

    fn gate(&self) -> Box<dyn Gate> {
        self.choose("gates".into(), layers::gate).gate()
    }

    fn lookup(&self) -> Box<dyn Lookup> {
        self.choose("lookups".into(), layers::lookup).lookup()
    }

    fn kv_cache(&self, shape: CacheShape, heads: usize, blocks: usize) -> Result<Box<dyn KvCache>> {
        let case =
            CacheCase { heads, kv_heads: shape.kv_heads, head_dim: shape.head_dim, context: 135 };
        // A faulty operation spoils the later stages, so the check runs again after each
        // replacement.
        let failed = self.failures(format!("a cache of {shape} for {heads} heads"), || {
            let mut failed = Vec::new();
            while let Some(outcome) =
                cache(&*self.tuned, &case, &failed).iter().find(|outcome| !outcome.passes())
            {
                if failed.contains(&outcome.operation) {
                    break;
                }
                outcome.accept();
                failed.push(outcome.operation);
            }
            failed
        });
        let mut cache = self.tuned.kv_cache(shape, heads, blocks)?;
        if !failed.iter().all(|&operation| cache.use_portable(operation)) {
            drop(cache);
            return self.portable.kv_cache(shape, heads, blocks);
        }
        if self.has_portable_layers() {
            cache.use_portable(Operation::GraphReplay);
        }
        Ok(cache)
    }

    fn sampler(&self, vocabulary: usize) -> Result<Box<dyn Sampler>> {
        let check = |kernels: &dyn Kernels| sampling(kernels, vocabulary);
        self.choose(format!("sampling from {vocabulary}"), check).sampler(vocabulary)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::{self, Part, Rotation, Segment};

    /// A CPU's tuned kernels pass f32 between operations, and store bf16.
    #[test]
    fn a_cache_that_is_replaced_takes_no_more_memory() -> Result<()> {
        for tuned in kernels::tuned(&Device::Cpu, Arithmetic::Float(DType::BF16), 1)? {
            let replacement = Guard::new(tuned).portable;
            let case = CacheCase { heads: 4, kv_heads: 2, head_dim: 8, context: 40 };
            assert!(cache(&*replacement, &case, &[]).iter().all(Outcome::passes));

            let shape = CacheShape { layers: 1, kv_heads: 1, head_dim: 2 };
            let mut stored = replacement.kv_cache(shape, 1, 1)?;
            let segments = [Segment { tokens: 0..1, blocks: &[0], state: 0 }];
            let beyond_bf16 = Tensor::full(257f32, (1, 6), &Device::Cpu)?;
            stored
                .begin(&segments, &Rotation::new(1, [0.0].into_iter()))?
                .attend(0, &beyond_bf16)?;
            assert_eq!(
                stored.read(Part::Value, &[0])?.flatten_all()?.to_vec1::<f32>()?,
                [256.0; 2]
            );
        }
        Ok(())
    }
}
